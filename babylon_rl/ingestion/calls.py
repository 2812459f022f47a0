"""Linking the calls that the gateway served to trajectories, by their prompts and replies."""

from collections.abc import Iterable, Sequence
from hashlib import sha256

from babylon_rl.game.chat import Prompt
from babylon_rl.game.scope import agent_name
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.schema import LLMCall, Trajectory
from babylon_rl.ingestion.values import storable
from babylon_rl.store.call_links import (
    CURSOR,
    daily_keys,
    has_served_calls,
    link_calls,
    linked_keys,
)
from babylon_rl.store.cursors import move_cursor, read_cursor
from babylon_rl.store.database import Connection, Store
from babylon_rl.store.records import keys_after, newest_record_id
from babylon_rl.store.staging import TrajectoryFacts
from babylon_rl.store.trajectories import queue_hours

_RECORDS_AT_ONCE = 200


def call_digest(system: str, user: str, reply: str) -> str:
    """Return the digest by which a served call is recognised in a log."""
    texts = [storable(text).strip() for text in (system, user, reply)]
    return sha256(ascii(texts).encode()).hexdigest()[:32]


def digest_of(call: LLMCall) -> str:
    """Return the digest of a logged call."""
    return call_digest(call.system_prompt, call.user_prompt, call.response)


def digests_of(trajectory: Trajectory) -> list[str]:
    """Return the digest of each of a trajectory's calls."""
    return [digest_of(call) for step in trajectory.steps for call in step.llm_calls]


async def caller_names(db: Connection, agent_id: str) -> set[str]:
    """Return the names that an agent has had in its prompts. Its calls carry no other id."""
    return names_in((await load_trajectories(db, await daily_keys(db, agent_id))).values())


def names_in(logs: Iterable[Trajectory]) -> set[str]:
    """Return the names that the prompts of some logs give to their agents."""
    calls = (call for log in logs for step in log.steps for call in step.llm_calls)
    return {name for call in calls if (name := agent_name(Prompt("", call.user_prompt)))}


async def link_accepted(
    db: Connection, accepted: Sequence[TrajectoryFacts], last_record_id: int
) -> None:
    """Link the calls of trajectories that were just stored, by the digests made as they were read.

    `last_record_id` is the newest record's id from before they were stored. Trajectories that were
    read without digests are left to `link_outstanding`.
    """
    digests = {
        facts.summary.key: facts.call_digests
        for facts in accepted
        if facts.call_digests is not None
    }
    await link_calls(db, digests)
    if digests and len(digests) == len(accepted) and await _linked_until(db) == last_record_id:
        await move_cursor(db, CURSOR, {"id": await newest_record_id(db)})


async def link_outstanding(store: Store) -> None:
    """Link the calls of the records that `link_accepted` has not covered, by parsing them."""
    async with store.read() as db:
        if not await has_served_calls(db) or await _linked_until(db) >= await newest_record_id(db):
            return
    while True:
        async with store.write() as db:
            keys = await keys_after(db, await _linked_until(db), _RECORDS_AT_ONCE)
            if not keys:
                return
            linked = await linked_keys(db, list(keys.values()))
            unlinked = [key for key in dict.fromkeys(keys.values()) if key not in linked]
            loaded = await load_trajectories(db, unlinked)
            await link_calls(db, {key: digests_of(loaded[key]) for key in unlinked})
            if newly_linked := await linked_keys(db, unlinked):
                # Their windows' stats say who served them, and so have to be counted again.
                await queue_hours(db, {loaded[key].hour for key in newly_linked})
            await move_cursor(db, CURSOR, {"id": max(keys)})


async def _linked_until(db: Connection) -> int:
    return int((await read_cursor(db, CURSOR)).get("id", 0))
