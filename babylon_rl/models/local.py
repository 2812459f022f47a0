"""Generation in this process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.models.backend import PROBE
from babylon_rl.models.chat import Sampling
from babylon_rl.models.generation import answer
from babylon_rl.models.loading import load_adapter, load_base
from babylon_rl.settings import HardwareSettings


class LocalModel:
    """One copy of a base model, under any number of adapters. One thread may use it at a time."""

    def __init__(
        self, base_model: str, hardware: HardwareSettings | None = None, batch_size: int = 64
    ) -> None:
        wants_gpu = hardware is None or hardware.gpus > 0
        device = torch.device("cuda" if wants_gpu and torch.cuda.is_available() else "cpu")
        self.model, self.chat = load_base(base_model, hardware, device)
        if not getattr(self.model, "is_quantized", False):
            self.model.to(device)
        self.batch_size = batch_size
        self._adapted: PeftModel | None = None
        self._slots: dict[str, str] = {}  # PEFT's own names may have no dot in them.
        self._numbers = count()

    def load(self, name: str, folder: Path) -> None:
        if name not in self._slots:
            slot = f"adapter{next(self._numbers)}"
            self._adapted = load_adapter(self._adapted or self.model, folder, slot).eval()
            self._slots[name] = slot

    def unload(self, name: str) -> None:
        if self._adapted and (slot := self._slots.pop(name, None)):
            if self._slots:
                self._adapted.set_adapter(next(iter(self._slots.values())))
                self._adapted.delete_adapter(slot)
            else:
                self._adapted.unload()
                self._adapted = None

    @contextmanager
    def using(self, name: str | None) -> Iterator[PreTrainedModel]:
        if name is None and self._adapted:
            with self._adapted.disable_adapter():
                yield self.model
            return
        if name is not None:
            slot = self._slots[name]
            assert self._adapted
            self._adapted.set_adapter(slot)
        yield self.model

    def answer(
        self, name: str | None, prompts: Sequence[Prompt], sampling: Sampling
    ) -> list[Reply]:
        with self.using(name) as model:
            while True:
                try:
                    return answer(model, self.chat, prompts, sampling, self.batch_size)
                except torch.OutOfMemoryError:
                    if self.batch_size == 1:
                        raise
                    self.batch_size //= 2

    def probe(self, name: str | None) -> list[float]:
        token_T = torch.tensor(self.chat.encode_reply(PROBE), device=self.model.device)
        with self.using(name) as model, torch.no_grad():
            logprob_TV = model(token_T[None, :-1]).logits[0].float().log_softmax(-1)
        return list(logprob_TV.gather(1, token_T[1:, None])[:, 0].tolist())
