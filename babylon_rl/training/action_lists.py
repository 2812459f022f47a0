"""What exact GRPO learns from: at each recorded prompt, every action and what it would have earned.

Trades are paid by replay. Social actions earn no money, so the logs' mix of them is the prior that
the policy keeps to, and their words are imitated from the logged replies.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from babylon_rl.envs.bundles import RecordedPrompt
from babylon_rl.envs.env import action_refusal
from babylon_rl.game.actions import TRADE, WAIT, Trade, find_action
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.decision import BetResult, Decision
from babylon_rl.game.orders import Refusal
from babylon_rl.game.replies import compact_action, write_compact
from babylon_rl.rewards.archetypes import Archetype
from babylon_rl.rewards.parts import behaviour_score, pnl_score
from babylon_rl.rewards.reward import Reward
from babylon_rl.settings import RewardSettings, TrainingSettings

_TRADING_PRIOR = 0.4
"""Of the logs' trades and waits together. Below a half, so that it takes an edge to trade."""
_LEAST_TRADING = 0.1
"""The prior's share for trades and waits, however seldom the logged agents traded."""
_LEAST_SHARE = 0.01
"""A rarer social action is listed only at the prompts where it was taken."""
_POOLED_DECISIONS = 20
"""An archetype's mix counts this many decisions of the whole batch's, in case it has few."""
_LEAST_STAKE = 1
_LARGEST_BONUS = 10
"""In units of the largest stake, so that one wild reward cannot outweigh all the others."""


class ListedAction(NamedTuple):
    """One possible action: the reply that asks for it, and what that would have earned."""

    reply: str
    prior: float
    reward: float | None
    """In units of the largest listed stake. None while its market's result is unknown."""
    market: str | None = None
    """The cluster whose luck it shares."""
    imitation: float = 0.0
    """How much the rest of its reply is imitated, once the action is chosen."""
    bet: BetResult | None = None


class ActionList(NamedTuple):
    """A recorded prompt, and the actions that were possible at it."""

    prompt: Prompt
    actions: Sequence[ListedAction]
    origin: str = ""
    """The key of its trajectory."""
    number: int = 0
    """Its position among the batch's prompts."""

    @property
    def is_paid(self) -> bool:
        """Tell whether any action is known to gain or lose. Waiting always earns nothing."""
        return any(action.reward for action in self.actions)

    @property
    def markets(self) -> set[str]:
        """Return the markets whose results pay its actions."""
        return {action.market for action in self.actions if action.market}

    def without(self, markets: Iterable[str]) -> "ActionList":
        """Return the list with these markets' results hidden, as if they were still open."""
        hidden = set(markets)
        actions = [
            action._replace(reward=None, market=None, bet=None)
            if action.market in hidden
            else action
            for action in self.actions
        ]
        return self._replace(actions=actions)


