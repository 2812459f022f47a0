"""Deleting one agent's rows from the store. Each function may be run again after a crash."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby

from sqlalchemy import bindparam, delete, exists, insert, or_, select, text, update

from babylon_rl.errors import UnavailableError
from babylon_rl.store import tables
from babylon_rl.store.database import Connection, Store, pages
from babylon_rl.store.disk import delete_trajectories
from babylon_rl.store.folders import Content
from babylon_rl.store.forgotten import Agent, anonymous_position
from babylon_rl.store.hour_totals import mark_hours_of
from babylon_rl.store.inputs import outdate_total
from babylon_rl.store.originals import decompress
from babylon_rl.store.rejects import Place, delete_rejects
from babylon_rl.store.scores import outdate_scores
from babylon_rl.store.staging import TrajectoryFacts, unstage
from babylon_rl.store.tables import (
    batch_members,
    calls,
    deployments,
    folders,
    forgotten_members,
    inputs,
    judgments,
    positions,
    records,
    rejects,
    replies,
    scores,
    staged_records,
    trajectories,
)
from babylon_rl.store.unseen import clusters_shown

_MAY_NAME_AN_AGENT = (
    deployments.c.reason,
    *tables.versions.c["settings", "reason", "state_reason"],
    *tables.runs.c["settings", "reason"],
    tables.run_results.c.reason,
    tables.transitions.c.reason,
    tables.evaluations.c.result,
)


async def ids_containing(db: Connection, agent_id: str) -> set[str]:
    """Return the ids that contain this one, of agents that have logs, calls or a test deploy."""
    ids = {name for names in await db.scalars(select(deployments.c.agents)) for name in names}
    for column in (trajectories.c.agent_id, calls.c.agent):
        query = select(column).where(column.contains(agent_id, autoescape=True))
        ids.update(await db.scalars(query.distinct()))
    return {name for name in ids if agent_id in name}


async def keys_of(db: Connection, agent: Agent) -> Sequence[str]:
    """Return the keys of an agent's trajectories."""
    query = select(trajectories.c.key).where(trajectories.c.agent_id == agent.id)
    return (await db.scalars(query)).all()


async def erase_staged(db: Connection, agent: Agent) -> int:
    """Delete the agent's records that are waiting for dedupe or validation, and count them."""
    found = [
        row
        for row in await db.execute(select(*staged_records.c["id", "source", "facts_json"]))
        if TrajectoryFacts.model_validate_json(row.facts_json).summary.agent_id == agent.id
    ]
    await unstage(db, [row.id for row in found])
    await _uncount(db, [row.source for row in found])
    return len(found)


async def erase_rejects(store: Store, is_its: Callable[[bytes], bool]) -> int:
    """Delete the rejects whose originals pass a test, and count them."""
    query = select(*rejects.c["source", "position", "payload"]).where(
        rejects.c.payload.is_not(None)
    )
    async with store.read() as db:
        rows = await db.stream(query.execution_options(yield_per=100))
        places = [
            Place(source=row.source, position=row.position)
            async for row in rows
            if is_its(decompress(row.payload))
        ]
    async with store.write() as db:
        await delete_rejects(db, places)
        await _uncount(db, [place.source for place in places])
    return len(places)


async def erase_calls(db: Connection, agent: Agent) -> int:
    """Delete the gateway's records of the agent's calls, and count them.

    A caller that gives no id is named after its system prompt. Such a name is the agent's if its
    calls have turned up in the agent's trajectories and in nobody else's.
    """
    linked = select(calls.c.agent).join_from(calls, trajectories, calls.c.key == trajectories.c.key)
    is_its = trajectories.c.agent_id == agent.id
    names = {*await db.scalars(linked.where(is_its).distinct())}
    names -= {*await db.scalars(linked.where(~is_its).distinct())}
    its_keys = select(trajectories.c.key).where(is_its)
    its_calls = calls.c.agent.in_([agent.id, *names]) | calls.c.key.in_(its_keys)
    return (await db.execute(delete(calls).where(its_calls))).rowcount


async def leave_batches(db: Connection, agent: Agent) -> None:
    """Take the agent out of every batch, and keep which markets its part of each was shown.

    Without those, the gate could judge a version by results that it was trained on.
    """
    query = (
        select(*batch_members.c["batch_id", "decisions"], trajectories.c.hour)
        .join(trajectories)
        .where(trajectories.c.agent_id == agent.id)
        .order_by(batch_members.c.batch_id)
    )
    for batch_id, grouped in groupby(await db.execute(query), lambda row: row.batch_id):
        members = list(grouped)
        summary = insert(forgotten_members).values(
            batch_id=batch_id,
            pseudonym=agent.pseudonym,
            trajectories=len(members),
            clusters=sorted(clusters_shown(member.decisions for member in members)),
            last_hour=max((member.hour for member in members if member.hour), default=None),
        )
        await db.execute(summary)
    its_keys = select(trajectories.c.key).where(trajectories.c.agent_id == agent.id)
    await db.execute(delete(batch_members).where(batch_members.c.key.in_(its_keys)))
    await mark_hours_of(db, trajectories.c.agent_id == agent.id)


