"""The recorded prompts that the stored evaluations quote as examples."""

from collections.abc import Set

from sqlalchemy import select, update

from babylon_rl.store.database import Connection
from babylon_rl.store.tables import evaluations

_QUOTING = ("disagreements", "examples")
_REPLAYS = select(*evaluations.c["id", "result"]).where(
    evaluations.c.result["evidence"].as_string() == "replay"
)


async def quoted_prompts(db: Connection) -> set[str]:
    """Return every quoted prompt. Each is the start of a recorded user message."""
    return {
        quote["prompt"]
        for _, result in await db.execute(_REPLAYS)
        for field in _QUOTING
        for quote in result.get(field, [])
    }


async def delete_quotes(db: Connection, prompts: Set[str]) -> None:
    """Delete the examples that quote these prompts, with their replies. The figures stay."""
    for evaluation_id, result in await db.execute(_REPLAYS):
        kept = {
            field: [quote for quote in result[field] if quote["prompt"] not in prompts]
            for field in _QUOTING
            if field in result
        }
        if result | kept != result:
            changed = update(evaluations).where(evaluations.c.id == evaluation_id)
            await db.execute(changed.values(result=result | kept))
