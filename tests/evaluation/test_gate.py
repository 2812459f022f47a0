import itertools
import random
from dataclasses import replace
from functools import partial

import pytest

from babylon_rl.evaluation.episodes import scenario_evidence
from babylon_rl.evaluation.gate import InterimAnalysis, PairedResults, decide, plan_analyses
from babylon_rl.evaluation.runner import yardstick
from babylon_rl.evaluation.statistics import p_value
from babylon_rl.game.chat import Reply
from babylon_rl.pipeline.trial import try_players
from babylon_rl.rewards.archetypes import load_archetypes
from babylon_rl.rewards.reward import Reward, reward
from babylon_rl.settings import BenchmarkSettings, GameRules, GateSettings, RewardSettings
from babylon_rl.sim.prompts import render_reply
from tests.players import trade_in

GATE, LEVEL = GateSettings(), 0.05 / 24
EVIDENCE = scenario_evidence(BenchmarkSettings(runs=16, ticks=3), GameRules(), "test", "compact")
NOTHING, RANDOM, SCRIPTED, ORACLE = map(yardstick, ("nothing", "random", "scripted", "oracle"))


def staking(player, stake):
    def decide(episodes):
        trades = map(trade_in, player(episodes))
        return [Reply(render_reply(one and replace(one, stake=stake), "compact")) for one in trades]

    return decide


def always(reply):
    return lambda episodes: [reply] * len(episodes)


def except_as(archetype):
    """Twice the oracle's stakes, but as this archetype it holds."""
    return staking(
        lambda episodes: [
            one.yardstick("nothing" if one.archetype == archetype else "oracle") for one in episodes
        ],
        100,
    )


def ruling(candidate, incumbent=None, base=NOTHING, reward=None, gate=GATE):
    players = {"candidate": candidate, "base": base} | (
        {"incumbent": incumbent} if incumbent else {}
    )
    result = try_players(EVIDENCE, players, LEVEL, gate, reward)
    verdict, reason = decide(
        PairedResults(**result["tally"]), InterimAnalysis(**result["look"]), gate
    )
    return verdict, reason, result["look"]["cases"]


@pytest.mark.parametrize(
    ("candidate", "incumbent", "cause"),
    [
        pytest.param(SCRIPTED, SCRIPTED, "no better than the live model", id="itself"),
        pytest.param(NOTHING, None, "no better than the base model", id="only holds"),
        pytest.param(RANDOM, always(Reply("Hm.")), "no better|too likely", id="only the format"),
        pytest.param(staking(RANDOM, 900), None, "drawdown|no better|too likely", id="gambles"),
        pytest.param(
            always(Reply('<think>If {"action":"WAIT"', truncated=True)),
            None,
            "cut off",
            id="thinks",
        ),
        pytest.param(except_as("whale"), ORACLE, "as whale", id="fails one archetype"),
    ],
)
def test_what_is_not_promoted(candidate, incumbent, cause):
    verdict, reason, _ = ruling(candidate, incumbent)
    assert verdict != "promoted"
    assert any(words in reason for words in cause.split("|"))


def test_a_better_model_is_promoted_and_a_clear_case_ends_early():
    assert ruling(ORACLE, SCRIPTED)[0] == "promoted"
    assert ruling(ORACLE)[::2] == ("promoted", 52)
    assert ruling(ORACLE, gate=GateSettings(stop_early=False))[::2] == ("promoted", 208)
    assert ruling(NOTHING, ORACLE)[::2] == ("rejected", 52)


def test_beating_a_poor_live_model_is_not_enough_if_the_base_model_is_better():
    assert "than the base model" in ruling(SCRIPTED, NOTHING, base=ORACLE)[1]


def test_an_archetypes_adapter_is_judged_on_its_reward_with_pnl_as_a_guard():
    def fenced(episodes):
        return [Reply(f"```json\n{reply.text}\n```") for reply in ORACLE(episodes)]

    def reward_of(name):
        return partial(reward, archetype=load_archetypes(None)[name], settings=RewardSettings())

    assert ruling(ORACLE, fenced)[0] == "rejected"
    assert ruling(ORACLE, fenced, reward=reward_of("researcher"))[0] == "promoted"
    verdict, reason, _ = ruling(
        SCRIPTED,
        staking(fenced, 40),
        reward=lambda made: Reward({"bare": made.intent.bare}, {"bare": 1}),
    )
    assert (verdict, "clearly less" in reason) == ("rejected", True)


def test_a_deep_drawdown_rejects_a_winner():
    assert "drawdown" in ruling(ORACLE, gate=GateSettings(max_drawdown=0.001))[1]


@pytest.mark.parametrize("cases", [1, 52, 100, 400])
def test_the_looks_spend_exactly_the_level(cases):
    looks = plan_analyses(cases, LEVEL)
    assert sum(look.level for look in looks) == pytest.approx(LEVEL)
    assert [look.is_last for look in looks] == [look.cases == cases for look in looks]


@pytest.mark.parametrize("tail", [0.5, 3, 100])
def test_the_chance_of_luck_is_a_true_bound_over_every_flip_of_the_signs(tail):
    rng = random.Random(0)
    sizes = [rng.paretovariate(tail) for _ in range(12)]
    chances = [p_value(gains) for gains in itertools.product(*((one, -one) for one in sizes))]
    for level in (0.002, 0.01, 0.1, 0.6):
        assert sum(chance <= level for chance in chances) <= level * len(chances)
    assert min(chances) < 0.6
