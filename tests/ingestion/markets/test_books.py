"""Dumps of the game's books: the rule that they show, and what is paid when they do not add up."""

import json
import random
from datetime import timedelta

import pytest

from babylon_rl.game.history import (
    PerpBooks,
    PerpPosition,
    PerpRecord,
    check_fills,
    open_positions_over_time,
)
from babylon_rl.ingestion.archive import Archiver, fetch_archive
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.ingest import ingest
from babylon_rl.store.artifacts import archive_storage
from babylon_rl.store.database import open_store
from babylon_rl.store.logs.trajectories import sample_keys
from tests.ingestion.markets.settler import NO_FEES, Settler
from tests.ingestion.markets.world import (
    AN_HOURS_MOVE,
    AT_THE_QUOTE,
    BET,
    BY_REDEEMING,
    BY_THE_POOL,
    FROM_THE_POOL,
    LOST,
    PERPETUAL,
    REDEEMED,
    TABLES,
    dump,
    market,
    paid,
    position,
)
from tests.records import START, WINDOW, call, put, row, steps


@pytest.fixture
def store_server():
    return None


def game(logs, **tables):
    return dump(logs, trajectories=[BET, PERPETUAL], **TABLES | tables)


@pytest.mark.parametrize(
    ("positions", "chosen", "profit", "rule", "warning"),
    [
        (BY_THE_POOL, "auto", FROM_THE_POOL, "pool", ""),
        (BY_REDEEMING, "auto", REDEEMED, "redeem", ""),
        (BY_REDEEMING[:1], "auto", REDEEMED, "redeem", ""),
        (BY_REDEEMING, "pool", FROM_THE_POOL, "pool", "the game's books show"),
        (BY_THE_POOL[:2], "auto", None, "pool", "1 most likely lack positions"),
        (BY_THE_POOL[:2], "pool", None, "pool", "1 most likely lack positions"),
        (BY_THE_POOL[:2], "share", AT_THE_QUOTE, "share", ""),
        (paid(-100, -90, 190), "auto", None, "pool", "a wrong result in Market"),
        ([], "auto", AT_THE_QUOTE, "share", ""),
    ],
)
async def test_a_bet_is_paid_by_the_rule_that_the_books_show(
    store, configure, logs, positions, chosen, profit, rule, warning
):
    settle = Settler(store, configure(NO_FEES | {"rules.payout": chosen}), logs)
    assert await settle.bet(game(logs, Position=positions)) == profit
    books = await settle.books()
    assert (books.payout, len(books.warnings)) == (rule, bool(warning))
    assert warning in "".join(books.warnings)


@pytest.mark.parametrize("fees", [(0, 0, 0), (1.01, 0.91, 4.04)])
async def test_the_books_may_count_the_fee_or_leave_it_out(store, configure, logs, fees):
    settle = Settler(store, configure({"rules.prediction_fee": 0.01}), logs)
    await settle(game(logs, Position=paid(200 - fees[0], 200 - fees[1], -400 - fees[2])))
    assert "100% of the last 1 resolved" in (await settle.books()).summary


async def test_the_rest_of_a_dump_that_was_cut_short_pays_the_bet(settle, logs):
    assert await settle.bet(game(logs, Position=BY_THE_POOL[:2])) is None
    assert await settle.bet(game(logs, Position=BY_THE_POOL)) == FROM_THE_POOL


async def test_a_position_that_left_between_two_dumps_is_not_in_the_pool(settle, logs):
    still_open = [*TABLES["Position"], position("leaver", False, 500, 400)]
    await settle(
        game(logs, Position=[held | {"status": "active", "pnl": 0} for held in still_open])
    )
    assert await settle.bet(game(logs, Position=BY_THE_POOL)) == FROM_THE_POOL


