"""Telling whose a record is, so that a forgotten agent's records are erased and kept out."""

import re

from babylon_rl.ingestion.examine import ExaminedRecord
from babylon_rl.ingestion.formats import restore
from babylon_rl.store.forgotten import Forgotten, anonymous_position
from babylon_rl.store.market_rows import MarketRow, StoredPosition
from babylon_rl.store.originals import decompress

_OWNER_FIELD = re.compile(rb"""(?:agent|user)[_ ]?id\\*["']\s*:\s*\\*["']?([^"'\\,}]+)""", re.I)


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


def anonymise(row: MarketRow, forgotten: Forgotten) -> MarketRow:
    """Return a market row, under a pseudonym if it is a forgotten agent's position."""
    if isinstance(row, StoredPosition) and row.user in forgotten:
        row.id, row.user = anonymous_position(row.id, row.user)
    return row
