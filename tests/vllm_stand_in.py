"""A stand-in for vLLM, whose engine needs a GPU: its routes and replies, over a real small model.

As a program it takes vLLM's own arguments: `vllm_stand_in.py serve MODEL --port=N …`.
"""

import json
import sys
from pathlib import Path

import torch
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse

from babylon_rl.errors import ModelError
from babylon_rl.game.chat import Prompt
from babylon_rl.models.chat import Sampling
from babylon_rl.models.local import LocalModel


def error(status, message, param=None):
    body = {"message": message, "type": "Error", "param": param, "code": status}
    return JSONResponse({"error": body}, status)


class StandIn:
    def __init__(self, base_model, max_length=4096):
        self.base_name, self.max_length = base_model, max_length
        self.model, self.roots, self.requests = LocalModel(base_model), {}, []
        self.ignores_adapters = self.refuses_loads = self.is_down = False
        self.release = "0.35.0"
        self.app = FastAPI()
        self.app.add_api_route("/{path:path}", self.handle, methods=["GET", "POST"])

    def restart(self):
        for name in list(self.roots):
            self.unload_lora_adapter({"lora_name": name})

    async def handle(self, path: str, request: Request):
        body = await request.json() if request.method == "POST" else {}
        self.requests.append((path, body))
        if self.is_down:
            return error(503, "The engine is dead.")
        if "model" in body and body["model"] not in (self.base_name, *self.roots):
            return error(404, f"The model `{body['model']}` does not exist.", "model")
        return getattr(self, path.removeprefix("v1/").replace("/", "_"))(body)

    def health(self, _):
        return Response()

    def version(self, _):
        return {"version": self.release}

    def models(self, _):
        base = {"id": self.base_name, "root": self.base_name, "parent": None}
        own = [{"id": n, "root": root, "parent": self.base_name} for n, root in self.roots.items()]
        return {"object": "list", "data": [base, *own]}

    def load_lora_adapter(self, body):
        name, path = body["lora_name"], body["lora_path"]
        if name in (self.base_name, *self.roots) or self.refuses_loads:
            return error(400, f"The lora adapter '{name}' cannot be loaded.")
        try:
            self.model.load(name, Path(path))
        except ModelError:
            return error(404, f"No adapter found for {path}")
        self.roots[name] = path
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    def unload_lora_adapter(self, body):
        if self.roots.pop(name := body["lora_name"], None) is None:
            return error(404, f"The lora adapter '{name}' cannot be found.")
        self.model.unload(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    def tokenize(self, body):
        chat = self.model.chat
        if "messages" in body:
            tokens = chat.encode_chat([(one["role"], one["content"]) for one in body["messages"]])
        else:
            tokens = chat.encode_text(body["prompt"])
        return {"count": len(tokens), "tokens": tokens}

    def completions(self, body):
        if wanted := body.get("logprob_token_ids"):
            model = self.model.select(self._own(body))
            rows = (
                model(torch.tensor([it])).logits[0, -1].log_softmax(-1) for it in body["prompt"]
            )
            tops = ({f"token_id:{token}": row[token].item() for token in wanted} for row in rows)
            return {"choices": [{"logprobs": {"top_logprobs": [top]}} for top in tops]}
        tokens, logprobs = (
            self.model.chat.encode_reply(body["prompt"]),
            self.model.probe(self._own(body)),
        )
        known = [{str(t): {"logprob": p}} for t, p in zip(tokens[1:], logprobs, strict=True)]
        return {"choices": [{"prompt_token_ids": tokens, "prompt_logprobs": [None, *known]}]}

    def chat_completions(self, body):
        said = {one["role"]: one["content"] for one in body["messages"]}
        prompt = Prompt(said.get("system", ""), said["user"])
        if (room := self.max_length - len(self.model.chat.encode_prompt(prompt))) <= 0:
            return error(400, "The prompt is too long.", "input_tokens")
        most = min(body.get("max_completion_tokens") or body.get("max_tokens") or 16, room)
        sampling = Sampling(most, body.get("temperature", 1.0), body.get("seed"))
        replies = self.model.answer(self._own(body), [prompt] * body.get("n", 1), sampling)
        ids = body.get("return_token_ids")
        whole = {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "created": 0,
            "model": body["model"],
            "prompt_token_ids": replies[0].prompt if ids else None,
            "choices": [
                {
                    "index": index,
                    "message": {"role": "assistant", "content": reply.text},
                    "finish_reason": "length" if reply.truncated else "stop",
                    "token_ids": reply.tokens if ids else None,
                    "logprobs": {"content": [{"token": "", "logprob": p} for p in reply.logprobs]}
                    if body.get("logprobs")
                    else None,
                }
                for index, reply in enumerate(replies)
            ],
        }
        if not body.get("stream"):
            return whole
        for choice in whole["choices"]:
            choice["delta"] = choice.pop("message")
        events = [json.dumps(whole | {"object": "chat.completion.chunk"}), "[DONE]"]
        return StreamingResponse(
            (f"data: {one}\n\n" for one in events), media_type="text/event-stream"
        )

    def _own(self, body):
        return None if self.ignores_adapters or body["model"] == self.base_name else body["model"]


if __name__ == "__main__":
    print(*sys.argv[1:], flush=True)
    options = dict(word[2:].partition("=")[::2] for word in sys.argv[3:])
    uvicorn.run(StandIn(sys.argv[2]).app, host=options["host"], port=int(options["port"]))
