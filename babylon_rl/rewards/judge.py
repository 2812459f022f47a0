"""The judge (RULER): a language model scores a few trajectories against each other."""

import asyncio
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from hashlib import sha256
from string import ascii_uppercase
from typing import Any

import httpx
from pydantic import BaseModel, Field, SecretStr
from pydantic_core import to_json
from sqlalchemy import delete, insert, select

from babylon_rl.ingestion.schema import Trajectory
from babylon_rl.rewards.judge_prompt import BYTES_PER_TOKEN, judge_messages
from babylon_rl.settings import JudgeSettings, bearer
from babylon_rl.store.database import Store
from babylon_rl.store.tables import judgments

MAX_COMPARED = 8
_LONGEST_WAIT = 120
_FAILURES_TO_GIVE_UP = 10
"""Comparisons in a row. A judge that is down must not cost every group all of its attempts."""


class JudgeScore(BaseModel):
    id: str
    score: float = Field(ge=0, le=1, strict=True)
    explanation: str = ""


class _JudgeScores(BaseModel):
    scores: list[JudgeScore]


class UnjudgedError(Exception):
    """The comparison has no scores. `wait` is how long before trying again, if that may help."""

    def __init__(self, reason: str, wait: float | None = None) -> None:
        super().__init__(reason)
        self.wait = wait


@dataclass
class Usage:
    requests: int = 0
    cached: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Judge:
    """One run's judge. With no `client` it only reads the cache, and so costs nothing."""

    def __init__(
        self,
        store: Store,
        settings: JudgeSettings,
        api_key: SecretStr | None,
        client: httpx.AsyncClient | None,
    ) -> None:
        self.store = store
        self.settings = settings
        self.client = client
        self._headers = bearer(api_key)
        self.usage = Usage()
        self._slots = asyncio.Semaphore(self.settings.concurrency)
        self._reserved = self._failures = 0

    async def compare(
        self, members: Mapping[str, Trajectory], rubric: str
    ) -> dict[str, JudgeScore]:
        """Marks by the members' keys. Judges favour the first shown, so the order is shuffled."""
        keys = sorted(members)
        random.Random(f"{self.settings.seed}{keys}").shuffle(keys)
        labelled = dict(zip(ascii_uppercase, keys, strict=False))
        shown = {label: members[key] for label, key in labelled.items()}
        async with self._slots:
            request = {
                "model": self.settings.model,
                "messages": judge_messages(shown, rubric, self.settings.context_tokens),
                "max_tokens": self.settings.reply_tokens,
                "temperature": 0,
            }
            marks = await self._cached_or_asked(request, sorted(labelled))
        return {labelled[mark.id]: mark for mark in marks}

    async def _cached_or_asked(
        self, request: dict[str, Any], labels: list[str]
    ) -> list[JudgeScore]:
        digest = sha256(to_json(request)).hexdigest()
        same = judgments.c.digest == digest
        async with self.store.read() as db:
            if cached := await db.scalar(select(judgments.c.marks).where(same)):
                self.usage.cached += 1
                return _JudgeScores.model_validate(cached).scores
        marks = await self._ask_with_retries(request, labels)
        async with self.store.write() as db:
            await db.execute(delete(judgments).where(same))
            await db.execute(insert(judgments).values(digest=digest, marks=marks.model_dump()))
        return marks.scores

    async def _ask_with_retries(self, request: dict[str, Any], labels: list[str]) -> _JudgeScores:
        if self._failures >= _FAILURES_TO_GIVE_UP:
            raise UnjudgedError("The judge kept failing, so it was not asked. Check judge.url.")
        attempt = 0
        while True:
            attempt += 1
            try:
                marks = await self._ask(
                    request, labels, backoff=self.settings.backoff_seconds * 2 ** (attempt - 1)
                )
            except UnjudgedError as error:
                if (
                    error.wait is None
                    or error.wait > _LONGEST_WAIT
                    or attempt == self.settings.attempts
                ):
                    self._failures += error.wait is not None
                    raise
                await asyncio.sleep(error.wait)
            else:
                self._failures = 0
                return marks

    async def _ask(
        self, request: dict[str, Any], labels: list[str], backoff: float
    ) -> _JudgeScores:
        response = await self._post(request, backoff)
        if (status := response.status_code) != 200:
            passing = status in (408, 409, 429) or status >= 500
            raise UnjudgedError(
                f"The judge answered {status}. Check judge.url, judge.model, the key and "
                "judge.context_tokens.",
                _retry_after(response, backoff) if passing else None,
            )
        try:
            text = response.json()["choices"][0]["message"]["content"].rpartition("</think>")[2]
            marks = _JudgeScores.model_validate_json(text[text.index("{") : text.rindex("}") + 1])
        except (ValueError, LookupError, TypeError, AttributeError):
            reason = "The judge's reply was cut off or unreadable. Check judge.reply_tokens."
            raise UnjudgedError(reason, backoff) from None
        if sorted(mark.id for mark in marks.scores) != labels:
            raise UnjudgedError("The judge did not score each trajectory once.", backoff)
        return marks

    async def _post(self, request: dict[str, Any], backoff: float) -> httpx.Response:
        """A request's most is set aside first, so that those in flight keep to the cap."""
        if self.client is None:
            raise UnjudgedError("The judge has not been asked yet. `babylon-rl score` asks it.")
        usage, body = self.usage, to_json(request)
        cost = {
            "prompt_tokens": len(body) // BYTES_PER_TOKEN,
            "completion_tokens": request["max_tokens"],
        }
        most = sum(cost.values())
        if (
            usage.prompt_tokens + usage.completion_tokens + self._reserved + most
            > self.settings.tokens_per_run
        ):
            raise UnjudgedError("This run has spent judge.tokens_per_run. The next will go on.")
        self._reserved += most
        usage.requests += 1
        try:
            async with asyncio.timeout(self.settings.timeout_seconds):
                response = await self.client.post(
                    f"{str(self.settings.url).rstrip('/')}/chat/completions",
                    content=body,
                    headers=self._headers | {"Content-Type": "application/json"},
                )
            if response.status_code != 200:
                cost = dict.fromkeys(cost, 0)
            with suppress(ValueError, LookupError, TypeError):
                cost = {name: max(int(response.json()["usage"][name]), 0) for name in cost}
            return response
        except (httpx.HTTPError, TimeoutError) as error:
            reason = f"The judge did not answer ({type(error).__name__}). Check judge.url."
            raise UnjudgedError(reason, backoff) from None
        finally:
            self._reserved -= most
            usage.prompt_tokens += cost["prompt_tokens"]
            usage.completion_tokens += cost["completion_tokens"]


def _retry_after(response: httpx.Response, otherwise: float) -> float:
    header = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", header):
        return float(header)
    try:
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0.0)
    except ValueError:
        return otherwise
