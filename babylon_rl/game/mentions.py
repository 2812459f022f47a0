"""Which lines of a prompt's news, posts and chats are about which market."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from string import digits
from typing import NamedTuple

from babylon_rl.game.board import Quote, names_in
from babylon_rl.game.chat import Prompt
from babylon_rl.game.sections import Kind, split_sections

_NUMBERS_ONLY, _NEWS = "market trends", "the news"
_LONGEST_LINE = 400
_SHORTEST_QUESTION = 15


class Mention(NamedTuple):
    """A line about a market."""

    section: str
    text: str
    names: frozenset[str] = frozenset()
    """What that market may be called."""


def mentions(prompt: Prompt, quotes: Sequence[Quote]) -> Iterator[tuple[Quote, Mention]]:
    """Yield the lines that hold a market's id, or a name from its question, in the prompt's order.

    A line that repeats a question is about that market, whoever else has the same names.
    """
    bets = [it for it in quotes if it.is_prediction and len(it.title) >= _SHORTEST_QUESTION]
    named = defaultdict[str, list[Quote]](list)
    for quote in quotes:
        for name in _names(quote.name, quote.title, quote.is_prediction):
            named[name].append(quote)
    for section, line in _news(prompt):
        text = line.strip().removeprefix("- ")[:_LONGEST_LINE]
        about = [quote for quote in bets if quote.title in text]
        names = () if about else sorted(named.keys() & _tokens(text))
        for quote in dict.fromkeys(about or (it for name in names for it in named[name])):
            yield (
                quote,
                Mention(section, text, _names(quote.name, quote.title, quote.is_prediction)),
            )


def _news(prompt: Prompt) -> Iterator[tuple[str, str]]:
    """Yield each line of news with its section. At a venue that names none, any line may be one."""
    board = prompt.board
    if board and board.news is not None:
        yield from ((_NEWS, line) for line in board.news)
    elif board and any(quote.label for quote in board.quotes):
        listed = [quote.title for quote in board.quotes if quote.title != quote.name]
        lines = prompt.user.splitlines()
        yield from ((_NEWS, it) for it in lines if not any(title in it for title in listed))
    else:
        for section in split_sections(prompt.user):
            if section.kind is Kind.NEWS and section.name != _NUMBERS_ONLY:
                name = section.name or "the opening"
                yield from ((name, line) for line in section.lines[section.has_heading :])


@lru_cache(maxsize=1024)
def _names(market: str, title: str, is_prediction: bool) -> frozenset[str]:
    """Return what a market may be called: its id, with or without a number, or a name in it."""
    names = {market, market.rstrip(digits), *names_in(title if is_prediction else f" {title}")}
    return frozenset(name for name in names if len(name) > 2)


@lru_cache(maxsize=8192)
def _tokens(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))
