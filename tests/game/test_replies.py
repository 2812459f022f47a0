import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from babylon_rl.envs.env import listed_actions
from babylon_rl.errors import SettingsError
from babylon_rl.game.actions import GAME_ACTIONS, Side, Trade
from babylon_rl.game.board import Board, Holding, Quote
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.orders import carry_out
from babylon_rl.game.replies import Order, is_decision, read_reply, write_reply
from babylon_rl.game.venues import read_decision
from babylon_rl.settings import GameRules, load_settings
from tests.game.pasted import DEMAND, FEEDBACK, board_of, pasted_prompt

LONG_ID = "393400000123456789"
BOARD = Board(
    quotes=(
        Quote("7", "Will it rain in May?", 0.4, True),
        Quote(LONG_ID, "Will the bridge op", 0.5, True),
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
        (trading("x", "long", amount=10, leverage=10), Trade("X", Side.OPEN_LONG, 10)),
        (trading("Xylo Labs Inc", "buy", amount=10), Trade("X", Side.OPEN_LONG, 10)),
        (trading("Y: Yarrow @ $30", "buy_no", amount=10), Trade("Y", Side.OPEN_SHORT, 10)),
        (trading("7", "long", marketType="prediction", amount=0), Trade("7", Side.BUY_YES, 100)),
        (trading("7", "no", amount=True), Trade("7", Side.BUY_NO, 1)),
        (trading("7", "sell_no", amount="0"), Trade("7", Side.SELL_NO)),
        (trading("Will the bridge open by May?", "no"), Trade(LONG_ID, Side.BUY_NO, 100)),
        (trading("X", "open_short", amount=500), Trade("X", Side.OPEN_SHORT, 500)),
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
        *((trading("7", "buy_yes", amount=n), "bad_stake") for n in ("0", 0.5, -5, "lots")),
        (trading("Y", "open_long", amount=9.99), "bad_stake"),
        (trading("Y", "open_long", amount=499.9), "above_balance"),
        (trading("7", "long"), "unknown_market"),
        (trading("7", "close_position"), "unknown_market"),
        (trading("7", "open_long", marketType="prediction"), "unknown_side"),
        (trading("X", "buy_yes", marketType="perp"), "unknown_side"),
        ({"action": "POST", "parameters": {"content": " "}}, "missing_parameter"),
        ({"action": "LIKE", "postId": "p"}, "missing_parameter"),
    ],
)
def test_what_the_game_reads_and_refuses(reply, refusal):
    assert decide(reply).refusal == refusal


@pytest.mark.parametrize("balance", [0, -12.5])
def test_nothing_is_opened_without_money_but_a_position_can_be_left(balance):
    board = replace(BOARD, balance=balance)
    exits = [Trade("7", Side.SELL_NO), Trade("X", Side.CLOSE_POSITION)]
    assert listed_actions(board, LIVE, [1, 50]) == [None, *exits]


def test_only_what_would_be_carried_out_as_meant_is_listed():
    both_sides = (Holding("7", Side.BUY_NO, 12), Holding("7", Side.BUY_YES, 3))
    board = replace(BOARD, holdings=(*both_sides, Holding("X", Side.OPEN_LONG, 200)))
    listed = listed_actions(board, LIVE, [5, 50, 500])[1:]
    assert {trade for trade in listed if not trade.side.startswith("buy")} == {
        Trade("X", Side.OPEN_LONG, 50),
        Trade("Y", Side.OPEN_LONG, 50),
        Trade("Y", Side.OPEN_SHORT, 50),
        Trade("X", Side.CLOSE_POSITION),
        Trade("7", Side.SELL_NO),
    }
    assert carry_out(Order("7", "sell_yes", amount=0), board, LIVE) == Trade("7", Side.SELL_NO)


@pytest.mark.parametrize("dropped", [(), ("Available Actions",), ("Output Format",)])
@pytest.mark.parametrize(
    ("reply", "tick", "refusal"),
    [
        ({"action": "LIKE", "parameters": {"postId": "11"}}, {}, "switched_off"),
        (trading("100", "buy_yes"), {"off": ["TRADE"]}, "switched_off"),
        ({"action": "REPOST"}, {}, None),
        ({"action": "REPOST", "parameters": {"postId": "11"}}, {"posts": 0}, "no_target"),
        ({"action": "COMMENT", "parameters": {"postId": "11"}}, {}, "missing_parameter"),
        ({"action": "FOLLOW"}, {}, "missing_parameter"),
        ({"action": "WAIT"}, {"off": ["WAIT"]}, None),
        ({}, {"appended": [DEMAND, FEEDBACK]}, "must_act"),
    ],
)
def test_the_prompt_says_which_actions_can_be_taken(reply, tick, refusal, dropped):
    prompt = pasted_prompt(dropped=dropped, **tick)
    decision = read_decision(prompt, Reply(json.dumps(reply)), board_of(1), LIVE, 500)
    assert decision.refusal == refusal


def test_an_object_with_no_action_waits_but_is_no_decision_to_learn_from():
    assert (read_reply("{}").bare, is_decision("{}")) == (False, False)


def test_a_stake_above_the_balance_can_be_refused_instead():
    reply = trading("7", "buy_yes", amount=501)
    assert decide(reply, GameRules(above_balance="refuse")).refusal == "above_balance"


@pytest.mark.parametrize(
    "reply",
    [
        '{"action": "", "isFinish": true}',
        "{}",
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
        '{"action": "WAIT", "thought": {"on": "rain"}}',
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
        ("open_long", {"marketId": "", "ticker": "X", "amount": 15}, ("X", "open_long", 15)),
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
