"""The command that serves the live models."""

import sys
from typing import Annotated

from typer import Option

from babylon_rl.cli.app import Invocation, command
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.store.database import open_store
from babylon_rl.store.deployments import Routes, live_in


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

    def announce(routes: Routes) -> None:
        call.out.say(f"Ready. {_describe(routes, settings)}")
        sys.stdout.flush()  # A supervisor may be waiting for this line, through a pipe.

    await serve_http(gateway_app(settings, announce), host, port, call.out, missing_secret)


def _describe(routes: Routes, settings: Settings) -> str:
    """Say what is live, first for all agents and then for each archetype with a deployment."""
    sentences, otherwise = [], "No version"
    if settings.serve.upstream_url:
        otherwise = "The upstream"
    elif settings.serve.allow_base_model:
        otherwise = f"The base model, {settings.training.base_model},"
    for archetype in dict.fromkeys([DEFAULT_ARCHETYPE, *sorted(routes)]):
        live = live_in(routes, archetype) or otherwise
        whom = "" if archetype == DEFAULT_ARCHETYPE else f" for {archetype}"
        route = routes.get(archetype)
        canary = f", and {route.canary} serves {route.audience}" if route and route.canary else ""
        sentences.append(f"{live} is live{whom}{canary}.")
    return " ".join(sentences)
