"""Choosing a batch's groups from the training pool, and reading little more than is chosen."""

from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from pydantic import BaseModel
from sqlalchemy import func, select

from babylon_rl.store.database import Connection, pages
from babylon_rl.store.hour_totals import SCORED, current_totals
from babylon_rl.store.tables import scores
from babylon_rl.store.training_pool import (
    Novelty,
    PastBatches,
    Signal,
    TrainingPool,
    has_signal,
    in_pool,
)

_WINDOWS_SAMPLED_TOGETHER = 24
_FIRST_PAGE = 16
_LARGEST_PAGE = 1000
"""A window's groups are read in pages that double in size, since most windows give only a few."""


class PoolGroup(BaseModel):
    """A group of trajectories that a batch could take."""

    keys: list[str]
    decisions: int
    is_new: bool
    """Whether it holds a trajectory that none of the archetype's versions was trained on."""


@dataclass(frozen=True)
class PoolSampler:
    """Lists a pool's groups that have a signal, leaving out the trajectories that are inherited."""

    db: Connection
    pool: TrainingPool
    signal: Signal
    past: PastBatches

    async def sample(self, trajectories: int, new_groups: int) -> tuple[list[PoolGroup], bool]:
        """Return the first groups to take, and whether every new group is among them.

        It stops once it has more than this many trajectories and at least this many new groups.
        New groups come first. The newest 24 windows give one group each in turn, and so on
        backwards. A group's id is a digest, so within a window the order is random across markets
        and agents, and the same every time.
        """
        groups: list[PoolGroup] = []
        for novelty, windows in (await self._windows()).items():
            is_new = novelty is Novelty.NEW
            async for group in self._in_turn(windows, is_new):
                if trajectories < 0 and (len(groups) >= new_groups or not is_new):
                    return groups, not is_new
                groups.append(group)
                trajectories -= len(group.keys)
        return groups, True

    async def _windows(self) -> dict[Novelty, list[str | None]]:
        """Return the windows with new trajectories and those with tried ones, newest first."""
        totals = (await current_totals(self.db)).c
        query = select(totals.window_id, totals.batches).distinct()
        query = query.where(*in_pool(totals, self.pool), has_signal(totals, self.signal))
        found: dict[Novelty, set[str | None]] = {novelty: set() for novelty in Novelty}
        for window_id, batches in await self.db.execute(query):
            found[self.past.novelty_of(batches)].add(window_id)
        return {
            novelty: sorted(found[novelty], key=lambda window_id: window_id or "", reverse=True)
            for novelty in (Novelty.NEW, Novelty.TRIED)
        }

    async def _in_turn(
        self, windows: Sequence[str | None], is_new: bool
    ) -> AsyncIterator[PoolGroup]:
        for together in pages(windows, _WINDOWS_SAMPLED_TOGETHER):
            waiting = deque(self._groups_of(window_id, is_new) for window_id in together)
            while waiting:
                window = waiting.popleft()
                if group := await anext(window, None):
                    yield group
                    waiting.append(window)

    async def _groups_of(self, window_id: str | None, is_new: bool) -> AsyncIterator[PoolGroup]:
        ids = select(scores.c.group_id).distinct().where(scores.c.window_id == window_id)
        ids = ids.order_by(scores.c.group_id)
        last, size = "", _FIRST_PAGE
        while True:
            page = (await self.db.scalars(ids.where(scores.c.group_id > last).limit(size))).all()
            for group in await self._read_groups(page):
                if group.is_new == is_new:
                    yield group
            if len(page) < size:
                return
            last, size = page[-1], min(2 * size, _LARGEST_PAGE)

    async def _read_groups(self, group_ids: Sequence[str]) -> list[PoolGroup]:
        scored = SCORED.c
        query = (
            select(
                (scored.key if self.signal is Signal.REPLY else scored.group_id).label("group"),
                func.json_array_length(scored.decisions).label("decisions"),
                *scored["key", "batches"],
            )
            .where(scored.group_id.in_(group_ids))
            .where(*in_pool(scored, self.pool), has_signal(scored, self.signal))
            .order_by("group", scored.key)
        )
        novelty_of = self.past.novelty_of
        rows = await self.db.execute(query)
        available = (row for row in rows if novelty_of(row.batches) is not Novelty.INHERITED)
        groups = []
        for _, grouped in groupby(available, lambda row: row.group):
            members = list(grouped)
            groups.append(
                PoolGroup(
                    keys=[member.key for member in members],
                    decisions=sum(member.decisions for member in members),
                    is_new=any(novelty_of(member.batches) is Novelty.NEW for member in members),
                )
            )
        return groups
