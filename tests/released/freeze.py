"""Freezes a home and the public surface into `data/<commit>/`. Run it on a released commit only:

    faketime -f -600d .venv/bin/python -m tests.released.freeze

Never run it to make a test pass, and never edit what it wrote: that stands for what users have.
Each release adds a folder, and the tests run on every one. `faketime` dates the home well in the
past, so that it is older than whatever the tests add to it, on any machine's clock.

    files.tar.gz                `model/`, a tiny random one; `logs/`, which the homes ingested;
                                `later/`, which they did not; the homes `sqlite/` and `postgres/`
    postgres.sql                the store of the home `postgres/`
    sqlite.json, postgres.json  what the release showed of each home
    surface.json                the public surface

Each home holds simulated episodes and game-shaped ticks with their market outcomes, the game's
rows, a row scored twice, an ART row, rejected records, scores, two batches, two trained versions
with their gate evaluations, window archives and gateway calls. v1.0.0 is live. A tiny model cannot
trade, so the oracle played for it in its trial. v1.0.1 was rejected, forced in as a canary and
withdrawn.

The homes are made in /tmp/babylon-released, and their stored sources and `base_model` names hold
that path. `homes.thaw` replaces it with the path of the copy.
"""

import asyncio
import json
import re
import shutil
import subprocess
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import tests.conftest  # noqa: F401  It clears the settings from the environment.
from babylon_rl.evaluation.players import ModelPool
from babylon_rl.evaluation.runner import baseline
from tests import records, services, tiny
from tests.released import homes, surface, tour

ROOT = Path(homes.FROZEN_ROOT)


def main():
    if _git("status", "--porcelain", "--", ":!tests"):
        raise SystemExit("The source differs from the commit. Check out a released one.")
    release = _git("rev-parse", "--short=7", "HEAD")
    (target := homes.DATA / release).mkdir(parents=True)
    ROOT.mkdir()
    try:
        with chdir(ROOT), services.postgres() as postgres, homes.prefect_server() as api_url:
            url = asyncio.run(postgres.new_database())
            made = [homes.Home(ROOT, "sqlite"), homes.Home(ROOT, "postgres", url)]
            write_inputs(made[0])
            for home in made:
                _write_json(target / f"{home.database}.json", fill(home))
            # They share the logs of their gateways' replies, so those must be the same.
            assert made[0].cli("export") == made[1].cli("export")
            (target / "postgres.sql").write_text(dump(url), encoding="utf-8")
            pack(target / "files.tar.gz")
            _write_json(target / "surface.json", describe_surface(release, api_url))
    finally:
        shutil.rmtree(ROOT)


def write_inputs(home):
    tiny.save(ROOT / "model")
    small = ["--agents=3", "--prompts=compact"]
    home.cli("generate", home.logs / "episodes", "--hours=2", *small)
    home.cli("generate", home.logs / "game", "--hours=4", "--shape=game", *small)
    home.cli("generate", ROOT / "later/episodes", "--hours=1", "--seed=1", *small)
    other = home.logs / "other"
    rows = [records.row(agent, finalPnL=agent) for agent in (1, 2)]
    records.put(other / "rows.jsonl", records.lines(*rows))
    judged = rows[0] | {"aiJudgeReward": 0.8, "judgedAt": "2025-03-14T11:00:00Z"}
    records.put(other / "scored_again.json", judged)
    windows_text = json.dumps(records.native(3), indent=1, ensure_ascii=False).replace("\n", "\r\n")
    records.put(other / "crlf.json", windows_text)
    records.put(other / "art.jsonl", records.lines(records.art(4)))
    unusable = records.row(5, [{"stepNumber": 0, "llmCalls": [records.call(response="No.")]}])
    records.put(other / "rejected.jsonl", records.lines(unusable) + '{"trajectoryId": "cut\n')


def fill(home):
    """Use the home as a user would, and return what it then shows."""
    (home.logs / "other/served.jsonl").unlink(missing_ok=True)  # Its calls are yet to be made.
    (base_reply,) = home.ask("ann")
    with patch.object(ModelPool, "player", _oracle_for_adapters):
        enough = {"benchmark.runs": 40, "benchmark.ticks": 3, "readiness.max_trajectories": 6}
        assert home.cli("run", home.logs, changes=enough)["outcome"] == "promoted"
    home.cli("models", "upload", "v1.0.0")
    assert home.cli("run", home.logs, "--force")["outcome"] == "rejected"
    home.cli("deploy", "v1.0.1", "--agents=bob", "--force", "--reason=To see.")
    ann, bob, cat, _ = home.ask("ann", "bob", "cat", "dan")
    home.cli("rollback", "--reason=Seen.")

    # Ann's and Bob's calls are joined to their logs. Cat's log comes later, and Dan's never.
    served = records.lines(_served_row("ann", ann), _served_row("bob", bob))
    records.put(home.logs / "other/served.jsonl", served)
    records.put(ROOT / "later/served/cat.jsonl", records.lines(_served_row("cat", cat)))
    home.cli("ingest", home.logs)
    home.cli("score")
    return {
        "commands": {words: home.cli(*words.split()) for words in (*homes.LISTINGS, "status")},
        "rows": {name: home.rows(name) for name in homes.QUERIES},
        "replies": {"base": base_reply, "v1.0.0": ann},
    }


def dump(url):
    program = services._program("pg_dump")
    command = [program, "--inserts", "--no-owner", "--no-privileges", url]
    text = subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout
    # Comments and psql's own commands go, so that any client can run it.
    return re.sub(r"^(--.*|\\(un)?restrict .*|)\n", "", text, flags=re.MULTILINE)


def pack(path):
    """Pack the files, so that no checkout, formatter or search-and-replace can alter them."""

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(path, "w:gz") as archive:
        for name in ("model", "logs", "later", *homes.DATABASES):
            archive.add(ROOT / name, name, filter=anonymous)


def describe_surface(release, api_url):
    with TemporaryDirectory() as scratch:
        home = homes.thaw(release, Path(scratch))
        steps = tour.carry_on(home) | tour.other_commands(home)
    described = {name: describe() for name, describe in surface.SECTIONS.items()}
    return described | {"deployments": surface.deployments(api_url), "json": tour.json_keys(steps)}


def _oracle_for_adapters(_, model):
    return baseline("oracle" if model.adapter else "nothing")


def _served_row(agent, reply):
    call = records.call(
        systemPrompt=homes.SYSTEM_PROMPT,
        userPrompt=f"{agent}: {homes.USER_PROMPT}",
        response=reply["text"],
    )
    steps = [records.steps(count=1)[0] | {"llmCalls": [call]}]
    return records.row(episode=steps, trajectoryId=f"served-{agent}", agentId=agent)


def _write_json(path, document):
    path.write_text(_readable(document) + "\n", encoding="utf-8")


def _readable(value, indent=""):
    """Format JSON with each short value, and each list of numbers, on one line."""
    flat, inner = json.dumps(value), indent + " "
    if isinstance(value, dict) and len(flat) > 100:
        items = [f"{json.dumps(key)}: {_readable(item, inner)}" for key, item in value.items()]
        opening, closing = "{}"
    elif isinstance(value, list) and len(flat) > 100 and not isinstance(value[0], int | float):
        items = [_readable(item, inner) for item in value]
        opening, closing = "[]"
    else:
        return flat
    return f"{opening}\n" + ",\n".join(inner + item for item in items) + f"\n{indent}{closing}"


def _git(*words):
    return subprocess.run(
        ["git", *words], check=True, capture_output=True, text=True
    ).stdout.strip()


if __name__ == "__main__":
    main()
