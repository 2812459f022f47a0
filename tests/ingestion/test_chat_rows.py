import json

import pytest
from sqlalchemy import delete, select, update

from babylon_rl.game.board import read_board
from babylon_rl.ingestion.catalogue import read_trajectories
from babylon_rl.ingestion.formats import parse_trajectory
from babylon_rl.ingestion.identity import earlier_fingerprint
from babylon_rl.ingestion.validation import decision_calls
from babylon_rl.store import tables
from tests.records import lines, put, row

RULES = "You trade for profit in a market game."
MARKETS = '- [7] "Will it rain on Monday?" (YES: 41.0%)'
DECIDE = "Now decide, and answer in JSON."
BET = {"marketId": "7", "side": "buy_yes", "amount": 5}
TRADE = json.dumps({"action": "trade", "parameters": BET})
WAIT = '{"action": "WAIT", "parameters": {}}'
IDS = {"metadata": {"trajectoryId": "t1", "agentId": "ann", "scenarioId": "s1"}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*turns):
    return {"messages": [turn("system", RULES), turn("user", MARKETS), *turns]}


def calling(name, arguments):
    return turn(
        "assistant", None, tool_calls=[{"function": {"name": name, "arguments": arguments}}]
    )


def calls(record):
    return [step.llm_calls[0] for step in parse_trajectory(record).steps]


LOOKUP = chat(calling("news", "{}"), turn("tool", "Clouds gather."), turn("assistant", TRADE))
TWO_USER_TURNS = chat(turn("user", DECIDE), turn("assistant", TRADE)) | IDS
RELEASED_KEY = "59b559d04ff2640f00ed6cd6ef5326ec"
"""What the first release, which lost the markets, stored `TWO_USER_TURNS` under."""


@pytest.mark.parametrize("ids", [{}, IDS])
def test_a_decision_sees_the_tool_call_and_its_result(ids):
    lookup = '{"action": "news", "parameters": {}}'
    expected = f"{MARKETS}\n\n[assistant]\n{lookup}\n\n[tool]\nClouds gather."
    assert calls(LOOKUP | ids)[1].user_prompt == expected


def test_a_lookup_is_no_decision():
    assert [call.response for call in decision_calls(parse_trajectory(LOOKUP), 20)] == [TRADE]


@pytest.mark.parametrize(
    "reply",
    [
        calling("trade", json.dumps(BET)),
        calling("trade", BET),
        turn("assistant", None, function_call={"name": "trade", "arguments": json.dumps(BET)}),
        turn("assistant", [{"type": "tool_use", "name": "trade", "input": BET}]),
        turn("assistant", [{"type": "text", "text": TRADE[:9]}, TRADE[9:]]),
        {"index": 0, "finish_reason": "stop", "message": turn("assistant", TRADE)},
    ],
)
def test_a_trade_is_a_decision_however_it_is_spelt(reply):
    assert [call.response for call in decision_calls(parse_trajectory(chat(reply)), 20)] == [TRADE]


def test_a_result_in_parts_is_kept_and_an_image_is_only_noted():
    parts = [{"type": "tool_result", "content": "Clouds."}, {"type": "image", "source": "AAAA"}]
    prompt = calls(chat(turn("user", parts), turn("assistant", WAIT)))[0].user_prompt
    assert prompt == f"{MARKETS}\n\n{json.dumps(parts[0])}[image]"


def test_two_user_turns_are_both_in_the_prompt():
    assert calls(TWO_USER_TURNS)[0].user_prompt == f"{MARKETS}\n\n{DECIDE}"


def test_developer_turns_join_the_system_prompt():
    record = chat(turn("developer", "Be wary."), turn("assistant", WAIT)) | IDS
    assert calls(record)[0].system_prompt == f"{RULES}\n\nBe wary."


@pytest.mark.parametrize(("said", "price"), [(DECIDE, 0.41), (MARKETS.replace("41", "70"), 0.7)])
def test_a_later_reply_is_priced_at_the_newest_quote_that_it_saw(said, price):
    record = chat(turn("assistant", WAIT), turn("user", said), turn("assistant", TRADE))
    assert read_board(calls(record)[1].user_prompt).quotes[0].price == price


def test_the_exporters_pairs_stay_separate_calls():
    record = chat(turn("assistant", WAIT), turn("user", DECIDE), turn("assistant", TRADE)) | IDS
    assert [call.user_prompt for call in calls(record)] == [MARKETS, DECIDE]


def test_a_very_long_chat_does_not_grow_with_the_square_of_its_length():
    record = chat(*[turn("user", DECIDE * 10), turn("assistant", WAIT)] * 1000)
    assert calls(record)[-1].user_prompt == DECIDE * 10


def rollout(reply, reward):
    choice = {"index": 0, "message": turn("assistant", reply)}
    return {"messages_and_choices": chat(choice)["messages"], "reward": reward, "metadata": {}}


def test_arts_additional_histories_are_further_steps():
    record = rollout(WAIT, 1) | {"additional_histories": [rollout(TRADE, None)]}
    assert [call.response for call in calls(record)] == [WAIT, TRADE]


async def test_each_group_of_arts_own_is_a_scenario(intake, logs):
    groups = [{"trajectories": [rollout(TRADE, top), rollout(WAIT, 0)]} for top in (1, 2)]
    await intake(put(logs / "art.jsonl", lines(*groups)))
    scenarios = await intake.listed("scenario_id")
    assert [scenarios.count(name) for name in scenarios] == [2, 2, 2, 2]


