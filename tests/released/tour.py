"""A user carries on from a frozen home, through every command that prints JSON.

`demo` is left out: it starts a home of its own, and prints what `run` prints.
"""

import re

_KEYED_BY_DATA = {
    "archetype_results",
    "archetypes",
    "by_archetype",
    "by_scenario",
    "reasons",
}
WINDOW = "2025-01-01T00:00"
EXPLAINED = "sim-episodes-0-1-0-0"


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
    step("score --explain", EXPLAINED)
    step("status")
    version = step("run", home.root / "later")["version"]
    step("gate", version)
    step("deploy (a canary)", version, "--percent=50", "--force", "--reason=To see.")
    step("watch")
    step("deploy", version, "--force", "--reason=To see.")
    steps["gateway (after the deploy)"] = home.ask("ann")[0]
    step("models usage")
    step("rollback")
    steps["gateway (after the rollback)"] = home.ask("ann")[0]
    # The older versions show what their release stored, which would hide a key lost since.
    steps["models (the new version)"] = step("models")[-1:]
    step("evaluations")
    return steps


def other_commands(home):
    """Run the commands that `carry_on` does not, and return their JSON by name."""
    scratch = home.root / "scratch"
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
        "archive save": [WINDOW],
        "archive list": [],
        "archive fetch": [WINDOW, scratch / "window"],
        "archive delete": [WINDOW],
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


def json_keys(steps):
    """Return each command's keys as paths, such as `[].members[].reward`."""
    return {
        name: sorted(set(_paths(output)))
        for name, output in steps.items()
        if not name.startswith(("gateway", "export"))
    }


def _paths(value, place="", is_keyed_by_data=False):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{place}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            path = f"{place}.{'*' if is_keyed_by_data else key}".removeprefix(".")
            if not is_keyed_by_data:
                yield path
            yield from _paths(item, path, key in _KEYED_BY_DATA)
