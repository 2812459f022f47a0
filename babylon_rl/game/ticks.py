"""What an agent may do at this point in its tick, as the game's own words in the prompt say.

Only WAIT and FINISH end a tick: the game ignores `isFinish`.
"""

import re
from functools import lru_cache

from babylon_rl.game.actions import GAME_ACTIONS, ActionType
from babylon_rl.game.chat import Prompt
from babylon_rl.game.orders import Refusal
from babylon_rl.game.sections import ACTED, ACTIONS, FORMAT, Kind, split_sections, text_of

_DEMAND = "\nCRITICAL: You MUST choose exactly one concrete non-FINISH"
_HAS_ACTED = re.compile(f"{re.escape(ACTED)}[1-9]")
_LISTS_OF_ACTIONS = {
    FORMAT: re.compile(r"\n([A-Z_]+)(?: \(.*\))?:\n"),
    ACTIONS: re.compile(r"\n- ([A-Z_]+): "),
}
"""The game may drop either. The format comes first, since no text can imitate the last section."""
_CAN_BE_OFF = {action.name for action in GAME_ACTIONS if not action.ends_tick}


def must_act(prompt: Prompt) -> bool:
    """Tell whether the prompt forbids ending the tick, as the game's does at a tick's start."""
    return _DEMAND in text_of(prompt.user, Kind.APPENDED) and not has_acted(prompt)


def has_acted(prompt: Prompt) -> bool:
    """Tell whether the prompt shows that the agent has already done something in this tick."""
    return bool(_HAS_ACTED.search(text_of(prompt.user, Kind.BOARD)))


def action_refusal(action: ActionType, prompt: Prompt) -> Refusal | None:
    """Return why the game would refuse this action at this prompt, whatever its parameters."""
    if action.ends_tick:
        return Refusal.MUST_ACT if must_act(prompt) else None
    if is_switched_off(action, prompt):
        return Refusal.SWITCHED_OFF
    return Refusal.NO_TARGET if count_targets(action, prompt) == 0 else None


def is_switched_off(action: ActionType, prompt: Prompt) -> bool:
    """Tell whether the prompt lists the actions on offer without this one of the game's.

    An owner chooses its agent's features, and the game turns some off at random in each tick.
    """
    offered = _offered(prompt.user)
    return bool(offered) and action.name in _CAN_BE_OFF and action.name not in offered


def count_targets(action: ActionType, prompt: Prompt) -> int | None:
    """Return how many posts, comments or chats the action could be aimed at, if the prompt says."""
    label = action.aimed_at
    count = label and re.search(rf"\n- {label}: (\d{{1,9}})", text_of(prompt.user, Kind.BOARD))
    return int(count[1]) if count else None


@lru_cache(maxsize=32)  # Every listed trade at a prompt asks.
def _offered(prompt: str) -> frozenset[str]:
    sections = {section.name: section.text for section in split_sections(prompt)}
    lists = (pattern.findall(sections.get(name, "")) for name, pattern in _LISTS_OF_ACTIONS.items())
    return frozenset(next(filter(None, lists), ()))
