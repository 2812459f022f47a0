"""Scoring one window: who is grouped with whom, and each reward source in turn."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from sqlalchemy import Row
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.rewards.archetypes import load_archetypes
from babylon_rl.rewards.decisions import choices
from babylon_rl.rewards.groups import Dropped, Member, even_parts, split
from babylon_rl.rewards.hindsight import Hindsight, State, hindsight_for
from babylon_rl.rewards.plugins import Plugin
from babylon_rl.rewards.reward import Basis, Sheet, add_opinion, basis_of, total_up, work_out_parts
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.trajectories.catalogue import load_trajectories
from babylon_rl.trajectories.windows import Window

if TYPE_CHECKING:
    from babylon_rl.rewards.judge import Judge


@dataclass(frozen=True)
class Group:
    basis: Basis
    archetype: str
    sheets: list[Sheet]

    @property
    def id(self) -> str:
        return digest(*(sheet.key for sheet in self.sheets))


class Scorer:
    def __init__(self, settings: Settings, judge: "Judge | None") -> None:
        self.settings = settings
        self.judge = judge
        self.now = datetime.now(UTC)
        rewards = settings.rewards
        self.archetypes = load_archetypes(rewards.archetypes_file)
        self.quote = Plugin("rewards.quote_parser", rewards.quote_parser)
        self.function = Plugin("rewards.function", rewards.function) if rewards.function else None
        self.rules = digest(
            settings.windows.hours,
            settings.ingest.min_call_chars,
            rewards.model_dump_json(),
            settings.judge.model_dump_json(include={"model", "weight", "use_recorded", "seed"}),
            judge is None,
            self.archetypes,
            self.quote.version,
            self.function and self.function.version,
        )
        """Changes with anything that a score depends on."""

    async def form_groups(
        self, db: AsyncConnection, rows: Sequence[Row[*tuple[Any, ...]]], window: Window | None
    ) -> list[Group]:
        keys = [row.key for row in rows]
        rewards = self.settings.rewards
        loaded = await load_trajectories(db, keys)
        horizon = timedelta(hours=rewards.horizon_hours)
        hindsight: dict[str, Hindsight] = {}
        if window:
            hindsight = await hindsight_for(
                db, keys, window, lambda: Hindsight(horizon, self.quote, self.now)
            )
        alike = defaultdict[tuple[str | None, str, bool], dict[Member, Sheet]](dict)
        for row in rows:
            made = choices(loaded[row.key], self.settings.ingest.min_call_chars)
            archetype = row.archetype if row.archetype in self.archetypes else DEFAULT_ARCHETYPE
            sheet = Sheet(row.key, loaded[row.key], made, hindsight.get(row.key))
            peers = alike[row.scenario_id, archetype, row.key in hindsight]
            peers[Member(row.key, row.market, row.start_time)] = sheet

        groups = []
        for (_, archetype, _), peers in alike.items():
            basis = basis_of(list(peers.values()))
            for sheet in peers.values():
                work_out_parts(sheet, basis, self.archetypes[archetype], rewards)
            _hold_back_if_only_trades_wait(list(peers.values()))
            if left_out := [sheet for sheet in peers.values() if sheet.dropped]:
                groups.append(Group(basis, archetype, left_out))
            if ready := [member for member, sheet in peers.items() if not sheet.dropped]:
                groups += (
                    Group(basis, archetype, [peers[member] for member in part])
                    for part in split(ready, rewards.max_group_size)
                )
        return groups

    async def finish(self, group: Group) -> None:
        """Add the opinions, and total up."""
        archetype = self.archetypes[group.archetype]
        members = [sheet for sheet in group.sheets if not sheet.dropped]
        if self.function:
            scores = {sheet.key: self.function(sheet.trajectory) for sheet in members}
            add_opinion(members, "function", scores, self.settings.rewards.function_weight)
        if self.settings.judge.use_recorded:
            scores = {sheet.key: sheet.trajectory.ai_judge_reward for sheet in members}
            add_opinion(members, "judge", scores, self.settings.judge.weight)
        elif self.judge and len(members) > 1:
            await self._ask_judge(self.judge, members, archetype.rubric)
        total_up(group.sheets, group.basis, archetype)

    async def _ask_judge(self, judge: "Judge", members: list[Sheet], rubric: str) -> None:
        from babylon_rl.rewards.judge import MAX_COMPARED, UnjudgedError

        async def compare(sheets: list[Sheet]) -> None:
            try:
                marks = await judge.compare({one.key: one.trajectory for one in sheets}, rubric)
            except UnjudgedError as error:
                for sheet in sheets:
                    sheet.unjudged = str(error)
                return
            scores = {key: mark.score for key, mark in marks.items()}
            add_opinion(sheets, "judge", scores, self.settings.judge.weight)
            for sheet in sheets:
                sheet.explanation = marks[sheet.key].explanation

        await asyncio.gather(*map(compare, even_parts(members, MAX_COMPARED)))


def digest(*parts: object) -> str:
    return sha256(ascii(parts).encode()).hexdigest()[:16]


def _hold_back_if_only_trades_wait(peers: list[Sheet]) -> None:
    """Those who held would otherwise be trained on now, with no trade to be measured against."""
    any_waits = any(sheet.dropped is Dropped.WAITING for sheet in peers)
    if any_waits and not any(sheet.count(State.SETTLED) for sheet in peers if not sheet.dropped):
        for sheet in peers:
            sheet.dropped = sheet.dropped or Dropped.WAITING
