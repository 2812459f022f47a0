"""What a recorded prompt pays. The expected figures are worked out from the game's rules."""

from dataclasses import replace
from datetime import timedelta

import pytest

from babylon_rl import parse_trajectory
from babylon_rl.envs.loading import RecordedPrompt, ReplayBundle, bundle, unbundle
from babylon_rl.envs.recorded import recorded_calls
from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.chat import Reply
from babylon_rl.game.history import PerpRecord, Resolution
from babylon_rl.game.markets import Payout, PoolPosition, Reserves
from babylon_rl.game.replies import write_reply
from babylon_rl.settings import GameRules
from tests import venues
from tests.players import trade_reply
from tests.replays import CROWD, HOUR, NO_FEES, RESERVES, done, market, minutes, replay

OWN_POSITION = PoolPosition("agent-1", True, 200, 0.26)


def profit(env, *trade, **more):
    return env.pay(trade_reply(*trade, **more)).profit


def test_a_winner_gets_its_share_of_the_losers_deposits():
    shares = 8000 * 100 / 2100
    env = replay({"markets": {"31": market()}})
    assert profit(env, "31", "buy_yes", 100) == pytest.approx(2000 * shares / (1200 + shares))


def test_a_loser_loses_its_stake_and_no_more():
    env = replay({"markets": {"31": market()}}, rules=GameRules())
    assert profit(env, "31", "buy_no", 100) == -100


def test_with_no_losers_a_winner_only_pays_the_fee():
    env = replay({"markets": {"31": market(positions=CROWD[:1])}}, rules=GameRules())
    assert profit(env, "31", "buy_yes", 100) == pytest.approx(-0.1)


@pytest.mark.parametrize(
    ("positions", "payout"), [(None, 1), (CROWD[:1], 0), (CROWD, 2000 * 8000 / 33200 / 400)]
)
def test_a_winning_bet_says_how_much_of_its_quote_was_paid(positions, payout):
    env = replay({"markets": {"31": market(positions=positions)}})
    assert env.pay(trade_reply("31", "buy_yes", 100)).settlement.bet.payout == pytest.approx(payout)


def test_a_large_bet_dilutes_itself():
    env = replay({"markets": {"31": market()}})
    assert profit(env, "31", "buy_yes", 500) < 3 * profit(env, "31", "buy_yes", 100)


@pytest.mark.parametrize(
    ("record", "rules"),
    [(market(positions=None), NO_FEES), (market(), NO_FEES.model_copy(update={"payout": "share"}))],
)
def test_with_no_pool_a_right_share_pays_one(record, rules):
    env = replay({"markets": {"31": record}}, rules=rules)
    assert profit(env, "31", "buy_yes", 100) == pytest.approx(400)


@pytest.mark.parametrize(
    ("side", "position"),
    [("buy_yes", (True, 8000 / 21, 21 / 80)), ("buy_no", (False, 2000 / 81, 81 / 20))],
)
def test_the_recorded_trade_is_taken_out_of_the_pool(side, position):
    logged = trade_reply("31", side, 100)
    with_it = market(positions=[*CROWD, PoolPosition("agent-1", *position)])
    traded = replay({"markets": {"31": with_it}}, logged, done(logged, shares=position[1]))
    untouched = replay({"markets": {"31": market()}})
    assert profit(traded, "31", "buy_yes", 50) == pytest.approx(
        profit(untouched, "31", "buy_yes", 50)
    )


def test_a_recorded_trade_that_was_sold_later_is_not_taken_out_twice():
    logged = trade_reply("31", "buy_yes", 100)
    sold = market(positions=[*CROWD, PoolPosition("agent-1", True, 0, 0.26)])
    env = replay({"markets": {"31": sold}}, logged, done(logged, shares=380))
    assert env.logged.profit == profit(replay({"markets": {"31": market()}}), "31", "buy_yes", 100)


def test_the_games_own_reserves_refine_a_rounded_quote_but_never_contradict_it():
    def paid(reserves):
        record = market(trades=[(minutes(-1), reserves), (minutes(1), Reserves(1000, 16000))])
        return profit(replay({"markets": {"31": record}}), "31", "buy_yes", 100)

    assert paid(Reserves(8080, 16e6 / 8080)) > paid(RESERVES)
    assert paid(RESERVES.at_chance(0.23)) == pytest.approx(paid(RESERVES))


