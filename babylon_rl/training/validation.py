"""Weighing and holding out by market.

One market appears in many prompts, with one result. A model could learn that result by heart, so
neither the loss nor the measure of progress may treat those prompts as separate evidence.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from babylon_rl.training.action_lists import ActionList

_MOST_PROMPTS = 128
_FEWEST_PROMPTS = 16
_FEWEST_MARKETS = 12
_FEWEST_MARKETS_IN_ALL = 3 * _FEWEST_MARKETS
_MOST_REPEATS = 3
"""A market is paid in at most this many times as many prompts as the median market."""


def split_by_market(
    lists: Sequence[ActionList], share: float
) -> tuple[list[ActionList], list[ActionList]]:
    """Split the prompts into those to train on, and those that are held out on the newest markets.

    No market is paid on both sides. The lists are oldest first. With too few prompts or markets to
    measure anything, none is held out.
    """
    wanted = min(int(share * len(lists)), _MOST_PROMPTS)
    unseen = _newest_markets(lists, len(lists) - wanted)
    showing = [number for number, listed in enumerate(lists) if listed.markets & unseen]
    count = min(wanted, len(showing))
    if count < _FEWEST_PROMPTS:
        return list(lists), []
    chosen = {showing[place * len(showing) // count] for place in range(count)}
    trained, held_out = [], []
    for number, listed in enumerate(lists):
        if number in chosen:
            held_out.append(listed.without(listed.markets - unseen))
        else:
            trained.append(listed.without(unseen))
    return trained, held_out


def _newest_markets(lists: Sequence[ActionList], start: int) -> set[str]:
    """Return the markets that first appear from this prompt on, or earlier if those are too few.

    A busy game's last hundred prompts show one or two new markets, whose luck would end training.
    """
    first_shown: dict[str, int] = {}
    for number, listed in enumerate(lists):
        for market in listed.markets:
            first_shown.setdefault(market, number)
    if len(first_shown) < _FEWEST_MARKETS_IN_ALL:
        return set()
    start = min(start, sorted(first_shown.values())[-_FEWEST_MARKETS])
    return {market for market, number in first_shown.items() if number >= start} if start else set()


def limit_repeats(lists: Sequence[ActionList], seed: int) -> list[ActionList]:
    """Hide a common market's result in all but a random few of its prompts."""
    shown_in = defaultdict[str, list[int]](list)
    for number, listed in enumerate(lists):
        for market in sorted(listed.markets):
            shown_in[market].append(number)
    most = int(_MOST_REPEATS * median([len(numbers) for numbers in shown_in.values()] or [1]))
    rng, hidden = random.Random(seed), defaultdict[int, list[str]](list)
    for market, numbers in shown_in.items():
        for number in rng.sample(numbers, max(len(numbers) - most, 0)):
            hidden[number].append(market)
    return [listed.without(hidden[number]) for number, listed in enumerate(lists)]
