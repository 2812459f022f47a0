"""The `babylon-rl` command. Each command imports what it needs, so the others start fast."""

from babylon_rl.cli import data, loop, models  # noqa: F401  They add their commands to the app.
from babylon_rl.cli.app import app


def main() -> None:
    app(prog_name="babylon-rl")