async def test_a_quiet_markets_reserves_are_those_of_its_last_trade_however_old(settle, logs):
    old = {"yesShares": 3030, "noShares": 990, "createdAt": "2025-03-12T09:00:00"}
    history = [TABLES["PredictionPriceHistory"][0] | old]
    profit = await settle.bet(game(logs, Position=BY_REDEEMING, PredictionPriceHistory=history))
    assert profit == round(3030 * 100 / 1090 - 100, 2)


def other_markets(count, short=0):
    """Markets that opened at 50%, in which a winner bought and then a loser."""
    names = [str(100 + number) for number in range(count)]
    rows = []
    for number, name in enumerate(names):
        rows.append(position("a", True, 200, 250, marketId=name, pnl=250))
        rows += [position("b", False, 297.619, 250, marketId=name, pnl=-250)] * (number >= short)
    return [market(id=name, yesShares=1050, noShares=952.381) for name in names], rows


@pytest.mark.parametrize(
    ("reserves", "short", "profit"),
    [((900, 1111), 0, LOST), ((700, 1428), 0, None), ((900, 1111), 2, None)],
)
async def test_a_pool_with_no_winner_is_checked_by_its_quote_and_by_its_source(
    settle, logs, reserves, short, profit
):
    markets, positions = other_markets(8, short)
    markets.append(market(False, yesShares=reserves[0], noShares=reserves[1]))
    positions.append(position("agent-1", True, 111, 100, pnl=-100))
    assert await settle.bet(game(logs, Market=markets, Position=positions)) == profit


def perpetual_tables(*, returns=True, on_curve=True, shift=timedelta()):
    """ACME has a base price of 80, and is quoted at 100 whenever it is traded, until 09:20.

    Each trade opens $100 and resets the price. It is 110 an hour after the agent's own, the last.
    """
    dice, prices, positions = random.Random(0), [], []
    for number in range(8):
        time, side = START + timedelta(minutes=10 * (number - 7)), ("short", "long")[number % 2]
        fill = 79.98 if on_curve else 100
        opened = (time + timedelta(seconds=1)).isoformat()
        held = {"ticker": "ACME", "side": side, "size": 100, "entryPrice": fill, "openedAt": opened}
        positions.append(held | {"id": f"p{number}"})
        following = (85 if returns else 80) + dice.gauss(0, 0.4)
        prices += [(time, -20, 100), (time, 2, 80), (time, 40, following)]
    prices += [(START, 3590, 110), (START, 3650, 110)]
    return {
        "PerpPosition": positions,
        "OrganizationState": [{"id": "org-9", "basePrice": 80}],
        "StockPrice": [
            {"organizationId": "org-9", "price": price}
            | {"timestamp": (time + shift + timedelta(seconds=seconds)).isoformat()}
            for time, seconds, price in prices
        ],
    }


@pytest.mark.parametrize(
    ("tables", "chosen", "profit", "words"),
    [
        (
            perpetual_tables(),
            "auto",
            37.5,
            "curve. 100% of the last 8 fills reconcile, and prices go",
        ),
        (perpetual_tables(returns=False), "auto", 37.5, "prices are not seen to go back"),
        (perpetual_tables(on_curve=False), "auto", AN_HOURS_MOVE, "at the quote. 100%"),
        (perpetual_tables(), "quote", AN_HOURS_MOVE, "are paid all the same"),
        (
            perpetual_tables() | {"OrganizationState": []},
            "auto",
            None,
            "OrganizationState is missing",
        ),
        (perpetual_tables(shift=timedelta(minutes=5)), "auto", None, ""),
        (perpetual_tables(shift=timedelta(minutes=75)), "auto", None, ""),
    ],
)
async def test_a_perpetual_is_filled_by_the_rule_that_the_books_show(
    store, configure, logs, tables, chosen, profit, words
):
    settle = Settler(store, configure(NO_FEES | {"rules.perp_fill": chosen}), logs)
    assert (await settle(game(logs, **tables)))[1] == pytest.approx(profit, abs=0.05)
    books = await settle.books()
    assert words in books.summary + "".join(books.warnings)


