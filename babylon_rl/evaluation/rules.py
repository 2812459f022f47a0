"""Simple rules, which trade on a prompt's numbers alone. A model that does no better is not needed.

None has anything to fit, so each can be paid on every market.
"""

from collections.abc import Callable, Sequence
from functools import partial

from babylon_rl.evaluation.accounts import Accounts
from babylon_rl.evaluation.eval_run import EvalRun, Scorecard
from babylon_rl.evaluation.replay import ReplayEpisode
from babylon_rl.evaluation.runner import Episode
from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.board import Quote
from babylon_rl.game.chat import Reply
from babylon_rl.game.markets import Curve
from babylon_rl.game.venues import board_of, venue_of
from babylon_rl.settings import GameRules

Rule = Callable[[Quote, Curve | None], float]
"""How far too low it takes a quote to be. Above 0 it backs YES or a rise, and at 0 it stays out."""

_SLIGHT = 0.05
_LEAST_GAP = 0.01
_SIDES = {True: (Side.BUY_NO, Side.BUY_YES), False: (Side.OPEN_SHORT, Side.OPEN_LONG)}


def _above_evens(quote: Quote) -> float:
    return quote.price - 0.5 if quote.is_prediction else 0.0


def _above_base(quote: Quote, curve: Curve | None) -> float:
    gap = quote.price / curve.price - 1 if curve else 0.0
    return gap if abs(gap) > _LEAST_GAP else 0.0


RULES: dict[str, Rule] = {
    "The side with less money": lambda quote, _: -_above_evens(quote),
    "The favourite": lambda quote, _: _above_evens(quote),
    "Always NO": lambda quote, _: -_SLIGHT * quote.is_prediction,
    "Always YES": lambda quote, _: _SLIGHT * quote.is_prediction,
    "A perpetual towards its base": lambda quote, curve: -_above_base(quote, curve),
    "A perpetual away from its base": _above_base,
    "Always short": lambda quote, _: -_SLIGHT * (not quote.is_prediction),
    "Always long": lambda quote, _: _SLIGHT * (not quote.is_prediction),
}


def side_backed(quote: Quote, up: bool) -> Side:
    """Return the side that backs YES or a rise, or else the opposite."""
    return _SIDES[quote.is_prediction][up]


def add_best_rule(run: EvalRun) -> str | None:
    """Play every rule, keep the one that made the most as the player `rule`, and name it."""
    cards, profits = {}, {}
    for name, rule in RULES.items():
        run.cards["rule"] = Scorecard(partial(_answer, rule), Accounts())
        cards[name] = card = run.catch_up("rule")
        if steps := [step for market in card.places for step in card.trades_in(market)]:
            profits[name] = sum(step.pnl for step in steps)
    del run.cards["rule"]
    best = max(profits, key=profits.__getitem__, default=None)
    if best:
        run.cards["rule"] = cards[best]
    return best


def _answer(rule: Rule, episodes: Sequence[Episode]) -> list[Reply]:
    return [_reply(rule, episode) for episode in episodes]


def _reply(rule: Rule, episode: Episode) -> Reply:
    """Trade where the rule is surest. In replay it takes the place and the stake of a trade."""
    if isinstance(episode, ReplayEpisode):
        env, call = episode.env, episode.env.call
        if call.trade is None:
            return call.reply
        stake = call.trade.stake or call.rules.default_stake
        board = call.board
        leanings = {
            quote: rule(quote, None if quote.is_prediction else env.curve(quote.market))
            for quote in call.board.quotes
        }
    else:
        stake, board = GameRules().default_stake, board_of(episode.prompt())
        leanings = {quote: rule(quote, None) for quote in board.quotes}
    trade = None
    if any(leanings.values()):
        quote = max(leanings, key=lambda quote: abs(leanings[quote]))
        trade = Trade(quote.market, side_backed(quote, leanings[quote] > 0), stake)
    return Reply(venue_of(board).write_reply(trade, board, ""))
