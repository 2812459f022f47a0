"""How a chat becomes tokens. Training and generation both come here, so they cannot differ."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from babylon_rl.errors import ModelError
from babylon_rl.game.chat import Prompt, Reply

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TEMPLATE_OPTIONS: dict[str, Any] = {"enable_thinking": False}
"""Qwen3 would otherwise think until a reply's tokens ran out. Other templates ignore it."""
_ZERO_WIDTH_SPACE = "\u200b"


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    seed: int | None = None
    top_p: float = 1.0


class ChatFormat:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        if not tokenizer.chat_template or tokenizer.eos_token_id is None:
            raise ModelError(
                f"{tokenizer.name_or_path} has no chat template or no closing token. "
                "Set training.base_model to an instruction-tuned model."
            )
        self.tokenizer = tokenizer
        self.eos_token_id: int = tokenizer.eos_token_id
        added = tokenizer.added_tokens_decoder.values()
        control = {token.content for token in added if token.special}
        self._control = re.compile("|".join(map(re.escape, sorted(control))))

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        return self.encode_chat([("system", prompt.system), ("user", prompt.user)])

    def messages(self, prompt: Prompt) -> list[dict[str, str]]:
        """Return a prompt as chat messages, for a library that applies the template itself."""
        turns = {"system": prompt.system, "user": prompt.user}
        return [{"role": role, "content": self._as_text(text)} for role, text in turns.items()]

    def encode_chat(self, turns: Sequence[tuple[str, str]]) -> list[int]:
        messages = [{"role": role, "content": self._as_text(text)} for role, text in turns]
        rendered = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **TEMPLATE_OPTIONS
        )
        return list(
            self.tokenizer.encode(cast(str, rendered), add_special_tokens=False, verbose=False)
        )

    def encode_reply(self, text: str) -> list[int]:
        """A reply never meets the template, since some templates rewrite `<think>` blocks."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return [*tokens, self.eos_token_id]

    def decode(self, tokens: Sequence[int]) -> str:
        return cast(str, self.tokenizer.decode(list(tokens)))

    def read(self, tokens: Sequence[int], logprobs: Sequence[float]) -> Reply:
        closed = bool(tokens) and tokens[-1] == self.eos_token_id
        text = self.decode(tokens[:-1] if closed else tokens)
        return Reply(text, not closed, tuple(tokens), tuple(logprobs))

    def _as_text(self, content: str) -> str:
        """Keep a post that spells a control token from ending its turn and opening another."""
        return self._control.sub(lambda it: it[0][0] + _ZERO_WIDTH_SPACE + it[0][1:], content)
