"""A user carries on from a frozen home, through every command that prints JSON.

`demo` is left out: it starts a home of its own, and prints what `run` prints.
"""

import re


def first_archive(home):
    """Return the name of the earliest window that the release archived."""
    return min(row["window_id"] for row in home.recorded()["commands"]["archive list"])


def carry_on(home):
    """Ingest, score, train, gate, deploy and roll back. Return each step's JSON, by its name.

    A step is named after its command, with a remark in brackets if the command is run twice.
    """
    steps = {}

    def step(name, *arguments):
        steps[name] = home.cli(*re.sub(r" \(.*", "", name).split(), *arguments)
        return steps[name]

    step("status (at first)")
    for path in home.logs.rglob("*.json*"):
        path.touch()  # Or ingest might skip it unread.
    step("ingest (the same logs)", home.logs)
    step("status (after the same logs)")
    step("export (after the same logs)")
    step("ingest (new logs)", home.root / "later")
    step("score")
    step("score --explain", steps["score"][0]["members"][0]["trajectory_id"])
    step("status")
    version = step("run", home.root / "later", "--force")["version"]
    step("gate", version)
    step("deploy (a canary)", version, "--percent=50", "--force", "--reason=To see.")
    step("watch")
    step("deploy", version, "--force", "--reason=To see.")
    steps["gateway (after the deploy)"] = home.ask("ann")[0]
    step("models usage")
    step("rollback")
    steps["gateway (after the rollback)"] = home.ask("ann")[0]
    step("models")
    step("evaluations")
    return steps


def other_commands(home):
    """Run the commands that `carry_on` does not, and return their JSON by name."""
    scratch, window = home.root / "scratch", first_archive(home)
    commands = {
        "generate": [scratch / "logs", "--hours=1", "--agents=2"],
        "merge": [home.logs / "other", "--dry-run"],
        "trajectories": [],
        "rejects": [],
        "windows": [],
        "benchmark": [],
        "ab-test": ["--model-a=v1.0.0", "--model-b=v1.0.1"],
        "models upload": ["v1.0.1"],
        "models stored": [],
        "models latest": [],
        "models download": ["v1.0.1", scratch / "model"],
        "models delete": ["v1.0.1"],
        "archive save": [window],
        "archive list": [],
        "archive fetch": [window, scratch / "window"],
        "archive delete": [window],
        "profiles": [],
        "settings": [],
        "doctor": [],
        "up": ["--apply-only"],
    }
    # They exit with 1 for a negative result, such as a disk that is nearly full.
    negative = ("merge", "ab-test", "doctor")
    return {
        name: home.cli(*name.split(), *arguments, codes=(0, 1) if name in negative else (0,))
        for name, arguments in commands.items()
    }


def keys_in(value):
    """Return every key in a JSON value, at any depth."""
    if isinstance(value, dict):
        return set(value) | keys_in(list(value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()
