"""Printing, for people or as JSON. Agents' text is never read as markup or as terminal codes."""

import os
import re
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from datetime import datetime
from typing import Any

from pydantic_core import to_json

from babylon_rl.errors import BabylonError
from babylon_rl.progress import reporting_to

_ROWS_PER_TABLE = 1000
_CLOSED_PIPE_STATUS = 141
"""What a shell reports of any program whose reader has gone."""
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
            text = to_json(document, by_alias=False, inf_nan_mode="null")
            with self.writing():
                sys.stdout.buffer.write(text + b"\n")

    async def stream(self, items: AsyncIterable[Any]) -> None:
        """Print a JSON array an item at a time, so that it is never all in memory."""
        write, opening = sys.stdout.buffer.write, b"["
        async for item in items:
            write(opening + to_json(item, by_alias=False, inf_nan_mode="null"))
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
        """Print a listing without holding all of it. For people it is one table for each page."""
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
        """End the command quietly if its reader goes away, and with the cause if a write fails."""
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


def complain(message: str) -> None:
    """Print an error on standard error."""
    print(f"Error: {_plain(message)}", file=sys.stderr)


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