class ActionLister:
    """Lists the actions at a batch's prompts.

    The adapter for all agents is judged on money alone, and so learns from money alone. Given an
    `archetype`, its habits count too, and replies keep their thoughts, as its gate rewards them.
    """

    def __init__(
        self,
        prompts: Sequence[RecordedPrompt],
        training: TrainingSettings,
        rewards: RewardSettings,
        archetype: Archetype | None = None,
    ) -> None:
        self.training, self.rewards, self.archetype = training, rewards, archetype
        self._rng = random.Random(training.seed)
        decisions = (prompt.env.logged for prompt in prompts)
        self._examples = {made.action_name: made for made in decisions}
        self._mixes = _action_mixes(prompts)

    def list_actions(self, logged: RecordedPrompt) -> ActionList:
        """List and pay waiting, every trade, and the social actions at one prompt."""
        mix = self._mixes[logged.archetype]
        trading = max(mix.get(TRADE.name, 0) + mix.get(WAIT.name, 0), _LEAST_TRADING)
        actions = [
            *self._waiting(logged, trading * (1 - _TRADING_PRIOR)),
            *self._trades(logged, trading * _TRADING_PRIOR),
            *self._social_actions(logged, mix),
        ]
        return ActionList(logged.env.prompt, actions, logged.origin)

    def bounded_bonus(self, logged: RecordedPrompt, bonus: float) -> float:
        """Bound what the judge and the user's own reward add at this prompt."""
        largest = _LARGEST_BONUS * self._unit(logged)
        return max(-largest, min(bonus, largest))

    def _waiting(self, logged: RecordedPrompt, prior: float) -> list[ListedAction]:
        """List waiting, which the game never logs, unless the prompt forbids it."""
        reply = write_compact(WAIT.name, {})
        decision = logged.pay(Reply(reply))
        if decision.refusal is Refusal.MUST_ACT:
            return []
        return [ListedAction(reply, prior, self._reward(logged, decision), imitation=1)]

    def _trades(self, logged: RecordedPrompt, prior: float) -> list[ListedAction]:
        env = logged.env
        cash = max(env.call.board.balance or env.logged.bankroll, _LEAST_STAKE)
        stakes = sorted({round_stake(share * cash) for share in self.training.stake_shares})
        paid = {
            trade: logged.pay(Reply(write_compact(*compact_action(trade))))
            for trade in env.actions(stakes)
            if trade
        }
        if not paid:
            return []
        like_logged = [trade for trade, made in paid.items() if made.acts_like(env.logged)]
        shown_whole = self._rng.choice(like_logged or list(paid))
        actions = []
        for trade, decision in paid.items():
            is_logged = trade in like_logged
            reply = write_compact(
                *compact_action(trade),
                thought=self._thought(logged) if is_logged else "",
            )
            earned = self._reward(logged, decision, _held_profit(trade, paid))
            cluster, bet = decision.settlement.cluster, decision.settlement.bet
            imitation = 1.0 if trade == shown_whole else 0.0
            actions.append(ListedAction(reply, prior / len(paid), earned, cluster, imitation, bet))
        return actions

    def _social_actions(
        self, logged: RecordedPrompt, mix: Mapping[str, float]
    ) -> list[ListedAction]:
        """List the social actions. Only the logged one has words; the rest have just a name."""
        actions, taken = [], logged.env.logged
        for kind, share in mix.items():
            if kind in (TRADE.name, WAIT.name):
                continue
            if kind == taken.action_name and taken.intent:
                parameters, thought = taken.intent.parameters, self._thought(logged)
                reply = write_compact(kind, parameters, thought=thought)
                imitation = math.exp(min(logged.bonus, 1))
                earned = self._reward(logged, replace(taken, bonus=logged.bonus))
                actions.append(ListedAction(reply, share, earned, None, imitation))
            elif share >= _LEAST_SHARE and _is_on_offer(kind, logged):
                earned = self._reward(logged, self._examples[kind])
                actions.append(ListedAction(write_compact(kind, {}), share, earned))
        return actions

    def _thought(self, logged: RecordedPrompt) -> str:
        intent = logged.env.logged.intent
        return intent.thought if intent and self.archetype else ""

    def _reward(
        self, logged: RecordedPrompt, decision: Decision, held_profit: float = 0.0
    ) -> float | None:
        """Return its reward without format and reasoning, on which listed replies tie."""
        if decision.profit is None:
            return None
        scale, risk_aversion = self.rewards.pnl_scale, self.training.risk_aversion
        parts = {"pnl": pnl_score(decision, scale, risk_aversion, held_profit)}
        weights: Mapping[str, float] = {"pnl": 1.0}
        if self.archetype:
            parts["behaviour"] = behaviour_score(decision, self.archetype.habits)
            weights = vars(self.archetype.weights)
        bonus = self.bounded_bonus(logged, decision.bonus)
        return Reward(parts, weights, bonus).total / self._unit(logged)

    def _unit(self, logged: RecordedPrompt) -> float:
        """Return the P&L score of the largest listed stake."""
        # Of a few dollars, the least stake is a larger share than any that is set.
        least_share = min(_LEAST_STAKE / logged.env.logged.bankroll, 1)
        largest_stake = max(*self.training.stake_shares, least_share)
        return self.rewards.pnl_scale * largest_stake


def round_stake(amount: float) -> float:
    """Round to the nearest of 1, 2, 5, 10, 20 and so on, so that stakes are easy to learn.

    >>> [round_stake(amount) for amount in (0.3, 48.7, 104, 260, 800)]
    [1, 50, 100, 200, 1000]
    """
    power = 10 ** math.floor(math.log10(max(amount, _LEAST_STAKE)))
    ladder = (step * power for step in (1, 2, 5, 10))
    return int(min(ladder, key=lambda stake: abs(math.log(stake / amount))))


def _is_on_offer(name: str, logged: RecordedPrompt) -> bool:
    action = find_action(name, logged.env.call.rules)
    return action is not None and action_refusal(action, logged.env.prompt) is None


def _action_mixes(prompts: Sequence[RecordedPrompt]) -> dict[str | None, dict[str, float]]:
    """Return the share of each action among each archetype's decisions."""
    counts = defaultdict[str | None, Counter[str]](Counter)
    for prompt in prompts:
        name = prompt.env.logged.action_name
        counts[prompt.archetype].update([name] if name else [])
    pooled = sum(counts.values(), Counter[str]())
    return {
        archetype: {
            name: (own[name] + _POOLED_DECISIONS * count / pooled.total())
            / (own.total() + _POOLED_DECISIONS)
            for name, count in pooled.items()
        }
        for archetype, own in counts.items()
    }


def _held_profit(trade: Trade, paid: Mapping[Trade, Decision]) -> float:
    """Return what the agent's holdings in this market went on to make: what selling them gave up.

    A trade is judged on top of that, so the policy does not pile into one market step after step.
    """
    exits = (other for other in paid if other.market == trade.market and not other.side.opens)
    return -sum(paid[leaving].profit or 0 for leaving in exits)