@pytest.mark.parametrize(("age", "unknown"), [(1, None), (30, "stale_quote")])
def test_a_quote_that_the_market_had_long_left_pays_nothing(age, unknown):
    record = market(trades=[(minutes(-60), RESERVES), (minutes(-age), Reserves(4000, 4000))])
    env, bet = replay({"markets": {"31": record}}), trade_reply("31", "buy_yes", 100)
    assert env.pay(bet).settlement.unknown == env.cut_down().pay(bet).settlement.unknown == unknown


def test_where_shares_redeem_a_favourite_that_wins_can_lose_money():
    record = market(Resolution.NO, payout=Payout.REDEEM)
    assert profit(replay({"markets": {"31": record}}), "31", "buy_no", 100) == pytest.approx(
        2000 * 100 / 8100 - 100
    )


@pytest.mark.parametrize("side", ["buy_yes", "buy_no"])
@pytest.mark.parametrize(
    ("record", "unknown"),
    [(market(payout=None), "books_differ"), (market(last_reserves=None), "no_reserves")],
)
def test_a_pool_that_cannot_be_paid_from_pays_neither_winner_nor_loser(record, unknown, side):
    settlement = replay({"markets": {"31": record}}).pay(trade_reply("31", side, 100)).settlement
    assert (settlement.state, settlement.unknown) == ("unsettled", unknown)


def test_a_recorded_bet_with_no_position_was_sold_if_the_books_add_up_without_it():
    logged = trade_reply("31", "buy_yes", 100)

    def paid(**more):
        return replay({"markets": {"31": market(**more)}}, logged, done(logged)).logged.profit

    assert paid(is_proven=True) == replay({"markets": {"31": market()}}).pay(logged).profit
    assert paid() is None


@pytest.mark.parametrize("first_trade", [-2, 1])
@pytest.mark.parametrize("positions", [None, [], CROWD, [*CROWD, OWN_POSITION]])
def test_cut_down_to_the_rows_that_it_needs_it_pays_every_action_alike(first_trade, positions):
    trades = [
        (minutes(first_trade + n), Reserves(8000 * (n + 1), 2000 * (n + 1))) for n in range(5)
    ]
    record = market(positions=positions, trades=trades, last_reserves=None)
    logged = trade_reply("31", "buy_yes", 100)
    env = replay({"markets": {"31": record}}, logged, done(logged, shares=380))
    replies = [Reply(write_reply(trade)) for trade in env.actions([10, 100])]
    cut_down = env.cut_down()
    assert list(map(cut_down.pay, replies)) == list(map(env.pay, replies))
    assert len(cut_down.history.markets["31"].trades) < len(trades)
    assert set(cut_down.history.markets["31"].positions or ()) <= {OWN_POSITION}


@pytest.mark.parametrize(
    ("record", "amount", "refusal"),
    [
        (market(), 2000, "moves_price_too_far"),
        (market(ends_at=minutes(-1)), 10, "market_ended"),
        (market(ends_at=minutes(60), resolved_at=minutes(-1)), 10, "market_resolved"),
    ],
)
def test_a_buy_that_the_market_would_refuse_earns_nothing(record, amount, refusal):
    decision = replay({"markets": {"31": record}}).pay(trade_reply("31", "buy_yes", amount))
    assert (decision.refusal, decision.profit, decision.trade) == (refusal, 0, None)


def at_a_venue(listed, order, history):
    record = parse_trajectory(venues.record([listed], [order]))
    return replace(replay(history), call=recorded_calls(record, NO_FEES, 1)[0])


@pytest.mark.parametrize(
    ("times", "refusal"),
    [
        ({"resolved_at": -1}, "market_resolved"),
        ({"resolved_at": 0}, "market_resolved"),
        ({"resolved_at": 1, "ends_at": -1}, "market_ended"),
        ({"resolved_at": 1}, None),
    ],
)
def test_a_market_that_is_over_refuses_a_venues_logged_order_as_it_does_a_models(times, refusal):
    times = {name: venues.START + timedelta(hours=hours) for name, hours in times.items()}
    history = {"markets": {"NEUTRAL:7": market(positions=None, last_reserves=None, **times)}}
    env = at_a_venue(venues.bet(), venues.order(), history)
    own = [env.call.asking_for(Trade("neutral:7", Side.BUY_YES, stake)) for stake in (0.4, 0.2)]
    decisions = [env.logged, *map(env.pay, own)]
    assert {(made.refusal, made.profit > 0) for made in decisions} == {(refusal, not refusal)}


