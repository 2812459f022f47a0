"""The gateway under load while versions are swapped, beside calling its back end directly.

The back end has vLLM's routes and no model: it answers at once, with the name that it was asked
for, so that all the time measured is the gateway's. It, the gateway and this client are three
processes. A reply is wrong if its version is not the one whose adapter answered, or was live at no
time from a second before the request until the reply.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from statistics import median, quantiles

import aiohttp
from aiohttp import web
from sqlalchemy import insert

from babylon_rl import deploy, load_settings, open_store, rollback
from babylon_rl.pipeline.lifecycle import record_verdict
from babylon_rl.processes import free_port, supervised_process
from babylon_rl.store.tables import batches
from babylon_rl.store.versions import Verdict, list_versions, register

BASE = load_settings(ambient=False).training.base_model
BODY = {
    "messages": [{"role": "system", "content": "s" * 900}, {"role": "user", "content": "u" * 3000}]
}
TOKENS = list(range(40))


def back_end(port: int) -> None:
    roots = {BASE: BASE}

    async def handle(request: web.Request) -> web.Response:
        body, route = await request.json() if request.method == "POST" else {}, request.path
        if route.endswith("unload_lora_adapter"):
            del roots[body["lora_name"]]
        elif route.endswith("load_lora_adapter"):
            roots[body["lora_name"]] = body["lora_path"]
        if (name := body.get("model")) is None:
            listed = [
                {"id": n, "root": r, "parent": None if n == BASE else BASE}
                for n, r in roots.items()
            ]
            return web.json_response({"data": listed})
        if name not in roots:
            return web.json_response({"error": {"message": "No such model."}}, status=404)
        choice = {"message": {"content": name}, "finish_reason": "stop"}
        if "prompt" in body:
            choice |= {"prompt_token_ids": [1], "prompt_logprobs": [{"1": {"logprob": -len(name)}}]}
        if not body.get("return_token_ids"):
            return web.json_response({"choices": [choice]})
        choice |= {"token_ids": TOKENS, "logprobs": {"content": [{"logprob": -0.25}] * len(TOKENS)}}
        return web.json_response({"choices": [choice], "prompt_token_ids": TOKENS * 25})

    (app := web.Application()).router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, host="127.0.0.1", port=port, access_log=None)


async def load(session, url: str, model: str, clients: int, enough) -> tuple[list[tuple], float]:
    """For each request, when it began and ended, and its reply or None. Then requests a second."""
    results, started = [], time.monotonic()

    async def client() -> None:
        while not enough(len(results)):
            begun = time.monotonic()
            try:
                async with session.post(
                    f"{url}/v1/chat/completions", json=BODY | {"model": model}
                ) as reply:
                    said = await reply.json() if reply.status == 200 else None
            except aiohttp.ClientError:
                said = None
            results.append((begun, time.monotonic(), said))

    await asyncio.gather(*(client() for _ in range(clients)))
    return results, len(results) / (time.monotonic() - started)


async def swap(store, versions: list[str], count: int, spans: list[list]) -> None:
    """Deploys and rollbacks in turn, over more versions than the gateway may hold."""
    upcoming = cycle(versions)
    for number in range(count):
        await asyncio.sleep(1.3)
        begun = time.monotonic()
        done = await (rollback(store) if number % 3 == 2 else deploy(store, next(upcoming)))
        spans[-1][2] = time.monotonic()
        spans.append([done.version or "base", begun, float("inf")])


async def measure(store, direct: str, gateway: str, args) -> dict:
    for number in range(6):
        async with store.write() as db:
            batch_id = (await db.execute(insert(batches).returning(batches.c.id))).scalar_one()
        (adapter := store.home / f"models/.{number}/adapter").mkdir(parents=True)
        (adapter / "adapter_model.safetensors").touch()
        version = await register(store, store.opened_with.public(), batch_id, adapter, {})
        await record_verdict(store, version, Verdict.PROMOTED, "The benchmark says so.")
    names = {one.version: one.served_name for one in await list_versions(store)}

    async with aiohttp.ClientSession() as session:
        for url, model in ((direct, BASE), (gateway, "default")):
            while not (await load(session, url, model, 1, bool))[0][0][2]:
                await asyncio.sleep(0.5)
        latency = {}
        for name, url, model in (("direct", direct, BASE), ("gateway", gateway, "default")):
            alone, _ = await load(session, url, model, 1, lambda done: done >= 1000)
            latency[name] = [1000 * (end - start) for start, end, _ in alone]
        _, direct_rate = await load(session, direct, BASE, args.clients, lambda done: done >= 3000)
        spans = [["base", 0, float("inf")]]
        swapping = asyncio.create_task(swap(store, list(names), args.swaps, spans))
        results, rate = await load(
            session,
            gateway,
            "default",
            args.clients,
            lambda done: done >= args.requests and swapping.done(),
        )
        await swapping

    def is_right(start: float, end: float, reply: dict) -> bool:
        was_live = any(one == reply["model"] and a <= end and start - 1 <= b for one, a, b in spans)
        return was_live and reply["choices"][0]["message"]["content"] == names.get(
            reply["model"], BASE
        )

    return {
        "requests": len(results),
        "swaps": len(spans) - 1,
        "failed": sum(reply is None for *_, reply in results),
        "wrong_version": sum(not is_right(*one) for one in results if one[2]),
        "versions_seen": len({reply["model"] for *_, reply in results if reply}),
        "added_ms_median": median(latency["gateway"]) - median(latency["direct"]),
        "median_ms": {name: median(own) for name, own in latency.items()},
        "p99_ms": {name: quantiles(own, n=100)[-1] for name, own in latency.items()},
        "requests_per_second": {"direct": direct_rate, "gateway": rate},
    }


async def main(home: Path, args) -> dict:
    ports = free_port(), free_port()
    direct, gateway = (f"http://127.0.0.1:{port}" for port in ports)
    serve = [
        "-m",
        "babylon_rl",
        "serve",
        f"--home={home}",
        f"--port={ports[1]}",
        f"--vllm-url={direct}",
    ]
    async with open_store(
        load_settings({"home": home, "vllm.url": direct}, ambient=False)
    ) as store:
        with ExitStack() as stack:
            for words in ([__file__, f"--back-end={ports[0]}"], serve):
                stack.enter_context(
                    supervised_process([sys.executable, *words], home / "servers.log")
                )
            return await measure(store, direct, gateway, args)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--swaps", type=int, default=24)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--back-end", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.back_end:
        back_end(args.back_end)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            print(
                json.dumps(asyncio.run(main(Path(scratch), args)), indent=None if args.json else 2)
            )
