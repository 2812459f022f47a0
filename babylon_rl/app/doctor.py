"""`doctor`'s checks. Each returns what it found, or None if it does not apply, or raises."""

import asyncio
import os
import shlex
import shutil
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal
from uuid import uuid4

import httpx

from babylon_rl.app import log_checks, server
from babylon_rl.errors import BabylonError, SettingsError, TrainingError, UnavailableError
from babylon_rl.game.chat import Prompt
from babylon_rl.ingestion.game_database.source import check_database
from babylon_rl.models.chat import PROBE
from babylon_rl.processes import in_thread
from babylon_rl.release.deployments import check_base_is_served
from babylon_rl.settings import Settings, bearer, load_settings
from babylon_rl.store.blobs import open_blobs
from babylon_rl.store.database import Store, has_store, open_store
from babylon_rl.store.leases import TRAINING, lease
from babylon_rl.training.launch.estimates import check_hardware, visible_cards
from babylon_rl.training.launch.job import Job, jobs_folder
from babylon_rl.training.launch.tracker import tracking_mode
from babylon_rl.training.objectives.tapered import Tapered
from babylon_rl.training.samples import LoggedReply

_ONE_STEP = {
    "training.mode": "offline",
    "training.max_steps": 1,
    "checkpoints.resume": None,
    "wandb.mode": "off",
}
_LEAST_FREE_GB = 5


@dataclass(frozen=True)
class CheckResult:
    """What one check found, or why it failed or was skipped."""

    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str


async def examine(
    settings: Settings, sources: Sequence[str] = (), *, train: bool = False
) -> list[CheckResult]:
    """Check each service and a sample of the logs and, with `train`, one step of training."""
    checks: list[tuple[str, Callable[[Settings], Awaitable[str | None]], str]] = [
        ("store", _store, ""),
        ("game database", _game_database, "DATABASE_URL is not set."),
        ("storage", _storage, "storage.url is not set, so models stay in the home."),
        ("prefect", _prefect, "No server is set or running. `babylon-rl up` starts one."),
        ("vllm", _vllm, "Neither vllm.url nor vllm.command is set."),
        ("upstream", partial(_hosted, "upstream"), "serve.upstream_url is not set."),
        ("fallback", partial(_hosted, "fallback"), "serve.fallback_url is not set."),
        ("judge", _judge, "judge.url is not set."),
        ("bridge", _bridge, "online.bridge_url is not set."),
        ("wandb", _wandb, "It is off."),
        ("gpus", _gpus, "The profile uses none."),
        ("disk", _disk, ""),
    ]
    findings = [await _finding(name, check(settings), unused) for name, check, unused in checks]
    if sources or settings.sources or settings.database_url:
        findings += await _logs(settings, sources)
    if train:
        findings.append(await _finding("training", _training(settings), ""))
    return findings


async def _finding(name: str, check: Awaitable[str | None], if_skipped: str) -> CheckResult:
    try:
        found = await check
    except BabylonError as error:
        return CheckResult(name, "failed", str(error))
    return CheckResult(name, "ok" if found else "skipped", found or if_skipped)


async def _logs(settings: Settings, sources: Sequence[str]) -> list[CheckResult]:
    try:
        sample = await log_checks.sample_logs(settings, sources)
    except BabylonError as error:
        return [CheckResult("logs", "failed", str(error))]
    checks = [("logs", log_checks.check_accepted, "There are none yet.")]
    if sample.decisions:
        check_fit = partial(log_checks.check_fit, settings=settings.training)
        checks += [
            ("logs readable", log_checks.check_readable, ""),
            ("books", log_checks.check_books, ""),
            ("logs settle", log_checks.check_settled, "The sample has no trade."),
            ("logs fit", check_fit, "The sample has no decision."),
        ]
    return [
        await _finding(name, asyncio.to_thread(check, sample), if_skipped)
        for name, check, if_skipped in checks
    ]


