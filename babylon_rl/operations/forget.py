"""Erasing an agent from the store, the home and storage, and keeping it out from then on.

Every step finds for itself what is left to do, so after any failure it is simply run again.
"""

import asyncio
import html
import json
import re
import shutil
from bisect import bisect_right
from collections.abc import Sequence, Set
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from babylon_rl.errors import SettingsError
from babylon_rl.ingestion.archive_erasure import erase_from_archives
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.forgetting import owners_of
from babylon_rl.ingestion.stages.group import group_windows
from babylon_rl.ingestion.values import storable
from babylon_rl.settings import Settings
from babylon_rl.store import erasure
from babylon_rl.store.adapters import adapter_storage
from babylon_rl.store.archives import archive_storage
from babylon_rl.store.artifacts import ArtifactStore
from babylon_rl.store.compaction import replace_dictionaries
from babylon_rl.store.database import Store, pages
from babylon_rl.store.disk import pruned_before
from babylon_rl.store.forgotten import Agent, add_forgotten
from babylon_rl.store.leases import TRAINING, lease
from babylon_rl.store.quoted_prompts import delete_quotes, quoted_prompts
from babylon_rl.store.records import stream_records
from babylon_rl.store.states import VersionState
from babylon_rl.store.trajectories import TrajectoryFilter
from babylon_rl.store.versions import list_versions
from babylon_rl.store.window_stats import count_outstanding
from babylon_rl.training.job import job_folders

_REPLAY_HEADING = "<h2>Results on replay</h2>"
_QUOTE = re.compile(r"<small>The prompt[^<]*</small><pre>([^<]*)</pre>")


class AffectedVersion(BaseModel):
    """A version whose weights have learnt from the agent."""

    version: str
    state: VersionState
    inherited: bool
    """Whether only an ancestor was trained on the agent."""


class Erased(BaseModel):
    """How much of an agent was erased, by kind."""

    trajectories: int = 0
    rejects: int = 0
    calls: int = 0
    replies: int = 0
    positions: int = 0
    reports: int = 0
    archives: int = 0


class ForgetReport(BaseModel):
    """What `forget` erased, and what is left that it cannot erase."""

    erased: Erased
    versions: list[AffectedVersion]
    mentions: int
    """The records of other agents that hold its id, as when a prompt shows one of its posts."""


async def forget(store: Store, settings: Settings, agent_id: str) -> ForgetReport:
    """Erase an agent, keep it out of later ingests, and list the versions that trained on it.

    It waits for a run to end, since a training holds its batch's prompts in files of its own.
    """
    if not agent_id.strip():
        raise SettingsError("Name the agent. `babylon-rl trajectories` lists their ids.")
    agent_id, erased = storable(agent_id.strip()), Erased()
    async with store.read() as db:
        agent = Agent(agent_id, await erasure.ids_containing(db, agent_id))
    async with store.write() as db:
        await add_forgotten(db, agent)
        erased.trajectories = await erasure.erase_staged(db, agent)
    async with lease(store, TRAINING):
        async with store.read() as db:
            keys = await erasure.keys_of(db, agent)
        # Reports come first, since only the trajectories can say which quotes are the agent's.
        erased.reports = await _erase_quotes(store, keys)
        batch_ids = await _erase_rows(store, agent, keys, erased)
        await group_windows(store, settings.windows)
        await count_outstanding(store)  # Grouping has dropped the counts that the console shows.
        await replace_dictionaries(store)
        await asyncio.to_thread(_erase_files, settings, agent, batch_ids)
        await asyncio.to_thread(_redact_adapters, adapter_storage(settings), agent)
        erased.archives = await asyncio.to_thread(
            erase_from_archives, archive_storage(settings), agent
        )
    await erasure.rewrite_files(store)
    versions = await _affected_versions(store, batch_ids)
    return ForgetReport(erased=erased, versions=versions, mentions=await _mentions(store, agent))


async def _erase_rows(store: Store, agent: Agent, keys: Sequence[str], erased: Erased) -> set[int]:
    """Delete the agent's rows, count them in `erased`, and return the batches that held it."""
    async with store.write() as db:
        erased.calls = await erasure.erase_calls(db, agent)
        erased.positions = await erasure.anonymise_positions(db, agent)
        await erasure.leave_batches(db, agent)
        if keys:
            await erasure.erase_explanations(db)
    await erasure.erase_trajectories(store, keys)
    erased.trajectories += len(keys)
    erased.rejects = await erasure.erase_rejects(store, lambda data: agent.id in owners_of(data))
    async with store.write() as db:
        erased.replies = await erasure.erase_stray_replies(db)
        await erasure.erase_names(db, agent)
        return await erasure.batches_that_held(db, agent)


