"""Telling whether the stored scores are up to date, without scoring or writing anything."""

from datetime import timedelta

from babylon_rl.ingestion.windows import Window
from babylon_rl.rewards.scorer import Scorer
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store
from babylon_rl.store.score_queue import ScoreBacklog, count_backlog


async def score_backlog(store: Store, settings: Settings) -> ScoreBacklog:
    """Count the trajectories that `score` would work on under these settings."""
    scorer = Scorer(settings)
    grace = timedelta(minutes=settings.windows.grace_minutes)
    first_open = Window.containing(scorer.now - grace, settings.windows.hours)
    async with store.read() as db:
        return await count_backlog(db, scorer.rules, first_open.start, scorer.now)


def backlog_warnings(backlog: ScoreBacklog) -> list[str]:
    """Say in words what is out of date, and what mends it."""
    warnings = []
    if backlog.unscored:
        warnings.append(
            f"{backlog.unscored:,} trajectories are not scored yet. `babylon-rl score` scores them."
        )
    if backlog.outdated:
        warnings.append(
            f"{backlog.outdated:,} scores are out of date. `babylon-rl score` renews them."
        )
    if backlog.other_settings:
        warnings.append(
            f"{backlog.other_settings:,} scores were made under other settings, or by another "
            "release, and are shown as they are. `babylon-rl score` would replace them."
        )
    return warnings
