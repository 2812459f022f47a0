"""The `babylon-rl` command. Each command imports what it needs, so the others start fast."""

import atexit
import gc
import io
import os
import sys

from babylon_rl.cli import (  # noqa: F401  They add their commands.
    console,
    custody,
    data,
    evaluation,
    experiment,
    generate,
    history,
    loop,
    model_export,
    models,
    operations,
    rewards,
    serving,
    status,
    storage,
    training,
)
from babylon_rl.cli.app import app
from babylon_rl.processes import thread_variables


def main() -> None:
    """Run the command that the arguments name."""
    os.environ.update(thread_variables())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal takes every text.
    # The imports leave many objects and no garbage. Searching them, above all at exit, is slow.
    gc.freeze()
    atexit.register(gc.freeze)
    app(prog_name="babylon-rl")
