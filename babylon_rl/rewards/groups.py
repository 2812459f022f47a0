"""Groups: trajectories that faced the same conditions, each measured against the others."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from statistics import fmean

from babylon_rl.trajectories.values import EPOCH

_TIE = 1e-9
"""Rewards closer than this, relative to their size, differ only by rounding."""


class Dropped(StrEnum):
    NO_REWARD = "no_reward"
    ALONE = "alone"
    TIED = "tied"


@dataclass(frozen=True)
class Member:
    key: str
    market: str | None
    start_time: datetime | None


def split(members: Sequence[Member], max_size: int) -> list[list[Member]]:
    """Split a crowd by market and then by time, into even groups that leave nobody alone."""
    ordered = sorted(members, key=lambda member: (member.start_time or EPOCH, member.key))
    if len(ordered) <= max_size:
        return [ordered]
    by_market = defaultdict[str | None, list[Member]](list)
    for member in ordered:
        by_market[member.market].append(member)
    crowds = [crowd for market, crowd in by_market.items() if market and len(crowd) > 1]
    rest = [one for one in ordered if not one.market or len(by_market[one.market]) == 1]
    if len(rest) == 1:
        crowds[0] += rest
    elif rest:
        crowds.append(rest)
    return [part for crowd in crowds for part in _even_parts(crowd, max_size)]


def centre(rewards: Mapping[str, float]) -> dict[str, float] | Dropped:
    """Each reward less the group's mean, or why the group has nothing to teach."""
    if len(rewards) < 2:
        return Dropped.ALONE
    if math.isclose(min(rewards.values()), max(rewards.values()), rel_tol=_TIE, abs_tol=_TIE):
        return Dropped.TIED
    mean = fmean(rewards.values())
    return {key: reward - mean for key, reward in rewards.items()}


def batch_scale(advantages: Sequence[float]) -> float:
    """One divisor for a whole batch. A group's own spread would turn luck into confidence."""
    return math.sqrt(fmean(advantage**2 for advantage in advantages)) or 1.0


def _even_parts(members: list[Member], max_size: int) -> list[list[Member]]:
    size, parts = len(members), math.ceil(len(members) / max_size)
    return [members[size * part // parts : size * (part + 1) // parts] for part in range(parts)]
