"""Choosing the view under which a batch's prompts fit `training.max_sample_tokens`."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from statistics import median

from babylon_rl.game.chat import Prompt
from babylon_rl.game.view_inference import has_sections, infer_view
from babylon_rl.game.views import SHORT_PROMPT_CHARACTERS, PromptView, prompt_characters
from babylon_rl.models.chat import ChatFormat

_MEASURED_PROMPTS = 15
_LEAST_SHARE = 2 / 3
"""Of the length that fits for a typical prompt. One that needs less is dropped, so that a single
odd prompt or long reply cannot take the news out of all the others."""
_USUAL_REPLIES = 0.9
_STEP_CHARACTERS = 16


def choose_view(
    exchanges: Iterable[tuple[Prompt, str]],
    chat: ChatFormat,
    max_tokens: int,
    parent: PromptView,
    omitted: tuple[str, ...] = (),
) -> PromptView:
    """Work out the prompt view under which these prompts and replies fit `max_tokens`.

    If no prompt is long and the parent's view covers none of them, the parent's view is kept.
    """
    rooms = _rooms(exchanges, chat, max_tokens)
    long = {
        prompt: room
        for prompt, room in rooms.items()
        if prompt_characters(prompt) > SHORT_PROMPT_CHARACTERS
        or len(chat.encode_prompt(prompt)) > room
    }
    if not long:
        return PromptView() if any(map(parent.covers, rooms)) else parent
    view = replace(infer_view(long, parent), omitted=omitted)
    view = replace(view, max_characters=_max_characters(view, long, chat))
    return view if view.left_out or omitted or view.max_characters is not None else PromptView()


def _rooms(
    exchanges: Iterable[tuple[Prompt, str]], chat: ChatFormat, max_tokens: int
) -> dict[Prompt, int]:
    """Return the tokens that each prompt with sections may take, beside its or a usual reply."""
    longest: dict[Prompt, int] = {}
    for prompt, reply in exchanges:
        if has_sections(prompt):
            longest[prompt] = max(longest.get(prompt, 0), len(chat.encode_reply(reply)))
    if not longest:
        return {}
    usual = sorted(longest.values())[int(_USUAL_REPLIES * (len(longest) - 1))]
    return {prompt: max_tokens - max(length, usual) for prompt, length in longest.items()}


def _max_characters(view: PromptView, rooms: dict[Prompt, int], chat: ChatFormat) -> int | None:
    """Return the greatest length at which the prompts fit, or None if they need no shortening."""

    def fits(prompt: Prompt, limit: int) -> bool:
        shown = replace(view, max_characters=limit).apply(prompt)
        return len(chat.encode_prompt(shown)) <= rooms[prompt]

    def greatest_limit(prompt: Prompt, least: int, most: int) -> int:
        limits = range(most, least, -_STEP_CHARACTERS)
        found = bisect_left(limits, True, key=lambda limit: fits(prompt, limit))
        return limits[found] if found < len(limits) else least

    limit = no_limit = max(map(prompt_characters, rooms))
    spread = list(rooms)[:: max(1, len(rooms) // _MEASURED_PROMPTS)]
    measured = [greatest_limit(prompt, 0, no_limit) for prompt in spread if fits(prompt, 0)]
    typical = min(median(measured or [0]), median(map(prompt_characters, rooms)))
    least = int(_LEAST_SHARE * typical)
    for prompt in rooms:
        if not fits(prompt, limit) and fits(prompt, least):
            limit = greatest_limit(prompt, least, limit)
    return None if limit == no_limit else limit
