"""The parts of a decision's reward. All but P&L are from 0 to 1.

Those are coarse on purpose. Most replies should tie on them, or the model would learn wording.
"""

import re
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Literal

from babylon_rl.game.decision import Decision
from babylon_rl.rewards.valuation import value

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


def pnl_score(
    decision: Decision, scale: float, risk_aversion: float, held_profit: float = 0.0
) -> float | None:
    """Score the value of the profit, or return None while it is unknown.

    `held_profit` is what the agent made in the same market anyway, which the profit adds to.
    """
    if decision.profit is None:
        return None
    before = held_profit / decision.bankroll
    after = before + decision.profit / decision.bankroll
    return scale * (value(after, risk_aversion) - value(before, risk_aversion))


def format_score(decision: Decision) -> float:
    """Score 0 unless the game carried the reply out, and half if there is more than the JSON."""
    if decision.refusal or decision.intent is None:
        return 0.0
    return 1.0 if decision.intent.bare else 0.5


def reasoning_score(decision: Decision) -> float | None:
    """Score half for giving a reason, and half if it names something in the prompt.

    Length earns nothing. Ending a tick without a word is how the game's agents usually pass, so
    that has no score.
    """
    intent = decision.intent
    if intent is None:
        return 0.0
    if not intent.thought.strip():
        return None if intent.action.ends_tick else 0.0
    named = set(_terms(intent.thought))
    return 0.5 if named.isdisjoint(_terms(decision.prompt.user)) else 1.0


def behaviour_score(decision: Decision, wanted: Mapping[Habit, float]) -> float:
    """Score how far it shows the wanted habits. A reply that is not carried out shows none."""
    if decision.refusal or decision.intent is None:
        return 0.0
    side = decision.trade and decision.trade.side
    shown: dict[str | None, float] = {
        "trades": bool(side),
        "predictions": bool(side and side.is_prediction),
        "perps": bool(side and not side.is_prediction),
        "boldness": min(decision.stake_share / _BOLD_STAKE, 1),
        "restraint": decision.stake_share <= _BOLD_STAKE,
        "succeeds": 1,
        decision.intent.action.habit: 1,
    }
    return fmean([shown.get(habit, 0) for habit in wanted], list(wanted.values()))


def _terms(text: str) -> Iterator[str]:
    """Yield terms one by one, so that a long prompt is read only as far as the first shared one."""
    return (term[0] for term in _TERMS.finditer(text.lower()))
