"""Which calls are an agent's decisions, and how much of one a version takes over.

The gate and the gateway both come here, so that a version is served as it was judged.
"""

import re

from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.orders import Refusal
from babylon_rl.game.ticks import must_act
from babylon_rl.game.venues import board_of, venue_of
from babylon_rl.settings import GameRules
from babylon_rl.settings.serve import Scope

TEMPERATURE: dict[Scope, float] = {"trades": 0.0, "decisions": 0.7}
"""At which a version is judged and served. Whole decisions take the game's own, since a greedy
model cannot keep the agents' mix of actions."""

_FIRST_LINE = re.compile(r"You are (.{1,200}?), an autonomous agent on \w+ prediction market")
_MARKETS_HEADING = re.compile(r"^# (available )?(prediction|perp) markets", re.I | re.MULTILINE)


def agent_name(prompt: Prompt) -> str | None:
    """Return the name with which the game opens an agent's decision, and no other prompt.

    >>> agent_name(Prompt("", "You are Al, Jr., an autonomous agent on Feed prediction markets."))
    'Al, Jr.'
    """
    found = _FIRST_LINE.match(prompt.user)
    return found[1] if found else None


def lists_markets(prompt: Prompt) -> bool:
    """Tell whether a prompt has a section of markets to trade in."""
    return bool(_MARKETS_HEADING.search(prompt.user))


def is_trade(prompt: Prompt, text: str, rules: GameRules) -> bool:
    """Tell whether a reply asks for a trade. A version of trades is asked only after one."""
    intent = venue_of(prompt.board).read_reply(text, rules)
    return intent is not None and intent.order is not None


def takes_over(prompt: Prompt, reply: Reply | None, rules: GameRules) -> bool:
    """Tell whether a version's reply goes to the agent in place of the upstream's trade.

    It must be a trade that the game would take, or a wait where the prompt allows one. After any
    other the game would ask again, and might end by posting a stock comment in the agent's name.
    None is a reply that failed or came late.
    """
    venue, board = venue_of(prompt.board), board_of(prompt)
    if reply is None or reply.truncated or (intent := venue.read_reply(reply.text, rules)) is None:
        return False
    if intent.order is None:
        return intent.action.ends_tick and not must_act(prompt)
    return not isinstance(venue.carry_out(intent.orders, board, board.rules or rules), Refusal)
