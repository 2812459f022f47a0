"""Replay as evidence: recorded prompts that no model trained on, paid by what the markets did."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import groupby

from sqlalchemy import func, or_, select
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.envs.loading import ReplayLoader
from babylon_rl.envs.replay import ReplayEnv, same_markets
from babylon_rl.evaluation.causes import TRAINED_ON, UNREADABLE_PROMPT
from babylon_rl.evaluation.episodes import EvalSet
from babylon_rl.evaluation.runner import Case, StepResult
from babylon_rl.game.actions import Side
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.replies import write_reply
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.windows import Window
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.settings.plugins import Plugin
from babylon_rl.store.database import Store, pages
from babylon_rl.store.tables import batch_members, scores, trajectories
from babylon_rl.store.versions import ancestry

_LOADED_AT_ONCE = 50
_MOST_SKIPPED = 20
"""For each decision wanted from an hour. It bounds the search through an hour that has none."""


@dataclass
class ReplayEpisode:
    """One recorded decision. Its cluster is the market that the player chooses."""

    key: str
    env: ReplayEnv
    archetype: str
    trained_on: frozenset[str]
    oracle: Plugin | None = None
    done: bool = False

    def prompt(self) -> Prompt:
        return self.env.prompt

    def yardstick(self, name: str) -> Reply:
        """`scripted` is the recorded reply, and `random` takes either side of its market."""
        call = self.env.call
        if name == "scripted":
            return call.reply
        if name == "oracle" and self.oracle:
            return Reply(self.oracle.text(call.prompt.user))
        if name == "nothing" or (trade := call.trade) is None:
            return Reply(write_reply(None, ""))
        bets, perps = (Side.BUY_YES, Side.BUY_NO), (Side.OPEN_LONG, Side.OPEN_SHORT)
        rng = random.Random(f"{self.key}{call.place}")
        side = rng.choice(bets if trade.side.is_prediction else perps)
        stake = trade.stake or call.rules.default_stake
        return Reply(write_reply(replace(trade, side=side, stake=stake), ""))

    def step(self, reply: Reply) -> StepResult:
        self.done = True
        decision = self.env.pay(reply)
        settlement = decision.settlement
        left_out: str | None = settlement.unknown
        if settlement.cluster and settlement.cluster.partition("/")[2] in self.trained_on:
            left_out = TRAINED_ON
        if left_out or not settlement.cluster:
            idle = replace(decision, trade=None)
            return StepResult(
                f"{self.env.call.hour}", "replay", self.archetype, idle, left_out=left_out
            )
        return StepResult(
            settlement.cluster, "replay", self.archetype, decision, decision.profit or 0
        )


async def replay_evidence(
    store: Store, settings: Settings, versions: Sequence[str], archetype: str = DEFAULT_ARCHETYPE
) -> EvalSet:
    """Take evaluation rows, and scored windows after the last that any of `versions` trained on."""
    most = settings.benchmark.replay_decisions
    loader, function = (
        ReplayLoader(settings.rewards, settings.rules, settings.ingest),
        settings.benchmark.oracle,
    )
    oracle = Plugin("benchmark.oracle", function) if function else None
    cases, available, skipped = list[Case](), set[str](), Counter[str]()
    async with store.read() as db:
        batches = [batch for version in versions for batch in await ancestry(db, version)]
        trained_on, last_hour = await _trained_on(db, batches)
        hours = (await _unseen_hours(db, last_hour, archetype))[:most]
        for number, (hour, archetypes) in enumerate(hours):
            # Markets are what counts, so the decisions are spread over all the hours.
            wanted = (most - len(cases)) // (len(hours) - number)
            taken = looked_at = 0
            for keys in pages(list(archetypes), _LOADED_AT_ONCE):
                if taken == wanted or looked_at > _MOST_SKIPPED * wanted:
                    break
                loaded = await load_trajectories(db, keys)
                for key, envs in (await loader.load(db, loaded, Window.containing(hour))).items():
                    for env in envs:
                        if taken == wanted:
                            break
                        looked_at += 1
                        case = partial(ReplayEpisode, key, env, archetypes[key], trained_on, oracle)
                        move = case().step(env.call.reply)
                        if cause := _why_unusable(env, move):
                            skipped[cause] += 1
                            continue
                        taken += 1
                        cases.append(case)
                        available |= {move.cluster} if move.decision.trade else set()
    baselines = ("nothing", "random", "scripted", *(["oracle"] if oracle else []))
    return EvalSet("replay", cases, baselines, available=len(available), skipped=skipped)


def _why_unusable(env: ReplayEnv, recorded: StepResult) -> str | None:
    if not env.has_quotes:
        return UNREADABLE_PROMPT
    return recorded.left_out if env.history.source else "no_outcome"


async def _unseen_hours(
    db: AsyncConnection, last_trained: datetime | None, archetype: str
) -> list[tuple[datetime, dict[str, str]]]:
    """List the hours, newest first, each with its trajectories' archetypes by key."""
    hour = trajectories.c.hour
    is_later = hour > last_trained if last_trained else hour.is_not(None)
    query = (
        select(*trajectories.c["key", "hour", "archetype"])
        .outerjoin_from(trajectories, scores)
        .where(or_(trajectories.c.is_evaluation, is_later & scores.c.key.is_not(None)))
        .where(hour.is_not(None))
        .order_by(hour.desc(), trajectories.c.key)
    )
    if archetype != DEFAULT_ARCHETYPE:
        query = query.where(trajectories.c.archetype == archetype)
    return [
        (when, {row.key: row.archetype for row in rows})
        for when, rows in groupby(await db.execute(query), lambda row: row.hour)
    ]


async def _trained_on(
    db: AsyncConnection, batches: list[int]
) -> tuple[frozenset[str], datetime | None]:
    """Return the markets whose results these batches showed, and their last hour."""
    in_batches = batch_members.c.batch_id.in_(batches)
    rows = await db.scalars(select(batch_members.c.decisions).where(in_batches))
    clusters = {
        cluster
        for made in rows
        for decision in made
        for cluster in (decision["market"], *decision.get("listed_markets", ()))
        if cluster
    }
    markets = frozenset(name for cluster in clusters for name in same_markets(cluster))
    last = select(func.max(trajectories.c.hour)).join_from(batch_members, trajectories)
    return markets, await db.scalar(last.where(in_batches))
