"""A prompt view: what one model version is shown of a long prompt.

A view works on text, with no tokenizer, so training, the gate and a gateway in front of any
server get the same prompt from it. `view_inference.py` works one out from the logs.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush

from babylon_rl.game.board import board_lines
from babylon_rl.game.chat import Prompt
from babylon_rl.game.sections import TICK, Kind, PromptSection, split_sections

SHORT_PROMPT_CHARACTERS = 6000
"""A prompt of up to this length is left alone if it fits."""
_NEVER_CUT = re.compile(r"\b(markets|perps|perpetuals|positions|portfolio|balance|state)\b")


def holds_the_board(section_name: str) -> bool:
    """Return whether a section is about markets, positions or the balance, in any wording."""
    return bool(_NEVER_CUT.search(section_name))


def protected_lines(text: str) -> set[int]:
    """Return the numbers, from 0, of the lines that are never cut."""
    numbers, start = set[int](), 0
    for section in split_sections(text):
        numbers.update(start + number for number in _protected(section))
        start += section.text.count("\n")
    return numbers


def _protected(section: PromptSection) -> set[int]:
    """Return the lines that show markets, positions or the balance, or that the game appended."""
    if section.kind is Kind.NEWS:
        return set()
    if section.kind is Kind.APPENDED or holds_the_board(section.name):
        return set(range(len(section.lines)))
    return board_lines(section.text) if section.kind is Kind.BOARD else set()


def prompt_characters(prompt: Prompt) -> int:
    """Return the length of the system message and the user's message together."""
    return len(prompt.system) + len(prompt.user)


@dataclass(frozen=True)
class PromptView:
    """Which lines of a long prompt a version is not shown, and which sections are shortened.

    Sections go by `PromptSection.name`. The view with no fields changes nothing.

    >>> view = PromptView(("markets", "rules"), {"rules": ("Be kind.",)}, max_characters=25)
    >>> view.apply(Prompt("", "# Markets\\nRain?\\n# Rules\\nBe kind.\\n")).user
    '# Markets\\nRain?\\n'
    """

    layout: tuple[str, ...] = ()
    """The sections that most prompts have. A prompt without most of them is left alone."""
    left_out: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each section's lines that never change. Any other line in that section stays."""
    shorten_first: tuple[str, ...] = ()
    shorten_last: tuple[str, ...] = ()
    """All news goes with these, whether or not the logs had it."""
    max_characters: int | None = None
    """Prompts are shortened to this. Sections never seen before are kept, and do not count."""
    omitted: tuple[str, ...] = ()
    """The sections that go whole, since a version that plays by forecasts has no use for them."""

    def covers(self, prompt: Prompt) -> bool:
        """Return whether the prompt is long, and in the layout that the view was made for."""
        limit = SHORT_PROMPT_CHARACTERS if self.max_characters is None else self.max_characters
        if prompt_characters(prompt) <= min(limit, SHORT_PROMPT_CHARACTERS):
            return False
        names = {section.name for section in split_sections(prompt.user)}
        if TICK in names and TICK in self.layout:  # The game drops sections from a long prompt.
            return True
        return 2 * len(names.intersection(self.layout)) > len(self.layout)

    def apply(self, prompt: Prompt) -> Prompt:
        """Return the prompt as the model sees it."""
        return self.show(prompt)[0]

    def show(self, prompt: Prompt) -> tuple[Prompt, bool]:
        """Return the prompt as the model sees it, and whether it lost more than fixed lines."""
        if not self.covers(prompt):
            return prompt, False
        drafts = [_Draft(section) for section in split_sections(prompt.user)]
        for draft in drafts:
            draft.leave_out(self.left_out.get(draft.name, ()))
            while draft.name in self.omitted and draft.removable:
                draft.remove_last_line()
        is_shortened = False
        if self.max_characters is not None:
            first = [draft for draft in drafts if draft.name in self.shorten_first]
            last = [draft for draft in drafts if draft.is_news or draft.name in self.shorten_last]
            counted = {*first, *last, *filter(self._is_known, drafts)}
            excess = len(prompt.system) + sum(draft.size for draft in counted) - self.max_characters
            for group in (first, last):
                removed = _shorten(group, excess)
                excess -= removed
                is_shortened |= removed > 0
        return replace(prompt, user="".join(draft.text for draft in drafts)), is_shortened

    def describe(self) -> str | None:
        """Say what someone who serves the adapter must know, or None if it has no view."""
        if not self.layout:
            return None
        changes = []
        if lines := sum(map(len, self.left_out.values())):
            changes.append(f"without {lines:,} lines that never change")
        if self.omitted:
            changes.append("without the sections that are only for writing")
        if self.max_characters is not None:
            changes.append(f"shortened to {self.max_characters:,} characters")
        return (
            f"This adapter was trained and judged on long prompts {', and '.join(changes)}. "
            "Serve it with `babylon-rl serve`, which shows it the same."
        )

    def _is_known(self, draft: "_Draft") -> bool:
        return not draft.name or draft.name in self.layout or holds_the_board(draft.name)


class _Draft:
    """A section that is losing lines. The protected ones are never among them."""

    def __init__(self, section: PromptSection) -> None:
        self.name = section.name
        self.is_news = section.kind is Kind.NEWS
        self.size = len(section.text)
        self._lines = dict(enumerate(section.lines))
        self._has_heading = section.has_heading and (len(self._lines) > 1 or not self.is_news)
        protected = _protected(section) | ({0} if self._has_heading else set())
        self.removable = [number for number in self._lines if number not in protected]

    @property
    def text(self) -> str:
        """What is left of the section."""
        return "".join(self._lines.values())

    def leave_out(self, fixed: Sequence[str]) -> None:
        """Remove these lines, and with them the blank ones."""
        present = {self._lines[number].strip() for number in self.removable}
        if unwanted := present.intersection(fixed):
            unwanted.add("")
            for number in self.removable:
                if self._lines[number].strip() in unwanted:
                    self._remove(number)
            self.removable = [number for number in self.removable if number in self._lines]

    def remove_last_line(self) -> None:
        """Remove the last line that may be removed."""
        self._remove(self.removable.pop())

    def _remove(self, number: int) -> None:
        """Remove a line, and the heading too if nothing else is left."""
        self.size -= len(self._lines.pop(number))
        if self._has_heading and len(self._lines) == 1:
            self._lines, self.size = {}, 0


def _shorten(drafts: Sequence[_Draft], excess: int) -> int:
    """Take the last line of the longest section until enough has gone, and return how much has.

    The game lists the newest posts and events first, so the oldest go.
    """
    by_size = sorted((-draft.size, number) for number, draft in enumerate(drafts))
    removed = 0
    while removed < excess and by_size:
        _, number = heappop(by_size)
        if (longest := drafts[number]).removable:
            size = longest.size
            longest.remove_last_line()
            removed += size - longest.size
            heappush(by_size, (-longest.size, number))
    return removed
