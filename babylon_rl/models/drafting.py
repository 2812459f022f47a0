"""Guesses how a reply goes on, so that the model can check several tokens in one pass.

This is speculative decoding with no draft model. A wrong guess costs time, and never changes a
reply.
"""

from collections import Counter
from collections.abc import Sequence

_CONTEXTS = (6, 3)
"""How many of a reply's last tokens are looked up, in the order in which they are tried."""
_COPY_CONTEXT = 4
_COPY_CONFIDENCE = 0.9
_MIN_CONFIDENCE = 0.5
"""A draft ends where it is more likely wrong than right. In a full batch, each token has a cost."""
_MAX_CONTEXTS = 100_000


class Drafter:
    """Drafts from the replies that one model has already written, and from the prompt."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], Counter[int]] = {}

    def learn(self, reply: Sequence[int]) -> None:
        """Count which token followed each context in a finished reply."""
        if len(self._followers) > _MAX_CONTEXTS:
            self._followers.clear()
        for position, token in enumerate(reply):
            for context in {tuple(reply[max(position - size, 0) : position]) for size in _CONTEXTS}:
                self._followers.setdefault(context, Counter())[token] += 1

    def draft(self, prompt: str, reply: Sequence[int], limit: int) -> list[int]:
        """Return up to `limit` tokens that probably come next. `prompt` is from `searchable`."""
        recent = list(reply[-max(_CONTEXTS) :])
        drafted: list[int] = []
        confidence = 1.0
        while len(drafted) < limit:
            chance, token = max(self._recall(recent), _copy(prompt, recent))
            confidence *= chance
            if confidence < _MIN_CONFIDENCE:
                break
            drafted.append(token)
            recent.append(token)
        return drafted

    def _recall(self, recent: list[int]) -> tuple[float, int]:
        """Return the chance of the token that most often followed this context, and that token."""
        for size in _CONTEXTS:
            if followers := self._followers.get(tuple(recent[-size:])):
                ((token, count),) = followers.most_common(1)
                return count / (followers.total() + 0.25), token
        return 0.0, 0


def searchable(tokens: Sequence[int]) -> str:
    """Return tokens as a string with a character for each, in which a run is quick to find."""
    return "".join(map(chr, tokens))


def _copy(prompt: str, recent: list[int]) -> tuple[float, int]:
    """Guess that a reply goes on quoting the prompt, if it quotes one place only."""
    quoted = searchable(recent[-_COPY_CONTEXT:])
    start = prompt.find(quoted, 0, -1)
    if len(quoted) < _COPY_CONTEXT or start < 0 or prompt.find(quoted, start + 1) >= 0:
        return 0.0, 0
    return _COPY_CONFIDENCE, ord(prompt[start + len(quoted)])
