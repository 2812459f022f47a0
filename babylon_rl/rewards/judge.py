"""The judge (RULER): a language model scores a few trajectories against each other."""

import asyncio
import random
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from string import ascii_uppercase
from typing import Any

from pydantic import SecretStr
from pydantic_core import to_json

from babylon_rl.ingestion.schema import Trajectory
from babylon_rl.rewards.judge_client import (
    JudgeClient,
    JudgeError,
    JudgeResponse,
    JudgeStatusError,
    TokenCount,
)
from babylon_rl.rewards.judge_prompt import BYTES_PER_TOKEN, judge_messages
from babylon_rl.settings import JudgeSettings
from babylon_rl.store.database import Store
from babylon_rl.store.judgments import JudgeScore, Judgment, get_judgment, save_judgment

MAX_COMPARED = 8
_LONGEST_WAIT = 120
_FAILURES_TO_GIVE_UP = 10
"""Comparisons in a row. A judge that is down must not cost every group all of its attempts."""


@dataclass
class JudgeUsage:
    """What one run has asked of the judge."""

    requests: int = 0
    cached: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def describe(self) -> str:
        """Say what the judge has cost."""
        return (
            f"The judge took {self.requests:,} requests, {self.prompt_tokens:,} prompt tokens "
            f"and {self.completion_tokens:,} reply tokens. {self.cached:,} answers were cached."
        )


class Judge:
    """One run's judge, with its cache, its budget of tokens and its retries."""

    def __init__(self, store: Store, settings: JudgeSettings, api_key: SecretStr | None) -> None:
        self.store = store
        self.settings = settings
        self.client = JudgeClient(settings, api_key)
        self.usage = JudgeUsage()
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._reserved_tokens = 0
        self._is_over_budget = False
        self._failures_in_a_row = 0
        self._last_failure = ""

    @property
    def is_spent(self) -> bool:
        """Whether this run's budget has run out, or the judge has failed too often."""
        return self._is_over_budget or self._failures_in_a_row >= _FAILURES_TO_GIVE_UP

    async def compare(
        self, members: Mapping[str, Trajectory], rubric: str
    ) -> dict[str, JudgeScore]:
        """Score trajectories against each other, and return the scores by the members' keys.

        Judges favour the first that they are shown, so the order is shuffled. Raises `JudgeError`
        if there are no scores.
        """
        keys = sorted(members)
        random.Random(f"{self.settings.seed}{keys}").shuffle(keys)
        key_of = dict(zip(ascii_uppercase, keys, strict=False))
        shown = {label: members[key] for label, key in key_of.items()}
        async with self._slots:
            messages = judge_messages(shown, rubric, self.settings.context_tokens)
            request = self.client.request_for(messages)
            judgment = await self._cached_or_asked(request, sorted(key_of))
        return {key_of[score.id]: score for score in judgment.scores}

    async def _cached_or_asked(self, request: dict[str, Any], labels: list[str]) -> Judgment:
        digest = sha256(to_json(request)).hexdigest()
        async with self.store.read() as db:
            cached = await get_judgment(db, digest)
        if cached:
            self.usage.cached += 1
            return cached
        judgment = await self._ask_with_retries(request, labels)
        async with self.store.write() as db:
            await save_judgment(db, digest, judgment)
        return judgment

    async def _ask_with_retries(self, request: dict[str, Any], labels: list[str]) -> Judgment:
        if self._failures_in_a_row >= _FAILURES_TO_GIVE_UP:
            raise JudgeError(f"The judge kept failing, so it was not asked. {self._last_failure}")
        estimate = TokenCount(
            prompt_tokens=len(to_json(request)) // BYTES_PER_TOKEN,
            completion_tokens=self.settings.reply_tokens,
        )
        attempt = 0
        while True:
            attempt += 1
            self._check_budget(estimate)
            try:
                completion = await self._send(request, estimate)
                judgment = _read_judgment(completion.text(), labels)
            except JudgeError as error:
                backoff = self.settings.backoff_seconds * 2 ** (attempt - 1)
                wait = backoff if error.retry_after is None else error.retry_after
                if not error.may_pass or wait > _LONGEST_WAIT or attempt == self.settings.attempts:
                    self._failures_in_a_row += 1
                    self._last_failure = str(error)
                    raise
                await asyncio.sleep(wait)
            else:
                self._failures_in_a_row = 0
                return judgment

    def _check_budget(self, estimate: TokenCount) -> None:
        spent = self.usage.prompt_tokens + self.usage.completion_tokens
        wanted = estimate.prompt_tokens + estimate.completion_tokens
        if spent + self._reserved_tokens + wanted > self.settings.tokens_per_run:
            self._is_over_budget = True
            raise JudgeError("This run has spent judge.tokens_per_run. The next will go on.")

    async def _send(self, request: dict[str, Any], estimate: TokenCount) -> JudgeResponse:
        """Ask the judge once, and count the cost.

        The worst-case cost is reserved first, so concurrent requests cannot exceed
        `tokens_per_run`. It is also what a request is charged when the server does not say.
        """
        reserved = estimate.prompt_tokens + estimate.completion_tokens
        self._reserved_tokens += reserved
        self.usage.requests += 1
        cost = estimate
        try:
            completion = await self.client.send(request)
            cost = completion.cost or estimate
            return completion
        except JudgeStatusError:
            cost = TokenCount(prompt_tokens=0, completion_tokens=0)
            raise
        finally:
            self._reserved_tokens -= reserved
            self.usage.prompt_tokens += cost.prompt_tokens
            self.usage.completion_tokens += cost.completion_tokens


def _read_judgment(reply: str, labels: list[str]) -> Judgment:
    """Read the JSON object that follows any thinking, and check that it scores each label once."""
    answer = reply.rpartition("</think>")[2]
    try:
        judgment = Judgment.model_validate_json(answer[answer.index("{") : answer.rindex("}") + 1])
    except ValueError:
        reason = "The judge's reply is not the JSON that was asked for. Try another judge.model."
        raise JudgeError(reason, may_pass=True) from None
    if sorted(score.id for score in judgment.scores) != labels:
        raise JudgeError("The judge did not score each trajectory once.", may_pass=True)
    return judgment
