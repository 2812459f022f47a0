"""Finds the examples in README.md and docs/, each with the page and the line that it is on."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_SPAN = re.compile(r"`([^`]+)`")


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    text: str
    introduction: str = ""
    """The paragraph before a block."""

    def __str__(self):
        return f"{self.page}:{self.line}"

    def lines(self):
        """Return each line that holds something, joined to those that continue it."""
        found = re.finditer(r"(?:.*\\\n)*.+", self.text)
        return [
            Example(self.page, self.line + _lines_before(line), line[0].replace("\\\n", " "))
            for line in found
        ]


def blocks(language):
    """Return the fenced blocks in one language."""
    return [
        Example(
            page,
            2 + _lines_before(block),
            textwrap.dedent(block[2]),
            text[: block.start()].strip().rpartition("\n\n")[2],
        )
        for page, text in _pages()
        for block in _BLOCK.finditer(text)
        if block[1] == language
    ]


def spans(pattern):
    """Return the code within sentences and tables that matches a pattern from end to end."""
    return [
        Example(page, 1 + _lines_before(span), code)
        for page, text in _pages()
        for span in _SPAN.finditer(_BLOCK.sub(lambda block: "\n" * block[0].count("\n"), text))
        if re.fullmatch(pattern, code := " ".join(span[1].split()))
    ]


def command_rows():
    """Yield each row of the table of commands, with the code in each of its three cells."""
    (text,) = [text for page, text in _pages() if page == "docs/commands.md"]
    for row in re.finditer(r"^\| (`(?!babylon-rl).*) \| (.*) \|(.*)\|$", text, re.MULTILINE):
        place = Example("docs/commands.md", 1 + _lines_before(row), row[0])
        names, description, keys = row.groups()
        keys = re.sub(r" \([^)]*\)", "", keys)  # A remark in brackets names values.
        yield place, *map(_SPAN.findall, (names, description, keys))


def _pages():
    return [(str(page.relative_to(PROJECT)), page.read_text(encoding="utf-8")) for page in PAGES]


def _lines_before(match):
    return match.string.count("\n", 0, match.start())
