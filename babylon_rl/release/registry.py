"""The registry: each model version, with its parent, data, settings, metrics and verdict."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, Row, delete, func, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.errors import RegistryError
from babylon_rl.game.causes import fit_warning
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store, pages
from babylon_rl.store.tables import batch_members, batches, versions


class Verdict(StrEnum):
    PROMOTED = "promoted"
    REJECTED = "rejected"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class ModelVersion:
    version: str
    parent: str | None
    archetype: str
    base_model: str
    adapter_path: Path
    batch_id: int
    trajectories: int
    settings: dict[str, Any]
    metrics: dict[str, Any]
    benchmark: dict[str, Any] | None
    verdict: Verdict | None
    reason: str | None
    created_at: datetime

    @property
    def served_name(self) -> str:
        return served_name(self.adapter_path)

    @property
    def view_note(self) -> str | None:
        """What anyone who takes the adapter elsewhere must know, if it has a prompt view."""
        return self.metrics.get("prompt_view")

    @property
    def warnings(self) -> list[str]:
        """Of the samples that did not fit in its training, and of what its trial left out."""
        samples = self.metrics.get("samples", {})
        total = samples.get("kept", 0) + samples.get("dropped", 0)
        fit = fit_warning(self.metrics.get("sample_causes", {}), total)
        return [*([fit] if fit else []), *(self.benchmark or {}).get("warnings", [])]

    @property
    def adapter_bytes(self) -> int:
        return (self.adapter_path / "adapter_model.safetensors").stat().st_size

    @property
    def has_adapter(self) -> bool:
        return (self.adapter_path / "adapter_model.safetensors").is_file()


def served_name(folder: Path) -> str:
    """No other weights ever had it, even in another home: vLLM's cache is keyed on it."""
    return f"babylon-{folder.name}"


_SIZE = select(func.count()).where(batch_members.c.batch_id == versions.c.batch_id)
_VERSIONS = select(versions, _SIZE.scalar_subquery().label("trajectories"))


async def register(
    store: Store, settings: Settings, batch_id: int, adapter: Path, metrics: dict[str, Any]
) -> str:
    """Give a finished adapter the next version, and move it to its place in the home."""
    unreached = metrics.pop("unreached", [])
    own = batch_members.c.batch_id == batch_id
    async with store.write() as db:
        for keys in pages(unreached):  # What the caps left untrained is there for the next run.
            await db.execute(delete(batch_members).where(own, batch_members.c.key.in_(keys)))
        version = f"v1.0.{await db.scalar(select(func.count()).select_from(versions))}"
        # The scratch folder's name keeps this one apart from any that a crash left behind.
        folder = Path("models", f"{version}-{adapter.parent.name.lstrip('.')}")
        await db.execute(
            insert(versions).values(
                version=version,
                batch_id=batch_id,
                parent=select(batches.c.parent).where(batches.c.id == batch_id).scalar_subquery(),
                archetype=settings.training.archetype,
                base_model=settings.training.base_model,
                folder=folder.as_posix(),
                settings=settings.public(),
                metrics=metrics,
            )
        )
        adapter.rename(store.home / folder)
    return version


async def list_versions(
    store: Store, *conditions: ColumnElement[bool], last: int | None = None
) -> list[ModelVersion]:
    """Oldest first. Each holds its training curve, so what runs hourly asks for the `last` few."""
    chosen = select(versions.c.version).where(*conditions).order_by(versions.c.created_at.desc())
    query = _VERSIONS.where(versions.c.version.in_(chosen.limit(last).correlate(None)))
    async with store.read() as db:
        rows = await db.execute(query.order_by(versions.c.created_at))
    return [_from_row(store, row) for row in rows]


async def get_version(store: Store, version: str) -> ModelVersion:
    async with store.read() as db:
        row = (await db.execute(_VERSIONS.where(versions.c.version == version))).first()
    if row is None:
        raise RegistryError(f"There is no version {version!r}. `babylon-rl models` lists them.")
    return _from_row(store, row)


async def newest_version(store: Store, archetype: str) -> ModelVersion | None:
    """Return the archetype's newest version, or None if its adapter is missing."""
    newest = await list_versions(store, versions.c.archetype == archetype, last=1)
    return next((model for model in newest if model.has_adapter), None)


async def ancestry(db: AsyncConnection, version: str | None) -> list[int]:
    """The batches that a version and its forebears were trained on."""
    rows = await db.execute(select(*versions.c["version", "parent", "batch_id"]))
    lineage = {name: (parent, batch_id) for name, parent, batch_id in rows}
    batch_ids = []
    while version:
        version, batch_id = lineage[version]
        batch_ids.append(batch_id)
    return batch_ids


async def update_version(store: Store, version: str, **fields: Any) -> None:
    async with store.write() as db:
        await db.execute(update(versions).where(versions.c.version == version).values(fields))


def _from_row(store: Store, row: Row[Any]) -> ModelVersion:
    fields = row._asdict()
    fields["adapter_path"] = store.home / fields.pop("folder")
    fields["verdict"] = row.verdict and Verdict(row.verdict)
    return ModelVersion(**fields)
