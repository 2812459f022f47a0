"""What every command shares: its options, its settings, how it prints and how it ends."""

import asyncio
import inspect
import logging
import os
import re
import sys
import traceback
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic_core import to_json
from typer import Option
from typer.core import TyperGroup

from babylon_rl.errors import BabylonError, SettingsError
from babylon_rl.processes import reporting_to

if TYPE_CHECKING:
    from babylon_rl.settings import Settings

_ROWS_PER_TABLE = 1000
_CLOSED_PIPE_STATUS = 141
"""The exit status that a shell gives a program whose output pipe was closed early."""
_as_json = partial(to_json, by_alias=False, inf_nan_mode="null")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Output:
    """Prints what a command has to say.

    With `--json`, standard output holds the result alone, and the rest goes to standard error.
    """

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json

    def result(self, document: Any) -> None:
        """Print the command's JSON document, if `--json` was given."""
        if self.as_json:
            with self.writing():
                sys.stdout.buffer.write(_as_json(document) + b"\n")

    async def stream(self, items: AsyncIterable[Any]) -> None:
        """Print a JSON array an item at a time, so that it is never all in memory."""
        write, opening = sys.stdout.buffer.write, b"["
        async for item in items:
            write(opening + _as_json(item))
            opening = b","
        write(b"[]\n" if opening == b"[" else b"]\n")

    def say(self, text: str = "") -> None:
        """Print a line for people."""
        with self.writing():
            print(_plain(text), file=sys.stderr if self.as_json else sys.stdout)

    def table(
        self, rows: Iterable[Mapping[str, Any]], if_empty: str = "", decimals: int = 2
    ) -> None:
        """Print rows as a table, or `if_empty` when there are none."""
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        if not (rows := list(rows)):
            self.say(if_empty)
            return
        table = Table(box=box.SIMPLE_HEAD)
        for name, value in rows[0].items():
            is_number = isinstance(value, int | float)
            table.add_column(
                name.replace("_", " "), justify="right" if is_number else "left", overflow="fold"
            )
        for row in rows:
            table.add_row(*(Text(_cell(value, decimals)) for value in row.values()))
        console = Console(stderr=self.as_json)
        if not console.is_terminal:
            console.width = 10_000  # One row on one line, for grep.
        console.print(table)

    def listing(self, rows: list[dict[str, Any]], if_empty: str) -> None:
        """Print rows as the JSON document under `--json`, and otherwise as a table."""
        if self.as_json:
            self.result(rows)
        else:
            self.table(rows, if_empty)

    async def long_listing(self, rows: AsyncGenerator[dict[str, Any], None], if_empty: str) -> None:
        """Print rows as they come: as a JSON array under `--json`, or else in tables of 1,000."""
        async with aclosing(rows):
            with self.writing():
                if self.as_json:
                    await self.stream(rows)
                    return
                page: list[dict[str, Any]] = []
                async for row in rows:
                    if len(page) == _ROWS_PER_TABLE:
                        self.table(page)
                        page = []
                    page.append(row)
                self.table(page, if_empty)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Guard a block that prints: exit quietly on a closed pipe, and explain other failures."""
        try:
            yield
            sys.stdout.flush()
        except OSError as error:
            # Python flushes once more as it exits, and that would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if isinstance(error, BrokenPipeError):
                raise SystemExit(_CLOSED_PIPE_STATUS) from None
            raise BabylonError(
                f"Cannot write the output: {error.strerror}. What was written is incomplete. "
                "Make room, or send it elsewhere."
            ) from None


@contextmanager
def progress_bars() -> Iterator[None]:
    """Show a progress bar for each long loop inside this block."""
    from rich import progress as bars
    from rich.console import Console

    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        refresh_per_second=2,
        redirect_stdout=False,
    )
    shown: dict[str, bars.TaskID] = {}

    def show(label: str, done: int, total: int) -> None:
        if label not in shown:
            shown[label] = display.add_task(label, total=total)
            if not display.console.is_terminal:  # There the bars are drawn once, at the end.
                display.console.print(f"{label}...", markup=False)
        display.update(shown[label], completed=done, total=total)

    with display, reporting_to(show):
        yield


def _cell(value: Any, decimals: int) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.{decimals}f}"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M}"
    return "-" if value is None else _plain(str(value))


def _plain(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


SECTIONS = {
    "Start here": "demo edge run up status console doctor",
    "Logs": "ingest score rejects trajectories windows export merge generate",
    "Training and testing": "runs experiment gate benchmark ab-test evaluations",
    "Serving agents": "serve models deploy rollback watch",
    "Machines and settings": "settings profiles join bridge",
    "Looking after the data": "backup restore forget archive compact",
}
"""How `--help` lists the commands."""
_MODULES = {
    "data": "ingest merge trajectories rejects export windows compact edge",
    "evaluation": "benchmark ab-test gate evaluations experiment",
    "generate": "generate",
    "loop": "run demo profiles join",
    "models": "deploy rollback watch",
    "operations": "serve console bridge up doctor",
    "status": "status score runs settings",
    "storage": "models archive backup restore forget",  # It adds the last of `models`' commands.
}
"""By module, the commands that it defines, so that only one module need be imported."""
_SECTION_OF, _MODULE_OF = (
    {name: heading for heading, names in table.items() for name in names.split()}
    for table in (SECTIONS, _MODULES)
)
_added: dict[str, typer.Typer] = {}


class _Commands(Mapping[str, Any]):
    """The commands by name, each imported when it is looked up."""

    def __getitem__(self, name: str) -> Any:
        import_module(f"{__package__}.{_MODULE_OF[name]}")
        found: Any = typer.main.get_command(_added[name])
        found.rich_help_panel = _SECTION_OF[name]
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(_SECTION_OF)

    def __len__(self) -> int:
        return len(_SECTION_OF)


class _LazyGroup(TyperGroup):
    def __init__(self, **options: Any) -> None:
        options["commands"] = _Commands()
        super().__init__(**options)


app = typer.Typer(
    cls=_LazyGroup,
    help="Turn Babylon agents' logs into a better model, and ship it only if it is better.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would show local variables, and so secrets.
)

Flags = Mapping[str, tuple[Any, Any]]
"""Options that override settings: each setting's dotted name, to its type and `Option`."""

