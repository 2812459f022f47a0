"""Generation in this process."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from transformers import GenerationConfig

from babylon_rl.inference.chat import Prompt, Reply
from babylon_rl.inference.loading import load_adapter, load_base


class LocalModel:
    """A model, perhaps with an adapter, that answers greedily and with no constraint on form."""

    def __init__(self, base_model: str, adapter: Path | None = None) -> None:
        model, self.chat = load_base(base_model)
        if adapter:
            model = load_adapter(model, adapter).merge_and_unload()
        self.model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        # A checkpoint's own config may ask for sampling or a repetition penalty.
        self.model.generation_config = GenerationConfig(
            do_sample=False,
            eos_token_id=self.chat.closing_token,
            pad_token_id=self.chat.closing_token,
        )

    def answer(self, prompts: Sequence[Prompt], max_tokens: int, batch_size: int) -> list[Reply]:
        encoded = [self.chat.encode_prompt(prompt) for prompt in prompts]
        return [
            reply
            for start in range(0, len(encoded), batch_size)
            for reply in self._generate(encoded[start : start + batch_size], max_tokens)
        ]

    def _generate(self, prompts: list[list[int]], max_tokens: int) -> Iterator[Reply]:
        closing, width = self.chat.closing_token, max(map(len, prompts))
        tokens_BT = torch.tensor([[closing] * (width - len(one)) + one for one in prompts])
        mask_BT = torch.tensor([[0] * (width - len(one)) + [1] * len(one) for one in prompts])
        output_BT = self.model.generate(
            tokens_BT.to(self.model.device),
            attention_mask=mask_BT.to(self.model.device),
            max_new_tokens=max_tokens,
        )
        for reply in output_BT[:, width:].tolist():
            if closing in reply:
                yield Reply(self.chat.decode(reply[: reply.index(closing)]))
            else:
                yield Reply(self.chat.decode(reply), cut_off=True)