async def test_plain_messages_need_no_ids_reward_or_system_turn(intake, logs):
    rows = [{"messages": [turn("user", MARKETS), turn("assistant", it)]} for it in (TRADE, WAIT)]
    report = await intake(put(logs / "chats.jsonl", lines(*rows, rows[0])))
    assert (report.accepted, report.duplicates, report.reused_ids) == (2, 1, set())


@pytest.mark.parametrize("zero", [0, 0.0, "0", False])
def test_a_reply_with_no_weight_is_only_context(zero):
    record = chat(turn("assistant", TRADE, weight=zero), turn("user", DECIDE))
    record["messages"].append(turn("assistant", WAIT, weight=1))
    (learnt,) = decision_calls(parse_trajectory(record), 5)
    assert learnt.response == WAIT
    assert TRADE in learnt.user_prompt


async def test_a_row_with_nothing_to_imitate_is_set_aside_and_counted(intake, logs):
    bad = chat(turn("assistant", TRADE)) | {"label": False}
    weightless = chat(turn("user", DECIDE), turn("assistant", TRADE, weight=0))
    good = chat(turn("assistant", WAIT, weight=None)) | {"label": True}
    report = await intake(put(logs / "kto.jsonl", lines(bad, weightless, good)))
    assert report.accepted == 1
    assert [reject["code"] for reject in await intake.rejects()] == ["not_training_data"] * 2
    assert not decision_calls(parse_trajectory(bad), 5), "a row that is stored already is learnt"


BESIDE = {"system": RULES, "messages": [turn("user", MARKETS), turn("assistant", TRADE)]}
RESULT = {"type": "tool_result", "content": "Clouds gather."}


def with_result(part):
    return chat(calling("news", "{}"), turn("user", [part]), turn("assistant", TRADE))


@pytest.mark.parametrize("system", [RULES, [{"type": "text", "text": RULES}]])
def test_a_system_beside_the_messages_is_the_system_prompt_unless_a_turn_is(system):
    assert calls(BESIDE | {"system": system})[0].system_prompt == RULES
    assert calls(LOOKUP | {"system": "Another."})[0].system_prompt == RULES


def test_parts_padded_with_nulls_read_as_the_plain_ones_do():
    padded = calls(with_result(RESULT | {"text": None, "input": None}))
    assert padded == calls(with_result(RESULT))
    assert "Clouds gather." in padded[-1].user_prompt


@pytest.mark.parametrize(
    ("record", "key"),
    [
        (BESIDE, "e07fe7947aad4f204f9a7dcb5208e8bc"),
        (with_result(RESULT | {"text": None}), "f7b3d2cf609710bb958ea603a75d9eb2"),
    ],
)
def test_a_row_that_422554d_cut_is_known_by_the_key_that_it_was_stored_under(record, key):
    assert earlier_fingerprint(parse_trajectory(record)) == key


@pytest.fixture
async def released_store(intake, store, logs):
    """A store as the first release left it: one row cut, and one refused for having no ids."""
    put(logs / "cut.jsonl", lines(TWO_USER_TURNS))
    put(logs / "refused.jsonl", lines(LOOKUP))
    await intake(logs / "refused.jsonl", min_llm_steps=9)
    async with store.write() as db:
        await db.execute(update(tables.rejects).values(code="missing_field", rules=None))
    await intake(logs / "cut.jsonl")
    async with store.write() as db:
        moved = (tables.trajectories, tables.records)
        rows = [(await db.execute(select(table))).mappings().one() for table in moved]
        for table in (*reversed(moved), tables.cursors):
            await db.execute(delete(table))
        for table, stored in zip(moved, rows, strict=True):
            await db.execute(table.insert(), dict(stored) | {"key": RELEASED_KEY})


@pytest.mark.usefixtures("released_store")
class TestAStoreOfTheFirstRelease:
    async def test_a_cut_row_is_not_stored_twice(self, intake, logs):
        report = await intake(put(logs / "copy.jsonl", lines(TWO_USER_TURNS)))
        assert (report.duplicates, (await intake.listed()).count("t1")) == (1, 1)

    async def test_a_cut_row_is_read_whole(self, store):
        (stored,) = [trajectory async for trajectory in read_trajectories(store)]
        assert MARKETS in stored.steps[0].llm_calls[0].user_prompt

    async def test_a_row_that_differs_only_in_a_lost_turn_is_kept(self, intake, logs):
        other = json.loads(json.dumps(TWO_USER_TURNS).replace("Monday", "Friday"))
        await intake(put(logs / "other.jsonl", lines(other)))
        assert (await intake.listed()).count("t1") == 2

    @pytest.mark.parametrize("is_gone", [False, True])
    async def test_a_refused_row_is_admitted(self, intake, logs, is_gone):
        if is_gone:
            (logs / "refused.jsonl").unlink()
        report = await intake()
        assert (report.accepted, report.rejected, await intake.rejects()) == (1, 0, [])


async def test_logs_with_no_llm_call_are_told_of_the_november_version(intake, logs):
    await intake(put(logs / "t.json", row(episode=[{"stepNumber": 0, "llmCalls": []}])))
    assert "November 2025" in (await intake.rejects())[0]["reason"]
