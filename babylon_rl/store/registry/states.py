"""A version's states, the transitions allowed between them, and the record of each transition.

docs/deploys.md explains them, and `lifecycle.py` makes those of trials, deploys and rollbacks.
"""

from collections.abc import Collection
from datetime import datetime
from enum import StrEnum

from pydantic import BaseModel
from sqlalchemy import ColumnElement, insert, select, update

from babylon_rl.errors import RegistryError
from babylon_rl.store.database import Connection, Store, fetch
from babylon_rl.store.tables import transitions, versions


class VersionState(StrEnum):
    """Where a version is in its life."""

    TRAINED = "trained"
    """It waits for a trial against the live model."""
    RETRYING = "retrying"
    """Its trial failed once, and the next run tries again."""
    MEASURED = "measured"
    """Its trial is stored, and it waits for the verdict."""
    COLLECTING = "collecting"
    """There is too little evidence so far, and it is judged again as markets resolve."""
    PASSED = "passed"
    """It beat the live model, and is deployed as soon as no canary is running."""
    HELD = "held"
    """It passed under `gate.judge_only`, so only an operator deploys it."""
    REJECTED = "rejected"
    INCONCLUSIVE = "inconclusive"
    """The gate could not tell, and no more evidence is awaited."""
    SUPERSEDED = "superseded"
    """A newer version overtook it while it was waiting."""
    LOST = "lost"
    """Its adapter disappeared while it was waiting."""
    CANARY = "canary"
    LIVE = "live"
    RETIRED = "retired"
    """It served agents until another version replaced it."""
    ROLLED_BACK = "rolled_back"
    TAINTED = "tainted"
    """It was trained from a version that has been rolled back."""


_State = VersionState
AWAITING_VERDICT = frozenset({_State.TRAINED, _State.RETRYING, _State.MEASURED})
WAITING = AWAITING_VERDICT | {_State.COLLECTING, _State.PASSED}
"""The states from which the loop moves a version on. From the others only an operator does."""
SERVING = frozenset({_State.CANARY, _State.LIVE})
DISTRUSTED = frozenset({_State.ROLLED_BACK, _State.TAINTED})
"""The loop neither deploys these, nor trains from them, nor rolls back to them."""

_VERDICTS = {_State.PASSED, _State.HELD, _State.COLLECTING, _State.INCONCLUSIVE, _State.REJECTED}
_FROM_ANY_CANDIDATE = SERVING | {_State.MEASURED, _State.TAINTED}
_FROM_ANY_WAITING = _FROM_ANY_CANDIDATE | {_State.SUPERSEDED, _State.LOST}
TRANSITIONS: dict[VersionState, frozenset[VersionState]] = {
    _State.TRAINED: _FROM_ANY_WAITING | {_State.RETRYING},
    _State.RETRYING: _FROM_ANY_WAITING | {_State.INCONCLUSIVE},
    _State.MEASURED: _FROM_ANY_WAITING | _VERDICTS | {_State.TRAINED},
    _State.COLLECTING: _FROM_ANY_WAITING | {_State.RETRYING},
    _State.PASSED: _FROM_ANY_WAITING | {_State.TRAINED},
    _State.HELD: _FROM_ANY_CANDIDATE,
    _State.REJECTED: _FROM_ANY_CANDIDATE,
    _State.INCONCLUSIVE: _FROM_ANY_CANDIDATE,
    _State.SUPERSEDED: _FROM_ANY_CANDIDATE,
    _State.LOST: _FROM_ANY_CANDIDATE,
    _State.CANARY: frozenset({_State.LIVE, _State.RETIRED, _State.ROLLED_BACK}),
    _State.LIVE: frozenset({_State.RETIRED, _State.ROLLED_BACK}),
    _State.RETIRED: SERVING | {_State.TAINTED},
    _State.ROLLED_BACK: SERVING,
    _State.TAINTED: SERVING,
}
"""The states that a version may go to from each state."""


class Standing(BaseModel):
    """A version's state and its place in the lineage, without its settings and metrics."""

    version: str
    parent: str | None
    archetype: str
    batch_id: int
    """Batches are numbered in order, so a newer version has a higher one."""
    state: VersionState
    state_reason: str
    incumbent: str | None
    """The version that was live at its latest trial."""
    promise: float | None = None
    """The logarithm of that trial's evidence that it is better. Higher is more promising."""


class Transition(BaseModel):
    """A version's entry into a state."""

    version: str
    state: VersionState
    reason: str
    created_at: datetime


_STANDINGS = select(
    *versions.c["version", "parent", "archetype", "batch_id", "state", "state_reason", "incumbent"],
    versions.c.benchmark["promise"].as_float().label("promise"),
).order_by(versions.c.batch_id)


def is_in(states: Collection[VersionState]) -> ColumnElement[bool]:
    """Return the condition that a version is in one of these states."""
    return versions.c.state.in_([state.value for state in states])


async def read_standings(
    db: Connection, archetype: str | None = None, states: Collection[VersionState] | None = None
) -> list[Standing]:
    """Return the state and parent of each version that matches, oldest first."""
    query = _STANDINGS
    if archetype is not None:
        query = query.where(versions.c.archetype == archetype)
    if states is not None:
        query = query.where(is_in(states))
    return await fetch(db, Standing, query)


async def read_standing(db: Connection, version: str) -> Standing:
    """Return the state and parent of a version, which must exist."""
    row = (await db.execute(_STANDINGS.where(versions.c.version == version))).one()
    return Standing(**row._asdict())


async def move(db: Connection, version: str, state: VersionState, reason: str) -> None:
    """Put a version in a state and record why, or raise if `TRANSITIONS` does not allow it."""
    current = (await read_standing(db, version)).state
    if state is not current and state not in TRANSITIONS[current]:
        raise RegistryError(
            f"{version} is {current}, so it cannot become {state}. "
            "`babylon-rl models` shows its history."
        )
    chosen = update(versions).where(versions.c.version == version)
    await db.execute(chosen.values(state=state.value, state_reason=reason))
    await record_transition(db, version, state, reason)


async def record_transition(db: Connection, version: str, state: VersionState, reason: str) -> None:
    """Append a version's entry into a state to its history."""
    await db.execute(insert(transitions).values(version=version, state=state.value, reason=reason))


async def transition_history(store: Store) -> list[Transition]:
    """Return every transition of every version, oldest first."""
    return await store.fetch(Transition, select(transitions).order_by(transitions.c.id))
