"""Groups: trajectories that faced the same conditions, each measured against the others."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import cycle
from typing import TypeVar

from babylon_rl.ingestion.values import EPOCH

T = TypeVar("T")


@dataclass(frozen=True)
class Member:
    key: str
    market: str | None
    start_time: datetime | None


def split(members: Sequence[Member], max_size: int) -> list[list[Member]]:
    """Split a crowd by market and then by time, into even groups that leave nobody alone."""
    ordered = sorted(members, key=_by_time)
    if len(ordered) <= max_size:
        return [ordered]
    by_market = defaultdict[str | None, list[Member]](list)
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
    size, parts = len(items), math.ceil(len(items) / max_size)
    return [items[size * part // parts : size * (part + 1) // parts] for part in range(parts)]


def _by_time(member: Member) -> tuple[datetime, str]:
    return member.start_time or EPOCH, member.key
