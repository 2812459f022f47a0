import random

import pytest

from babylon_rl.evaluation.gate import judge
from babylon_rl.evaluation.play import Play, model_policy, oracle_policy, play
from babylon_rl.inference.chat import Reply
from babylon_rl.market.world import make_world
from babylon_rl.settings import GateSettings

WORLDS = [make_world(f"gate/{number}") for number in range(50)]


def played(pnl, unreadable=0, drawdown=0.0):
    return Play(
        pnl=pnl,
        drawdown=[drawdown] * len(pnl),
        decisions=100,
        unreadable=unreadable,
        refused=0,
        staked=0,
    )


def always(reply):
    return play(model_policy(lambda prompts: [reply] * len(prompts), "compact"), WORLDS, "")


def test_a_good_trader_is_promoted_over_one_that_holds_but_not_over_itself():
    good, holder = play(oracle_policy, WORLDS, ""), always(Reply('{"action":"WAIT"}'))
    assert judge(good, holder, GateSettings())[0] == "promoted"
    assert judge(good, good, GateSettings())[0] == "rejected"


def test_a_cut_off_reply_is_a_failure_and_not_a_hold():
    assert always(Reply('{"action":"WAIT"}', cut_off=True)).unreadable == 150
    assert always(Reply('{"action":"WAIT"}')).unreadable == 0


@pytest.mark.parametrize(
    ("candidate", "incumbent", "verdict", "cause"),
    [
        (played([9, 11] * 9, unreadable=6), played([0] * 18), "rejected", "unreadable"),
        (played([9, 11] * 9, drawdown=0.3), played([0] * 18), "rejected", "drawdown"),
        (played([0] * 18), played([-50, -60] * 9), "rejected", "doing nothing"),
        (played([-90, 110] * 9), played([0] * 18), "inconclusive", "luck"),
        (played([101, 1002] * 9), played([100, 1000] * 9), "promoted", "1.50"),
    ],
)
def test_verdicts(candidate, incumbent, verdict, cause):
    found, reason = judge(candidate, incumbent, GateSettings())
    assert found == verdict
    assert cause in reason


def test_the_error_rate_is_set_for_the_day():
    rng, nothing = random.Random(0), played([0.0] * 30)
    useless = [played([rng.gauss(0, 1) for _ in range(30)]) for _ in range(24 * 200)]

    def days_with_a_promotion(settings):
        passed = [judge(one, nothing, settings)[0] == "promoted" for one in useless]
        return sum(any(passed[day * 24 : day * 24 + 24]) for day in range(200)) / 200

    assert days_with_a_promotion(GateSettings()) < 0.08
    assert days_with_a_promotion(GateSettings(tests_per_day=1)) > 0.6
