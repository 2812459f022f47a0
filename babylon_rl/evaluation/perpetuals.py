"""Which perpetuals move together, and so are one cluster."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import combinations, pairwise
from statistics import StatisticsError, correlation

_FEWEST_MOVES = 48
"""With fewer moves in common, two perpetuals are assumed to move together."""
_NEWEST_MOVES = 500
_STANDARD_ERRORS = 2.5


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
