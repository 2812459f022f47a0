import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from babylon_rl.envs.env import read_decision
from babylon_rl.errors import SettingsError
from babylon_rl.game.actions import GAME_ACTIONS, Side, Trade
from babylon_rl.game.board import Board, Holding, Quote
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.replies import read_reply, write_reply
from babylon_rl.settings import GameRules, load_settings

LONG_ID = "393400000123456789"
BOARD = Board(
    quotes=(
        Quote("7", "Will it rain in May?", 0.4, True),
        Quote(LONG_ID, "Will the bridge open?", 0.5, True),
        Quote("X", "Xylo Labs", 20, False),
        Quote("Y", "Yarrow", 30, False),
    ),
    holdings=(Holding("7", Side.BUY_NO, 12), Holding("X", Side.OPEN_LONG, 200, 18)),
    balance=500,
)
LIVE, OLDER = GameRules(), GameRules(older_replies=True, max_leverage=10)


def decide(reply, rules=LIVE):
    text = reply if isinstance(reply, str) else json.dumps(reply)
    return read_decision(Prompt("", ""), Reply(text), BOARD, rules, 500)


def trading(market, side, **more):
    return {"action": "TRADE", "parameters": {"marketId": market, "side": side, **more}}


@pytest.mark.parametrize(
    ("reply", "trade"),
    [
        (trading(7, "buy_yes", amount="5"), Trade("7", Side.BUY_YES, 5)),
        (trading("7", "bullish"), Trade("7", Side.BUY_YES, 100)),
        (trading("7", "Buy No", amount=9000), Trade("7", Side.BUY_NO, 500)),
        (trading("rain in may", "no", amount=5), Trade("7", Side.BUY_NO, 5)),
        (trading("7 (rain)", "yes", amount=5), Trade("7", Side.BUY_YES, 5)),
        (trading(float(LONG_ID), "yes", amount=5), Trade(LONG_ID, Side.BUY_YES, 5)),
        (trading("7", "sell", amount=0), Trade("7", Side.SELL_NO)),
        (trading("7", "sell_yes", amount=3), Trade("7", Side.SELL_NO, 3)),
        (trading("x", "long", amount=5, leverage=10), Trade("X", Side.OPEN_LONG, 5)),
        (trading("Xylo Labs Inc", "buy", amount=5), Trade("X", Side.OPEN_LONG, 5)),
        (trading("Y: Yarrow @ $30", "buy_no", amount=5), Trade("Y", Side.OPEN_SHORT, 5)),
        (trading("X", "close", amount=5), Trade("X", Side.CLOSE_POSITION)),
    ],
)
def test_the_game_corrects_a_loose_order(reply, trade):
    assert decide(reply).trade == trade


@pytest.mark.parametrize(
    ("reply", "refusal"),
    [
        (trading("8", "buy_yes"), "unknown_market"),
        (trading("7", "maybe"), "unknown_side"),
        (trading("Y", "close_position"), "not_held"),
        (trading(LONG_ID, "sell_yes"), "not_held"),
        *((trading("7", "buy_yes", amount=n), "bad_stake") for n in (0, 0.5, -5, "lots", True)),
        ({"action": "POST", "parameters": {"content": " "}}, "missing_parameter"),
        ({"action": "LIKE", "postId": "p"}, "missing_parameter"),
    ],
)
def test_what_the_game_reads_and_refuses(reply, refusal):
    assert decide(reply).refusal == refusal


def test_a_stake_above_the_balance_can_be_refused_instead():
    reply = trading("7", "buy_yes", amount=501)
    assert decide(reply, GameRules(above_balance="refuse")).refusal == "above_balance"


