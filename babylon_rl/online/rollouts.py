"""A step's fresh samples: replies from the policy as it now is, each executed and rewarded."""

import math
import random
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from uuid import uuid4

from babylon_rl.errors import ModelError, TrainingError
from babylon_rl.inference.chat import Prompt, Reply, Sampling
from babylon_rl.inference.generation import answer
from babylon_rl.inference.host import prove_effect
from babylon_rl.inference.vllm import Vllm
from babylon_rl.online.arena import Arena, Attempt, SimulatedArena
from babylon_rl.online.bridge_arena import BridgeArena
from babylon_rl.rewards.archetypes import load_archetype
from babylon_rl.rewards.groups import is_tied
from babylon_rl.rewards.reward import pnl_score
from babylon_rl.settings import Settings
from babylon_rl.training.learner import Learner
from babylon_rl.training.samples import Sample

_MOST_FLAT_STEPS = 5


class Rollouts:
    def __init__(self, settings: Settings, folder: Path, vllm_url: str | None) -> None:
        self.settings = settings
        self.folder = folder
        self._flat_steps = 0
        bridge = settings.online.bridge_url
        self.arena: Arena = BridgeArena(bridge, settings) if bridge else SimulatedArena(settings)
        self.vllm = Vllm(vllm_url, settings) if vllm_url else None
        archetype = load_archetype(settings.training.archetype, settings.rewards.archetypes_file)
        self.weights = archetype.weights

    def __call__(self, learner: Learner, step: int) -> list[Sample]:
        """The folder's name keeps one run's worlds apart from the next's."""
        seed = f"online/{self.settings.training.seed}/{self.folder.name}/{step}"
        rng, online = random.Random(seed), self.settings.online

        def ask(prompts: Sequence[Prompt]) -> list[Reply]:
            sampling = Sampling(online.max_reply_tokens, 1.0, rng.getrandbits(48))
            if self.vllm:
                return self.vllm.answer(served, prompts, sampling)
            return answer(learner.model, learner.chat, prompts, sampling, 4 * online.group_size)

        with self._on_vllm(learner) as served:
            groups = self.arena.play(seed, ask)
        # Replies may still differ in their format, but that is not what the game is asked to teach.
        is_flat = all(len(group) < 2 or is_tied([one.gain for one in group]) for group in groups)
        self._flat_steps = self._flat_steps + 1 if is_flat else 0
        if online.bridge_url and self._flat_steps == _MOST_FLAT_STEPS:
            raise TrainingError(
                f"There is no signal: for {_MOST_FLAT_STEPS} steps no reply gained more than "
                f"another at {online.bridge_url}. Check that its trades and ticks change balances "
                "or positions, and that the model trades, or raise online.settle_ticks."
            )
        return self._samples(groups)

    @contextmanager
    def _on_vllm(self, learner: Learner) -> Iterator[str | None]:
        """Each adapter gets a name and a path never used before, or vLLM's cache would be stale."""
        if not self.vllm or learner.is_base:
            yield None
            return
        learner.save(folder := self.folder / (name := f"rollout-{uuid4().hex}"))
        try:
            self.vllm.load(name, folder)
            prove_effect(self.vllm, name)
            yield name
        finally:
            self.vllm.unload(name)
            shutil.rmtree(folder)

    def _samples(self, groups: list[list[Attempt]]) -> list[Sample]:
        """Centred within each group, and divided by one scale for the whole step.

        A tied group is where the policy has stopped exploring, so the KL term must see it.
        """
        samples = []
        for group in groups:
            rewards = list(map(self._reward, group))
            tied = len(group) < 2 or is_tied(rewards)
            if not tied or self.settings.online.kl_weight:
                samples += [
                    _sample(attempt.reply, reward, 0.0 if tied else reward - fmean(rewards))
                    for attempt, reward in zip(group, rewards, strict=True)
                ]
        scale = math.sqrt(fmean([one.advantage**2 for one in samples if one.advantage] or [1]))
        return [replace(sample, advantage=sample.advantage / scale) for sample in samples]

    def _reward(self, attempt: Attempt) -> float:
        pnl = pnl_score(attempt.gain, self.settings.rewards)
        return self.weights.pnl * pnl + self.weights.format * attempt.reply.is_readable


def _sample(reply: Reply, reward: float, advantage: float) -> Sample:
    if not reply.prompt or not 0 < len(reply.tokens) == len(reply.logprobs):
        raise ModelError(
            "The server gave no token ids or log-probabilities. Online training needs a vLLM "
            "that takes return_token_ids."
        )
    return Sample(reply.prompt, reply.tokens, advantage, 1, reply.logprobs, True, reward)
