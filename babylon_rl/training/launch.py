"""Starting a job's ranks, and seeing them to their end."""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from subprocess import Popen
from typing import Any
from uuid import uuid4

from babylon_rl import errors
from babylon_rl.models.vllm_server import vllm_url
from babylon_rl.processes import free_port, last_line, supervised_process
from babylon_rl.progress import keep_alive, report
from babylon_rl.settings import Settings
from babylon_rl.training.job import Job, Metrics, jobs_folder
from babylon_rl.training.tracker import tracked

logger = logging.getLogger(__name__)

_SECONDS_TO_SAVE = 120
_SMALLEST_ROW = 256
_STALE_SECONDS = 90


def run_job(job: Job, folder: Path, settings: Settings) -> dict[str, Any]:
    """Train to the end, from the folder's newest checkpoint, and return the metrics."""
    folder.mkdir(parents=True, exist_ok=True)
    server = nullcontext() if settings.training.mode == "offline" else vllm_url(settings)
    with server as job.vllm_url, tracked(folder, settings) as wandb_run_id:
        while not (folder / "result.json").exists():
            job.port = settings.hardware.port or free_port()
            job.attempt = uuid4().hex
            job.write(folder)
            try:
                run_ranks(folder, settings)
            except errors.OutOfMemoryError:
                rows = job.settings["training.row_tokens"] // 2
                if settings.hardware.strategy != "fsdp" or rows < _SMALLEST_ROW:
                    raise  # Other ranks have lowered it by themselves.
                logger.warning("Out of memory. Starting again with rows of %d tokens.", rows)
                job.settings["training.row_tokens"] = rows
            finally:
                (folder / "job.json").unlink(missing_ok=True)
    return dict(json.loads((folder / "result.json").read_text()), wandb_run_id=wandb_run_id)


def run_ranks(folder: Path, settings: Settings, node: int = 0) -> None:
    metrics = Metrics(folder)
    with _ranks(folder, settings, node) as ranks:
        while True:
            codes = {rank: process.poll() for rank, process in ranks.items()}
            for figures in metrics.news():
                report("Training", figures["step"], figures["steps"])
            if any(codes.values()) or None not in codes.values():
                break
            if node == 0:
                (folder / "job.json").touch()  # So that other nodes can tell it from a dead one.
            keep_alive()
            time.sleep(0.1)
        if failed := [(rank, code) for rank, code in codes.items() if code]:
            for rank, process in ranks.items():
                if rank:  # The others may be waiting for the one that failed. Rank 0 may be saving.
                    process.kill()
    if failed:
        raise _failure(folder, *failed[0])


def join(settings: Settings, node: int, say: Callable[[str], None], *, once: bool) -> None:
    """Lend this machine's ranks to each job that the first node puts in the shared folder."""
    hardware, joined = settings.hardware, set[str]()
    if not 0 < node < hardware.nodes:
        raise errors.SettingsError(
            f"--node must be above 0 and below hardware.nodes, which is {hardware.nodes}."
        )
    while not (once and joined):
        keep_alive()
        time.sleep(0.5)
        for path in jobs_folder(settings).glob("*/job.json"):
            try:
                is_alive = time.time() - path.stat().st_mtime < _STALE_SECONDS
                if is_alive and (attempt := Job.read(path.parent).attempt) not in joined:
                    joined.add(attempt)
                    say(f"Joining {path.parent.name}.")
                    run_ranks(path.parent, settings, node)
            except (errors.BabylonError, FileNotFoundError) as error:
                if once:
                    raise
                say(f"That job ended early. {error}")


@contextmanager
def _ranks(folder: Path, settings: Settings, node: int) -> Iterator[dict[int, Popen[bytes]]]:
    hardware = settings.hardware
    shared = settings.secret_variables()
    here = hardware.ranks_per_node
    if not hardware.gpus:
        threads = str(max(1, (os.cpu_count() or 1) // here))
        shared |= {"CUDA_VISIBLE_DEVICES": ""} | ({"OMP_NUM_THREADS": threads} if here > 1 else {})
    with ExitStack() as stack:
        ranks = {}
        for local in range(here):
            rank = node * here + local
            place = {
                "RANK": rank,
                "LOCAL_RANK": local,
                "WORLD_SIZE": hardware.nodes * here,
                "LOCAL_WORLD_SIZE": here,
                "MASTER_ADDR": hardware.address,
                "MASTER_PORT": Job.read(folder).port,
            }
            alone = hardware.nodes * here == 1
            env = shared | ({} if alone else {name: str(value) for name, value in place.items()})
            (folder / f"rank-{rank}.error").unlink(missing_ok=True)
            command = [sys.executable, "-P", "-m", "babylon_rl.training.worker", str(folder)]
            log = folder / f"rank-{rank}.log"
            ranks[rank] = stack.enter_context(
                supervised_process(command, log, env, _SECONDS_TO_SAVE)
            )
        yield ranks


def _failure(folder: Path, rank: int, code: int) -> errors.BabylonError:
    """A rank that knows why comes first: the others only saw it go."""
    for path in sorted(folder.glob("rank-*.error")):
        said = json.loads(path.read_text())
        error: errors.BabylonError = getattr(errors, said["kind"])(said["message"])
        return error
    log = folder / f"rank-{rank}.log"
    cause = f"was killed by signal {-code}" if code < 0 else f"failed: {last_line(log)}"
    return errors.UnavailableError(
        f"The training process {cause}. See {log}. Another run resumes from the last checkpoint."
    )
