"""One prompt and reply get one reward: from the logs, online, and at the gate."""

import json
from functools import partial

import pytest

from babylon_rl.envs.episodes import EpisodeSpec
from babylon_rl.envs.simulator import SimulatorEnv
from babylon_rl.evaluation.episodes import WorldEpisode
from babylon_rl.evaluation.runner import EvalSet, baseline
from babylon_rl.evaluation.sequential import Trial
from babylon_rl.game.chat import Reply
from babylon_rl.ingestion.ingest import ingest
from babylon_rl.pipeline.evidence import gather_evidence
from babylon_rl.rewards import scorer
from babylon_rl.rewards.archetypes import load_archetype
from babylon_rl.rewards.lookup import explain
from babylon_rl.rewards.reward import reward
from babylon_rl.rewards.scoring import score
from babylon_rl.sim.recorder import Recording, generate
from babylon_rl.sim.simulation import Simulation
from babylon_rl.sim.world import make_world
from babylon_rl.store.eval_results import TrialState
from babylon_rl.training.rollouts import Rollouts
from tests.records import put

NAME = "sim-episodes-0-1-{hour}"


@pytest.fixture
def store_server():
    return None


def gain_at_the_gate(evidence, text, judged_by, settings):
    """The reward that the gate finds this reply to earn beyond an unreadable one, which gets 0."""
    players = {
        "candidate": lambda episodes: [Reply(text)] * len(episodes),
        "incumbent": lambda episodes: [Reply("No idea.")] * len(episodes),
        "base": baseline("nothing"),
    }
    trial = Trial(evidence, players, TrialState(alpha=0.01), judged_by)
    trial.play(settings.gate)
    return trial.state.over_incumbent.total


class FirstTick(WorldEpisode):
    @property
    def done(self):
        return self.simulation.number > 0


@pytest.mark.parametrize("hour", range(6))
@pytest.mark.parametrize("wrapping", ["{}", "Here you are: {}"])
async def test_one_prompt_and_reply_get_one_reward(
    store, configure, logs, tmp_path, hour, wrapping
):
    generate(logs, Recording(hours=hour + 1, agents=1, prompts="full", skill=0))
    name = NAME.format(hour=hour)
    row = json.loads((logs / f"trajectories/{name}-0.json").read_text())["trajectory"]
    first = json.loads(row["stepsJson"])[0]
    text = first["llmCalls"][0]["response"] = wrapping.format(first["llmCalls"][0]["response"])
    logged = put(logs / "one.json", row | {"stepsJson": json.dumps([first])})
    settings = configure({"training.archetype": "trader", "benchmark.evidence": "replay"})
    await ingest(store, settings, [logged, logs / "market_outcomes.jsonl"])
    await score(store, settings)
    (sheet,) = await explain(store, settings, f"{name}-0")

    world = make_world(f"logs/{name}")
    env = SimulatorEnv(Simulation(world), "full", "trader")
    sampled = Reply(text, prompt=(1,), tokens=(2,), logprobs=(-1.0,))
    (online,) = Rollouts(settings, tmp_path, None).samples([[env.pay(sampled)]])

    judged_by = partial(reward, archetype=load_archetype("trader", None), settings=settings.rewards)
    scenario = EvalSet(
        "scenarios", [partial(FirstTick, EpisodeSpec(name, "", "", "trader", world, "full"))], ()
    )
    at_the_gate = [
        gain_at_the_gate(evidence, text, judged_by, settings)
        for evidence in (scenario, await gather_evidence(store, settings, [], seed=""))
    ]

    assert env.prompt.user == first["llmCalls"][0]["userPrompt"]
    # Logs round a perpetual's closing price to the cent.
    assert [online.reward, *at_the_gate] == pytest.approx([sheet["reward"]] * 3, abs=5e-4)


async def test_a_new_version_of_the_reward_scores_every_window_again(
    store, settings, logs, monkeypatch
):
    generate(logs, Recording(hours=2, agents=2))
    await ingest(store, settings, [logs])
    await score(store, settings)
    assert (await score(store, settings)).windows == []
    monkeypatch.setattr(scorer, "REWARD_VERSION", scorer.REWARD_VERSION + 1)
    assert len((await score(store, settings)).windows) == 2
