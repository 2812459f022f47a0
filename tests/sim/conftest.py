from datetime import UTC, datetime

import pytest

from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.play import play

END = datetime(2025, 3, 1, tzinfo=UTC)


@pytest.fixture(scope="session")
def compact():
    """The world of fair prices and telling headlines."""
    return play(LiveOptions.headlines(end=END))


@pytest.fixture(scope="session")
def full():
    """A short stretch of the game's economy at full size, in which each rare thing happens."""
    rare = {"cancelled_share": 0.15, "retry_share": 0.05, "fallback_share": 0.05}
    return play(
        LiveOptions(
            end=END,
            prompts="full",
            hours=6,
            agents=3,
            decisions=500,
            market_minutes=(15, 135),
            **rare,
        )
    )
