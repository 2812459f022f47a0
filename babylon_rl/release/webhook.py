"""Posting an alert to the operator's webhook, in a form that Slack accepts."""

import asyncio
import html
import logging

import httpx
from pydantic import SecretStr

logger = logging.getLogger(__name__)

_WAITS = (0, 0.5, 2)
"""The seconds before each attempt."""


def console_link(console_url: str | None, page: str) -> str | None:
    """Return the address of one of the console's pages, if it is known where the console is."""
    return console_url and f"{console_url.rstrip('/')}/{page}"


async def send_alert(
    url: SecretStr | None, event: str, text: str, link: str | None = None, **details: object
) -> bool:
    """Post an alert if there is a webhook, and tell whether it arrived. It is tried three times.

    The text is escaped as Slack asks, so that a reason cannot hold a link or ping a channel.
    """
    if url is None:
        return False
    if link:
        text, details = f"{text} {link}", details | {"link": link}
    body = {**details, "event": event, "text": html.escape(text, quote=False)}
    for seconds in _WAITS:
        await asyncio.sleep(seconds)
        try:
            async with httpx.AsyncClient() as client:
                (await client.post(url.get_secret_value(), json=body)).raise_for_status()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            failure = type(error).__name__  # Its message holds the secret URL.
        else:
            return True
    logger.warning("The webhook failed (%s). Check its URL.", failure)
    return False