async def _store(settings: Settings) -> str:
    """Check that the store can be written, by taking its write lock. None is made or migrated."""
    if not has_store(settings):
        if not os.access(_nearest_existing(settings.home), os.W_OK):
            raise SettingsError(f"Cannot write to {settings.home}. Choose another --home.")
        return f"There is no store yet, and one can be made in {settings.home}."
    store = Store(settings.home, settings.store_url, settings.lease_seconds)
    try:
        async with store.write():
            return f"{'PostgreSQL' if settings.store_url else 'SQLite'} can be written."
    finally:
        await store.close()


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


async def _game_database(settings: Settings) -> str | None:
    url = settings.database_url
    return await check_database(url.get_secret_value()) if url else None


async def _storage(settings: Settings) -> str | None:
    if not settings.storage.url:
        return None
    blobs, name = open_blobs(settings), f"doctor/{uuid4().hex}"
    with TemporaryDirectory() as scratch:
        (file := Path(scratch, "probe")).write_text(name)
        blobs.put(name, file)
        blobs.get(name, file)
        blobs.names("doctor")
        blobs.delete(name)
    return f"{settings.storage.url} can be written, read and listed."


async def _prefect(settings: Settings) -> str | None:
    if not (url := server.server_url(settings.home)):
        return None
    server.point_at(url)
    if not await server.answers(url):
        raise server.no_answer(settings.home, url)
    from babylon_rl.tasks.scheduling import check_applied

    return await check_applied(settings)


async def _vllm(settings: Settings) -> str | None:
    vllm, model = settings.vllm, settings.training.base_model
    for url in vllm.urls:
        check_base_is_served(settings, url)
    if vllm.command and not vllm.url:
        with suppress(ValueError, IndexError):
            if program := shutil.which(shlex.split(vllm.command)[0]):
                return f"{program} will be started when it is needed."
        raise SettingsError(
            "vllm.command is no program. Give the path of `vllm` in its environment."
        )
    return f"{', '.join(vllm.urls)} serves {model}." if vllm.urls else None


async def _hosted(which: Literal["upstream", "fallback"], settings: Settings) -> str | None:
    """Ask the upstream or the fallback for one token."""
    if not getattr(settings.serve, f"{which}_url"):
        return None
    from babylon_rl.release.gateway.upstream import check_hosted  # aiohttp is slow to import.

    return await check_hosted(settings, which)


async def _judge(settings: Settings) -> str | None:
    """Ask the judge for one word, with the parameters that scoring sends."""
    if not settings.judge.url:
        return None
    from babylon_rl.rewards.judge_client import JudgeError, check_judge  # Slow to import.

    try:
        await check_judge(settings.judge, settings.judge_api_key)
    except JudgeError as error:
        raise SettingsError(str(error)) from None
    return f"{settings.judge.model} answers."


async def _bridge(settings: Settings) -> str | None:
    if not (url := settings.online.bridge_url):
        return None
    remedy = "Start it, or check online.bridge_url and SIMULATION_BRIDGE_TOKEN."
    health = f"{url.rstrip('/')}/health"
    key = bearer(settings.bridge_token)
    forks = await _ask(health, remedy, lambda reply: reply.get("canFork"), headers=key)
    return f"It answers, and {'can' if forks else 'cannot'} fork."


async def _wandb(settings: Settings) -> str | None:
    if (mode := tracking_mode(settings.wandb)) == "off":
        return None
    if not find_spec("wandb"):
        raise SettingsError(
            "It is not installed. Install babylon-rl[wandb], or set wandb.mode=off."
        )
    if mode == "offline":
        return "Runs are kept in the home."
    key = os.getenv("WANDB_API_KEY")  # `wandb login` puts it in .netrc instead.
    if not key and not Path.home().joinpath(".netrc").exists():
        raise SettingsError("There is no key. Set WANDB_API_KEY, or run `wandb login`.")
    user = await _ask(
        f"{os.getenv('WANDB_BASE_URL', 'https://api.wandb.ai').rstrip('/')}/graphql",
        "Check WANDB_API_KEY, or set wandb.mode to offline.",
        lambda reply: reply["data"]["viewer"]["username"],
        auth=("api", key) if key else httpx.NetRCAuth(),
        json={"query": "{ viewer { username } }"},
    )
    return f"Signed in as {user}."


