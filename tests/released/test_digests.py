"""Digests that stores already hold. If one changes, old rows no longer match new ones.

The inputs are spelt out, so that no change to a shared helper can move them.
"""

from datetime import UTC, datetime

import pytest

from babylon_rl import parse_trajectory
from tests.released.internals import Deployment, call_digest, fingerprint

SYSTEM = "You trade for profit."


def call(user="Will it rain?", response="Buy YES."):
    return {"systemPrompt": SYSTEM, "userPrompt": user, "response": response}


def record(*steps, start="2025-03-14T09:20:00.123Z"):
    return {
        "trajectoryId": "t1",
        "agentId": "ann",
        "startTime": start,
        "steps": [{"stepNumber": number, "llmCalls": calls} for number, calls in enumerate(steps)],
    }


RECORDS = {
    "one step": record([call()]),
    "several steps": record([call(), call("Sure?", "Yes.")], [], [call("And now?", "Sell.")]),
    "a call logged twice": record([call(), call()]),
    "a call repeated in a later step": record([call()], [call()]),
    "an unanswered call": record([call(), call("Sure?", " ")]),
    "a start in milliseconds": record([call()], start=1741944000123),
    "LF": record([call("Will it\nrain?", "Buy\nYES.\n")]),
    "CRLF": record([call("Will it\r\nrain?", "Buy\r\nYES.\r\n")]),
    "a lone CR": record([call("Will it\rrain?", "Buy\rYES.\r")]),
    "non-ASCII": record([call("Café: 雨? 📉", "Ja, größer.")]) | {"agentId": "zoë"},
    "half a surrogate pair": record([call("Cut off: \ud83d")]),
    "an ART row with no time": {
        "messages": [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": "Will it rain?"},
            {"role": "assistant", "content": "Buy YES."},
            {"role": "user", "content": "And now?"},
            {"role": "assistant", "content": "Sell."},
        ],
        "reward": 0.6,
        "metadata": {"trajectoryId": "t1", "agentId": "ann", "scenarioId": "s1"},
    },
}
FINGERPRINTS = {
    "one step": "684b669203124e0fb4d7372e9d961a43",
    "several steps": "ad155412702c08553bf07b1afb0d12e2",
    "a call logged twice": "684b669203124e0fb4d7372e9d961a43",
    "a call repeated in a later step": "904c09d18f5fff82c2c0802882537d22",
    "an unanswered call": "684b669203124e0fb4d7372e9d961a43",
    "a start in milliseconds": "684b669203124e0fb4d7372e9d961a43",
    "LF": "be435cd5d6efb0e8d849fc3e9a40e368",
    "CRLF": "be435cd5d6efb0e8d849fc3e9a40e368",
    "a lone CR": "79cd170049eccd041db3fe6e2ec91762",
    "non-ASCII": "1bf7fd7363b5d51cb4454c84167201d9",
    "half a surrogate pair": "f78a60f605e83e80492c30ad15f381f0",
    "an ART row with no time": "8e3876d47269e8fc76f1eb533149ac3c",
}
CALLS = {
    "plain": (SYSTEM, "Will it rain?", "Buy YES."),
    "padded": (f" {SYSTEM}\n", "\tWill it rain? ", "Buy YES.\r\n"),
    "no system prompt": ("", "Will it rain?", "Buy YES."),
    "CRLF": (SYSTEM, "Will it\r\nrain?", "Buy\r\nYES."),
    "quotes": (SYSTEM, "It's \\ late.", '{"side": "yes"}'),
    "non-ASCII": (SYSTEM, "Café: 雨? 📉", "Ja, größer."),
    "unstorable": (SYSTEM, "Cut off: \ud83d", "Buy\0YES."),
}
CALL_DIGESTS = {
    "plain": "a42391501617f7514d3a0c9018f94a47",
    "padded": "a42391501617f7514d3a0c9018f94a47",
    "no system prompt": "3cd2c0c564013c2f4e622d9eadebd508",
    "CRLF": "0b34c3712bfb5bed2f2df4b51bf429bb",
    "quotes": "4557f64baf3dff405a90646f8965dff9",
    "non-ASCII": "ac52f5091c45daf11f9fb58723e55c27",
    "unstorable": "c34a4c03e6ba2dd12c709b487d97caae",
}


@pytest.mark.parametrize("name", RECORDS)
def test_the_fingerprint(name):
    assert fingerprint(parse_trajectory(RECORDS[name])) == FINGERPRINTS[name]


@pytest.mark.parametrize("name", CALLS)
def test_the_call_digest(name):
    assert call_digest(*CALLS[name]) == CALL_DIGESTS[name]


def canary(version, percent):
    return Deployment(
        id=1,
        archetype="default",
        action="canary",
        version="v1.0.0",
        canary=version,
        percent=percent,
        agents=[],
        fallback_id=None,
        reason=None,
        created_at=datetime(2025, 3, 14, tzinfo=UTC),
    )


@pytest.mark.parametrize(
    ("version", "agent", "least_percent"),
    [
        ("v1.0.1", "ann", 74),
        ("v1.0.1", "bob", 14),
        ("v1.0.2", "ann", 30),
        ("v1.0.1", "zoë", 38),
        ("v1.0.1", "prompt-0123456789abcdef", 88),
    ],
)
def test_the_least_canary_that_picks_an_agent(version, agent, least_percent):
    picking = [percent for percent in range(101) if canary(version, percent).picks(agent)]
    assert picking == list(range(least_percent, 101))
