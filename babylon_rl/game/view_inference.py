"""Working out a prompt view from logged prompts: what never changes, and what to shorten first."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from babylon_rl.game.chat import Prompt
from babylon_rl.game.sections import Kind, split_sections
from babylon_rl.game.views import PromptView, holds_the_board

ENOUGH_PROMPTS = 20
"""With fewer different prompts, a line that is in them all may be there by chance."""
_NEARLY_ALL = 0.9
_STILL_COMMON = 0.5
"""A line that the parent left out stays out down to this share, so that views do not flicker."""
_REPEATED = 0.25
_NEWS = re.compile(r"\b(recent|events|news|headlines|trends|intel|pending|posts|feed)\b")
"""These may stand still for a whole batch of logs, and yet they are what a trade rests on."""


def infer_view(prompts: Collection[Prompt], parent: PromptView) -> PromptView:
    """Return the view for these prompts, with no limit on length yet.

    `parent` is the view of the version that training goes on from. It stands in for whatever
    these prompts are too few to tell.
    """
    texts = {prompt.user for prompt in prompts}
    sections, lines, news = _count(texts)
    left_out = dict(parent.left_out) if len(texts) < ENOUGH_PROMPTS else {}
    first, last = set(parent.shorten_first), set(parent.shorten_last)
    for name, counts in lines.items():
        if holds_the_board(name) or (len(texts) < ENOUGH_PROMPTS and name in first | last):
            continue
        is_news = not name or name in news or bool(_NEWS.search(name))
        repeated = [line for line, count in counts.items() if count > _REPEATED * len(texts)]
        is_rules = not is_news and _is_most_of(repeated, counts)
        (first if is_rules else last).add(name)
        (last if is_rules else first).discard(name)
        if is_rules and len(texts) >= ENOUGH_PROMPTS:
            inherited = set(parent.left_out.get(name, ()))
            fixed = [
                line
                for line, count in counts.items()
                if count >= (_STILL_COMMON if line in inherited else _NEARLY_ALL) * len(texts)
            ]
            left_out |= {name: tuple(fixed)} if fixed else {}
    if len(texts) >= ENOUGH_PROMPTS:  # Sections that the game no longer has would pile up.
        last &= sections.keys()
    layout = [name for name, count in sections.items() if name and 2 * count > len(texts)]
    return PromptView(tuple(layout), left_out, tuple(sorted(first)), tuple(sorted(last)))


def has_sections(prompt: Prompt) -> bool:
    """Tell whether a prompt has more than one named section."""
    return sum(bool(section.name) for section in split_sections(prompt.user)) > 1


def _count(texts: Collection[str]) -> tuple[Counter[str], dict[str, Counter[str]], set[str]]:
    """Count the prompts that have each section and each line of it, and name the news."""
    sections, lines, news = Counter[str](), defaultdict[str, Counter[str]](Counter), set[str]()
    for text in sorted(texts):  # Every rank must come to the same view.
        bodies = defaultdict[str, list[str]](list)
        for section in split_sections(text):
            if section.kind is Kind.NEWS:
                news.add(section.name)
            body = section.lines[1:] if section.has_heading else section.lines
            bodies[section.name] += filter(None, map(str.strip, body))
        sections.update(bodies.keys())
        for name, body in bodies.items():
            lines[name].update(dict.fromkeys(body, 1))
    return sections, lines, news


def _is_most_of(chosen: Collection[str], counts: Mapping[str, int]) -> bool:
    """Return whether these lines make up most of the text that a section has had."""
    total = sum(len(line) * count for line, count in counts.items())
    return 2 * sum(len(line) * counts[line] for line in chosen) > total
