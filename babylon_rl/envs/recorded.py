"""Reading a trajectory's decisions: each prompt and reply, and what the game did about it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from babylon_rl.game.actions import OPENING_SIDES, Trade, positive
from babylon_rl.game.board import Board, Holding
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.decision import Decision
from babylon_rl.game.orders import Made, Refusal, as_made, carry_out
from babylon_rl.game.replies import Intent, Order, read_older, read_reply, with_older_replies
from babylon_rl.game.sections import Kind, split_sections
from babylon_rl.game.venues import Game, as_filled, board_of, decide, intent_of, venue_of
from babylon_rl.ingestion.neutral import prompt_of, stated_in
from babylon_rl.ingestion.schema import Action, LLMCall, Step, Trajectory
from babylon_rl.ingestion.validation import decision_calls
from babylon_rl.settings import GameRules

_RESULT_SIDES = {
    "yes": "buy_yes",
    "no": "buy_no",
    "sold_yes": "sell_yes",
    "sold_no": "sell_no",
    "closed_long": "close_position",
    "closed_short": "close_position",
}


@dataclass(frozen=True)
class RecordedCall:
    """An LLM call that chose an action."""

    place: tuple[int, int]
    """The index of its step in the trajectory, and its own index among the step's calls."""
    agent: str
    time: datetime | None
    hour: datetime | None
    """The start of its trajectory's window, or None if the log has no time."""
    prompt: Prompt
    reply: Reply
    board: Board
    rules: GameRules
    """The rules of the game or venue in which the call was made."""
    intent: Intent | None
    carried_out: bool | None
    """Whether the game did as the reply asked. None where the log does not say."""
    trade: Trade | None
    """The trade that the game says it made."""
    result: Mapping[str, Any]
    is_live_format: bool = False
    """Whether it asks for the live game's or a venue's reply format, and not an older one."""
    more: tuple[Trade, ...] = ()
    """The trades that were made after the first."""

    @property
    def trades(self) -> tuple[Trade, ...]:
        return (self.trade, *self.more) if self.trade else ()

    def asking_for(self, trade: Trade | None, thought: str | None = None) -> Reply:
        """Return the reply that would have asked for a trade here, or waited."""
        return Reply(venue_of(self.board).write_reply(trade, self.board, thought))

    @property
    def shares(self) -> float | None:
        """How many shares the game says that the trade bought or sold, if it says."""
        return positive(self.result.get("shares"))

    @property
    def markets(self) -> set[tuple[str, bool]]:
        """The markets that it shows or trades, each with whether it is a prediction market."""
        shown = {(quote.market.upper(), quote.is_prediction) for quote in self.board.quotes}
        return shown | {(trade.market.upper(), trade.side.is_prediction) for trade in self.trades}

    @cached_property
    def by_the_rules(self) -> Made:
        """The logged reply's trades, or its refusal, going by the prompt and the rules alone."""
        return decide(self.intent, self.prompt, self.board, self.rules)

    def as_recorded(self, decision: Decision) -> Decision:
        """Apply the logged trades or refusal to a decision, if it asks what the log's did."""
        trades_alike = decision.trade and decision.trades == self.by_the_rules
        if not (trades_alike or (decision.intent and decision.intent == self.intent)):
            return decision
        if decision.reply.text == self.reply.text:
            decision = replace(decision, intent=self.intent)  # With reasoning logged beside it.
        if self.carried_out is False:
            return decision.after(decision.refusal or Refusal.REFUSED_BY_GAME)
        if self.trade or (self.carried_out and decision.intent and not decision.intent.order):
            return decision.after(self.trades)
        return decision

    def holding_left(self, price: float) -> Holding | None:
        """Infer the least that was held before the logged sale or close. None if unknown."""
        trade = self.trade
        if trade is None or trade.side.opens or not isinstance(venue_of(self.board), Game):
            return None
        if trade.side.is_prediction:
            shares = self.shares or (trade.stake and trade.stake / price)
            return Holding(trade.market, OPENING_SIDES[trade.side.word], shares) if shares else None
        direction = str(self.result.get("side")).lower().rpartition("_")[2]
        if self.shares and direction in ("long", "short"):
            return Holding(trade.market, OPENING_SIDES[direction], self.shares * price)
        return None


