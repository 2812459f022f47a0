"""A sample: one recorded prompt and reply as tokens, and how much better it did than its peers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from babylon_rl.game.chat import Prompt
from babylon_rl.inference.chat import ChatFormat

_GAP = "\n…\n"


class Logged(NamedTuple):
    """What the server that wrote the reply noted down, where it did."""

    prompt: tuple[int, ...] = ()
    reply: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()


class Exchange(NamedTuple):
    prompt: Prompt
    reply: str
    advantage: float
    origin: str = ""
    """The key of its trajectory."""
    logged: Logged = Logged()


Episode = Sequence[Exchange]
"""A trajectory as the trainer needs it."""


@dataclass(frozen=True)
class Sample:
    prompt: tuple[int, ...]
    reply: tuple[int, ...]
    """Only these tokens are trained. The last is the closing token."""
    advantage: float
    weight: float = 1.0
    """Its share of its trajectory, so that a trajectory weighs the same however long it is."""
    logprobs: tuple[float, ...] = ()
    """Under the policy that wrote the reply, if they are known."""
    fresh: bool = False
    """Whether that is the policy being trained."""
    reward: float | None = None
    origin: str = ""

    @property
    def inputs(self) -> tuple[int, ...]:
        """What the model reads. The last token is only ever predicted."""
        return self.prompt + self.reply[:-1]


class Sampler:
    """Tokenises episodes, and counts the samples `kept`, `shortened` and `dropped`."""

    def __init__(self, chat: ChatFormat, max_tokens: int) -> None:
        self.chat = chat
        self.max_tokens = max_tokens
        self.counts: Counter[str] = Counter(kept=0, shortened=0, dropped=0)
        self._encode = lru_cache(maxsize=256)(chat.encode_prompt)  # A group shares its prompts.

    def samples(self, episode: Episode) -> list[Sample]:
        fitted = []
        for prompt, text, advantage, origin, logged in episode:
            is_ours = self._spell(logged.reply, text)
            reply = logged.reply if is_ours else tuple(self.chat.encode_reply(text))
            room = self.max_tokens - len(reply)
            usable = is_ours and 0 < len(logged.prompt) <= room and self._known(logged.prompt)
            tokens = logged.prompt if usable else tuple(self._fit(prompt, room) or ())
            self.counts["kept" if tokens else "dropped"] += 1
            if tokens:
                fitted.append(Sample(tokens, reply, advantage, 1, logged.logprobs, origin=origin))
        return [replace(sample, weight=1 / len(fitted)) for sample in fitted]

    def _spell(self, tokens: tuple[int, ...], text: str) -> bool:
        """Logged ids may be another tokenizer's. The reply's probability holds in any case."""
        return self._known(tokens) and self.chat.read(tokens, ()).text == text

    def _known(self, tokens: tuple[int, ...]) -> bool:
        return bool(tokens) and min(tokens) >= 0 and max(tokens) < len(self.chat.tokenizer)

    def _fit(self, prompt: Prompt, room: int) -> list[int] | None:
        """Cut from the middle of the user's text, never from the role markers or the reply."""
        tokens = self._encode(prompt)
        if len(tokens) <= room:
            return tokens
        frame = len(self.chat.encode_prompt(Prompt(prompt.system, _GAP)))
        half = len(prompt.user) // 2
        while len(tokens) > room > frame:
            half = min(half - 1, half * (room - frame) // (len(tokens) - frame))
            if half <= 0:
                return None
            user = prompt.user[:half] + _GAP + prompt.user[-half:]
            tokens = self.chat.encode_prompt(Prompt(prompt.system, user))
        if len(tokens) > room:
            return None
        self.counts["shortened"] += 1
        return tokens