async def _erase_quotes(store: Store, keys: Sequence[str]) -> int:
    """Delete the examples that quote the agent's prompts, and count the reports that go too."""
    in_reports = await asyncio.to_thread(_quoted_in_reports, store.home / "reports")
    async with store.read() as db:
        quoted = sorted(await quoted_prompts(db) | in_reports)
        # Nothing says whose a quote is once its trajectory has been pruned.
        unwanted = set(quoted) if await pruned_before(db) else set()
        for page in pages(keys if quoted else [], 200):
            for trajectory in (await load_trajectories(db, page)).values():
                for call in (call for step in trajectory.steps for call in step.llm_calls):
                    # A quote is the start of its prompt, and so sorts just before it.
                    nearest = quoted[bisect_right(quoted, call.user_prompt) - 1]
                    if call.user_prompt.startswith(nearest):
                        unwanted.add(nearest)
    deleted = await asyncio.to_thread(_delete_reports, store.home / "reports", unwanted - {""})
    async with store.write() as db:
        await delete_quotes(db, unwanted)
    return deleted


def _quoted_in_reports(folder: Path) -> set[str]:
    """Return the recorded prompts that the reports quote.

    A trial that goes on replaces its stored examples, so the earlier ones are only in its reports.
    """
    texts = (path.read_bytes().decode(errors="replace") for path in folder.glob("*.html"))
    replays = (text for text in texts if _REPLAY_HEADING in text)
    return {html.unescape(quote) for text in replays for quote in _QUOTE.findall(text)}


def _delete_reports(folder: Path, prompts: Set[str]) -> int:
    """Delete the pages and the JSON results that quote any of these prompts."""
    in_pages = [prompt.encode(errors="replace").decode() for prompt in prompts]
    in_json = [json.dumps(prompt, ensure_ascii=False) for prompt in in_pages]
    deleted = 0
    for path in [*folder.glob("*.html"), *folder.glob("*.json")]:
        text = path.read_bytes().decode(errors="replace")
        text, wanted = (
            (html.unescape(text), in_pages) if path.suffix == ".html" else (text, in_json)
        )
        if any(prompt in text for prompt in wanted):
            path.unlink()
            deleted += 1
    return deleted


def _erase_files(settings: Settings, agent: Agent, batch_ids: Set[int]) -> None:
    """Delete the training jobs that held the agent, and take its id out of reports and logs."""
    prefixes = tuple(f"batch-{batch_id}-" for batch_id in batch_ids)
    for folder in job_folders(settings.for_job()):
        if folder.name.startswith(prefixes):
            shutil.rmtree(folder)
    for pattern in ("reports/*.*", "*.log", "prefect/*.log*"):
        for path in settings.home.glob(pattern):
            text = path.read_bytes().decode(errors="surrogateescape")
            if agent.is_named_in(text):
                path.write_bytes(agent.redact(text).encode(errors="surrogateescape"))


def _redact_adapters(storage: ArtifactStore, agent: Agent) -> None:
    """A stored adapter comes with its settings, which name the agents of a test deploy."""
    for name in storage.names():
        metadata = storage.metadata(name)
        if agent.redact(metadata) != metadata:
            with TemporaryDirectory() as scratch:
                storage.download(name, folder := Path(scratch, "adapter"))
                storage.upload(name, folder, agent.redact(metadata))


async def _affected_versions(store: Store, batch_ids: Set[int]) -> list[AffectedVersion]:
    affected: dict[str, AffectedVersion] = {}
    for model in await list_versions(store):  # A parent comes before its children.
        is_direct = model.batch_id in batch_ids
        if is_direct or model.parent in affected:
            affected[model.version] = AffectedVersion(
                version=model.version, state=model.state, inherited=not is_direct
            )
    return list(affected.values())


async def _mentions(store: Store, agent: Agent) -> int:
    count = 0
    async with store.read() as db:
        async for record in stream_records(db, TrajectoryFilter()):
            count += agent.is_named_in(record.original.decode(errors="replace"))
    return count
