"""The recorded prompts that the stored evaluations quote as examples."""

from collections.abc import Set
from typing import Any

from sqlalchemy import select, update

from babylon_rl.store.database import Connection
from babylon_rl.store.tables import evaluations

_QUOTING = ("disagreements", "examples")


async def quoted_prompts(db: Connection) -> set[str]:
    """Return every quoted prompt. Each is the start of a recorded user message."""
    return {
        quote["prompt"]
        for result in (await _replays(db)).values()
        for field in _QUOTING
        for quote in result.get(field, [])
    }


async def delete_quotes(db: Connection, prompts: Set[str]) -> None:
    """Delete the examples that quote these prompts, with their replies. The figures stay."""
    for evaluation_id, result in (await _replays(db)).items():
        kept = {
            field: [quote for quote in result[field] if quote["prompt"] not in prompts]
            for field in _QUOTING
            if field in result
        }
        if result | kept != result:
            changed = update(evaluations).where(evaluations.c.id == evaluation_id)
            await db.execute(changed.values(result=result | kept))


async def _replays(db: Connection) -> dict[int, dict[str, Any]]:
    """Return the results of the replays, by the ids of their evaluations.

    They are told apart here, because PostgreSQL cannot look into JSON in which a quote has a NUL.
    """
    rows = await db.execute(select(*evaluations.c["id", "result"]))
    return {row.id: row.result for row in rows if (row.result or {}).get("evidence") == "replay"}
