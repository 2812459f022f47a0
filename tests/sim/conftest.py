from datetime import UTC, datetime

import pytest

from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.play import play

END = datetime(2025, 3, 1, tzinfo=UTC)


@pytest.fixture(scope="session")
def compact():
    """The default world."""
    return play(LiveOptions(end=END))


@pytest.fixture(scope="session")
def full():
    """A short world at full size, in which each rare thing happens."""
    rare = {"cancelled_share": 0.15, "retry_share": 0.05, "fallback_share": 0.05}
    return play(LiveOptions(end=END, prompts="full", hours=6, agents=3, decisions=500, **rare))