def test_a_price_that_was_due_before_the_decision_pays_nobody():
    history = {"window_outcomes": {("NEUTRAL:BTC@2025-03-15T09:05:00", False): {HOUR: 110.0}}}
    env = at_a_venue(venues.price(), venues.order("BTC", "long"), history)
    assert env.logged.profit == pytest.approx(0.04)
    late = replace(env, call=replace(env.call, time=venues.START + timedelta(hours=25)))
    own = late.call.asking_for(replace(late.call.trade, stake=0.2))
    assert late.logged.refusal == late.pay(own).refusal == "market_resolved"


@pytest.mark.parametrize("trade", [("31", "buy_yes", 100), ("55", "sell_yes", 0)])
def test_a_cancelled_market_neither_wins_nor_loses(trade):
    cancelled = dict.fromkeys(["31", "55"], market(Resolution.CANCELLED))
    assert profit(replay({"markets": cancelled}, rules=GameRules()), *trade) == 0


@pytest.mark.parametrize(("hours_later", "state"), [(3, "waiting"), (100, "unsettled")])
def test_the_market_table_outranks_market_outcomes(hours_later, state):
    history = {
        "markets": {"31": market(Resolution.OPEN)},
        "window_outcomes": {("31", True): {HOUR: 0.0}},
    }
    decision = replay(history, hours_later=hours_later).pay(trade_reply("31", "buy_no", 10))
    assert (decision.settlement.state, decision.profit) == (state, None)


@pytest.mark.parametrize(("amount", "shares"), [(0, 100), (10, 50), (5000, 100)])
def test_a_sale_gives_up_at_most_what_was_held(amount, shares):
    env = replay({"markets": {"55": market()}})
    proceeds, kept = 2000 * shares / (8000 + shares), 0.5 * shares + 2000 * shares / 1200
    assert profit(env, "55", "sell_yes", amount) == pytest.approx(proceeds - kept)


def test_a_recorded_sale_is_put_back_in_the_pool():
    logged = trade_reply("55", "sell_yes", 0)
    env = replay({"markets": {"55": market()}}, logged, done(logged, side="sold_YES", shares=100))
    assert env.logged.profit == pytest.approx(2000 / 81 - 50 - 2000 * 100 / 1300)


def test_where_the_prompt_lists_no_holdings_the_record_says_what_was_held():
    logged, prompt = trade_reply("31", "sell_yes", 500), '- [31] "Open?" (YES: 40.0%)'
    history = {"window_outcomes": {("31", True): {HOUR: 1.0}}}
    env = replay(history, logged, done(logged, side="sold_YES", shares=20), prompt=prompt)
    assert env.logged.profit == pytest.approx(8 - 20)
    assert env.pay(trade_reply("31", "sell_no", 5)).settlement.unknown == "no_holding"


PRICES = {
    "prices": {
        "ACME": [(minutes(-5), 99), (minutes(55), 110), (minutes(61), 500)],
        "BOLT": [(minutes(30), 30)],
    },
    "priced_until": minutes(61),
}


def test_a_perpetual_gets_the_last_price_within_an_hour_at_a_leverage_of_one():
    env = replay(PRICES, rules=GameRules())
    assert profit(env, "ACME", "open_long", 100, leverage=10) == pytest.approx(10 - 0.2)


def test_leverage_counts_where_the_rules_allow_it():
    env = replay(PRICES, rules=NO_FEES.model_copy(update={"max_leverage": 20}))
    assert profit(env, "ACME", "open_long", 100, leverage=5) == pytest.approx(50)
    assert profit(env, "ACME", "open_short", 100, leverage=20) == -100


def test_a_close_takes_the_whole_position_whatever_the_amount():
    assert profit(replay(PRICES), "BOLT", "close_position", 1) == pytest.approx(-200 / 50 * 10)


@pytest.mark.parametrize(("amount", "closed", "opened"), [(50, 50, 0), (300, 200, 100)])
def test_an_open_against_a_position_closes_it_first(amount, closed, opened):
    expected = -closed / 50 * 10 + opened * (30 / 40 - 1)
    assert profit(replay(PRICES), "BOLT", "open_long", amount) == pytest.approx(expected)


