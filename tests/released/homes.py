"""Working copies of the homes that releases froze, on SQLite and on PostgreSQL.

Each holds logs in several formats, a row scored twice, rejected records, scores, two batches, two
trained versions with their trials, window archives and gateway calls. v1.0.0 is live. A tiny model
cannot trade, so a rule played for it in its trial.

57df825 has simulated episodes with their market outcomes. Its v1.0.1 was rejected, forced in as a
canary and withdrawn.

422554d has ticks and market tables in the live game's shape. Its records are compacted, its
versions have a prompt view, the trial of v1.0.1 is open, an agent has been forgotten, and there is
a backup.
"""

import asyncio
import json
import logging
import lzma
import os
import re
import sqlite3
import tarfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import asyncpg
import httpx
from prefect.settings import get_current_settings
from prefect.testing.utilities import prefect_test_harness
from typer.testing import CliRunner

import babylon_rl
from tests.released.internals import app, gateway_app
from tests.services import web_app

DATA = Path(__file__).parent / "data"
RELEASES = {
    "57df825": {"benchmark.evidence": "scenarios"},
    "422554d": {"benchmark.evidence": "replay"},
}
"""Each release, with the settings that its home has beside `SETTINGS`."""
DATABASES = ("sqlite", "postgres")
FROZEN_ROOT = "/tmp/babylon-released"
"""Where the homes were made. Their stored sources and `base_model` names begin with it."""

SETTINGS = {
    "training.lora_rank": 2,
    "training.learning_rate": 0.01,
    "training.max_steps": 2,
    "readiness.min_groups": 1,
    "readiness.min_scored": 0,
    "readiness.continue_from": 0,
    "benchmark.archetypes": "trader",
    "benchmark.runs": 1,
    "benchmark.ticks": 1,
    "benchmark.prompts": "compact",
    "benchmark.max_reply_tokens": 2,
    # Nothing is pruned, however long ago the home was frozen.
    "serve.retention_hours": 1_000_000,
    "retention.checkpoint_days": 100_000,
    "retention.adapter_days": 100_000,
    "retention.log_days": 100_000,
}
LISTINGS = (
    "trajectories",
    "rejects",
    "windows",
    "models",
    "models stored",
    "evaluations",
    "archive list",
)
"""Commands that show what is stored, and change nothing."""
QUERIES = {
    "calls": "SELECT agent, archetype, version, fate, digest, key, tokens FROM calls ORDER BY id",
    "scores": "SELECT key FROM scores ORDER BY key",
    "batches": "SELECT batch_id, key, reward, advantage FROM batch_members ORDER BY batch_id, key",
    "evaluations": "SELECT id, result FROM evaluations ORDER BY id",
}
"""What is stored and no command shows. A migration that renames a column changes its query."""
SYSTEM_PROMPT = "You are a trader, and you trade for profit."
USER_PROMPT = "Will the bridge open in May? Café talk says no. 📉"
RULES = "\n# Decision Rules" + "".join(
    f"\n- Rule {number}: stay in character, and vary what you do on each tick of the game."
    for number in range(80)
)
LONG_PROMPT = f"""
# Your Current State
- Balance: $1000
# Available Prediction Markets
- [Bay1] "Profit?" (YES: 47%)
# Recent World Events
- Bay gains customers{RULES}"""


@dataclass
class Home:
    root: Path
    database: str
    release: str
    store_url: str | None = None

    @property
    def folder(self):
        return self.root / self.database

    @property
    def logs(self):
        return self.root / "logs"

    @property
    def backup(self):
        return self.root / "backups" / self.database

    @property
    def overrides(self):
        own = {"home": self.folder, "training.base_model": str(self.root / "model")}
        own |= {"store_url": self.store_url} if self.store_url else {}
        return SETTINGS | RELEASES[self.release] | own

    @property
    def settings(self):
        return babylon_rl.load_settings(self.overrides, ambient=False)

    def recorded(self):
        """Return what the release itself showed of this home."""
        return json.loads(self.relocated(_frozen_text(self.release, f"{self.database}.json")))

    def relocated(self, text):
        """Put this copy's path in place of the frozen one, which checksummed files still hold."""
        return text.replace(FROZEN_ROOT, str(self.root))

    def cli(self, *words, changes=None, codes=(0,)):
        """Run a command, check its exit code, and return its JSON."""
        settings = self.overrides | (changes or {})
        flags = [f"--set={name}={value}" for name, value in settings.items()]
        # `run` exports the secrets and filters the log, which must not reach other tests.
        with patch.dict(os.environ), patch.object(logging.Handler, "addFilter"):
            result = CliRunner().invoke(
                app, [*map(str, words), *flags, "--json"], catch_exceptions=False
            )
        assert result.exit_code in codes, result.output
        return json.loads(result.stdout)

    def use(self, function):
        """Await `function(store)` on the opened store, and return its result."""

        async def opened():
            async with babylon_rl.open_store(self.settings) as store:
                return await function(store)

        return asyncio.run(opened())

    def rows(self, name):
        """Return the rows of one of `QUERIES`, with their JSON columns decoded."""
        if self.store_url:
            rows = asyncio.run(_fetch(self.store_url, QUERIES[name]))
        else:
            with closing(sqlite3.connect(self.folder / "store.db")) as connection:
                connection.row_factory = sqlite3.Row
                rows = connection.execute(QUERIES[name]).fetchall()
        return [
            {
                column: json.loads(value) if value and column in ("tokens", "result") else value
                for column, value in dict(row).items()
            }
            for row in rows
        ]

    def ask(self, *agents, prompt=USER_PROMPT):
        """Start the gateway, and return its greedy reply to each agent."""
        uncut = self.overrides | {"benchmark.max_reply_tokens": None}  # It limits decisions too.
        with web_app(gateway_app(babylon_rl.load_settings(uncut, ambient=False))) as url:
            return [_ask(url, agent, prompt) for agent in agents]


