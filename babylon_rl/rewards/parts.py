"""The parts of a reward beside P&L, each from 0 to 1.

They are coarse on purpose. Most replies should tie on them, or the model would learn wording.
"""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal

from babylon_rl.market.actions import read_reply
from babylon_rl.rewards.decisions import Choice

Habit = Literal[
    "trades",
    "predictions",
    "perps",
    "boldness",
    "restraint",
    "posts",
    "engages",
    "messages",
    "succeeds",
]
_BOLD_STAKE = 0.25
"""Of the bankroll. Staking this much is fully bold, and staking more is no longer restrained."""
_TERMS = re.compile(r"[^\W\d]{4,}|\d{2,}")


def format_score(choice: Choice) -> float:
    """The game wants a bare JSON object with an `action`. A fence or `<think>` costs half."""
    reply = read_reply(choice.call.response)
    return 0.0 if reply is None else 1.0 if reply.bare else 0.5


def reasoning_score(choice: Choice) -> float | None:
    """Half for giving a reason, and half if it names something in the prompt. Length earns nothing.

    None for doing nothing without a word, which is how the game's agents usually pass.
    """
    reply = read_reply(choice.call.response)
    thought = (reply.thought if reply else "") or choice.call.reasoning
    if not thought.strip():
        return None if reply and choice.verb in ("", "hold", "wait", "finish") else 0.0
    terms = set(_TERMS.findall(thought.lower()))
    return 0.5 if terms.isdisjoint(_TERMS.findall(choice.call.user_prompt.lower())) else 1.0


def behaviour_score(
    made: Sequence[Choice], bankroll: float, wanted: Mapping[Habit, float]
) -> float:
    shown = [_habits(choice, bankroll) for choice in made]
    return fmean([fmean(one[habit] for one in shown) for habit in wanted], list(wanted.values()))


def stake_share(choice: Choice, bankroll: float) -> float:
    return (choice.trade.stake or 0) / bankroll if choice.trade else 0


def _habits(choice: Choice, bankroll: float) -> dict[Habit, float]:
    stake = stake_share(choice, bankroll)
    side = choice.trade and choice.trade.side
    return {
        "trades": choice.is_trade,
        "predictions": bool(side and side.is_prediction),
        "perps": bool(side and not side.is_prediction),
        "boldness": min(stake / _BOLD_STAKE, 1),
        "restraint": stake <= _BOLD_STAKE,
        "posts": choice.verb in ("post", "create_post", "repost"),
        "engages": choice.verb in ("comment", "create_comment", "respond", "like", "follow"),
        "messages": choice.verb in ("dm", "group_message"),
        "succeeds": choice.executed,
    }
