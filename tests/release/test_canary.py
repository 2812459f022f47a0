"""The watch, on simulated traffic that is routed as the gateway would route it."""

import random
from datetime import UTC, datetime

import pytest
from fastapi import FastAPI
from pydantic import SecretStr
from sqlalchemy import insert

from babylon_rl import deploy, open_store, rollback
from babylon_rl.gateway.routing import version_for
from babylon_rl.ingestion.calls import call_digest
from babylon_rl.ingestion.ingest import ingest
from babylon_rl.release.canary import alpha_at, analysis_due, decide, watch
from babylon_rl.rewards.scoring import score
from babylon_rl.settings import CanarySettings
from babylon_rl.store.canaries import AgentRecord
from babylon_rl.store.deployments import current_routes, live_version
from babylon_rl.store.tables import calls
from babylon_rl.store.versions import get_version
from tests import records
from tests.services import web_app
from tests.versions import add_version


@pytest.fixture
def settings(configure):
    return configure({"canary.stage_hours": 0, "canary.min_calls": 5, "canary.min_settled": 5})


def agent_record(*figures):
    return AgentRecord(**dict(zip(AgentRecord.model_fields, figures, strict=False)))


async def traffic(store, logs, canary, loss=0, errors=0):
    """One call and one trajectory for each of 100 agents. Returns those that got the canary."""
    routes, notes, rows = await current_routes(store), [], []
    rng = random.Random(routes["default"].id)
    for agent in range(100):
        version = version_for(routes, "trader", str(agent))
        call = records.call(userPrompt=f"What now, number {rng.random()}?")
        digest = call_digest(call["systemPrompt"], call["userPrompt"], call["response"])
        served = "fallback" if rng.random() < errors * (version == canary) else version
        note = {"digest": digest, "agent": str(agent), "archetype": "trader", "version": served}
        notes.append(note | {"fate": "answered", "created_at": datetime.now(UTC)})
        pnl, step = (
            rng.gauss(0, 10) - loss * (version == canary),
            records.steps()[0] | {"llmCalls": [call]},
        )
        rows.append(records.row(agent, [step], trajectoryId=digest, finalPnL=pnl))
    async with store.write() as db:
        await db.execute(insert(calls), notes)
    await ingest(
        store, store.opened_with, [records.put(logs / f"{digest}.jsonl", records.lines(*rows))]
    )
    await score(store, store.opened_with)
    return {note["agent"] for note in notes if note["version"] == canary}


@pytest.fixture
async def canary(store):
    await deploy(store, (await add_version(store)).version)
    await deploy(store, version := (await add_version(store)).version, percent=10)
    return version


async def test_a_good_canary_reaches_everyone(store, logs, canary):
    assert [one["action"] for one in await watch(store, store.opened_with)] == ["wait"]
    reached = []
    for percent in (30, 90, 100):
        reached.append(await traffic(store, logs, canary))
        assert [
            (one["action"], one["percent"]) for one in await watch(store, store.opened_with)
        ] == [("widen", percent)]
    assert reached[0] < reached[1] < reached[2]
    assert [len(agents) for agents in reached] == pytest.approx([10, 30, 90], abs=9)
    assert (await live_version(store), await watch(store, store.opened_with)) == (canary, [])
    assert (await rollback(store)).version == "v1.0.0"


@pytest.mark.parametrize(
    ("harm", "words"), [({"loss": 30}, "less P&L"), ({"errors": 0.7}, "calls failed")]
)
async def test_a_harmful_canary_is_rolled_back_for_good(store, logs, canary, harm, words):
    hook, heard = FastAPI(), []

    @hook.post("/secret")
    def hear(body: dict):
        heard.append(body)

    await traffic(store, logs, canary, **harm)
    with web_app(hook) as url:
        async with open_store(
            store.opened_with.model_copy(update={"webhook_url": SecretStr(f"{url}/secret")})
        ) as hooked:
            (news,) = await watch(hooked, hooked.opened_with)
    assert (news["action"], words in news["reason"], heard[0]["version"]) == (
        "roll back",
        True,
        canary,
    )
    assert await traffic(store, logs, canary) == set()
    assert (await get_version(store, canary)).state == "rolled_back"


def test_one_test_agent_whose_calls_all_fail_is_enough():
    others = [agent_record(300, 0, 0.02)] * 9
    assert decide([agent_record(300, 0, 1)], others, 1, 0, CanarySettings()).action == "roll back"
    assert decide([agent_record(300, 0, 0.03)], others, 1, 0, CanarySettings()).action == "wait"


def test_endless_looks_spend_no_more_than_the_error_rate():
    assert 0.049 < 5 * sum(alpha_at(look, CanarySettings()) for look in range(10_000)) < 0.05


def test_looking_often_spends_nothing():
    last, tested = -1, []
    for minutes in range(24 * 60 + 1):
        if (look := analysis_due(minutes / 60, last, CanarySettings())) is not None:
            last, tested = look, [*tested, minutes]
    assert tested == [45, 90, 180, 360, 720, 1440]


def test_widening_waits_for_settled_pnl_but_not_for_agents_who_were_never_picked():
    others = [agent_record(300, 0, 0)] * 9
    assert (
        "min_settled"
        in decide([agent_record(300, 0, 0, 1.0, 29)], others, 3, 6, CanarySettings()).reason
    )
    assert decide([], others, 3, 6, CanarySettings()).action == "widen"