def thaw(release, root, postgres=None):
    """Copy a release's home to `root`, as if it had been made there. Nothing opens the store."""
    (files,) = (DATA / release).glob("files.tar.*")
    with tarfile.open(files) as archive:
        archive.extractall(root, filter="data")
    for config in root.glob("*/models/*/adapter_config.json"):
        config.write_text(config.read_text().replace(FROZEN_ROOT, str(root)))
    if postgres is None:
        _relocate(root / "sqlite/store.db", root)
        return Home(root, "sqlite", release)
    url = asyncio.run(postgres.new_database())
    dump = _frozen_text(release, "postgres.sql")
    asyncio.run(_execute(url, dump.replace(FROZEN_ROOT, str(root))))
    return Home(root, "postgres", release, url)


@contextmanager
def prefect_server():
    """Start a Prefect server for the commands run in this process, and yield its API's URL."""
    with prefect_test_harness(server_startup_timeout=180):
        url = get_current_settings().api.url
        with patch.dict(os.environ, PREFECT_API_URL=url):
            yield url


def differences(then, now, place=""):
    """List what was in `then` and is not the same in `now`. Objects may have gained keys."""
    if isinstance(then, dict) and isinstance(now, dict):
        found = []
        for key, value in then.items():
            if key in now:
                found += differences(value, now[key], f"{place}/{key}")
            else:
                found.append(f"{place}/{key} is missing")
        return found
    if isinstance(then, list) and isinstance(now, list):
        if len(then) != len(now):
            return [f"{place} had {len(then)} items, and has {len(now)}"]
        return differences(dict(enumerate(then)), dict(enumerate(now)), place)
    return [] if then == now else [f"{place} was {then!r}, and is {now!r}"]


def records_in(folder):
    """Return the bytes of each record in a folder of logs. A file of one record is kept whole."""
    found = [path.read_bytes() for path in folder.rglob("*.json")]
    for path in folder.rglob("[a-z]*.jsonl"):  # The game's market tables have capitals.
        if path.name not in ("market_outcomes.jsonl", "rejected.jsonl"):
            lines = path.read_bytes().splitlines()
            found += lines if len(lines) > 1 else [path.read_bytes()]
    return found


def backs_the_first_market(prompt):
    """Return a reply that bets $60 on the first market of a prompt."""
    bet = {"marketId": re.search(r"- \[(\w+)\]", prompt)[1], "side": "buy_yes", "amount": 60}
    return json.dumps({"action": "TRADE", "parameters": bet, "isFinish": True})


def _frozen_text(release, name):
    (path,) = (DATA / release).glob(f"{name}*")
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as file:
        return file.read()


def _ask(url, agent, prompt):
    body = {
        "model": "default",
        "user": agent,
        "temperature": 0,
        "max_tokens": 32,
        "logprobs": True,
        "messages": [
            {"role": "system", "content": SYSTEM_PROMPT},
            {"role": "user", "content": f"{agent}: {prompt}"},
        ],
    }
    response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=180, trust_env=False)
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return {
        "version": response.headers["X-Babylon-Version"],
        "text": choice["message"]["content"],
        "logprobs": [token["logprob"] for token in choice["logprobs"]["content"]],
    }


def _relocate(path, root):
    with closing(sqlite3.connect(path)) as connection, connection:
        columns = connection.execute(
            "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
            "WHERE t.type = 'table' AND c.type IN ('TEXT', 'JSON')"
        )
        for table, column in columns.fetchall():
            connection.execute(
                f'UPDATE "{table}" SET "{column}" = replace("{column}", :old, :new) '
                f'WHERE instr("{column}", :old)',
                {"old": FROZEN_ROOT, "new": str(root)},
            )


async def _execute(url, script):
    connection = await asyncpg.connect(url)
    try:
        await connection.execute(script)
    finally:
        await connection.close()


async def _fetch(url, query):
    connection = await asyncpg.connect(url, server_settings={"search_path": "babylon_rl"})
    try:
        return await connection.fetch(query)
    finally:
        await connection.close()
