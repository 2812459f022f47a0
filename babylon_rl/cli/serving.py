"""Commands that serve the live models, and watch over them."""

from typing import Annotated

from typer import Option

from babylon_rl.cli.app import Invocation, command
from babylon_rl.store.database import open_store


@command({"vllm.url": (str, Option("--vllm-url", help="With none, models run in this process."))})
async def serve(
    call: Invocation,
    host: Annotated[str, Option(help="Beyond loopback it needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
) -> None:
    """Serve the live models through an OpenAI-compatible API."""
    from babylon_rl.cli.http import serve_http
    from babylon_rl.gateway.app import gateway_app

    settings = call.settings()
    async with open_store(settings):
        pass  # A store that cannot be opened should say so in a sentence.
    missing_secret = None if settings.api_key or settings.agent_keys else "BABYLON_RL_API_KEY"
    await serve_http(gateway_app(settings), host, port, call.out, missing_secret)


@command()
async def watch(call: Invocation) -> None:
    """Look once at each canary, and widen it, wait, or roll it back."""
    from babylon_rl.release import canary

    async with open_store(settings := call.settings()) as store:
        call.out.listing(await canary.watch(store, settings), "No canary is running.")
