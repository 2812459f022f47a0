"""Alerts about trends that no single run would show: many rejections, and logs that stop."""

from datetime import UTC, datetime, timedelta

from babylon_rl.release.webhook import console_link, send_alert
from babylon_rl.settings import Settings
from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.database import Store
from babylon_rl.store.training_pool import newest_start
from babylon_rl.store.versions import ModelVersion, Verdict, rejections_in_a_row

_STALE_DATA = "alert: stale data"


async def alert_on_rejections(store: Store, settings: Settings, model: ModelVersion) -> None:
    """Send an alert each time that an archetype has had `alerts.rejections` more in a row."""
    if model.verdict is not Verdict.REJECTED:
        return
    count = await rejections_in_a_row(store, model.archetype)
    if count and count % settings.alerts.rejections == 0:
        text = (
            f"The gate has rejected {count} {model.archetype} versions in a row. "
            f"The last was {model.version}: {model.reason}"
        )
        details = {"version": model.version, "archetype": model.archetype, "count": count}
        link = console_link(settings.console_url, f"versions/{model.version}")
        await send_alert(settings.webhook_url, "rejections", text, link, **details)


async def alert_on_stale_data(store: Store, settings: Settings) -> None:
    """Send one alert for each gap in the logs that is longer than `alerts.stale_hours`."""
    async with store.read() as db:
        newest = await newest_start(db)
        last_alert = await read_cursor(db, _STALE_DATA)
    if newest is None or last_alert.get("newest") == newest.isoformat():
        return
    hours = (datetime.now(UTC) - newest) / timedelta(hours=1)
    if hours <= settings.alerts.stale_hours:
        return
    text = (
        f"The newest trajectory is {hours:,.0f} hours old. Check that the game is logging, "
        "and see `babylon-rl rejects`."
    )
    link = console_link(settings.console_url, "data")
    if await send_alert(settings.webhook_url, "stale_data", text, link, newest=newest.isoformat()):
        async with store.write() as db:
            await move_cursor(db, _STALE_DATA, {"newest": newest.isoformat()})
