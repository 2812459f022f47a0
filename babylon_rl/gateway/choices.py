"""Turning the tokens of a reply into the `choices` of OpenAI's protocol."""

from collections.abc import Iterator, Sequence

from babylon_rl.gateway.messages import Json
from babylon_rl.models.chat import ChatFormat
from babylon_rl.models.generation import Completion

_HALF_A_CHARACTER = "\ufffd"


class ChoiceWriter:
    """Follows one reply as it is written, and ends it at a stop string."""

    def __init__(
        self, chat_format: ChatFormat, completion: Completion, index: int, stops: Sequence[str]
    ) -> None:
        self._format = chat_format
        self._completion = completion
        self._index = index
        self._stops = stops
        self._sent_tokens = 0
        self._sent_characters = 0
        self.finish_reason: str | None = None

    def new_choices(self) -> Iterator[Json]:
        """Yield a streamed choice for each token that has been written since the last call."""
        completion = self._completion
        while self._sent_tokens < len(completion.tokens) and not self.finish_reason:
            position = self._sent_tokens
            self._sent_tokens += 1
            text, self.finish_reason = self._settled_text(completion.tokens[: position + 1])
            delta = text[self._sent_characters :]
            self._sent_characters += len(delta)
            if self.finish_reason:
                completion.is_finished = True
            yield {
                "index": self._index,
                "delta": {"role": "assistant", "content": delta},
                "token_ids": [completion.tokens[position]],
                "logprobs": {"content": [self._logprobs(position)]},
                "finish_reason": self.finish_reason,
            }

    def _settled_text(self, tokens: list[int]) -> tuple[str, str | None]:
        """Return the text that later tokens cannot change, and why the reply ends, if it does."""
        reply = self._format.read(tokens, ())
        is_last = not reply.truncated or len(tokens) == self._completion.sampling.max_tokens
        if not (is_last or self._format.has_opened(tokens)):
            return "", None
        if found := [reply.text.index(stop) for stop in self._stops if stop in reply.text]:
            return reply.text[: min(found)], "stop"
        if is_last:
            return reply.text, "length" if reply.truncated else "stop"
        text = reply.text.rstrip(_HALF_A_CHARACTER)
        may_begin_a_stop = max(map(len, self._stops), default=1) - 1
        return text[: max(len(text) - may_begin_a_stop, 0)], None

    def _logprobs(self, position: int) -> Json:
        completion = self._completion
        chosen = self._entry(completion.tokens[position], completion.logprobs[position])
        others = [self._entry(*alternative) for alternative in completion.alternatives[position]]
        return chosen | {"top_logprobs": others}

    def _entry(self, token: int, logprob: float) -> Json:
        # Decoded alone, a token of some vocabularies loses its leading space.
        lead = self._format.eos_token_id
        text = self._format.decode([lead, token])[len(self._format.decode([lead])) :]
        encoded = None if _HALF_A_CHARACTER in text else list(text.encode())
        return {"token": text, "logprob": logprob, "bytes": encoded}


def whole_choice(index: int, streamed: Sequence[Json]) -> Json:
    """Join the streamed choices that have this index into one whole choice."""
    choices = [choice for choice in streamed if choice["index"] == index]
    text = "".join(choice["delta"]["content"] for choice in choices)
    return {
        "index": index,
        "message": {"role": "assistant", "content": text},
        "token_ids": [choice["token_ids"][0] for choice in choices],
        "logprobs": {"content": [choice["logprobs"]["content"][0] for choice in choices]},
        "finish_reason": choices[-1]["finish_reason"],
    }
