"""The protocol that replay, the simulator, snapshots and the bridge implement."""

from collections.abc import Callable, Sequence
from typing import Protocol

from babylon_rl.game.actions import ActionType, Side, Trade
from babylon_rl.game.board import Board
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.decision import Decision
from babylon_rl.game.orders import Refusal, carry_out
from babylon_rl.game.replies import Order, read_reply
from babylon_rl.game.ticks import count_targets, is_switched_off, must_act
from babylon_rl.settings import GameRules

Policy = Callable[[Sequence[Prompt]], list[Reply]]
"""Answers a batch of prompts."""


class Env(Protocol):
    """A prompt, the actions that are possible at it, and what any reply to it earns."""

    @property
    def prompt(self) -> Prompt:
        """What the policy is asked."""
        ...

    def actions(self, stakes: Sequence[float]) -> list[Trade | None]:
        """List the trades that the prompt allows at these stakes, after a None for no trade."""
        ...

    def pay(self, reply: Reply) -> Decision:
        """Return what the game makes of a reply, and what that earns."""
        ...


class RolloutSource(Protocol):
    """Somewhere that a policy can play, for online training."""

    def play(self, seed: str, policy: Policy) -> list[list[Decision]]:
        """Return groups of the policy's decisions, each group made under the same conditions."""
        ...


def sample_groups(envs: Sequence[Env], size: int, policy: Policy) -> list[list[Decision]]:
    """Ask the policy for `size` replies to each prompt, in one batch, and pay them."""
    replies = iter(policy([env.prompt for env in envs for _ in range(size)]))
    return [[env.pay(next(replies)) for _ in range(size)] for env in envs]


def read_decision(
    prompt: Prompt, reply: Reply, board: Board, rules: GameRules, default_bankroll: float
) -> Decision:
    """Return what the game makes of a reply. A trade in it is not yet settled."""
    bankroll = board.wealth or default_bankroll
    if (intent := read_reply(reply.text, rules)) is None:
        return Decision(prompt, reply, bankroll, None, Refusal.UNREADABLE)
    if refusal := action_refusal(intent.action, prompt):
        return Decision(prompt, reply, bankroll, intent, refusal)
    if intent.order is None:
        game_finds_ids = count_targets(intent.action, prompt)
        lacks = any(not (game_finds_ids and name.endswith("Id")) for name in intent.missing)
        return Decision(
            prompt, reply, bankroll, intent, Refusal.MISSING_PARAMETER if lacks else None
        )
    result = carry_out(intent.order, board, rules)
    if isinstance(result, Refusal):
        return Decision(prompt, reply, bankroll, intent, result)
    return Decision(prompt, reply, bankroll, intent, trade=result)


def action_refusal(action: ActionType, prompt: Prompt) -> Refusal | None:
    """Return why the game would refuse this action at this prompt, whatever its parameters."""
    if action.ends_tick:
        return Refusal.MUST_ACT if must_act(prompt) else None
    if is_switched_off(action, prompt):
        return Refusal.SWITCHED_OFF
    return Refusal.NO_TARGET if count_targets(action, prompt) == 0 else None


def listed_actions(board: Board, rules: GameRules, stakes: Sequence[float]) -> list[Trade | None]:
    """List the trades that the game would carry out as meant, after a None for no trade.

    They are each side of each market at each stake, and a full exit from each position. An open
    that would reduce or flip a position is left out, and so is a sale of the side listed second.
    """
    sides = {True: (Side.BUY_YES, Side.BUY_NO), False: (Side.OPEN_LONG, Side.OPEN_SHORT)}
    exits = {Side.BUY_YES: Side.SELL_YES, Side.BUY_NO: Side.SELL_NO}
    orders = [
        Order(quote.market, side, amount=stake)
        for quote in board.quotes
        for side in sides[quote.is_prediction]
        for stake in stakes
    ]
    orders += [
        Order(holding.market, exits.get(holding.side, Side.CLOSE_POSITION), amount=0)
        for holding in board.holdings or ()
    ]
    results = (carry_out(order, board, rules) for order in orders)
    trades = dict.fromkeys(trade for trade in results if isinstance(trade, Trade))
    return [None, *(trade for trade in trades if not board.opposed_by(trade))]
