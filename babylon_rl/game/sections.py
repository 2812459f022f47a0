"""A prompt as the Markdown sections that the game builds it from."""

import re
from dataclasses import dataclass

_BEFORE_A_HEADING = re.compile(r"^(?=# \S)", re.MULTILINE)
_VARIES_IN_A_HEADING = re.compile(r"\(.*\)|\d+")
_LONGEST_HEADING = 200
"""A post can imitate a heading of any length, which would be slow to search."""
_LINE = re.compile(r".*\n|.+")


@dataclass(frozen=True)
class PromptSection:
    """The part of a prompt from one top-level heading to the next."""

    text: str
    """With its heading and its line ends, so that the sections join to give the prompt."""

    @property
    def heading(self) -> str:
        """Its heading without the `#`. It is empty for what comes before the first heading."""
        return self.text.partition("\n")[0][2:].strip() if self.text.startswith("# ") else ""

    @property
    def name(self) -> str:
        """The heading without what varies from prompt to prompt: case, numbers and brackets."""
        steady = _VARIES_IN_A_HEADING.sub("", self.heading[:_LONGEST_HEADING])
        return " ".join(steady.lower().split())

    @property
    def lines(self) -> list[str]:
        """Its lines, each with its line end."""
        return _LINE.findall(self.text)


def split_sections(prompt: str) -> list[PromptSection]:
    """Split a prompt before each top-level heading."""
    return [PromptSection(text) for text in _BEFORE_A_HEADING.split(prompt) if text]
