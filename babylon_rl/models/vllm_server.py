"""A vLLM server of our own. Its dependencies clash with Prefect's, so it is a separate program."""

import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Protocol

from babylon_rl.errors import SettingsError, UnavailableError
from babylon_rl.models.vllm import Vllm, VllmClientSettings
from babylon_rl.processes import first_error, supervised_process
from babylon_rl.progress import report
from babylon_rl.settings import TrainingSettings, VllmSettings

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The only values that vLLM takes for `--max-lora-rank`."""
_QUANTISATIONS = {"none": None, "fp8": "fp8_per_tensor", "bitsandbytes": "bitsandbytes"}


class VllmServerSettings(VllmClientSettings, Protocol):
    """The settings that starting a server reads. Its log goes in the home."""

    @property
    def home(self) -> Path: ...


@contextmanager
def vllm_url(settings: VllmServerSettings) -> Iterator[str | None]:
    """Yield the URL of the vLLM server to use, or None if there is none.

    With no `vllm.url`, a server is started with `vllm.command`, and stopped when the block ends.
    """
    vllm = settings.vllm
    if vllm.url or not vllm.command:
        yield vllm.url
        return
    url = f"http://127.0.0.1:{vllm.port}"
    log = settings.home / "vllm.log"
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with ExitStack() as stack:
        client = stack.enter_context(closing(Vllm(url, settings)))
        if client.is_up():
            raise SettingsError(
                f"A server is at {url} already. Set vllm.url, or another vllm.port."
            )
        log.unlink(missing_ok=True)
        try:
            command = [*shlex.split(vllm.command), *serve_arguments(vllm, settings.training)]
            server = stack.enter_context(supervised_process(command, log, env, grace=30))
        except (OSError, ValueError) as error:
            raise SettingsError(
                f"Cannot start vllm.command: {error}. Give the path of `vllm` in its environment, "
                "and check the quotes there and in vllm.arguments."
            ) from error
        deadline = time.monotonic() + vllm.start_seconds
        while not client.is_up():
            report("Starting vLLM", 0, 1)
            if server.poll() is not None or time.monotonic() > deadline:
                raise _did_not_start(log)
            time.sleep(0.25)
        report("Starting vLLM", 1, 1)
        yield url


def serve_arguments(vllm: VllmSettings, training: TrainingSettings) -> list[str]:
    """Return the arguments with which the `vllm` program is started."""
    ranks = [rank for rank in _LORA_RANKS if rank >= vllm.max_lora_rank]
    if not ranks:
        raise SettingsError(f"vLLM takes ranks up to {_LORA_RANKS[-1]}. Lower vllm.max_lora_rank.")
    options = {
        "host": "127.0.0.1",
        "port": vllm.port,
        "revision": training.base_revision,
        "tensor-parallel-size": vllm.tensor_parallel,
        "gpu-memory-utilization": vllm.memory_share or None,
        "quantization": _QUANTISATIONS[vllm.quantisation],
        "max-model-len": vllm.context_tokens,
        "max-lora-rank": ranks[0],
        "max-loras": 2,
    }
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    extra = shlex.split(vllm.arguments or "")
    return ["serve", training.base_model, "--enable-lora", *flags, *extra]


def _did_not_start(log: Path) -> UnavailableError:
    cause = first_error(log)
    remedy = "Install vllm-bnb-plugin beside it. " if "method: bitsandbytes" in cause else ""
    return UnavailableError(f"vLLM did not start: {cause}. {remedy}See {log}.")
