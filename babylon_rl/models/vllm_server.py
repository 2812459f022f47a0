"""A vLLM server of our own. Its dependencies clash with Prefect's, so it is a separate program."""

import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from babylon_rl.errors import SettingsError, UnavailableError
from babylon_rl.models.vllm import Vllm
from babylon_rl.processes import last_line, supervised_process
from babylon_rl.progress import report
from babylon_rl.settings import Settings


@contextmanager
def vllm_url(settings: Settings) -> Iterator[str | None]:
    """`vllm.url`, else a server started with `vllm.command` and stopped on leaving, else None."""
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
            command = [*shlex.split(vllm.command), *_arguments(settings)]
            server = stack.enter_context(supervised_process(command, log, env, grace=30))
        except (OSError, ValueError) as error:
            raise SettingsError(
                f"Cannot start vllm.command: {error}. Give the path of `vllm` in its environment."
            ) from error
        deadline = time.monotonic() + vllm.start_seconds
        while not client.is_up():
            report("Starting vLLM", 0, 1)
            if server.poll() is not None or time.monotonic() > deadline:
                raise UnavailableError(f"vLLM did not start: {last_line(log)}. See {log}.")
            time.sleep(0.25)
        report("Starting vLLM", 1, 1)
        yield url


def _arguments(settings: Settings) -> list[str]:
    vllm = settings.vllm
    options = {
        "host": "127.0.0.1",
        "port": vllm.port,
        "tensor-parallel-size": vllm.tensor_parallel,
        "gpu-memory-utilization": vllm.memory_share or None,
        "quantization": None if vllm.quantisation == "none" else vllm.quantisation,
        "max-model-len": vllm.context_tokens,
        "max-lora-rank": vllm.max_lora_rank,
        "max-loras": 2,
    }
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    extra = shlex.split(vllm.arguments or "")
    return ["serve", settings.training.base_model, "--enable-lora", *flags, *extra]
