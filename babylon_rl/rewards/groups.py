"""Groups: trajectories that faced the same conditions, each measured against the others.

Who is in a group does not depend on any market's result, so a new result changes only the groups
that traded that market.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import cycle
from typing import TypeVar

from babylon_rl.ingestion.values import EPOCH
from babylon_rl.store.score_queue import GroupMember
from babylon_rl.store.scores import Basis

T = TypeVar("T")

PAGE_SIZE = 200
"""The most trajectories that are held in memory at once, unless one group is larger."""


@dataclass(frozen=True)
class Peers:
    """Groups of one window, scenario and archetype, which share a basis."""

    archetype: str
    groups: list[list[str]]
    """The keys of each group's trajectories."""
    basis: Basis | None = None
    """None until it has been chosen."""

    @property
    def keys(self) -> list[str]:
        """The keys of all their trajectories."""
        return [key for group in self.groups for key in group]


def split(members: Sequence[GroupMember], max_size: int) -> list[list[GroupMember]]:
    """Split trajectories into groups of at most `max_size`, by market and then by time.

    One that is alone in its market joins others, so that it has peers to be compared with.
    """
    ordered = sorted(members, key=_by_time)
    if len(ordered) <= max_size:
        return [ordered]
    by_market = defaultdict[str | None, list[GroupMember]](list)
    for member in ordered:
        by_market[member.market].append(member)
    idle = by_market.pop(None, [])
    crowds = [crowd for crowd in by_market.values() if len(crowd) > 1]
    strays = [crowd[0] for crowd in by_market.values() if len(crowd) == 1]
    if len(strays) > 1 or not crowds:
        crowds.append(strays)
    else:
        crowds[0] += strays
    # Those who did not trade are dealt among those who did, so that waiting is compared too.
    for member, crowd in zip(idle, cycle(crowds)):
        crowd.append(member)
    return [part for crowd in crowds for part in even_parts(sorted(crowd, key=_by_time), max_size)]


def even_parts(items: list[T], max_size: int) -> list[list[T]]:
    """Cut a list into the fewest parts of at most this size, as even in length as can be."""
    size = len(items)
    parts = math.ceil(size / max_size)
    return [items[size * part // parts : size * (part + 1) // parts] for part in range(parts)]


def paged(all_peers: Sequence[Peers]) -> list[list[Peers]]:
    """Pack peers into pages of at most `PAGE_SIZE` trajectories, splitting none of them."""
    pages: list[list[Peers]] = []
    room = 0
    for peers in all_peers:
        size = len(peers.keys)
        if size > room:
            pages.append([])
            room = PAGE_SIZE
        pages[-1].append(peers)
        room -= size
    return pages


def _by_time(member: GroupMember) -> tuple[datetime, str]:
    return member.start_time or EPOCH, member.key