@pytest.mark.parametrize(("pnl", "profit"), [(0, 37.5), (9, None)])
async def test_closes_that_contradict_the_prices_stop_the_pay_though_the_opens_fit(
    settle, logs, pnl, profit
):
    tables = perpetual_tables()
    early, closed_at = START - timedelta(hours=2), START - timedelta(minutes=70, seconds=10)
    opened = tables["PerpPosition"][1] | {"size": 10, "openedAt": early.isoformat()}
    closed = opened | {"closedAt": closed_at.isoformat(), "realizedPnL": 2.5 + pnl}
    tables["PerpPosition"] += [opened | {"id": f"o{number}"} for number in range(4)]
    tables["PerpPosition"] += [closed | {"id": f"c{number}"} for number in range(6)]
    assert (await settle(game(logs, **tables)))[1] == pytest.approx(profit, abs=0.1)
    assert ("not UTC" in "".join((await settle.books()).warnings)) == (profit is None)


async def test_books_that_arrive_later_score_a_perpetual_again(settle, logs):
    tables = perpetual_tables()
    assert (await settle(game(logs, StockPrice=tables["StockPrice"])))[1] == AN_HOURS_MOVE
    assert (await settle(game(logs, **tables)))[1] == pytest.approx(37.5, abs=0.05)


async def test_an_archive_keeps_the_books(settle, store, settings, logs, tmp_path):
    profits = await settle(game(logs, Position=BY_REDEEMING, **perpetual_tables()))
    storage = archive_storage(settings)
    await Archiver(store, storage, settings).archive_window(WINDOW)
    fetch_archive(storage, WINDOW, tmp_path / "fetched")
    elsewhere = settings.model_copy(update={"home": tmp_path / "elsewhere"})
    async with open_store(elsewhere) as other:
        assert await Settler(other, elsewhere, tmp_path / "fetched")() == profits
    assert profits == (REDEEMED, pytest.approx(37.5, abs=0.05))


def as_postgres_text(value):
    text = "\\N" if value is None else str(value).replace("\\", "\\\\")
    return text.replace("\n", "\\n").replace("\t", "\\t")


@pytest.mark.parametrize(
    "prompt", ['Say "yes"\tor no,\nin C:\\new or \\N.', "Two lines,\nand no quote."]
)
@pytest.mark.parametrize("cell", [as_postgres_text, lambda value: str(value or "")])
async def test_a_tsv_keeps_its_prompts_with_or_without_postgresqls_escapes(
    store, settings, logs, prompt, cell
):
    (step,) = steps(1, 1)
    record = row(1, [step | {"llmCalls": [call(1, userPrompt=prompt * 3)]}], archetype=None)
    assert json.dumps(prompt * 3) in record["stepsJson"]
    put(logs / "a.tsv", "\t".join(record) + "\n" + "\t".join(map(cell, record.values())) + "\n")
    assert (await ingest(store, settings, [logs])).accepted == 1
    async with store.read() as db:
        (trajectory,) = (await load_trajectories(db, await sample_keys(db, 1))).values()
    assert trajectory.steps[0].llm_calls[0].user_prompt == prompt * 3


@pytest.mark.parametrize(("entry_price", "reconciles"), [(95, True), (85, False), (105, False)])
def test_a_position_that_was_added_to_has_the_mean_of_its_fills(entry_price, reconciles):
    """One trade moves a quote by 30% at most, so shorts at 70 and at 80 fill at 91 and at 100."""
    opened, later = START + timedelta(minutes=1), START + timedelta(minutes=9)
    held = [PerpPosition(-100, entry_price, opened, None, None)]
    record = PerpRecord(100, open_positions_over_time(held))
    check = check_fills([PerpBooks(record, held, [(START, 70), (later, 80)])], (START, later))
    assert check.adds_up("curve") == reconciles
