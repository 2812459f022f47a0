"""Neutral records, and the manual's example of a venue."""

from datetime import UTC, datetime, timedelta

from tests.manual.pages import blocks

START = datetime(2025, 3, 14, 9, 5, tzinfo=UTC)
DESK = {"rules.venues": "desk:Desk"}


def desk_code():
    (block,) = [block for block in blocks("python") if block.page == "docs/venues.md"]
    return block.text


def desk_prompt(cash, quotes, news=(), held=()):
    lines = [f"cash {cash:g}"]
    lines += [f"book {market} | {question} | {price:.2f}" for market, question, price in quotes]
    lines += [f"held {market} | {side} | {units:g}" for market, side, units in held]
    return "\n".join([*lines, *(f"wire {line}" for line in news)])


def at(hours):
    return (START + timedelta(hours=hours)).isoformat()


def bet(market="7", quote=0.4, result=1, hours=2, **more):
    ended = {"result": result, "result_at": None if result is None else at(hours)}
    return {"id": market, "kind": "binary", "quote": quote, **ended, **more}


def price(market="BTC", quote=100, result=110, hours=24):
    return {"id": market, "kind": "price", "quote": quote, "result": result, "result_at": at(hours)}


def order(market="7", side="yes", stake=0.4, **more):
    return {"market": market, "side": side, "stake": stake, **more}


def record(markets=None, orders=None, text="Trade.", hours=0, **more):
    """A field that is None is left out."""
    fields = {"agent": "a", "time": at(hours), "messages": [{"role": "user", "content": text}]}
    fields |= {"cash": 1.0, "markets": markets, "reply": "Done.", "orders": orders} | more
    return {name: value for name, value in fields.items() if value is not None}
