"""A trajectory as the decisions that it made: each a reply, and what the game did with it."""

from dataclasses import dataclass
from typing import Any

from babylon_rl.market.actions import Trade, parse_action, parse_reply, read_reply
from babylon_rl.trajectories.schema import Action, LLMCall, Trajectory
from babylon_rl.trajectories.validation import decision_calls

_TRADING_VERBS = ("trad", "buy", "sell", "open", "close")


@dataclass(frozen=True)
class Choice:
    place: tuple[int, int]
    """The step, and the call within it."""
    call: LLMCall
    verb: str
    trade: Trade | None
    result: dict[str, Any]
    executed: bool
    """False if the game refused it, or went on to ask again."""

    @property
    def is_trade(self) -> bool:
        """Even one whose market, side or amount cannot be read."""
        return self.verb.startswith(_TRADING_VERBS)


def choices(trajectory: Trajectory, min_chars: int) -> list[Choice]:
    deciding = set(map(id, decision_calls(trajectory, min_chars)))
    found = []
    for number, step in enumerate(trajectory.steps):
        calls = [(index, call) for index, call in enumerate(step.llm_calls) if id(call) in deciding]
        for index, call in calls:
            is_last = index == calls[-1][0]
            action = step.action if is_last and step.action else Action()
            found.append(_choice((number, index), call, action, is_last))
    return found


def _choice(place: tuple[int, int], call: LLMCall, action: Action, is_last: bool) -> Choice:
    """The game's record of the action comes first. The reply serves where that says too little."""
    result = action.result if isinstance(action.result, dict) else {}
    recorded = action.action_type and parse_action(action.action_type, result | action.parameters)
    decision = recorded or parse_reply(call.response)
    trade = decision.trade if decision else None
    reply = read_reply(call.response)
    verb = str(action.action_type or (reply.fields["action"] if reply else "")).lower()
    executed = is_last and action.success is not False
    return Choice(place, call, "trade" if trade else verb, trade, result, executed)