INGEST_FLAGS: Flags = {
    "ingest.min_llm_steps": (int, Option(help="Steps that need a usable LLM call.")),
    "ingest.min_call_chars": (int, Option(help="Least length of each prompt and reply.")),
    "ingest.min_actions": (int, Option(help="Admit only trajectories with this many actions.")),
    "ingest.min_judge_score": (float, Option(help="Admit only those judged at least this.")),
    "ingest.scored_only": (bool, Option("--scored-only", help="Admit only judged trajectories.")),
    "ingest.archetype": (str, Option(help="Admit only this archetype.")),
    "ingest.lookback_hours": (float, Option(help="Admit only what began this recently.")),
    "ingest.mix_simulated": (
        bool,
        Option("--mix-simulated", help="Let real and simulated logs share a home."),
    ),
}
WINDOW_FLAGS: Flags = {"windows.hours": (int, Option("--window-hours", help="A window's length."))}
ARCHETYPE_FLAG: Flags = {"training.archetype": (str, Option(help="That archetype's own adapter."))}
TRAINING_FLAGS: Flags = {
    **ARCHETYPE_FLAG,
    "readiness.force": (bool, Option("--force", help="Train, however little is new.")),
    "readiness.first_window": (str, Option(help="Train on no earlier window: 2025-01-15T10:00.")),
    "readiness.last_window": (str, Option(help="Train on no later window.")),
}
_COMMON_FLAGS: Flags = {
    "home": (Path, Option(help="Where state lives. Default: BABYLON_RL_HOME, or .babylon-rl.")),
    "profile": (str, Option(help="The profile of settings to start from. Default: cpu.")),
}
_COMMON = {
    "config": (Path, Option(help="A TOML file of settings. Default: babylon-rl.toml, if any.")),
    "assignments": (list[str], Option("--set", metavar="KEY=VALUE", help="Any setting.")),
    "as_json": (bool, Option("--json", help="Print one JSON document on standard output.")),
}


@dataclass
class Invocation:
    """What a command was called with, and where its output goes."""

    overrides: dict[str, Any]
    config: Path | None
    out: Output

    def settings(self) -> "Settings":
        """Resolve the settings, with the command's flags as the top layer."""
        from babylon_rl.settings import load_settings  # `--version` needs none.

        return load_settings(self.overrides, self.config)


