"""Posting an alert to the operator's webhook, in a form that Slack accepts."""

import html
import logging

import httpx
from pydantic import SecretStr

logger = logging.getLogger(__name__)


async def send_alert(url: SecretStr | None, event: str, text: str, **details: object) -> bool:
    """Post an alert if there is a webhook, and tell whether it arrived. A failure is only logged.

    The text is escaped as Slack asks, so that a reason cannot hold a link or ping a channel.
    """
    if url is None:
        return False
    body = {**details, "event": event, "text": html.escape(text, quote=False)}
    try:
        async with httpx.AsyncClient() as client:
            reply = await client.post(url.get_secret_value(), json=body)
            reply.raise_for_status()
    except (httpx.HTTPError, httpx.InvalidURL) as error:  # Their messages hold the secret URL.
        logger.warning("The webhook failed (%s). Check its URL.", type(error).__name__)
        return False
    return True