def recorded_calls(trajectory: Trajectory, rules: GameRules, min_chars: int) -> list[RecordedCall]:
    """List a trajectory's decisions. Of a step's calls, the game acted only on the last."""
    deciding = set(map(id, decision_calls(trajectory, min_chars)))
    found = []
    for number, step in enumerate(trajectory.steps):
        calls = [(index, call) for index, call in enumerate(step.llm_calls) if id(call) in deciding]
        for index, call in calls:
            action = step.action if index == calls[-1][0] else Action(success=False)
            found.append(_read_call(trajectory, step, (number, index), call, action, rules))
    return found


def _read_call(
    trajectory: Trajectory,
    step: Step,
    place: tuple[int, int],
    call: LLMCall,
    action: Action | None,
    rules: GameRules,
) -> RecordedCall:
    stated = stated_in(call)
    prompt = prompt_of(call, rules, stated)
    board = board_of(prompt)
    venue, rules = venue_of(board), board.rules or rules
    is_games = isinstance(venue, Game)
    is_live_format = not is_games or _is_from_live_service(call, rules)
    if not is_live_format:
        rules = with_older_replies(rules)
    if board.balance is None and step.environment_state:
        balance = step.environment_state.agent_balance
        is_broke = balance is not None and balance <= 0
        board = replace(board, balance=0.0 if is_broke else positive(balance))
    action = action or Action()
    result = action.result if isinstance(action.result, dict) else {}
    reply, intent = call.response, venue.read_reply(call.response, rules)
    if intent and not intent.thought and call.reasoning:
        intent = replace(intent, thought=call.reasoning)
    carried_out: bool | None = None
    trades: tuple[Trade, ...] = ()
    if is_games:
        done = read_older(action.action_type or "?", result | action.parameters, rules)
        carried_out = _was_carried_out(intent, done, action)
        if intent and intent.order and carried_out is not False:
            order = _corrected(intent.order, done, result)
            made = (as_made if carried_out else carry_out)(order, board, rules)
            trades = (made,) if isinstance(made, Trade) else ()
    elif stated and (orders := stated.listed_orders) is not None:
        # They were made, whatever the limits say. The reply may be any text, so ours stands in.
        if intent != intent_of(orders):
            reply = venue.write_orders(orders, "")
            intent = venue.read_reply(reply, rules)
        trades = as_filled(orders, board)
        carried_out = len(trades) == len(orders) or None
    elif action.success is False:
        carried_out = False
    return RecordedCall(
        place=place,
        agent=trajectory.agent_id,
        time=step.timestamp or trajectory.start_time or trajectory.hour,
        hour=trajectory.hour,
        prompt=prompt,
        reply=Reply(reply),
        board=board,
        rules=rules,
        intent=intent,
        carried_out=carried_out,
        trade=trades[0] if trades else None,
        result=result,
        is_live_format=is_live_format,
        more=trades[1:],
    )


def _is_from_live_service(call: LLMCall, rules: GameRules) -> bool:
    """Tell whether the live game made a call: only it asks for a `parameters` object."""
    from_the_end = reversed(split_sections(call.user_prompt))  # Where the reply's format is.
    if any(part.kind is not Kind.NEWS and '"parameters"' in part.text for part in from_the_end):
        return True
    return '"parameters"' in call.response and read_reply(call.response, rules) is not None


def _was_carried_out(intent: Intent | None, done: Intent | None, action: Action) -> bool | None:
    """Tell whether the game did the action that a reply asked for. None if the log does not say.

    When no reply can be used, the game records an action of its own choosing as a success.
    """
    if intent is None or action.success is False:
        return False
    if done is None:
        return None
    lacks_words = "content" in intent.action.needs and not intent.parameters.get("content")
    if lacks_words and done.parameters.get("content"):  # They are those of the game's own action.
        return False
    both_end_tick = done.action.ends_tick and intent.action.ends_tick
    return both_end_tick or done.action.name == intent.action.name


def _corrected(asked: Order, done: Intent | None, result: Mapping[str, Any]) -> Order:
    """Return the order that was asked for, with the market and side that the game recorded."""
    order = done.order if done and done.order else asked
    market = result.get("ticker") or result.get("marketId") or order.market
    return replace(
        order,
        market=str(market),
        side=_RESULT_SIDES.get(str(result.get("side")).lower(), order.side),
        amount=asked.amount if order.amount is None else order.amount,
    )
