"""Models as players. Those with one base model share one copy of it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from babylon_rl.errors import BabylonError, ModelError, PromptTooLongError
from babylon_rl.evaluation.runner import Episode, Player
from babylon_rl.game.chat import Prompt, PromptForm, Reply
from babylon_rl.models.backend import InferenceBackend, prove_effect
from babylon_rl.models.chat import Sampling
from babylon_rl.models.view_file import load_view
from babylon_rl.models.vllm import Vllm
from babylon_rl.models.vllm_server import vllm_url
from babylon_rl.settings import Settings
from babylon_rl.store.versions import ModelVersion

_REPLY_TOKENS = {"compact": 64, "full": 192}


@dataclass(frozen=True)
class Model:
    base: str
    """On vLLM this may be any served name."""
    adapter: Path | None = None

    @classmethod
    def of(cls, version: ModelVersion) -> "Model":
        return cls(version.base_model, version.adapter_path)

    @classmethod
    def named(cls, name: str, versions: Sequence[ModelVersion]) -> "Model":
        """A registry version, an adapter's folder, a model's folder, or a Hub or served name."""
        if found := [one for one in versions if one.version == name]:
            return cls.of(found[0])
        if not (config := Path(name, "adapter_config.json").expanduser()).is_file():
            return cls(str(config.parent.resolve()) if config.parent.is_dir() else name)
        try:
            base = json.loads(config.read_text())["base_model_name_or_path"]
            return cls(base.strip(), config.parent.resolve())
        except (ValueError, KeyError, AttributeError) as error:
            raise ModelError(f"{config} names no base model. Restore the file.") from error


class ModelPool:
    """Loads the models that are to play, and unloads them when its stack closes."""

    def __init__(self, settings: Settings, form: PromptForm, stack: ExitStack) -> None:
        self.settings = settings
        self._stack = stack
        self._local = dict[str, InferenceBackend]()
        self.sampling = Sampling(settings.benchmark.max_reply_tokens or _REPLY_TOKENS[form])
        url = stack.enter_context(vllm_url(settings))
        self._vllm = stack.enter_context(closing(Vllm(url, settings))) if url else None

    def player(self, model: Model) -> Player:
        """Return a player that sees prompts through its adapter's view, as it will when served.

        Raises unless the model is there and its adapter takes effect.
        """
        host, name = self._host(model)
        if model.adapter:
            stamp = f"{model.adapter}{[one.stat().st_mtime_ns for one in model.adapter.glob('*')]}"
            host.load(name := f"benchmark-{sha256(stamp.encode()).hexdigest()[:12]}", model.adapter)
            self._stack.callback(_unload, host, name)
        if name:
            prove_effect(host, name, str(model.adapter or name))

        view = load_view(model.adapter)

        def decide(episodes: Sequence[Episode]) -> Sequence[Reply | None]:
            return self._answer(host, name, [view.apply(episode.prompt()) for episode in episodes])

        return decide

    def _answer(
        self, host: InferenceBackend, name: str | None, prompts: Sequence[Prompt]
    ) -> Sequence[Reply | None]:
        """Answer in one batch. If a prompt is refused as too long, halve the batch to find it."""
        try:
            return host.answer(name, prompts, self.sampling)
        except PromptTooLongError:
            if len(prompts) == 1:
                return [None]
        half = len(prompts) // 2
        return [
            *self._answer(host, name, prompts[:half]),
            *self._answer(host, name, prompts[half:]),
        ]

    def _host(self, model: Model) -> tuple[InferenceBackend, str | None]:
        if self._vllm:
            return self._vllm.select(model.base)
        if model.base not in self._local:
            from babylon_rl.models.local import LocalModel  # A run with vLLM needs no torch.

            batch_size = self.settings.benchmark.batch_size
            self._local[model.base] = LocalModel(model.base, self.settings.hardware, batch_size)
        return self._local[model.base], None


@contextmanager
def open_model_pool(settings: Settings, form: PromptForm) -> Iterator[ModelPool]:
    with ExitStack() as stack:
        yield ModelPool(settings, form, stack)


def _unload(host: InferenceBackend, name: str) -> None:
    with suppress(BabylonError):  # If the server has gone, so has the adapter.
        host.unload(name)
