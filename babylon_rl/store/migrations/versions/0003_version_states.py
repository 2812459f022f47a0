"""Each version's state and its transitions, worked out from verdicts and deployments."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_versions = sa.table(
    "versions",
    *map(sa.column, ("version", "batch_id", "parent", "archetype", "verdict", "reason")),
    *map(sa.column, ("state", "state_reason", "incumbent")),
    sa.column("benchmark", sa.JSON),
)
_deployments = sa.table(
    "deployments", *map(sa.column, ("id", "archetype", "action", "version", "canary"))
)


def upgrade() -> None:
    op.add_column("versions", sa.Column("state", sa.Text(), nullable=False, server_default=""))
    op.add_column(
        "versions", sa.Column("state_reason", sa.Text(), nullable=False, server_default="")
    )
    op.add_column("versions", sa.Column("incumbent", sa.Text()))
    transitions = op.create_table(
        "transitions",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("version", sa.Text(), sa.ForeignKey("versions.version"), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
    )
    db, now = op.get_bind(), datetime.now(UTC).replace(tzinfo=None)
    versions = db.execute(sa.select(_versions).order_by(_versions.c.batch_id)).all()
    history = db.execute(sa.select(_deployments).order_by(_deployments.c.id)).all()
    states = work_out_states(versions, history)
    for row in versions:
        state, reason = states[row.version]
        incumbent = (row.benchmark or {}).get("incumbent_version")
        chosen = _versions.update().where(_versions.c.version == row.version)
        db.execute(chosen.values(state=state, state_reason=reason, incumbent=incumbent))
        db.execute(
            transitions.insert().values(
                version=row.version, state=state, reason=reason, created_at=now
            )
        )


def work_out_states(versions: Sequence[Any], history: Sequence[Any]) -> dict[str, tuple[str, str]]:
    """Return each version's state and the reason for it. Both lists are oldest first."""
    states: dict[str, tuple[str, str]] = {}
    routes: dict[str, Any] = {}
    for event in history:
        if before := routes.get(event.archetype):
            if event.action in ("rollback", "withdraw"):
                ended = "rolled_back", "It was rolled back."
            else:
                ended = "retired", "Another version replaced it."
            states[before.version] = states[before.canary] = ended
        states[event.version] = "live", "It was deployed."
        states[event.canary] = "canary", "It was deployed to some of the agents."
        routes[event.archetype] = event

    live = {archetype: route.version for archetype, route in routes.items()}
    newest = {row.archetype: row.version for row in versions}
    for row in versions:
        state = states[row.version][0] if row.version in states else None
        is_from_distrusted = row.parent and states[row.parent][0] in ("rolled_back", "tainted")
        if is_from_distrusted and state in (None, "retired"):
            states[row.version] = "tainted", "It descends from a version that was rolled back."
        elif state is None:
            incumbent = live.get(row.archetype) or live.get("default")
            states[row.version] = _never_deployed(row, incumbent, newest[row.archetype])
    return states


def _never_deployed(row: Any, incumbent: str | None, newest: str) -> tuple[str, str]:
    trial, reason = row.benchmark or {}, row.reason or ""
    if row.verdict == "rejected":
        return "rejected", reason
    if row.verdict == "inconclusive":
        collects = row.version == newest and trial.get("lacking") and trial["evidence"] == "replay"
        return "collecting" if collects else "inconclusive", reason
    if row.verdict == "promoted" and trial.get("judge_only"):
        return "held", reason
    if row.version != newest:
        return "superseded", f"{newest} was trained before it was deployed."
    if not trial:
        return ("retrying", reason) if reason else ("trained", "It waits for its trial.")
    if trial["incumbent_version"] != incumbent:
        return "trained", "The live model has changed since its trial, so it is judged again."
    return ("passed", reason) if row.verdict else ("measured", "It waits for its verdict.")
