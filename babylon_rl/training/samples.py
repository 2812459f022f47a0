"""A sample: one recorded prompt and reply as tokens, and how much better it did than its peers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from babylon_rl.inference.chat import ChatFormat, Prompt

_GAP = "\n…\n"


class Exchange(NamedTuple):
    prompt: Prompt
    reply: str
    advantage: float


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

    def samples(self, episode: Episode) -> list[Sample]:
        fitted = []
        for prompt, text, advantage in episode:
            reply = self.chat.encode_reply(text)
            tokens = self._fit(prompt, self.max_tokens - len(reply))
            self.counts["kept" if tokens else "dropped"] += 1
            if tokens:
                fitted.append((tuple(tokens), tuple(reply), advantage))
        return [Sample(*fields, 1 / len(fitted)) for fields in fitted]

    def _fit(self, prompt: Prompt, room: int) -> list[int] | None:
        """Cut from the middle of the user's text, never from the role markers or the reply."""
        tokens = self.chat.encode_prompt(prompt)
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
