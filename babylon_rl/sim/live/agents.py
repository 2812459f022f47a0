"""Mediocre agents: they sometimes follow a telling headline, often guess, and like to talk."""

import json
from random import Random
from typing import Any

from babylon_rl.game.actions import GAME_ACTIONS, Side, Trade
from babylon_rl.game.board import Holding
from babylon_rl.game.replies import as_action, compact_action, write_compact
from babylon_rl.sim.live import words
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.scene import Scene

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


def scripted_reply(scene: Scene, options: LiveOptions, rng: Random) -> str:
    """Choose an agent's next action, and write the reply. A compact one has no thought."""
    if options.is_full:
        is_social = rng.random() >= _FULL_TRADE_SHARE
    else:
        is_social = bool(scene.posts) and rng.random() < _COMPACT_SOCIAL_SHARE
    if is_social:
        action, parameters = _social_action(scene, options, rng)
    else:
        write = as_action if options.is_full else compact_action
        action, parameters = write(_choose_trade(scene, options, rng))
    if not options.is_full:
        return write_compact(action, parameters)
    thought = f"I see that {rng.choice(scene.headlines)}. {words.small_talk(rng)}"
    reply = {"thought": thought, "action": action, "parameters": parameters, "isFinish": False}
    return json.dumps(reply, indent=2)


def _social_action(scene: Scene, options: LiveOptions, rng: Random) -> tuple[str, dict[str, Any]]:
    mix = _FULL_MIX if options.is_full else _COMPACT_MIX
    action = rng.choices(list(mix), list(mix.values()))[0]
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
    return action, {name: known[name] for name in _NEEDS[action]}


def _choose_trade(scene: Scene, options: LiveOptions, rng: Random) -> Trade:
    stake, board = rng.choice(options.stakes), scene.board
    holdings = board.holdings or ()
    if len(holdings) >= _MOST_POSITIONS:
        return _exit(rng.choice(holdings), rng)
    if scene.says_up is not None and rng.random() < options.skill:
        return scene.trade_on_subject(scene.says_up, stake)
    if holdings and rng.random() < _EXIT_SHARE:
        return _exit(rng.choice(holdings), rng)
    if scene.perps and rng.random() < _PERP_SHARE:
        ticker = rng.choice([perp for perp in scene.perps if not board.held(perp, False)])
        return Trade(ticker, rng.choice((Side.OPEN_LONG, Side.OPEN_SHORT)), stake)
    return Trade(rng.choice(scene.listed).id, rng.choice((Side.BUY_YES, Side.BUY_NO)), stake)


def _exit(holding: Holding, rng: Random) -> Trade:
    if not holding.side.is_prediction:
        return Trade(holding.market, Side.CLOSE_POSITION)
    side = Side.SELL_YES if holding.side.is_yes else Side.SELL_NO
    return Trade(holding.market, side, rng.choice((None, 10)))