async def batches_that_held(db: Connection, agent: Agent) -> set[int]:
    """Return the ids of the batches that the agent has been taken out of."""
    held = forgotten_members.c
    return set(await db.scalars(select(held.batch_id).where(held.pseudonym == agent.pseudonym)))


async def erase_trajectories(store: Store, keys: Sequence[str]) -> None:
    """Delete trajectories, and have those that were measured against them scored again."""
    for page in pages(keys):
        async with store.write() as db:
            its_groups = select(scores.c.group_id).where(scores.c.key.in_(page)).correlate(None)
            peers = select(scores.c.key).where(scores.c.group_id.in_(its_groups))
            await outdate_scores(db, (await db.scalars(peers)).all())
            sources = await db.scalars(select(records.c.source).where(records.c.key.in_(page)))
            await _uncount(db, sources.all())
            await delete_trajectories(db, page)


async def erase_stray_replies(db: Connection) -> int:
    """Delete the stored replies whose trajectory and call are both gone, and count them."""
    has_trajectory = exists().where(trajectories.c.key == replies.c.key)
    has_call = exists().where(calls.c.digest == replies.c.call)
    return (await db.execute(delete(replies).where(~has_trajectory, ~has_call))).rowcount


async def erase_explanations(db: Connection) -> None:
    """Keep only the scores of the judge's stored answers, since nothing says whom one is about."""
    changes = []
    for digest, marks in await db.execute(select(judgments)):
        bare = {"scores": [score | {"explanation": ""} for score in marks["scores"]]}
        if bare != marks:
            changes.append({"target": digest, "marks": bare})
    if changes:
        await db.execute(
            update(judgments).where(judgments.c.digest == bindparam("target")), changes
        )


async def anonymise_positions(db: Connection, agent: Agent) -> int:
    """Put the agent's positions under its pseudonym, and count them."""
    are_its = positions.c.user == agent.id
    rows = [dict(row) for row in (await db.execute(select(positions).where(are_its))).mappings()]
    for row in rows:
        row["id"], row["user"] = anonymous_position(row["id"], agent.id)
    await db.execute(delete(positions).where(are_its))
    if rows:
        await db.execute(insert(positions), rows)
    return len(rows)


async def erase_names(db: Connection, agent: Agent) -> None:
    """Take the agent's id out of the histories, and forget the files that are named after it."""
    for row_id, names in await db.execute(select(*deployments.c["id", "agents"])):
        if agent.id in names:
            audience = [agent.pseudonym if name == agent.id else name for name in names]
            await db.execute(
                update(deployments).where(deployments.c.id == row_id).values(agents=audience)
            )
    for column in _MAY_NAME_AN_AGENT:
        (identity,) = column.table.primary_key
        query = select(identity, column)
        for row_id, value in await db.execute(query):
            if (redacted := agent.redact(value)) != value:
                changed = update(column.table).where(identity == row_id)
                await db.execute(changed.values({column: redacted}))
    for column in (inputs.c.name, rejects.c.source, folders.c.name):
        query = select(column).where(column.contains(agent.id, autoescape=True)).distinct()
        for name in filter(agent.is_named_in, await db.scalars(query)):
            unwanted = delete(column.table).where(column == name)
            if column is folders.c.name:  # Others' logs, or market rows, may still depend on it.
                has_logs = exists().where(records.c.source.startswith(name, autoescape=True))
                unwanted = unwanted.where(~or_(folders.c.holds == Content.MARKETS, has_logs))
            await db.execute(unwanted)
    await outdate_total(db)


async def rewrite_files(store: Store) -> None:
    """Write the database's files afresh, since a deleted row stays in them until it is reused."""
    async with store.outside_a_transaction() as db:
        if store.schema:
            quoted = db.dialect.identifier_preparer.quote_identifier
            for table in tables.metadata.sorted_tables:
                name = f"{quoted(store.schema)}.{quoted(table.name)}"
                await db.exec_driver_sql(f"VACUUM (FULL, ANALYZE) {name}")
            return
        await db.execute(text("VACUUM"))
        is_busy = await db.scalar(text("PRAGMA wal_checkpoint(TRUNCATE)"))
    if is_busy:
        raise UnavailableError(
            "The rows are deleted, but a long read kept them in store.db-wal. Wait for the other "
            "command to end, and run this one again."
        )


async def _uncount(db: Connection, sources: Sequence[str]) -> None:
    """Take one record from its input's count for each of these, and drop an input left empty."""
    counts = [{"source": source, "gone": count} for source, count in Counter(sources).items()]
    if counts:
        is_it = inputs.c.name == bindparam("source")
        fewer = update(inputs).where(is_it).values(records=inputs.c.records - bindparam("gone"))
        await db.execute(fewer, counts)
        await db.execute(delete(inputs).where(is_it, inputs.c.records <= 0), counts)
        await outdate_total(db)