def on_a_curve(later, ticker="ACME", quote=100, **record):
    """A perpetual that is quoted a quarter above its base price."""
    return {
        "prices": {ticker: [(minutes(-1), quote), (minutes(60), later)]},
        "priced_until": minutes(60),
        "perpetuals": {ticker: PerpRecord(0.8 * quote, **record)},
    }


def test_a_perpetual_is_opened_on_its_curve_whether_or_not_the_trade_was_logged():
    history = on_a_curve(100, prices_return=True, trades=[(minutes(-9), 4000, 4000)])
    logged = trade_reply("ACME", "open_long", 1000)
    fill, exit_price = 80 * 1.01 * 1.0125, 100 / (1 + 1000 / (400_000 * 1.25**0.5))
    expected = pytest.approx(1000 * (exit_price / fill - 1))
    assert replay(history, logged, done(logged)).logged.profit == expected
    assert replay(history).pay(logged).profit == expected


@pytest.mark.parametrize("side", ["open_long", "open_short"])
@pytest.mark.parametrize("was_logged", [False, True])
def test_where_a_reset_lasts_an_open_gains_nothing_from_it(side, was_logged):
    trade = trade_reply("ACME", side, 1000)
    if was_logged:
        reset = 80 * (1 + (1 if side == "open_long" else -1) / 400) ** 2
        env = replay(on_a_curve(reset, trades=[(minutes(0.1), 0, 0)]), trade, done(trade))
    else:
        env = replay(on_a_curve(100))
    assert env.pay(trade).profit == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize(("other_trades", "expected"), [(0, 0), (1, -200 / 50 * 8)])
def test_a_close_is_measured_against_the_price_that_it_did_not_reset(other_trades, expected):
    close = trade_reply("BOLT", "close_position", 0)
    history = on_a_curve(32, "BOLT", 40, trades=[(minutes(1), 0, 0)] * (1 + other_trades))
    assert replay(history, close, done(close)).logged.profit == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize(
    ("trade", "interest", "refusal"),
    [
        (("ACME", "open_long", 1500), 0, "above_limit"),
        (("ACME", "open_long", 1500), 20_000, None),
        (("BOLT", "open_short", 900), 0, "above_limit"),
    ],
)
def test_open_interest_raises_the_limit_on_a_position(trade, interest, refusal):
    history = on_a_curve(100, trades=[(minutes(-9), 0, interest)])
    env = replay(history, rules=GameRules(max_perp_size=1000))
    assert env.pay(trade_reply(*trade)).refusal == refusal


def test_a_quote_that_matches_by_chance_pays_nothing_when_the_others_are_off():
    prompt = "".join(f"- {ticker}: Some Corp @ $100.00\n" for ticker in ("ACME", "BOLT", "CORE"))

    def unknown(*known):
        prices = [[(minutes(-1), price), (minutes(60), 110)] for price in known]
        history = {"prices": dict(zip(("ACME", "BOLT", "CORE"), prices, strict=True))}
        env = replay(history | {"priced_until": minutes(60)}, prompt=prompt)
        return env.pay(trade_reply("ACME", "open_long", 100)).settlement.unknown

    assert unknown(100, 100, 102) is None
    assert unknown(102, 100, 100) == unknown(100, 102, 102) == "stale_quote"


def test_a_training_job_pays_by_the_same_books():
    markets = {"31": market(payout=Payout.REDEEM), "55": market(payout=None)}
    env = replay(on_a_curve(90, trades=[(minutes(-9), 500, 500)]) | {"markets": markets})
    saved = ReplayBundle.model_validate_json(bundle([RecordedPrompt(env)])[0].model_dump_json())
    (again,) = unbundle([saved], env.options)
    replies = [Reply(write_reply(trade)) for trade in env.actions([100])]
    assert list(map(again.pay, replies)) == list(map(env.pay, replies))


def test_a_post_cannot_invent_a_holding():
    assert replay(PRICES).pay(trade_reply("ACME", "close_position", 1)).refusal == "not_held"


def test_a_perpetual_waits_until_the_prices_reach_its_hour():
    env = replay(PRICES | {"priced_until": minutes(55)}, hours_later=1)
    assert env.pay(trade_reply("ACME", "open_long", 100)).settlement.state == "waiting"