async def _gpus(settings: Settings) -> str | None:
    check_hardware(settings.for_job(), cards := visible_cards(settings.hardware))
    return f"{settings.profile} fits {len(cards)} of {min(cards):.0f} GiB." if cards else None


async def _disk(settings: Settings) -> str:
    free = {}
    for folder in (settings.home, jobs_folder(settings.for_job())):
        nearest = _nearest_existing(folder)
        free[nearest] = shutil.disk_usage(nearest).free / 1e9
    if free[fullest := min(free, key=free.__getitem__)] < _LEAST_FREE_GB:
        raise SettingsError(
            f"Only {free[fullest]:.1f} GB is free at {fullest}. Free {_LEAST_FREE_GB} GB, lower "
            "the retention settings, or move the home or checkpoints.folder."
        )
    return f"{free[fullest]:,.0f} GB is free."


async def _training(settings: Settings) -> str:
    """Take one step of training, register nothing, and describe how it went.

    It holds the training lease, since a run would need the same cards.
    """
    from babylon_rl.training.launch.candidate import run_job  # It is slow to import.

    check_hardware(settings.for_job(), visible_cards(settings.hardware))
    once = load_settings(settings.dotted() | _ONE_STEP, ambient=False)
    hardware = settings.hardware
    prompt = Prompt("You trade.", " ".join(map(str, range(once.training.max_sample_tokens))))
    members = range(max(2, hardware.ranks_per_node * hardware.nodes))
    group = [[LoggedReply(prompt, f"{n} {PROBE}", (-1) ** n)] for n in members]
    folder = jobs_folder(settings.for_job()) / "doctor"
    async with open_store(settings) as store, lease(store, TRAINING):
        shutil.rmtree(folder, ignore_errors=True)
        job = Job(objective=Tapered(groups=[group]), settings=once.for_job(), check_packing=True)
        metrics = await in_thread(run_job, job, folder)
        shutil.rmtree(folder)

    step = f"A step of {metrics['computed_tokens']:,} tokens took {metrics['seconds']:.1f} s."
    if not (gaps := metrics["packing"]):
        return f"{step} This kind of model is never packed."
    step += f" Attention used the kernel {metrics['attention_kernel']}."
    gap = (
        f"Packed and unpacked differ by {gaps['logprob_gap']:.1g} in log-probability, and by "
        f"{gaps['gradient_gap']:.1g} of the gradient."
    )
    if not all(found <= metrics["largest_gap"] for found in gaps.values()):
        raise TrainingError(
            f"{gap} That is too much, so do not train with this profile here. Try another version "
            "of torch, or hardware.dtype=float32, and report the card and the model."
        )
    return f"{step} {gap}"


async def _ask(url: str, remedy: str, read: Callable[[Any], Any], **request: Any) -> Any:
    """Request JSON and return `read` of it. Errors omit the reply, which may repeat the key."""
    try:
        async with httpx.AsyncClient(timeout=30) as client:
            reply = await client.request("POST" if "json" in request else "GET", url, **request)
        return read(reply.raise_for_status().json())
    except httpx.HTTPStatusError as error:
        problem = f"answered {error.response.status_code}"
    except httpx.HTTPError as error:
        problem = f"did not answer ({type(error).__name__})"
    except (ValueError, LookupError, TypeError, AttributeError):
        problem = "did not answer as expected"
    raise UnavailableError(f"{url} {problem}. {remedy}")
