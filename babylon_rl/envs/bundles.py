"""Replay environments as plain data, so that a training job can pay replies without the store."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from pydantic import BaseModel

from babylon_rl.envs.recorded import RecordedCall
from babylon_rl.envs.replay import ReplayEnv, ReplayOptions
from babylon_rl.game.history import MarketHistory


class RecordedPrompt(NamedTuple):
    """A replay environment, and the key of the trajectory that it came from."""

    env: ReplayEnv
    origin: str = ""


class ReplayBundle(BaseModel):
    """The recorded calls that share one market history."""

    history: MarketHistory
    window_outcomes: list[tuple[tuple[str, bool], dict[datetime, float | None]]]
    """The history's own, as pairs, because a tuple cannot be a key in JSON."""
    calls: list[tuple[RecordedCall, str]] = []


def bundle(prompts: Iterable[RecordedPrompt]) -> list[ReplayBundle]:
    """Pack prompts into records that can be saved, with each market history stored once."""
    bundles: dict[int, ReplayBundle] = {}
    for env, origin in prompts:
        history = env.history
        if id(history) not in bundles:
            bundles[id(history)] = ReplayBundle(
                history=replace(history, window_outcomes={}),
                window_outcomes=[(key, dict(by)) for key, by in history.window_outcomes.items()],
            )
        bundles[id(history)].calls.append((env.call, origin))
    return list(bundles.values())


def unbundle(bundles: Iterable[ReplayBundle], options: ReplayOptions) -> list[RecordedPrompt]:
    """Rebuild the prompts, with their environments, from the records that `bundle` made."""
    prompts = []
    for saved in bundles:
        history = replace(saved.history, window_outcomes=dict(saved.window_outcomes))
        for call, origin in saved.calls:
            prompts.append(RecordedPrompt(ReplayEnv(call, history, options), origin))
    return prompts
