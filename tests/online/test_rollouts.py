import itertools
import json
import re

import httpx
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from babylon_rl.errors import SettingsError, TrainingError, UnavailableError
from babylon_rl.inference.chat import Reply
from babylon_rl.market.world import HEADLINES
from babylon_rl.online.arena import Attempt, SimulatedArena
from babylon_rl.online.bridge_arena import BridgeArena
from babylon_rl.online.bridge_server import bridge_app
from babylon_rl.online.rollouts import Rollouts
from babylon_rl.processes import free_port
from babylon_rl.settings import load_settings
from babylon_rl.training.trainer import Work, fit
from tests import lessons, tiny
from tests.services import web_app


def with_and_against_the_news(prompts):
    """Replies in turn: one that follows the headline, and one that opposes it."""
    replies = []
    for prompt, follows in zip(prompts, itertools.cycle([True, False])):
        bad_news = any(words in prompt.user for words in HEADLINES[-1])
        bet, perp = re.match(r"- (?:\[(\d+)\]|(\w+):)", prompt.user).groups()
        sides = ("buy_no", "buy_yes") if bet else ("open_short", "open_long")
        trade = {"action": sides[follows != bad_news], "market": bet or perp, "amount": 50}
        replies.append(Reply(json.dumps(trade)))
    return replies


@pytest.mark.parametrize("bridged", [False, True])
def test_each_reply_is_executed_in_a_fork_of_one_state(bridged):
    settings = load_settings({"online.states": 40, "online.group_size": 4, "bridge_token": "t"})
    with web_app(bridge_app("t")) as url:
        arena = BridgeArena(url, settings) if bridged else SimulatedArena(settings)
        gains = [
            [one.gain for one in group] for group in arena.play("s", with_and_against_the_news)
        ]
    assert all(group[:2] == group[2:] and group[0] != group[1] for group in gains)
    assert sum(group[0] for group in gains) > 0.2 > -0.2 > sum(group[1] for group in gains)


def test_the_bridge_speaks_the_games_protocol():
    with web_app(bridge_app("t")) as url, httpx.Client(base_url=url) as client:
        assert client.get("/health").json()["initialized"] is False
        assert client.get("/npcs").status_code == 401
        with pytest.raises(SettingsError, match="SIMULATION_BRIDGE_TOKEN"):
            BridgeArena(url, load_settings()).play("s", list)
        client.headers["Authorization"] = "Bearer t"
        assert "POST /init" in client.post("/tick").json()["error"]
        assert "numNPCs" in client.post("/init", json={"numNPCs": 0}).json()["error"]
        cast = client.post("/init", json={"numNPCs": 2, "archetypes": ["degen"]}).json()
        assert cast["archetypes"] == {"npc-0": "degen", "npc-1": "degen"}
        ticker = client.get("/scenario/npc-0").json()["marketState"]["perpMarkets"][0]["ticker"]

        def execute(**action):
            return client.post("/execute", json={"npcId": "npc-0", "action": action}).json()

        assert not execute(type="open_long", ticker=ticker, amount=5000)["success"]
        (held,) = execute(type="open_long", ticker=ticker, amount=100)["newPositions"]
        assert client.post("/tick").json()["tickNumber"] == 1
        assert execute(type="close_position", positionId=held["id"])["newPositions"] == []
        assert "known type" in execute(type="dance")["error"]
        balances = [one["balance"] for one in client.get("/scenarios").json()["scenarios"]]
        assert balances[0] != balances[1] == 1000
        assert client.get("/scenario/nobody").status_code == 404
        assert [client.post("/tick").status_code for _ in range(4)] == [200] * 4
        assert client.post("/reset").json() == {"status": "reset"}


def test_the_bridge_needs_a_token_beyond_loopback(cli):
    assert "SIMULATION_BRIDGE_TOKEN" in cli("bridge", "--host", "0.0.0.0", code=2)["error"]


def game_server(newer, executed, loses=()):
    """A stand-in for the game's own servers, on which YES always wins $10 at the next tick."""
    app, gains, ticked = FastAPI(), {}, {}

    @app.api_route("/{route:path}", methods=["GET", "POST"])
    async def handle(route: str, request: Request):
        if route == "execute":
            executed.append(body := await request.json())
            gains[body["npcId"]] = 10 if body["action"]["type"] == "buy_yes" else -10
            return JSONResponse({"pnl": 999 * newer}, 502 if body["npcId"] in loses else 200)
        if route == "tick":
            ticked.update(gains)
        npc = route.partition("/")[2]
        market = {"id": 7, "question" if newer else "title": "Rain?", "yesPrice": 41, "noPrice": 59}
        older = {"id": "p", "side": "long", "size": 5, "unrealizedPnL": 77 * len(ticked)}
        return {
            "npcIds": ["a", "b", "c"],
            "npcId": npc,
            "balance": 995 + ticked.get(npc, 0),
            "marketState": {"predictionMarkets": [market]},
            "positions": [older],
            "recentNews": [{"content": "Clouds."}],
        }

    return app


