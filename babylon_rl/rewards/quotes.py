"""The price that a prompt quoted. `rewards.quote_parser` names a function to use instead."""

from babylon_rl.game.actions import Side
from babylon_rl.game.board import read_board
from babylon_rl.game.markets import side_price


def parse_quote(prompt: str, market: str, side: str) -> float | None:
    """Return what one share of this side cost, from 0 to 1, or the perpetual's price.

    >>> parse_quote('- [7] "Rain?"\\n    YES: 25% | NO: 75%', "7", "buy_no")
    0.75
    """
    traded = Side(side)
    if (quote := read_board(prompt).quote(market, traded.is_prediction)) is None:
        return None
    return side_price(quote.price, traded) if traded.is_prediction else quote.price
