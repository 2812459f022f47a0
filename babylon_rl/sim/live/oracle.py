"""A player that knows what each headline means, and not how any market will end."""

from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.board import read_board
from babylon_rl.game.replies import write_reply
from babylon_rl.sim.live import words
from babylon_rl.sim.live.truth import ORACLE_STAKE

_NEWS = {Side.BUY_YES: words.GOOD_NEWS, Side.BUY_NO: words.BAD_NEWS}


def reply(prompt: str) -> str:
    """Follow the headline that tells of a listed market, and wait if there is none."""
    for quote in read_board(prompt).quotes:
        companies = (name for name in words.COMPANIES if name in f"{quote.market} {quote.title}")
        for company in companies:
            for side, news in _NEWS.items():
                if any(f"{company} {phrase}" in prompt for phrase in news):
                    return write_reply(Trade(quote.market, side, ORACLE_STAKE))
    return write_reply(None)