@pytest.mark.parametrize(("hours", "expected"), [(0, pytest.approx(20)), (1, None)])
def test_with_no_price_history_only_its_own_windows_end_settles_a_perpetual(hours, expected):
    closing = {("ACME", False): {HOUR + timedelta(hours=hours): 120.0}}
    assert profit(replay({"window_outcomes": closing}), "ACME", "open_long", 100) == expected


def test_a_price_from_before_the_decision_settles_nothing():
    stale = {"prices": {"ACME": [(minutes(-5), 90), (minutes(90), 200)]}}
    env = replay(stale | {"priced_until": minutes(90)})
    assert env.pay(trade_reply("ACME", "open_long", 100)).settlement.unknown == "no_price"


def test_the_games_correction_of_the_logged_reply_holds_for_a_copy_too():
    logged = trade_reply("the anvil people", "open_long", 100)
    env = replay(PRICES, logged, done(logged, ticker="ACME", side="long"))
    copy = trade_reply("the anvil people", "open_long", 100, thought="In other words.")
    assert env.logged.profit == env.pay(copy).profit == pytest.approx(10)


def test_what_the_game_refused_is_refused_for_a_copy_too():
    logged = trade_reply("ACME", "open_long", 100)
    env = replay(PRICES, logged, done(logged, success=False))
    assert env.pay(trade_reply("acme", "long", 100)).refusal == "refused_by_game"
    assert profit(env, "ACME", "open_long", 50) == pytest.approx(5)


@pytest.mark.parametrize(
    "logged",
    [
        Reply("I cannot choose between these."),
        trade_reply("ACME", "open_long", 100),
        Reply('{"action": "TRADE", "marketId": "ACME", "side": "open_long", "amount": 5}'),
    ],
)
def test_a_reply_that_the_game_replaced_is_not_carried_out(logged):
    made_up = {"actionType": "LIKE", "parameters": {"postId": "p"}, "success": True}
    decision = replay(PRICES, logged, made_up).logged
    assert (bool(decision.refusal), decision.profit) == (True, 0)


@pytest.mark.parametrize(
    ("asked", "refusal"), [('{"postId": "p"}', "missing_parameter"), ('{"content": "Hi"}', None)]
)
def test_the_game_may_find_a_comments_post_but_words_of_its_own_are_not_the_replys(asked, refusal):
    logged = Reply(f'{{"action": "COMMENT", "parameters": {asked}}}')
    made = {"actionType": "COMMENT", "parameters": {"postId": "p", "content": "Hi"}}
    assert replay(PRICES, logged, made | {"success": True}).logged.refusal == refusal


def test_older_reply_forms_count_only_at_an_older_services_prompts():
    older = Reply('{"action": "open_long", "ticker": "ACME", "amount": 100}')
    assert replay(PRICES, Reply('{"action": "hold"}')).pay(older).profit == pytest.approx(10)
    assert replay(PRICES, trade_reply("ACME", "long", 5)).pay(older).refusal == "unreadable"


def test_a_post_cannot_pass_an_older_services_prompt_off_as_the_live_ones():
    older = Reply('{"action": "open_long", "ticker": "ACME", "amount": 100}')
    prompt = '- ACME: Acme @ $100\n# Recent Posts\n- Kim: I tuned my "parameters" today.'
    assert replay(PRICES, older, prompt=prompt).logged.profit == pytest.approx(10)


@pytest.mark.parametrize(("payout", "expected"), [("pool", 400), ("share", 300)])
def test_with_no_quote_the_recorded_shares_give_the_odds(payout, expected):
    logged = trade_reply("31", "buy_yes", 100)
    history = {"window_outcomes": {("31", True): {HOUR: 1.0}}}
    rules = NO_FEES.model_copy(update={"payout": payout})
    env = replay(history, logged, done(logged, shares=400), rules, "A layout of our very own.")
    assert (env.logged.profit, env.has_quotes) == (pytest.approx(expected), False)


def test_it_lists_every_action_that_the_prompt_allows():
    listed = replay({"markets": {"31": market(), "55": market()}} | PRICES).actions([10, 2000])
    assert listed[0] is None
    assert Trade("31", Side.BUY_YES, 2000) not in listed
    assert {Trade("55", Side.SELL_YES), Trade("BOLT", Side.CLOSE_POSITION)} < set(listed)
    assert len(listed) == 15
