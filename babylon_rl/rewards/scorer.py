"""Scoring one window: who is grouped with whom, and each reward source in turn."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from sqlalchemy import Row
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.envs.loading import ReplayLoader
from babylon_rl.game.decision import TradeState
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.windows import Window
from babylon_rl.rewards.archetypes import load_archetypes
from babylon_rl.rewards.basis import choose_basis
from babylon_rl.rewards.groups import Member, even_parts, split
from babylon_rl.rewards.reward import REWARD_VERSION
from babylon_rl.rewards.scored import (
    ScoredTrajectory,
    add_opinion,
    assign_advantages,
    score_trajectory,
)
from babylon_rl.rewards.settings import ScoringSettings
from babylon_rl.settings import DEFAULT_ARCHETYPE
from babylon_rl.settings.plugins import Plugin
from babylon_rl.store.scores import Basis, DropReason

if TYPE_CHECKING:
    from babylon_rl.rewards.judge import Judge


@dataclass(frozen=True)
class Group:
    basis: Basis
    archetype: str
    members: list[ScoredTrajectory]

    @property
    def id(self) -> str:
        return digest(*(scored.key for scored in self.members))


class Scorer:
    def __init__(self, settings: ScoringSettings, judge: "Judge | None" = None) -> None:
        self.settings = settings
        self.judge = judge
        self.loader = ReplayLoader(settings.rewards, settings.rules, settings.ingest)
        self.now = self.loader.options.now
        rewards = settings.rewards
        self.archetypes = load_archetypes(rewards.archetypes_file)
        self.function = Plugin("rewards.function", rewards.function) if rewards.function else None
        inputs = digest(
            settings.rules.model_dump_json(),
            settings.windows.hours,
            settings.ingest.min_call_chars,
            rewards.model_dump_json(),
            settings.judge.model_dump_json(
                include={"model", "weight", "use_recorded", "seed", "reasoning_effort"}
            ),
            settings.judge.url is None or settings.judge.use_recorded,
            self.archetypes,
            self.loader.quote_parser and self.loader.quote_parser.version,
            self.function and self.function.version,
        )
        self.rules = f"v{REWARD_VERSION}-{inputs}"
        """Changes with anything that a score depends on."""

    async def form_groups(
        self, db: AsyncConnection, rows: Sequence[Row[*tuple[Any, ...]]], window: Window | None
    ) -> list[Group]:
        rewards = self.settings.rewards
        loaded = await load_trajectories(db, [row.key for row in rows])
        envs = await self.loader.load(db, loaded, window)
        alike = defaultdict[tuple[str | None, str, bool], list[Member]](list)
        for row in rows:
            archetype = row.archetype if row.archetype in self.archetypes else DEFAULT_ARCHETYPE
            has_history = any(env.history.source for env in envs[row.key])
            member = Member(row.key, row.market, row.start_time)
            alike[row.scenario_id, archetype, has_history].append(member)
        groups = []
        for (_, archetype, _), members in alike.items():
            keys = [member.key for member in members]
            basis = choose_basis(
                [loaded[key] for key in keys], [env for key in keys for env in envs[key]]
            )
            peers = {
                member: score_trajectory(
                    key, loaded[key], envs[key], basis, self.archetypes[archetype], rewards
                )
                for key, member in zip(keys, members, strict=True)
            }
            _hold_back_if_only_trades_wait(list(peers.values()))
            if left_out := [scored for scored in peers.values() if scored.dropped]:
                groups.append(Group(basis, archetype, left_out))
            if ready := [member for member, scored in peers.items() if not scored.dropped]:
                groups += (
                    Group(basis, archetype, [peers[member] for member in part])
                    for part in split(ready, rewards.max_group_size)
                )
        return groups

    async def finish(self, group: Group) -> None:
        """Add the opinions, and then the advantages."""
        archetype = self.archetypes[group.archetype]
        members = [scored for scored in group.members if not scored.dropped]
        if self.function:
            scores = {scored.key: self.function(scored.trajectory) for scored in members}
            add_opinion(members, "function", scores, self.settings.rewards.function_weight)
        if self.settings.judge.use_recorded:
            scores = {scored.key: scored.trajectory.ai_judge_reward for scored in members}
            add_opinion(members, "judge", scores, self.settings.judge.weight)
        elif self.judge and len(members) > 1:
            await self._ask_judge(self.judge, members, archetype.rubric)
        assign_advantages(group.members)

    async def _ask_judge(
        self, judge: "Judge", members: list[ScoredTrajectory], rubric: str
    ) -> None:
        from babylon_rl.rewards.judge import MAX_COMPARED
        from babylon_rl.rewards.judge_client import JudgeError

        async def compare(compared: list[ScoredTrajectory]) -> None:
            try:
                marks = await judge.compare({one.key: one.trajectory for one in compared}, rubric)
            except JudgeError as error:
                for scored in compared:
                    scored.unjudged = str(error)
                return
            scores = {key: mark.score for key, mark in marks.items()}
            add_opinion(compared, "judge", scores, self.settings.judge.weight)
            for scored in compared:
                scored.explanation = marks[scored.key].explanation

        await asyncio.gather(*map(compare, even_parts(members, MAX_COMPARED)))


def digest(*parts: object) -> str:
    return sha256(ascii(parts).encode()).hexdigest()[:16]


def _hold_back_if_only_trades_wait(peers: list[ScoredTrajectory]) -> None:
    """Those who held would otherwise be trained on now, with no trade to be measured against."""
    any_waits = any(scored.dropped is DropReason.WAITING for scored in peers)
    if any_waits and not any(
        scored.count(TradeState.SETTLED) for scored in peers if not scored.dropped
    ):
        for scored in peers:
            scored.dropped = scored.dropped or DropReason.WAITING
