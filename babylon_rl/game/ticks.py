"""When an agent may end its tick. Only WAIT and FINISH end one: the game ignores `isFinish`."""

import re

from babylon_rl.game.chat import Prompt

_MUST_ACT = re.compile(r"^CRITICAL: You MUST choose exactly one concrete non-FINISH", re.MULTILINE)
_HAS_ACTED = re.compile(r"^\*\*Actions Completed This Tick\*\*: [1-9]", re.MULTILINE)


def must_act(prompt: Prompt) -> bool:
    """Tell whether the prompt forbids ending the tick, as the game's does at a tick's start."""
    return bool(_MUST_ACT.search(prompt.user))


def has_acted(prompt: Prompt) -> bool:
    """Tell whether the prompt shows that the agent has already done something in this tick."""
    return bool(_HAS_ACTED.search(prompt.user))
