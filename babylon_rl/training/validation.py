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
_MOST_REPEATS = 3
"""A market is paid in at most this many times as many prompts as the median market."""


def split_by_market(
    lists: Sequence[ActionList], share: float
) -> tuple[list[ActionList], list[ActionList]]:
    """Split the prompts into those to train on and the newest, which are held out.

    A held-out prompt is paid only on markets that training never sees. The lists are oldest first.
    With too few such prompts to measure anything, none is held out.
    """
    cut = len(lists) - min(int(share * len(lists)), _MOST_PROMPTS)
    trained_markets = {market for listed in lists[:cut] for market in listed.markets}
    held_out = [listed for listed in lists[cut:] if listed.markets - trained_markets]
    if len(held_out) < _FEWEST_PROMPTS:
        return list(lists), []
    nothing_new = [listed for listed in lists[cut:] if listed.markets <= trained_markets]
    return [*lists[:cut], *nothing_new], [
        listed.without(trained_markets & listed.markets) for listed in held_out
    ]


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
