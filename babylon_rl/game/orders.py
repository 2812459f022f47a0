"""What the game makes of an order: the market and side that it means, and the stake it takes."""

import re
from enum import StrEnum
from os.path import commonprefix

from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.board import Board, Quote
from babylon_rl.game.replies import Order
from babylon_rl.settings import GameRules


class Refusal(StrEnum):
    """Why the game would not carry a reply out."""

    UNREADABLE = "unreadable"
    MISSING_PARAMETER = "missing_parameter"
    UNKNOWN_MARKET = "unknown_market"
    UNKNOWN_SIDE = "unknown_side"
    NOT_HELD = "not_held"
    BAD_STAKE = "bad_stake"
    ABOVE_BALANCE = "above_balance"
    MOVES_PRICE_TOO_FAR = "moves_price_too_far"
    MUST_ACT = "must_act"
    """It waited or finished where the prompt demanded an action."""
    MARKET_ENDED = "market_ended"
    MARKET_RESOLVED = "market_resolved"
    ABOVE_LIMIT = "above_limit"
    REFUSED_BY_GAME = "refused_by_game"
    """The game itself said no to this very action."""


_UP = {"buy", "yes", "buy_yes", "bullish", "long", "open", "open_long"}
_DOWN = {"no", "buy_no", "bearish", "short", "open_short"}
_OUT = {"sell", "close", "exit", "take_profit", "stop_loss", "close_position"}
_SALES = {
    f"{verb}_{word}": Side(f"sell_{word}") for verb in ("sell", "close") for word in ("yes", "no")
}
_PERP_WORDS = {"long", "short", "open", "open_long", "open_short", "close_position"}
_PERP_TYPES = ("perp", "future")


def carry_out(order: Order, board: Board, rules: GameRules) -> Trade | Refusal:
    """Return the trade that the game would make of an order, or why it would make none.

    On a board with no quotes nothing can be looked up, so the market is taken as it is named.
    """
    word = re.sub(r"[\s-]+", "_", order.side.strip().lower())
    market_type = order.market_type.lower()
    means_perp = market_type.startswith(_PERP_TYPES) or (
        word in _PERP_WORDS and not market_type.startswith("predict")
    )
    market, is_prediction = order.market, not means_perp
    if board.quotes:
        if (quote := _find_market(order.market, board, means_perp)) is None:
            return Refusal.UNKNOWN_MARKET
        market, is_prediction = quote.market, quote.is_prediction
    if word in _UP or word in _DOWN:
        if is_prediction:
            side = Side.BUY_YES if word in _UP else Side.BUY_NO
        else:
            side = Side.OPEN_LONG if word in _UP else Side.OPEN_SHORT
        return _open(market, side, order, board.balance, rules)
    if word in _OUT or word in _SALES:
        return _leave(market, is_prediction, _SALES.get(word), order, board, rules)
    return Refusal.UNKNOWN_SIDE


def _open(
    market: str, side: Side, order: Order, balance: float | None, rules: GameRules
) -> Trade | Refusal:
    stake = rules.default_stake if order.amount is None else order.amount
    if balance is not None and stake > balance:
        if rules.above_balance == "refuse":
            return Refusal.ABOVE_BALANCE
        stake = balance
    if stake <= 0 or stake < rules.min_stake:
        return Refusal.BAD_STAKE
    leverage = 1.0 if side.is_prediction else min(max(order.leverage, 1.0), rules.max_leverage)
    return Trade(market, side, stake, leverage)


def _leave(
    market: str,
    is_prediction: bool,
    named_side: Side | None,
    order: Order,
    board: Board,
    rules: GameRules,
) -> Trade | Refusal:
    held = board.held(market, is_prediction)
    if board.holdings is not None and not held:
        return Refusal.NOT_HELD
    if not is_prediction:
        return Trade(market, Side.CLOSE_POSITION)
    sellable = [Side.SELL_YES if holding.side.is_yes else Side.SELL_NO for holding in held]
    side = named_side if named_side in sellable or not sellable else sellable[0]
    amount = rules.default_stake if order.amount is None else order.amount
    if side is None:
        return Refusal.UNKNOWN_SIDE
    return Trade(market, side, amount or None) if amount >= 0 else Refusal.BAD_STAKE


def _find_market(named: str, board: Board, means_perp: bool) -> Quote | None:
    if exact := board.quote(named, not means_perp) or board.quote(named, means_perp):
        return exact
    prediction = _loose_prediction(
        named.upper(), [quote for quote in board.quotes if quote.is_prediction]
    )
    perp = _loose_perp(named.upper(), [quote for quote in board.quotes if not quote.is_prediction])
    return (perp or prediction) if means_perp else (prediction or perp)


def _loose_prediction(named: str, quotes: list[Quote]) -> Quote | None:
    """Match an id with words after it, a long id that is a little off, or part of a question."""
    if digits := re.match(r"[0-9]{1,40}", named):
        near = {
            abs(int(quote.market) - int(digits[0])): quote
            for quote in quotes
            if quote.market == digits[0] or _is_nearly(digits[0], quote.market)
        }
        if near:
            return near[min(near)]
    return next((quote for quote in quotes if named in quote.title.upper()), None)


def _is_nearly(digits: str, market: str) -> bool:
    """Tell whether an id is within 100 of a market's, as a rounded 18-digit number would be."""
    if not (market.isascii() and market.isdigit() and len(market) == len(digits)):
        return False
    is_alike = len(commonprefix([digits, market])) >= max(4, len(market) - 4)  # noqa: RUF071
    return is_alike and abs(int(market) - int(digits)) <= 100


def _loose_perp(named: str, quotes: list[Quote]) -> Quote | None:
    """Match text that begins with a ticker, or that holds a company's name."""
    first_word = re.split(r"[\s:]", named)[0]
    matching = (
        quote
        for quote in quotes
        if first_word == quote.market.upper() or (quote.title and quote.title.upper() in named)
    )
    return next(matching, None)
