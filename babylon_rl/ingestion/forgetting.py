"""Telling whose a record is, so that a forgotten agent's records are erased and kept out."""

import re
from collections.abc import Iterable
from contextlib import suppress

from babylon_rl.ingestion.calls import names_in
from babylon_rl.ingestion.examine import ExaminedRecord
from babylon_rl.ingestion.formats import restore
from babylon_rl.store.database import Connection
from babylon_rl.store.erasure import erase_callers, erase_replies
from babylon_rl.store.forgotten import (
    Forgotten,
    add_forgotten,
    anonymous_position,
    pseudonym_of_name,
)
from babylon_rl.store.market_rows import MarketRow, StoredPosition
from babylon_rl.store.originals import decompress

_OWNER_FIELD = re.compile(
    rb"""(?:agent(?:[_ ]?id)?|user[_ ]?id)\\*["']\s*:\s*\\*["']?([^"'\\,}]+)""", re.I
)


def owners_of(original: bytes) -> set[str]:
    """Return a record's agent or, if it cannot be parsed, each agent or user that it names."""
    try:
        return {restore(original, None).agent_id}
    except Exception:  # It may be any reject, even one that a reader failed on.
        return {name.decode(errors="replace").strip() for name in _OWNER_FIELD.findall(original)}


def is_forgotten(record: ExaminedRecord, forgotten: Forgotten) -> bool:
    """Tell whether a trajectory, or a record that was refused, is a forgotten agent's."""
    if record.agent_id is not None:
        return record.agent_id in forgotten
    if forgotten and record.refusal and record.payload:
        return any(owner in forgotten for owner in owners_of(decompress(record.payload)))
    return False


async def forget_names(
    db: Connection, theirs: Iterable[ExaminedRecord], forgotten: Forgotten
) -> None:
    """Forget the names in forgotten agents' records, and the gateway's calls under them.

    `forget` finds only the names that the store's logs showed at the time.
    """
    names = set[str]()
    for payload in filter(None, (record.payload for record in theirs)):
        with suppress(Exception):  # It may be any reject, even one that a reader failed on.
            names |= names_in([restore(decompress(payload), None)])
    if new := sorted(name for name in names if not forgotten.has_caller(name)):
        await add_forgotten(db, map(pseudonym_of_name, new))
        await erase_callers(db, new)
        await erase_replies(db)


def anonymise(row: MarketRow, forgotten: Forgotten) -> MarketRow:
    """Return a market row, under a pseudonym if it is a forgotten agent's position."""
    if isinstance(row, StoredPosition) and row.user in forgotten:
        row.id, row.user = anonymous_position(row.id, row.user)
    return row
