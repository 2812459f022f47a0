"""A prompt as the sections that the game built it from, whatever people wrote inside them.

The game pastes posts and chats into its prompt with their line ends, so they can hold headings and
whole copied sections. Three facts tell the game's own headings from those: its sections come in one
order, it quotes and cuts short the text that stands before the markets, and nobody's text stands
among its rules. In the order of a prompt, the parts are:

    opening    a name, and an NPC's summaries of chats
    board      the tick, the balance, positions, the agent's own trades and posts, the markets
    news       trends, events, the feed, comments and chats
    rules      the actions on offer, advice, the reply's format
    appended   a demand for an action, feedback on a retry
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise

TICK, STATE, FEED = "current execution context", "your current state", "recent posts"
ACTIONS, FORMAT = "available actions", "output format"
ACTED = "**Actions Completed This Tick**: "
MARKETS = re.compile(r"\b(?P<prediction>prediction) markets$|\bperp\w* markets$|^markets$")

_OPENING = ("your creator", "🔥 you just made a trade!", "👀 surface group coordination")
_NOTES = "continuity notes"
_OWN_TEXT = ("your recent trades", "your recent posts")
_NEWS = (
    "your recent activity",
    "market trends",
    "your relationships",
    "your social network",
    "recent world events",
    "recent outcomes",
    "world context",
    STATE,  # An NPC's mood has this heading too.
    FEED,
    "pending comment replies",
    "pending chat messages",
    "your group chats",
    "intel from your group chats",
)
_UNQUOTED = {_NEWS[0], *_NEWS[_NEWS.index(FEED) + 1 :]}
"""Sections of unquoted text. They can hold a copied board, so the real board ends before them."""
_TEXT = {*_OWN_TEXT, *_NEWS} - {STATE}
_RULES = (
    "actions completed this tick",
    ACTIONS,
    "decision rules",
    "action ideas",
    "post/comment ideas:",
    "post style",
    "voice rules",
    "action priority",
    FORMAT,
)
FOR_WRITING = (
    "your creator",
    "your recent posts",
    "your recent activity",
    "your relationships",
    "your social network",
    "pending comment replies",
    "your group chats",
    "play the game - mix it up",
    *_RULES[1:],
)
"""The names of the sections that say how to write a reply, and to whom, and nothing of markets."""
_KNOWN = {*_TEXT, *_RULES, TICK, STATE, "actionability summary", "your open positions"}
_SOUNDS_LIKE_TEXT = re.compile(r"\b(posts|chats?|messages|comments|news|events)\b")

_FIRST_LINE = re.compile(r"You are .{1,200}, an autonomous agent on ", re.DOTALL)
_HEADING = re.compile(r"\n# (?=\S)")
_QUOTATION = re.compile(
    r"""\n(?=(
        \[\d+\]\ " .{0,83} "\ \([^()\n]{0,20}\)\ \[❤                     # An agent's own post.
      | -\ Post\ \#\d[^"]{0,200} " .{0,83} "\ \[💬                       # A post in the feed,
      | \ {4}\[Already:[^"\n]{0,40} " .{0,63} "\]                       # and its comment there.
      | -\ \[[^\]\n]{0,9}(?:ago|now)\] .{0,120} —\ " .{0,103} "\n(?!\ )  # A trade's reason.
    ))""",
    re.DOTALL | re.VERBOSE,
)
"""Quoted text, up to the last quote within the game's limit, so it cannot end its own quotation."""
_ENDS_A_POST = ('"', "]", "recently.")
_LAST_WORDS = re.compile(r"\nYour decision.*:")
_FEEDBACK = re.compile(r"(?:\n\n(?:CRITICAL: |Your (?!decision)).*){1,3}\s*\Z")
_VARIES_IN_A_HEADING = re.compile(r"\(.*\)|\d+")
_LONGEST_HEADING = 200
"""A post can imitate a heading of any length, which would be slow to search."""
_LINE = re.compile(r".*\n|.+")


class Kind(Enum):
    """What a section is, which decides whether it is read and whether it may be cut."""

    BOARD = auto()
    """The game's own words before its news. Quotes, positions and balance are read only here."""
    NEWS = auto()
    """Text that people or their agents may have written."""
    RULES = auto()
    """The game's own words after its news."""
    APPENDED = auto()


@dataclass(frozen=True)
class PromptSection:
    """The part of a prompt from one of the game's top-level headings to the next."""

    text: str
    """Its text with its heading and line ends, so that the sections join to give the prompt."""
    name: str
    """The heading in lower case, less numbers and anything in brackets. Empty with no heading."""
    kind: Kind

    @property
    def has_heading(self) -> bool:
        """Whether it starts with a heading, as all do but the first and what is appended."""
        return self.text.startswith("# ")

    @property
    def lines(self) -> list[str]:
        return _LINE.findall(self.text)


@lru_cache(maxsize=512)  # Each player reads a round's prompts, for the board and for the tick.
def split_sections(prompt: str) -> tuple[PromptSection, ...]:
    """Split a prompt before each of the game's own headings, and before what it appended.

    >>> [section.name for section in split_sections("# Markets\\n# Recent Posts\\nHi\\n# Markets")]
    ['markets', 'recent posts']
    """
    texts = _split_at_headings(prompt)
    names = tuple(_name(text[:_LONGEST_HEADING].partition("\n")[0]) for text in texts)
    after_a_post = (False, *(text.rstrip().endswith(_ENDS_A_POST) for text in texts))
    board = _start_of_board(names, texts) if _FIRST_LINE.match(prompt) else 0
    *sections, last = (
        PromptSection("".join(texts[start:end]), names[start], kind)
        for start, end, kind in _layout(names, after_a_post, board)
    )
    return (*sections, *_split_off_appended(last))


@lru_cache(maxsize=256)  # Most prompts have the same headings.
def _layout(
    names: tuple[str, ...], after_a_post: tuple[bool, ...], board: int
) -> list[tuple[int, int, Kind]]:
    """Return each section's kind, with the range of the headings, real or pasted, that it spans."""
    rules = _start_of_rules(names, board)
    news = board + _start_of_news(names[board:rules])
    kinds = [
        *(Kind.NEWS if name in ("", *_OPENING) else None for name in names[:board]),
        *_board_kinds(names[board:news], after_a_post[board:news]),
        *_news_kinds(names[news:rules], after_a_post[news:rules]),
        *[Kind.RULES] * (len(names) - rules),
    ]
    starts = [(number, kind) for number, kind in enumerate(kinds) if kind]
    ends = [number for number, _ in starts[1:]] + [len(names)]
    return [(start, end, kind) for (start, kind), end in zip(starts, ends, strict=True)]


def text_of(prompt: str, kind: Kind) -> str:
    """Return the prompt's sections of one kind, joined."""
    return "".join(section.text for section in split_sections(prompt) if section.kind is kind)


def _split_at_headings(prompt: str) -> list[str]:
    """Split before each line that looks like a heading, unless the game has put it in quotes."""
    quoted = {
        heading.start()
        for quotation in _QUOTATION.finditer(prompt)
        for heading in _HEADING.finditer(prompt, *quotation.span(1))
    }
    starts = [
        found.start() + 1 for found in _HEADING.finditer(prompt) if found.start() not in quoted
    ]
    return [prompt[start:end] for start, end in pairwise([0, *starts, len(prompt)])]


@lru_cache(maxsize=256)
def _name(first_line: str) -> str:
    heading = first_line[2:] if first_line.startswith("# ") else ""
    return " ".join(_VARIES_IN_A_HEADING.sub("", heading).lower().split())


def _start_of_board(names: Sequence[str], texts: Sequence[str]) -> int:
    """Return the index of the game's tick heading, or 0. A pasted copy may come just before it."""
    start = 0
    for number, pair in enumerate(pairwise(names)):
        if pair == (TICK, STATE) and ACTED in texts[number]:
            start = number
        elif start and pair[0] in _TEXT:
            break
    return start


def _start_of_rules(names: Sequence[str], board: int) -> int:
    """Return the index at which the rules begin, going back while headings keep their order."""
    start, earlier = len(names), list(_RULES)
    for number in reversed(range(board, len(names))):
        if (name := names[number]) in earlier:
            start, earlier = number, earlier[: earlier.index(name)]
        elif name in _KNOWN or MARKETS.search(name):
            break
    return start if _TEXT.intersection(names[:start]) else len(names)


def _start_of_news(names: Sequence[str]) -> int:
    """Return the index of the first news after the markets. A user's layout may have some above."""
    markets = next((number for number, name in enumerate(names) if MARKETS.search(name)), 0)
    for number, name in enumerate(names):
        if name in _UNQUOTED or (number >= markets and name in _NEWS and name != STATE):
            return number
    return len(names)


def _board_kinds(names: Sequence[str], after_a_post: Sequence[bool]) -> Iterator[Kind | None]:
    """Yield each heading's kind, or None if it is only someone's text in the section before it."""
    found = {number: MARKETS.search(name) for number, name in enumerate(names)}
    markets = {match.lastgroup: number for number, match in found.items() if match}.values()
    inside = ""
    for number, name in enumerate(names):
        if inside == _NOTES:
            is_the_games = name == "your open positions" or name in _OWN_TEXT
        else:
            is_new = after_a_post[number] and name not in _KNOWN and not found[number]
            is_the_games = not inside or is_new or (inside, name) == _OWN_TEXT
        if is_the_games or number in markets:
            inside = name if name in (_NOTES, *_OWN_TEXT) else ""
            is_text = inside or (_SOUNDS_LIKE_TEXT.search(name) and not found[number])
            yield Kind.NEWS if is_text else Kind.BOARD
        else:
            yield None


def _news_kinds(names: Sequence[str], after_a_post: Sequence[bool]) -> Iterator[Kind | None]:
    """Yield each news heading's kind, or None if pasted. An unknown one must follow a full post."""
    inside, later, has_one_feed = "", list(_NEWS), names.count(FEED) == 1
    for name, follows_a_post in zip(names, after_a_post, strict=True):
        if name in later:
            inside, later = name, later[later.index(name) + 1 :]
            yield Kind.NEWS
        else:
            is_new = inside == FEED and has_one_feed and follows_a_post and name not in _KNOWN
            yield Kind.RULES if is_new else None


def _split_off_appended(last: PromptSection) -> Iterator[PromptSection]:
    """Yield the last section, and then separately any demand or feedback that the game appended."""
    closing = _LAST_WORDS.search(last.text) if last.name == FORMAT else None
    feedback = None if closing else _FEEDBACK.search(last.text)
    end = closing.end() if closing else feedback.start() if feedback else len(last.text)
    if not last.text[end:].strip():
        yield last
    else:
        yield replace(last, text=last.text[:end])
        yield PromptSection(last.text[end:], "", Kind.APPENDED)
