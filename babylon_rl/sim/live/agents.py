"""Mediocre agents: they sometimes follow the headline, often guess, and like to talk."""

import json
from dataclasses import dataclass
from random import Random
from typing import Any

from babylon_rl.game.actions import GAME_ACTIONS, TRADE, Side, Trade
from babylon_rl.game.board import Holding
from babylon_rl.game.replies import as_action, write_reply
from babylon_rl.sim.live import words
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.scene import Scene

_STAKES = (25, 50, 75)
_FULL_TRADE_SHARE = 0.2
_COMPACT_SOCIAL_SHARE = 2 / 3
"""Of the compact prompts that show a post."""
_PERP_SHARE, _EXIT_SHARE = 0.3, 0.3
_MOST_POSITIONS = 6
# fmt: off
_FULL_MIX = {
    "LIKE": 24, "COMMENT": 22, "POST": 14, "DM": 8, "FOLLOW": 7, "REPOST": 6, "GROUP_MESSAGE": 6,
    "REPLY_COMMENT": 5, "REPLY_CHAT": 3, "UNFOLLOW": 1, "CREATE_GROUP": 1, "INVITE_TO_GROUP": 1,
    "SHARE_INFORMATION": 1, "LEAVE_GROUP": 1,
}
# fmt: on
_COMPACT_MIX = {"LIKE": 3, "COMMENT": 1, "POST": 1}
_NEEDS = {action.name: action.needs for action in GAME_ACTIONS}


@dataclass(frozen=True)
class Choice:
    """An action that an agent asks for."""

    action: str
    parameters: dict[str, Any]
    trade: Trade | None = None


def choose(scene: Scene, options: LiveOptions, rng: Random) -> Choice:
    """Choose an agent's next action: a social one, or a trade."""
    if options.is_full:
        is_social = rng.random() >= _FULL_TRADE_SHARE
    else:
        is_social = bool(scene.posts) and rng.random() < _COMPACT_SOCIAL_SHARE
    if is_social:
        mix = _FULL_MIX if options.is_full else _COMPACT_MIX
        action = rng.choices(list(mix), list(mix.values()))[0]
        return _social_choice(action, scene, options, rng)
    trade = _choose_trade(scene, options.skill, rng)
    return Choice(TRADE.name, as_action(trade)[1], trade)


def _social_choice(action: str, scene: Scene, options: LiveOptions, rng: Random) -> Choice:
    post = rng.choice(scene.posts)
    known = {
        "postId": post.id,
        "userId": post.author_id,
        "recipientId": post.author_id,
        "commentId": scene.comment_id,
        "chatId": scene.chat_id,
        "groupId": scene.group_id,
        "name": f"{rng.choice(words.COMPANIES)} watchers",
        "content": words.small_talk(rng) if options.is_full else rng.choice(words.SHORT_POSTS),
    }
    return Choice(action, {name: known[name] for name in _NEEDS[action]})


def reply_for(choice: Choice, scene: Scene, options: LiveOptions, rng: Random) -> str:
    """Write the reply that asks for a choice. A compact one has no thought."""
    reply = {"action": choice.action, "parameters": choice.parameters}
    if options.is_full:
        thought = f"I see that {rng.choice(scene.headlines)}. {words.small_talk(rng)}"
        return json.dumps({"thought": thought} | reply | {"isFinish": False}, indent=2)
    return write_reply(choice.trade) if choice.trade else json.dumps(reply, separators=(",", ":"))


def _choose_trade(scene: Scene, skill: float, rng: Random) -> Trade:
    stake = rng.choice(_STAKES)
    holdings = scene.board.holdings or ()
    if len(holdings) >= _MOST_POSITIONS:
        return _exit(rng.choice(holdings), rng)
    if scene.tip and rng.random() < skill:
        market, says_yes = scene.tip
        return Trade(market.id, Side.BUY_YES if says_yes else Side.BUY_NO, stake)
    if holdings and rng.random() < _EXIT_SHARE:
        return _exit(rng.choice(holdings), rng)
    perps = [quote.market for quote in scene.board.quotes if not quote.is_prediction]
    if perps and rng.random() < _PERP_SHARE:
        ticker = rng.choice([perp for perp in perps if perp not in scene.account.perps])
        return Trade(ticker, rng.choice((Side.OPEN_LONG, Side.OPEN_SHORT)), stake)
    return Trade(rng.choice(scene.listed).id, rng.choice((Side.BUY_YES, Side.BUY_NO)), stake)


def _exit(holding: Holding, rng: Random) -> Trade:
    if not holding.side.is_prediction:
        return Trade(holding.market, Side.CLOSE_POSITION)
    side = Side.SELL_YES if holding.side.is_yes else Side.SELL_NO
    return Trade(holding.market, side, rng.choice((None, 10)))