@pytest.mark.parametrize("newer", [False, True])
def test_a_server_that_cannot_fork_is_judged_by_balances_and_never_trades_twice(newer):
    def ask(prompts):
        assert '- [7] "Rain?"\n    YES: 41% | NO: 59%' in prompts[0].user
        sides = ("buy_yes", "buy_no", "buy_yes")
        return [Reply(json.dumps({"action": side, "market": 7, "amount": 5})) for side in sides]

    with web_app(game_server(newer, executed := [], loses="c")) as url:
        (group,) = BridgeArena(url, load_settings({"online.states": 1})).play("s", ask)
    assert [attempt.gain for attempt in group] == [0.01, -0.01]
    assert [one["npcId"] for one in executed] == ["a", "b", "c"]


def test_a_bridge_that_is_down_is_worth_a_retry():
    with pytest.raises(UnavailableError, match="--bridge-url"):
        BridgeArena(f"http://127.0.0.1:{free_port()}", load_settings()).play("s", list)


class LowTokensPay:
    """A tiny model cannot write a trade, so here it is paid for its first token."""

    def play(self, seed, ask):
        return [[Attempt(one, 0.01 * (one.tokens[0] < 128)) for one in ask([lessons.UP] * 16)]]


def train_online(model, folder, changes=None, arena=None, parent=None, vllm_url=None):
    online = {"training.mode": "online", "training.max_steps": 12, "online.max_reply_tokens": 2}
    settings = lessons.settings(model, online | (changes or {}))
    rollouts = Rollouts(settings, folder, vllm_url)
    rollouts.arena = arena or rollouts.arena
    return fit(Work(lessons.groups(4), folder, parent, rollouts), settings)["curve"]


def test_the_policy_learns_from_a_ratio_of_one_and_a_kl_of_zero(tmp_path):
    noisy, parent = (
        tiny.save(tmp_path / "noisy", attention_dropout=0.5),
        tiny.save_adapter(tmp_path / "p"),
    )
    curve = train_online(
        noisy, tmp_path / "job", {"online.kl_weight": 0.01}, LowTokensPay(), parent
    )
    moved = [step for step in curve if step["tokens"]]
    assert [step["ratio"] for step in moved] == pytest.approx([1] * len(moved), abs=1e-4)
    assert moved[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert moved[-1]["kl"] > 0.01
    assert moved[-1]["reward"] > 1.3 * moved[0]["reward"]


def test_vllm_gets_each_new_adapter_under_a_new_name(tiny_model, tmp_path, vllm):
    curve = train_online(
        tiny_model, tmp_path, {"training.max_steps": 3}, LowTokensPay(), vllm_url=vllm.url
    )
    asked = [body for path, body in vllm.requests if path == "v1/chat/completions"]
    assert (len({body["model"] for body in asked}), asked[0]["n"], vllm.roots) == (3, 16, {})
    assert [step["ratio"] for step in curve] == pytest.approx([1] * 3, abs=1e-4)


def test_hybrid_takes_both_kinds_of_step(tiny_model, tmp_path):
    curve = train_online(tiny_model, tmp_path, {"training.mode": "hybrid"}, LowTokensPay())
    assert [step["ratio"] is not None for step in curve] == [False] * 4 + [True]


@pytest.mark.parametrize("mode", ["online", "hybrid"])
def test_a_bridge_on_which_nothing_changes_stops_the_run(tiny_model, tmp_path, mode):
    changes = {"training.mode": mode, "online.states": 1, "online.hybrid_ratio": 0.7}
    with web_app(game_server(True, [])) as url, pytest.raises(TrainingError, match="settle_ticks"):
        train_online(tiny_model, tmp_path, changes | {"online.bridge_url": url})


def test_a_policy_that_has_settled_ends_early_and_is_kept(tiny_model, tmp_path):
    class PaysOnce(LowTokensPay):
        def play(self, seed, ask):
            return super().play(seed, ask) if seed.endswith("/0") else []

    assert len(train_online(tiny_model, tmp_path, arena=PaysOnce())) == 5
    assert (tmp_path / "adapter/adapter_model.safetensors").is_file()


def test_with_no_signal_training_stops_and_says_so(tiny_model, tmp_path):
    with pytest.raises(TrainingError, match="no signal"):
        train_online(tiny_model, tmp_path)


@pytest.mark.parametrize(("kl_weight", "advantages"), [(0, [1, -1]), (0.2, [1, -1, 0, 0])])
def test_a_tied_group_is_kept_only_for_the_kl_term(kl_weight, advantages, tmp_path):
    rollouts = Rollouts(load_settings({"online.kl_weight": kl_weight}), tmp_path, None)
    reply = Reply("{}", prompt=(1,), tokens=(2,), logprobs=(-1.0,))
    groups = [[Attempt(reply, gain) for gain in gains] for gains in ([0.01, 0], [0.02, 0.02])]
    assert [one.advantage for one in rollouts._samples(groups)] == pytest.approx(advantages)
