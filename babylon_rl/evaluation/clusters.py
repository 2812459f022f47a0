"""Which markets share their luck, and when and in what order their results may be counted.

The test needs each cluster's result to be news: nothing counted before it may tell how it ends.
So markets that may hang on one event are counted together, and neither a cluster's members nor
its turn depend on a result.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import combinations, pairwise
from statistics import StatisticsError, correlation

from babylon_rl.game.board import names_in

Cluster = tuple[str, ...]
"""The names of markets that share their luck, or the name of one episode."""

_SAME_MOMENT = timedelta(minutes=1)

_FEWEST_MOVES = 48
"""With fewer moves in common, two perpetuals are assumed to move together."""
_NEWEST_MOVES = 500
_STANDARD_ERRORS = 2.5


@dataclass(frozen=True, eq=False)
class Market:
    """A traded prediction market, or an hour of the perpetuals that move together."""

    name: str
    first_traded: datetime
    ends_at: datetime | None
    """Its end as it was scheduled, whenever it really resolved."""
    waits_until: datetime
    """After this time it takes no more trades, and its result is known or is given up on."""
    resolved_at: datetime | None
    """None while it has no result."""
    question: str | None = None
    """None for perpetuals, which their prices have grouped already."""
    event: str | None = None
    """What its venue says that it hangs on."""

    @property
    def turn(self) -> datetime:
        """Its place in the order. The time of its result would put the early YESes first."""
        return self.ends_at or self.first_traded

    @property
    def end(self) -> datetime:
        """When it ends, as nearly as the logs show."""
        return self.ends_at or self.waits_until

    @cached_property
    def subjects(self) -> set[str]:
        """The names in its question."""
        return set(names_in(self.question or ""))

    def may_share_event(self, other: "Market") -> bool:
        """Tell whether two open markets name one event, end at one moment, or share a name."""
        if self.event and self.event == other.event:
            return True
        if self.question is None or other.question is None:
            return False
        return abs(self.end - other.end) <= _SAME_MOMENT or bool(self.subjects & other.subjects)


class Clusters:
    """Gathers traded markets into clusters, and gives each out when its turn has come.

    When a market ends, it makes a cluster with every open market that a chain of shared events
    links to it. One that is first traded later was traded with that result known, and starts anew.
    """

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._open: list[Market] = []
        self._formed: list[list[Market]] = []
        self._newest_result: datetime | None = None

    def add(self, market: Market) -> None:
        """Note a trade in a market. Trades must come in the order of time."""
        if market.name not in self._seen:
            self._seen.add(market.name)
            self._open.append(market)
        if market.resolved_at:
            self._newest_result = max(self._newest_result or market.resolved_at, market.resolved_at)

    def take(self, reached: datetime | None) -> list[Cluster]:
        """Return the clusters whose turn has come, given every trade before `reached`, or all.

        Time is read from the results as well, since the market tables may lag the logs.
        """
        if self._newest_result is None:
            return []
        now = min(reached or self._newest_result, self._newest_result)
        self._open.sort(key=lambda market: (market.end, market.name))
        while self._open and self._open[0].end <= now:
            self._formed.append(self._gather(self._open.pop(0)))
        waiting = (market for group in (self._open, *self._formed) for market in group)
        held_from = min(
            (market.turn for market in waiting if market.waits_until > now), default=None
        )
        self._formed.sort(key=_turn)
        clusters = []
        while self._formed and (held_from is None or _turn(self._formed[0]) < held_from):
            resolved = [market.name for market in self._formed.pop(0) if market.resolved_at]
            clusters += [tuple(resolved)] if resolved else []
        return clusters

    def _gather(self, first: Market) -> list[Market]:
        members = [first]
        others = [market for market in self._open if market.first_traded <= first.end]
        for member in members:
            for market in [market for market in others if member.may_share_event(market)]:
                members.append(market)
                others.remove(market)
                self._open.remove(market)
        return members


def _turn(members: Sequence[Market]) -> datetime:
    return max(market.turn for market in members)


class PriceMoves:
    """Remembers how prices have moved, to group the perpetuals of a later hour by it."""

    def __init__(self) -> None:
        self._moves = defaultdict[str, dict[int, float]](dict)
        """By ticker, and then by minute, the logarithm of the price's change."""

    def add(self, prices: Mapping[str, Sequence[tuple[datetime, float]]], until: datetime) -> None:
        """Note each ticker's moves up to a time. Later ones are the results still to be judged."""
        for ticker, series in prices.items():
            for (_, before), (time, after) in pairwise(series):
                if time <= until and before > 0 and after > 0:
                    self._moves[ticker][int(time.timestamp() // 60)] = math.log(after / before)

    def groups(self, tickers: Sequence[str]) -> dict[str, str]:
        """Return, for each ticker, the first in the alphabet of those that it moves with."""
        leaders = {ticker: ticker for ticker in tickers}
        for first, second in combinations(sorted(leaders), 2):
            kept, merged = sorted((leaders[first], leaders[second]))
            if kept != merged and self._move_together(first, second):
                for ticker, leader in leaders.items():
                    leaders[ticker] = kept if leader == merged else leader
        return leaders

    def _move_together(self, first: str, second: str) -> bool:
        ours, theirs = self._moves[first], self._moves[second]
        minutes = sorted(ours.keys() & theirs.keys())[-_NEWEST_MOVES:]
        if len(minutes) < _FEWEST_MOVES:
            return True
        try:
            strength = correlation([ours[at] for at in minutes], [theirs[at] for at in minutes])
        except StatisticsError:  # One of the prices never changed.
            return False
        return abs(strength) > _STANDARD_ERRORS / math.sqrt(len(minutes))
