"""What a scoring run did, window by window."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from babylon_rl.game.causes import describe
from babylon_rl.rewards.basis import is_single_tick
from babylon_rl.rewards.scored import ScoredGroup
from babylon_rl.store.scores import Basis

if TYPE_CHECKING:
    from babylon_rl.rewards.judge import JudgeUsage

logger = logging.getLogger(__name__)

SINGLE_TICK_WARNING = (
    "Most episodes are single ticks, whose P&L is mostly fees and earlier positions, and says "
    "little about their own decisions. Ingest the game's market tables, to settle each trade."
)
_MOST_LOGGED = 10


@dataclass
class Spread:
    """The range and the standard deviation of a stream of rewards, by Welford's method."""

    count: int = 0
    lowest: float | None = None
    highest: float | None = None
    _mean: float = 0.0
    _squares: float = 0.0

    def add(self, reward: float) -> None:
        """Count one more reward."""
        self.count += 1
        self.lowest = reward if self.lowest is None else min(self.lowest, reward)
        self.highest = reward if self.highest is None else max(self.highest, reward)
        offset = reward - self._mean
        self._mean += offset / self.count
        self._squares += offset * (reward - self._mean)

    @property
    def deviation(self) -> float | None:
        """The standard deviation, or None if there is no reward."""
        return (self._squares / self.count) ** 0.5 if self.count else None


@dataclass
class WindowScore:
    """The part of one window that a run scored, which may be only a few of its groups."""

    window_id: str | None
    trajectories: int = 0
    groups_kept: int = 0
    groups_dropped: Counter[str] = field(default_factory=Counter)
    trajectories_dropped: Counter[str] = field(default_factory=Counter)
    unjudged: Counter[str] = field(default_factory=Counter)
    """Each of the three counters is by reason."""
    rewards: Spread = field(default_factory=Spread)
    episodes: int = 0
    """The trajectories that were rewarded by their episode's P&L."""
    single_ticks: int = 0
    """How many of those are only one tick long."""

    def add(self, group: ScoredGroup) -> None:
        """Count one more group."""
        members = group.members
        self.trajectories += len(members)
        dropped = Counter(str(scored.dropped) for scored in members if scored.dropped)
        self.trajectories_dropped += dropped
        if dropped.total() == len(members):
            ((commonest, _),) = dropped.most_common(1)
            self.groups_dropped[commonest] += 1
        else:
            self.groups_kept += 1
        self.unjudged.update(scored.unjudged for scored in members if scored.unjudged)
        for scored in members:
            if scored.reward is not None:
                self.rewards.add(scored.reward)
        if group.basis is Basis.EPISODE:
            self.episodes += len(members)
            self.single_ticks += sum(is_single_tick(scored.trajectory) for scored in members)

    def as_row(self) -> dict[str, Any]:
        """Return it as a row of a table."""
        return {
            "window": self.window_id or "no time",
            "trajectories": self.trajectories,
            "groups_kept": self.groups_kept,
            "groups_dropped": describe(self.groups_dropped),
            "trajectories_dropped": describe(self.trajectories_dropped),
            "unjudged": self.unjudged.total(),
            "lowest_reward": self.rewards.lowest,
            "highest_reward": self.rewards.highest,
            "spread": self.rewards.deviation,
        }


@dataclass
class ScoreReport:
    """What one run scored, and what it asked of the judge."""

    judge: "JudgeUsage | None" = None
    faults: list[str] = field(default_factory=list)
    """The first few trajectories that could not be scored, each named with its cause."""
    _by_window: dict[str | None, WindowScore] = field(default_factory=dict)

    @property
    def windows(self) -> list[WindowScore]:
        """The windows in which anything was scored."""
        return list(self._by_window.values())

    def add(self, window_id: str | None, groups: Sequence[ScoredGroup]) -> None:
        """Count these groups under their window."""
        window = self._by_window.setdefault(window_id, WindowScore(window_id))
        for group in groups:
            window.add(group)
            self.faults += (
                f"Trajectory {scored.trajectory.trajectory_id!r} has no score: {scored.fault}."
                for scored in group.members
                if scored.fault
            )
        del self.faults[_MOST_LOGGED:]

    def log_warnings(self) -> None:
        """Log warnings about single-tick episodes, and trajectories that failed or are unjudged."""
        single_ticks = sum(window.single_ticks for window in self.windows)
        if 2 * single_ticks > sum(window.trajectories for window in self.windows):
            logger.warning(SINGLE_TICK_WARNING)
        for fault in self.faults:
            logger.warning("%s", fault)
        unjudged = sum((window.unjudged for window in self.windows), Counter[str]())
        for reason, count in unjudged.most_common(_MOST_LOGGED):
            logger.warning("%d trajectories are unjudged. %s", count, reason)
