import json
import math
import random
from array import array
from datetime import UTC, datetime

import pytest
from sqlalchemy import insert, select

from babylon_rl.store.call_tokens import pack_tokens
from babylon_rl.store.tables import calls

RNG = random.Random(0)
TOKENS = {
    "prompt_token_ids": [RNG.randrange(200_000) for _ in range(500)],
    "token_ids": [RNG.randrange(200_000) for _ in range(100)],
    "logprobs": list(array("f", [-RNG.expovariate(1) for _ in range(100)])),
}


async def test_packed_and_plain_tokens_read_back_alike(store):
    call = dict.fromkeys(["digest", "agent", "archetype", "version", "fate"], "x")
    call["created_at"] = datetime.now(UTC)
    stored = [pack_tokens(*TOKENS.values()), TOKENS, None]
    async with store.write() as db:
        await db.execute(insert(calls), [call | {"tokens": tokens} for tokens in stored])
        found = list(await db.scalars(select(calls.c.tokens).order_by(calls.c.id)))
    assert found == [TOKENS, TOKENS, None]


def test_packed_tokens_are_smaller_even_when_they_are_random():
    assert len(pack_tokens(*TOKENS.values())) < 0.5 * len(json.dumps(TOKENS))


@pytest.mark.parametrize(
    ("reply", "logprobs"), [([1], [-math.inf]), ([1], [None]), ([-1], [-1.0]), ([1], [])]
)
def test_numbers_that_training_could_not_use_are_not_kept(reply, logprobs):
    assert pack_tokens([], reply, logprobs) is None