Command = Callable[..., Coroutine[Any, Any, int | None]]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"babylon-rl {version('babylon-rl')}")
        raise typer.Exit


@app.callback()
def _before_the_command(
    context: typer.Context,
    _version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    home: Annotated[Path | None, _COMMON_FLAGS["home"][1]] = None,
    as_json: Annotated[bool, _COMMON["as_json"][1]] = False,
) -> None:
    context.obj = {"home": home, "as_json": as_json}
    logging.basicConfig(format="%(message)s")


def group(name: str, summary: str | None = None) -> typer.Typer:
    """Add a group of commands, such as `babylon-rl models`. A group of one is that command."""
    _added[name] = typer.Typer(name=name, help=summary, add_completion=False)
    return _added[name]


def command(
    flags: Flags | None = None, under: typer.Typer | None = None, name: str | None = None
) -> Callable[[Command], Command]:
    """Register a coroutine as a command. It takes an `Invocation`, and may return an exit code.

    It gains `flags` and the common options. Named "", it runs when `under` is given no command.
    """
    # Of two flags with one name, the later is kept.
    every = {**(flags or {}), **_COMMON_FLAGS}
    by_name = {_parameter(key, option): key for key, (_, option) in every.items()}
    options = {name: every[key] for name, key in by_name.items()}

    def add(function: Command) -> Command:
        def invoke(context: typer.Context, **given: Any) -> None:
            shared = {name: given.pop(name) for name in (*options, *_COMMON)}
            shared = context.obj | {
                name: value for name, value in shared.items() if value is not None
            }
            if context.invoked_subcommand:
                context.obj = shared
                return
            out = Output(shared["as_json"])
            with _exit_codes(out):
                overrides = dict(map(_assignment, shared.get("assignments", [])))
                overrides |= {
                    key: shared[name]
                    for name, key in by_name.items()
                    if shared.get(name) is not None
                }
                code = _run(function(Invocation(overrides, shared.get("config"), out), **given))
            raise typer.Exit(code or 0)

        keyword = inspect.Parameter.KEYWORD_ONLY
        declared = list(inspect.signature(function).parameters.values())[1:]
        added = [
            inspect.Parameter(
                name, keyword, default=None, annotation=Annotated[kind | None, option]
            )
            for name, (kind, option) in (options | _COMMON).items()
        ]
        context = inspect.Parameter(
            "context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context
        )
        parameters = [context, *declared, *added]
        invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        spelt = name or function.__name__.replace("_", "-")
        if under and name == "":
            under.callback(invoke_without_command=True)(invoke)
        else:
            (under or group(spelt)).command(spelt, help=function.__doc__)(invoke)
        return function

    return add


@contextmanager
def _exit_codes(out: Output) -> Iterator[None]:
    """Print a command's error and exit with 2. Python's 1 would mean a negative result."""
    try:
        yield
    except BabylonError as error:
        _complain(str(error))
        out.result({"error": str(error)})
        raise typer.Exit(2) from None
    except Exception:
        traceback.print_exc()
        raise typer.Exit(2) from None
    except BaseException as error:
        if type(error).__name__ != "TerminationSignal":  # Prefect's word for SIGTERM.
            raise
        _complain("Stopped. The next run goes on from here.")
        raise typer.Exit(143) from None


def _complain(message: str) -> None:
    print(f"Error: {_plain(message)}", file=sys.stderr)


def _parameter(key: str, option: Any) -> str:
    """Name the parameter for a setting: its last part, or all of it if the option names a flag."""
    return key.replace(".", "_") if isinstance(option.default, str) else key.rpartition(".")[2]


def _run(work: Coroutine[Any, Any, int | None]) -> int | None:
    """Run a command's coroutine. If interrupted, cancel it and await it before any other task.

    Prefect makes SIGTERM an exception in the event loop. `asyncio.run` would then cancel every task
    at once, so Prefect's server would end while the flow still had its state to report there.
    """
    main: list[asyncio.Task[Any]] = []

    async def start() -> int | None:
        main.extend(asyncio.all_tasks())
        return await work

    with asyncio.Runner() as runner:
        try:
            return runner.run(start())
        finally:
            if any(task.cancel() for task in main):
                runner.run(asyncio.wait(main))


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise SettingsError("--set takes KEY=VALUE, such as --set training.lora_rank=8.")
    return key.strip(), value
