"""Scoring closed windows. One is scored again only when something that it depends on changes."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from statistics import pstdev
from typing import TYPE_CHECKING, Any

from sqlalchemy import delete, insert, select, update

from babylon_rl.game.decision import TradeState
from babylon_rl.ingestion.markets.changes import note_scored_markets, take_outdated_hours
from babylon_rl.ingestion.schema import Trajectory
from babylon_rl.ingestion.stages.group import closed_windows
from babylon_rl.ingestion.windows import Window
from babylon_rl.rewards.scored import ScoredTrajectory
from babylon_rl.rewards.scorer import Group, Scorer
from babylon_rl.rewards.settings import ScoringSettings
from babylon_rl.store.database import Store, pages
from babylon_rl.store.scores import Basis, dump_decisions
from babylon_rl.store.tables import scores, trajectories

if TYPE_CHECKING:
    from babylon_rl.rewards.judge import Judge, JudgeUsage

logger = logging.getLogger(__name__)

SINGLE_TICK_WARNING = (
    "Most episodes are single ticks, whose P&L is mostly fees and earlier positions, and says "
    "little about their own decisions. Ingest the game's market tables, to settle each trade."
)


@dataclass(frozen=True)
class WindowScore:
    window_id: str | None
    groups_kept: int
    groups_dropped: Counter[str]
    trajectories_dropped: Counter[str]
    unjudged: Counter[str]
    """Trajectories that the judge did not score, by reason."""
    rewards: dict[str, float]
    """The lowest, the highest, and their standard deviation."""
    single_ticks: bool


@dataclass(frozen=True)
class ScoreReport:
    windows: list[WindowScore]
    judge: "JudgeUsage | None"


async def score(store: Store, settings: ScoringSettings, *, ask_judge: bool = True) -> ScoreReport:
    """Give every trajectory in a closed window its group, reward and advantages."""
    async with _judge(store, settings, ask_judge) as judge:
        scorer = Scorer(settings, judge)
        await _notice_market_changes(store, settings)
        windows = [
            await _score_window(store, scorer, window) for window in await _due(store, scorer)
        ]
    if any(window.single_ticks for window in windows):
        logger.warning(SINGLE_TICK_WARNING)
    for reason, count in sum((window.unjudged for window in windows), Counter[str]()).items():
        logger.warning("%d trajectories are unjudged. %s", count, reason)
    return ScoreReport(windows, judge.usage if judge else None)


@asynccontextmanager
async def _judge(
    store: Store, settings: ScoringSettings, ask: bool
) -> AsyncIterator["Judge | None"]:
    if settings.judge.url is None or settings.judge.use_recorded:
        yield None
        return
    from babylon_rl.rewards.judge import Judge  # The openai package is slow to import.

    chosen = settings.judge if ask else settings.judge.model_copy(update={"tokens_per_run": 0})
    judge = Judge(store, chosen, settings.judge_api_key)
    async with aclosing(judge.client):
        yield judge


async def _notice_market_changes(store: Store, settings: ScoringSettings) -> None:
    """Mark for scoring whatever a new or corrected market row bears on."""
    horizon = timedelta(hours=settings.rewards.horizon_hours)
    async with store.write() as db:
        for hours in pages(list(await take_outdated_hours(db, horizon))):
            outdated = select(trajectories.c.key).where(trajectories.c.hour.in_(hours))
            await db.execute(update(scores).where(scores.c.key.in_(outdated)).values(rules=""))


async def _due(store: Store, scorer: Scorer) -> list[Window | None]:
    """Newest first, so that a judge's budget goes to what will be trained on. None has no time."""
    query = (
        select(trajectories.c.hour)
        .select_from(trajectories.outerjoin(scores))
        .where(scores.c.rules.is_distinct_from(scorer.rules) | (scores.c.recheck_at <= scorer.now))
        .where(trajectories.c.trainable | scores.c.key.is_not(None))
        .distinct()
    )
    async with store.read() as db:
        hours: Sequence[datetime | None] = (await db.scalars(query)).all()
    return await closed_windows(store, scorer.settings.windows, hours)


async def _score_window(store: Store, scorer: Scorer, window: Window | None) -> WindowScore:
    """A late trajectory regroups its window, so it has peers even if they are already trained."""
    hour = trajectories.c.hour
    window_id = window.id if window else None
    inside = (hour >= window.start) & (hour < window.end) if window else hour.is_(None)
    query = (
        select(trajectories).where(inside, trajectories.c.trainable).order_by(trajectories.c.key)
    )
    async with store.read() as db:
        summaries = (await db.execute(query)).all()
        groups = await scorer.form_groups(db, summaries, window)
    hour_of = {summary.key: summary.hour for summary in summaries}
    markets = [
        (hour_of[scored.key], *market)
        for group in groups
        for scored in group.members
        for market in scored.markets
    ]
    await asyncio.gather(*map(scorer.finish, groups))
    rows = [
        {"rules": scorer.rules, "window_id": window_id} | _row(group, scored, scorer.now)
        for group in groups
        for scored in group.members
    ]
    async with store.write() as db:
        await db.execute(
            delete(scores).where(scores.c.key.in_(select(trajectories.c.key).where(inside)))
        )
        if rows:
            await db.execute(insert(scores), rows)
        if window:
            await note_scored_markets(db, window, markets)
    return _summary(window_id, groups)


def _row(group: Group, scored: ScoredTrajectory, now: datetime) -> dict[str, Any]:
    deadlines = [settlement.waits_until for settlement in scored.settlements]
    recheck_at = now if scored.unjudged else min(filter(None, deadlines), default=None)
    return {
        "key": scored.key,
        "group_id": group.id,
        "basis": group.basis.value,
        "reward": scored.reward,
        "advantage": scored.advantage,
        "dropped": scored.dropped and scored.dropped.value,
        "decisions": dump_decisions(scored.decision_scores()),
        "opinions": scored.opinions | {"bonus": scored.bonus, "explanation": scored.explanation},
        "unjudged": scored.unjudged,
        "single_tick": group.basis is Basis.EPISODE and is_single_tick(scored.trajectory),
        "recheck_at": recheck_at,
        **{
            state.value: scored.count(state)
            for state in (TradeState.SETTLED, TradeState.WAITING, TradeState.UNSETTLED)
        },
    }


def _summary(window_id: str | None, groups: list[Group]) -> WindowScore:
    members = [scored for group in groups for scored in group.members]
    lost = [group for group in groups if all(scored.dropped for scored in group.members)]
    rewards = [scored.reward for scored in members if scored.reward is not None]
    episodes = [
        scored for group in groups if group.basis is Basis.EPISODE for scored in group.members
    ]
    return WindowScore(
        window_id,
        groups_kept=len(groups) - len(lost),
        groups_dropped=Counter(str(group.members[0].dropped) for group in lost),
        trajectories_dropped=Counter(str(scored.dropped) for scored in members if scored.dropped),
        unjudged=Counter(scored.unjudged for scored in members if scored.unjudged),
        rewards={"min": min(rewards), "max": max(rewards), "spread": pstdev(rewards)}
        if rewards
        else {},
        single_ticks=2 * sum(is_single_tick(one.trajectory) for one in episodes) > len(episodes),
    )


def is_single_tick(trajectory: Trajectory) -> bool:
    """No field says so, but a tick is one step, or a few in under two minutes."""
    start, end = trajectory.start_time, trajectory.end_time
    return len(trajectory.steps) == 1 or bool(start and end and end - start < timedelta(minutes=2))
