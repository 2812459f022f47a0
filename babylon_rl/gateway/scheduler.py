"""Batches the requests that models in this process are answering, on one thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from babylon_rl.models.generation import CPU_CACHE_TOKENS, Completion, GenerationBatch, cache_for
from babylon_rl.models.local import LocalModel

T = TypeVar("T")

_MAX_REPLIES = 64
_CPU_PREFILL_TOKENS = 2048
"""Prompts that are read together on a CPU. No reply moves on, and none can leave, meanwhile."""


@dataclass(eq=False)
class GenerationRequest:
    """One request's replies. Its functions are called on the scheduler's thread."""

    local: LocalModel
    adapter: str | None
    completions: list[Completion]
    on_progress: Callable[[], None]
    on_error: Callable[[Exception], None]

    @property
    def is_finished(self) -> bool:
        """Tell whether every reply has ended."""
        return all(completion.is_finished for completion in self.completions)

    @property
    def weights(self) -> tuple[LocalModel, str | None]:
        """Return what jobs must have in common to share a batch."""
        return self.local, self.adapter

    def cancel(self) -> None:
        """Stop the job before the next pass. Any thread may call this."""
        for completion in self.completions:
            completion.is_finished = True


@dataclass(eq=False)
class _RunningBatch:
    batch: GenerationBatch
    jobs: list[GenerationRequest] = field(default_factory=list)


class Scheduler:
    """Gives each running batch a pass in turn, and lets waiting jobs in between passes.

    Where its cache allows, a job joins the batch that is already running with its adapter.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._waiting: list[GenerationRequest] = []
        self._running: list[_RunningBatch] = []
        self._is_busy = False

    async def run(self, work: Callable[[], T]) -> T:
        """Do other work on a model or its tokenizer, between two passes."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def submit(self, job: GenerationRequest) -> None:
        """Queue a job."""
        self._thread.submit(self._enqueue, job)

    def _enqueue(self, job: GenerationRequest) -> None:
        self._waiting.append(job)
        if not self._is_busy:
            self._is_busy = True
            self._thread.submit(self._take_turn)

    def _take_turn(self) -> None:
        self._forget_finished()
        if admitted := self._admit():
            running = self._batch_for(admitted[0])
            running.jobs += admitted
            completions = [completion for job in admitted for completion in job.completions]
            self._advance(running, partial(running.batch.add, completions))
        for running in self._running:
            self._advance(running, running.batch.step)
        self._forget_finished()
        self._is_busy = bool(self._waiting or self._running)
        if self._is_busy:
            self._thread.submit(self._take_turn)

    def _forget_finished(self) -> None:
        self._waiting = [job for job in self._waiting if not job.is_finished]
        for running in self._running:
            running.jobs = [job for job in running.jobs if not job.is_finished]
        self._running = [running for running in self._running if running.jobs]

    def _admit(self) -> list[GenerationRequest]:
        """Take the oldest waiting job, and others with its weights, as far as there is room."""
        active = [job for running in self._running for job in running.jobs]
        admitted: list[GenerationRequest] = []
        for job in [job for job in self._waiting if job.weights == self._waiting[0].weights]:
            together = [*active, *admitted, job]
            replies = sum(len(member.completions) for member in together)
            is_full = replies > _MAX_REPLIES or _prompt_tokens(together) > CPU_CACHE_TOKENS
            on_cpu = job.local.model.device.type == "cpu"
            is_slow = on_cpu and _prompt_tokens([*admitted, job]) > _CPU_PREFILL_TOKENS
            if (is_full and len(together) > 1) or (is_slow and admitted):
                break
            admitted.append(job)
        self._waiting = [job for job in self._waiting if job not in admitted]
        return admitted

    def _batch_for(self, job: GenerationRequest) -> _RunningBatch:
        for running in self._running:
            if running.batch.cache.is_ragged and running.jobs[0].weights == job.weights:
                return running
        local = job.local
        batch = GenerationBatch(
            cache_for(local.model), local.chat.stop_token_ids, local.drafters[job.adapter]
        )
        self._running.append(_RunningBatch(batch))
        return self._running[-1]

    def _advance(self, running: _RunningBatch, forward_pass: Callable[[], None]) -> None:
        """Make one pass, and tell the jobs. An error ends the jobs of that batch, and no others."""
        unfinished = [job for job in running.jobs if not job.is_finished]
        if not unfinished:
            return
        try:
            unfinished[0].local.select(unfinished[0].adapter)
            forward_pass()
            for job in unfinished:
                job.on_progress()
        except Exception as error:
            for job in unfinished:
                job.cancel()
                job.on_error(error)


def _prompt_tokens(jobs: list[GenerationRequest]) -> int:
    return sum(len(completion.prompt) for job in jobs for completion in job.completions)