@pytest.mark.parametrize(
    "reply",
    [
        '{"action": "", "isFinish": true}',
        'I would say {"action": "wait"}, and {"action": "TRADE"} later.',
        '<think>{"action": "TRADE"} no.</think>\n{"action": "wait"}',
        'Too risky.</think>{"action": "FINISH"}',
        'Not {this}:\n```json\n{"action": "WAIT", "thought": "a } in it"}\n```',
    ],
)
def test_the_first_object_is_read_wherever_it_stands(reply):
    assert read_reply(reply).action.ends_tick


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "{}",
        "I would wait.",
        '{"action": "wait"',
        '{sic} {"action": "wait"}',
        '{"action": "DANCE"}',
        '{"action": ["WAIT"]}',
        '{"action": "TRADE", "marketId": "7", "side": "buy_yes", "amount": 5}',
        '{"action": "TRADE", "parameters": {"side": "buy_yes", "amount": 5}}',
        '{"action": "TRADE", "parameters": {"marketId": 7, "side": "yes", "amount": NaN}}',
        '{"action": "buy_yes", "marketId": "7", "amount": 5}',
        '{"a":' * 5000,
    ],
)
def test_anything_else_is_unreadable(reply):
    assert decide(reply).refusal == "unreadable"


def test_all_twenty_actions_are_carried_out():
    parameters = {"marketId": "7", "side": "buy_yes", "amount": 5}
    parameters |= {name: "5" for action in GAME_ACTIONS for name in action.needs}
    replies = [{"action": action.name, "parameters": parameters} for action in GAME_ACTIONS]
    assert [decide(reply).refusal for reply in replies] == [None] * 20


def test_a_user_can_add_an_action():
    rules = load_settings({"rules.actions": "wave=engages, MUTE"}).rules
    assert read_reply('{"action": "WAVE"}') is None
    assert read_reply('{"action": "WAVE"}', rules).action.habit == "engages"
    assert read_reply('{"action": "mute"}', rules).action.habit is None


def test_an_added_action_with_an_unknown_habit_is_explained():
    with pytest.raises(SettingsError, match="posts, engages, messages"):
        load_settings({"rules.actions": "WAVE=dances"})


@pytest.mark.parametrize(
    ("action", "parameters", "trade"),
    [
        ("TRADING_DECISION", {"marketId": "7", "side": "NO", "amount": 5}, ("7", "buy_no", 5)),
        ("trade", {"market": "7", "action": "buy_no", "amount_in_points": 3}, ("7", "buy_no", 3)),
        ("open_long", {"marketId": "", "ticker": "X", "amount": 5}, ("X", "open_long", 5)),
        ("buy", {"market": "7", "side": "yes", "amount": 5}, ("7", "buy_yes", 5)),
        ("sell", {"market": "7", "side": "no"}, ("7", "sell_no")),
        ("buy_prediction", {"marketId": "7", "outcome": "NO", "amount": 5}, ("7", "buy_no", 5)),
        (
            "open_perp",
            {"ticker": "X", "size": 50, "side": "SHORT", "leverage": 5},
            ("X", "open_short", 10, 5),
        ),
        ("close_perp", {"positionId": "X"}, ("X", "close_position")),
    ],
)
@pytest.mark.parametrize("nested_in", ["parameters", "trade", None])
def test_the_older_services_words_give_the_same_trades(action, parameters, trade, nested_in):
    if nested_in is None and "action" in parameters:
        nested_in = "trade"
    reply = {"action": action} | ({nested_in: parameters} if nested_in else parameters)
    assert decide(reply, OLDER).trade == Trade(*trade)


@pytest.mark.parametrize("thought", [None, "Why not."])
@pytest.mark.parametrize(
    "trade",
    [
        None,
        Trade("7", Side.BUY_NO, 2.5),
        Trade("7", Side.SELL_NO),
        Trade("X", Side.OPEN_LONG, 5, 3),
        Trade("X", Side.CLOSE_POSITION),
    ],
)
def test_a_written_reply_is_read_back(trade, thought):
    decision = decide(write_reply(trade, thought), GameRules(max_leverage=10))
    assert (decision.refusal, decision.trade) == (None, trade)


_JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.text() | st.sampled_from(["7", "X", "buy"]),
    lambda inner: st.lists(inner),
)


@given(
    st.sampled_from(["TRADE", "buy_yes"]),
    st.dictionaries(st.sampled_from(["marketId", "side", "amount", "size", "leverage"]), _JSON),
)
def test_an_opening_trade_always_has_a_stake_that_the_balance_covers(action, parameters):
    parameters = {"marketId": "7", "side": "buy"} | parameters
    trade = decide({"action": action, "parameters": parameters}, OLDER).trade
    assert trade is None or not trade.side.opens or 1 <= trade.stake <= 500
