import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from babylon_rl.market.actions import HOLD, Side, Trade, parse_action, parse_reply


@pytest.mark.parametrize(
    ("action", "parameters", "trade"),
    [
        ("TRADE", {"marketId": "7", "side": "buy_yes", "amount": 5}, Trade("7", Side.BUY_YES, 5)),
        ("TRADE", {"marketId": 7, "side": "SELL_NO"}, Trade("7", Side.SELL_NO)),
        ("TRADE", {"marketId": "X", "side": "close_position"}, Trade("X", Side.CLOSE_POSITION)),
        (
            "TRADING_DECISION",
            {"marketId": "7", "side": "NO", "amount": "5"},
            Trade("7", Side.BUY_NO, 5),
        ),
        (
            "TRADING_DECISION",
            {"ticker": "X", "side": "short", "amount": 5},
            Trade("X", Side.OPEN_SHORT, 5),
        ),
        ("open_long", {"marketId": "", "ticker": "X", "amount": 5}, Trade("X", Side.OPEN_LONG, 5)),
        ("buy", {"market": "7", "side": "yes", "amount": 5}, Trade("7", Side.BUY_YES, 5)),
        ("sell", {"market": "7", "side": "yes", "amount": 5}, Trade("7", Side.SELL_YES, 5)),
        (
            "open_perp",
            {"ticker": "X", "size": 5, "direction": "long"},
            Trade("X", Side.OPEN_LONG, 5),
        ),
        (
            "open_perp",
            {"ticker": "X", "size": 50, "side": "SHORT", "leverage": 5},
            Trade("X", Side.OPEN_SHORT, 10, 5),
        ),
        (
            "buy_prediction",
            {"marketId": "7", "outcome": "NO", "amount": 5},
            Trade("7", Side.BUY_NO, 5),
        ),
        ("close_perp", {"positionId": "p1"}, Trade("p1", Side.CLOSE_POSITION)),
    ],
)
def test_every_vocabulary_gives_the_same_kind_of_trade(action, parameters, trade):
    assert parse_action(action, parameters).trade == trade
    assert parse_reply(json.dumps({"action": action, "parameters": parameters})).trade == trade


def test_older_agents_nest_the_trade():
    trade = {"type": "prediction", "market": "7", "action": "buy_no", "amount": 3}
    assert parse_reply(json.dumps({"action": "trade", "trade": trade})).trade == Trade(
        "7", Side.BUY_NO, 3
    )


@pytest.mark.parametrize(
    "reply",
    [
        '{"action": "", "isFinish": true}',
        '{"action":"hold"}',
        '<think>{"action": "buy"} no.</think>\n{"action": "wait"}',
        '```json\n{"action": "POST", "parameters": {"content": "hi"}}\n```',
    ],
)
def test_holding_and_talking_are_readable(reply):
    assert parse_reply(reply) == HOLD


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I would wait.",
        '{"action": "wait"} and more',
        '<think>never closed {"action": "wait"}',
        '{"action": "DANCE"}',
        '{"action": "buy_yes", "amount": 5}',
        *(
            f'{{"action": "buy_yes", "marketId": 1, "amount": {n}}}'
            for n in ("-5", "0", "NaN", "1e999", "true")
        ),
        '{"action": "sell_yes", "marketId": 1, "amount": -5}',
        "[" * 5000,
    ],
)
def test_anything_else_is_unreadable(reply):
    assert parse_reply(reply) is None


_JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(), lambda inner: st.lists(inner)
)


@given(
    st.sampled_from(["TRADE", "buy_yes"]),
    st.dictionaries(st.sampled_from(["marketId", "side", "amount", "size", "leverage"]), _JSON),
)
def test_an_opening_trade_always_has_a_positive_stake(action, parameters):
    decision = parse_action(action, parameters)
    assert decision is None or not decision.trade.side.opens or decision.trade.stake > 0
