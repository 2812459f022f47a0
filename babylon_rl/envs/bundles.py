"""Replay environments as plain data, so that a training job can pay replies without the store."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from pydantic import BaseModel

from babylon_rl.envs.recorded import RecordedCall
from babylon_rl.envs.replay import ReplayEnv, ReplayOptions
from babylon_rl.game.actions import Trade
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.decision import Decision, MissingFact, Settlement, TradeState
from babylon_rl.game.history import MarketHistory

_HIDDEN = Settlement(TradeState.UNSETTLED, unknown=MissingFact.OUTCOME)


@dataclass(frozen=True)
class RecordedPrompt:
    """A replay environment as training sees it, with what its trajectory and its batch add."""

    env: ReplayEnv
    origin: str = ""
    """The key of its trajectory."""
    bonus: float = 0.0
    """What the judge and the user's own reward add to the logged reply."""
    archetype: str | None = None
    """That of the agent who was asked."""
    paid_markets: frozenset[str] | None = None
    """If it is given, any other market is treated as still open."""

    @property
    def prompt(self) -> Prompt:
        """What the policy is asked."""
        return self.env.prompt

    def actions(self, stakes: Sequence[float]) -> list[Trade | None]:
        """List the trades that the prompt allows at these stakes, after a None for no trade."""
        return self.env.actions(stakes)

    def pay(self, reply: Reply) -> Decision:
        """Return what a reply earns. One that takes the logged action gets its bonus too."""
        decision = self.env.pay(reply)
        if self.bonus and decision.acts_like(self.env.logged):
            decision = replace(decision, bonus=self.bonus)
        if self.paid_markets is None or not decision.trade:
            return decision
        shown = (None, *self.paid_markets)
        paid = (leg.settlement for leg in decision.legs)
        return decision.with_trades(
            decision.trades, [it if it.cluster in shown else _HIDDEN for it in paid]
        )


class BundledCall(NamedTuple):
    """A `RecordedPrompt`, with its call in place of its environment."""

    call: RecordedCall
    origin: str
    bonus: float
    archetype: str | None
    paid_markets: frozenset[str] | None


class ReplayBundle(BaseModel):
    """The recorded calls that share one market history."""

    history: MarketHistory
    window_outcomes: list[tuple[tuple[str, bool], dict[datetime, float | None]]]
    """The history's own, as pairs, because a tuple cannot be a key in JSON."""
    calls: list[BundledCall] = []


def bundle(prompts: Iterable[RecordedPrompt]) -> list[ReplayBundle]:
    """Pack prompts into records that can be saved, with each market history stored once."""
    bundles: dict[int, ReplayBundle] = {}
    for prompt in prompts:
        history = prompt.env.history
        if id(history) not in bundles:
            bundles[id(history)] = ReplayBundle(
                history=replace(history, window_outcomes={}),
                window_outcomes=[(key, dict(by)) for key, by in history.window_outcomes.items()],
            )
        bundles[id(history)].calls.append(
            BundledCall(
                prompt.env.call, prompt.origin, prompt.bonus, prompt.archetype, prompt.paid_markets
            )
        )
    return list(bundles.values())


def unbundle(bundles: Iterable[ReplayBundle], options: ReplayOptions) -> list[RecordedPrompt]:
    """Rebuild the prompts, with their environments, from the records that `bundle` made."""
    prompts = []
    for saved in bundles:
        history = replace(saved.history, window_outcomes=dict(saved.window_outcomes))
        for call, origin, bonus, archetype, paid_markets in saved.calls:
            env = ReplayEnv(call, history, options)
            prompts.append(RecordedPrompt(env, origin, bonus, archetype, paid_markets))
    return prompts
