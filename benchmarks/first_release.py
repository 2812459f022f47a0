"""Answers prompts with the first release's own code. `generation.py` runs this in a copy of it.

The request comes as JSON on standard input, and the time and replies go to standard output.
"""

import json
import sys
import time
from pathlib import Path

from babylon_rl.inference.chat import Prompt, Sampling
from babylon_rl.inference.local import LocalModel

if __name__ == "__main__":
    request = json.load(sys.stdin)
    model = LocalModel(request["model"], batch_size=request["batch_size"])
    adapter = "trained" if request["adapter"] else None
    if adapter:
        model.load(adapter, Path(request["adapter"]))
    prompts = [Prompt(*pair) for pair in request["prompts"]]
    model.answer(adapter, prompts[:1], Sampling(2))  # The weights are read from disk.
    started = time.perf_counter()
    replies = model.answer(adapter, prompts, Sampling(request["max_tokens"]))
    seconds = time.perf_counter() - started
    print(json.dumps({"seconds": seconds, "replies": [reply.tokens for reply in replies]}))
