"""What the exact objective learns from: at each recorded prompt, every action and every result.

Social actions earn no money, so the logs' mix of them is the prior that the policy keeps to, and
their words are imitated from the logged replies.

One market appears in many prompts, with one result. A model could learn that result by heart, so
neither the loss nor the measure of progress may treat those prompts as separate evidence.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple, TypeVar

from babylon_rl.envs.env import listed_actions
from babylon_rl.envs.loading import RecordedPrompt
from babylon_rl.envs.replay import event_of
from babylon_rl.game.actions import TRADE, WAIT, Side, Trade, find_action
from babylon_rl.game.board import Board, Quote
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.game.decision import Decision
from babylon_rl.game.markets import PerpOutcome, SideOutcome
from babylon_rl.game.orders import Refusal, action_refusal
from babylon_rl.game.replies import compact_action, write_compact
from babylon_rl.rewards.forecasts import listed_stakes
from babylon_rl.rewards.reward import Archetype, behaviour_score
from babylon_rl.settings import RewardSettings, TrainingSettings

T = TypeVar("T")

_LEAST_TRADING = 0.1
"""The least prior probability of trades and waits together, however seldom the agents traded."""
_LEAST_SHARE = 0.01
"""A social action with a lower share of decisions is listed only where it was taken."""
_POOLED_DECISIONS = 20
"""An archetype's mix of actions is smoothed with this many decisions of the whole batch's mix."""
_LARGEST_OUTLIER = 10


def clip_outlier(value: float, usual: float) -> float:
    """Bound a reward at ten times a usual one, so that a wild one cannot outweigh all the rest."""
    return max(-_LARGEST_OUTLIER * usual, min(value, _LARGEST_OUTLIER * usual))


class ListedAction(NamedTuple):
    """One possible action, and the reply that asks for it."""

    reply: str
    prior: float
    trade: Trade | None = None
    bonus: float = 0.0
    """What habits, the judge and the user's reward add to its value, in units of a top stake."""
    imitation: float = 0.0
    """The weight of the loss on its reply's tokens after those that identify the action."""


class Result(NamedTuple):
    """How a market that a prompt quotes ended, or how its perpetual fared in the next hour."""

    quote: Quote
    market: str
    """The name of the market, or of the perpetuals' hour, under which its trades are settled."""
    outcome: SideOutcome | PerpOutcome
    """What pays a trade in it. For a prediction market, this is for the YES side."""
    bankroll: float
    held_with: str | None = None
    """For a price bet with its own due time, the first to end of those open along with it."""

    @property
    def cluster(self) -> str:
        """The name shared by results that count as one: its event's, or else its market's."""
        return self.held_with or event_of(self.quote) or self.market

    @property
    def up(self) -> bool:
        """Tell whether it ended on YES, or rose."""
        if isinstance(self.outcome, SideOutcome):
            return self.outcome.won
        return self.outcome.later_after(0) > self.outcome.quote


class ActionList(NamedTuple):
    """A recorded prompt, the actions that were possible at it, and the results that are known."""

    prompt: Prompt
    actions: Sequence[ListedAction]
    board: Board
    results: Sequence[Result] = ()
    bankroll: float = 1.0
    scale: float = 1.0
    """Turns the value of a trade, as a share of the bankroll, into the units of a bonus."""
    origin: str = ""
    """The key of its trajectory."""
    number: int = 0
    """Its position among the batch's prompts."""

    @property
    def is_paid(self) -> bool:
        """Tell whether it has a result or a bonus to learn from."""
        return bool(self.results) or any(action.bonus for action in self.actions)

    @property
    def markets(self) -> set[str]:
        """Return the names of the markets with results here. Those of one event share a name."""
        return {result.cluster for result in self.results}

    @property
    def longest_reply(self) -> str:
        """Return the longest listed reply, which the shortened prompt must leave room for."""
        return max((action.reply for action in self.actions), key=len)

    def without(self, markets: Iterable[str]) -> "ActionList":
        """Return the list with these markets' results hidden, as if they were still open."""
        hidden = set(markets)
        return self._replace(results=[it for it in self.results if it.cluster not in hidden])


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
        """List waiting, every trade and the social actions at one prompt, and its results."""
        env, mix = logged.env, self._mixes[logged.archetype]
        board, bankroll = env.call.board, env.logged.bankroll
        shares = self.training.stake_shares
        stakes = listed_stakes(shares, board.balance or bankroll, board.least_stake)
        trades = filter(None, listed_actions(board, env.call.rules, stakes))
        asked = ((trade, logged.pay(env.call.asking_for(trade))) for trade in trades)
        paid = {trade: decision for trade, decision in asked if not decision.refusal}
        trading = max(mix.get(TRADE.name, 0) + mix.get(WAIT.name, 0), _LEAST_TRADING)
        actions = [
            *self._waiting(logged, trading * (1 - self.training.trading_prior)),
            *self._trades(logged, paid, trading * self.training.trading_prior),
            *self._social_actions(logged, mix),
        ]
        weight = self.archetype.weights.pnl if self.archetype else 1
        scale = weight * self.rewards.pnl_scale / self._unit(logged)
        results = _results(logged, paid)
        return ActionList(env.prompt, actions, board, results, bankroll, scale, logged.origin)

    def bounded_bonus(self, logged: RecordedPrompt, bonus: float) -> float:
        """Clip a judge's or a user's bonus to ten times the P&L score of the largest stake."""
        return clip_outlier(bonus, self._unit(logged))

    def _waiting(self, logged: RecordedPrompt, prior: float) -> list[ListedAction]:
        """List waiting, which the game never logs, unless the prompt forbids it."""
        reply = logged.env.call.asking_for(None).text
        decision = logged.pay(Reply(reply))
        if decision.refusal is Refusal.MUST_ACT:
            return []
        return [ListedAction(reply, prior, None, self._bonus(logged, decision), imitation=1)]

    def _trades(
        self, logged: RecordedPrompt, paid: Mapping[Trade, Decision], prior: float
    ) -> list[ListedAction]:
        """List the trades. Their replies end alike, so only one is imitated to its end."""
        if not paid:
            return []
        like_logged = [trade for trade, made in paid.items() if made.acts_like(logged.env.logged)]
        shown_whole = self._rng.choice(like_logged or list(paid))
        actions = []
        for trade, decision in paid.items():
            reply = decision.reply.text
            if trade in like_logged and (thought := self._thought(logged)):
                reply = write_compact(*compact_action(trade), thought=thought)
            bonus, imitation = self._bonus(logged, decision), float(trade == shown_whole)
            actions.append(ListedAction(reply, prior / len(paid), trade, bonus, imitation))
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
                bonus = self._bonus(logged, replace(taken, bonus=logged.bonus))
                actions.append(ListedAction(reply, share, None, bonus, imitation))
            elif share >= _LEAST_SHARE and _is_on_offer(kind, logged):
                bonus = self._bonus(logged, self._examples[kind])
                actions.append(ListedAction(write_compact(kind, {}), share, None, bonus))
        return actions

    def _thought(self, logged: RecordedPrompt) -> str:
        intent = logged.env.logged.intent
        return intent.thought if intent and self.archetype else ""

    def _bonus(self, logged: RecordedPrompt, decision: Decision) -> float:
        """Return a decision's bonus and habit scores. Replies tie on format and reasoning."""
        bonus = self.bounded_bonus(logged, decision.bonus)
        if self.archetype:
            habits = behaviour_score(decision, self.archetype.habits)
            bonus += self.archetype.weights.behaviour * habits
        return bonus / self._unit(logged)

    def _unit(self, logged: RecordedPrompt) -> float:
        """Return the P&L score of the largest listed stake."""
        # Of a few dollars, the least stake is a larger share than any that is set.
        least_share = min(logged.env.call.board.least_stake / logged.env.logged.bankroll, 1)
        largest_stake = max(*self.training.stake_shares, least_share)
        return self.rewards.pnl_scale * largest_stake


def _results(logged: RecordedPrompt, paid: Mapping[Trade, Decision]) -> list[Result]:
    """Return the result of each market in which replay pays a trade. A refund is no result."""
    env, results = logged.env, []
    clusters = {
        env.call.board.quote(trade.market, trade.side.is_prediction): decision.settlement.cluster
        for trade, decision in paid.items()
        if decision.settlement.cluster
    }
    for quote, cluster in clusters.items():
        if quote:
            find = env.outcome if quote.is_prediction else env.perp_outcome
            side = Side.BUY_YES if quote.is_prediction else Side.OPEN_LONG
            if outcome := find(Trade(quote.market, side)):
                results.append(Result(quote, cluster, outcome, env.logged.bankroll))
    return results


def _is_on_offer(name: str, logged: RecordedPrompt) -> bool:
    action = find_action(name, logged.env.call.rules)
    return action is not None and action_refusal(action, logged.env.prompt) is None


def _action_mixes(prompts: Sequence[RecordedPrompt]) -> dict[str | None, dict[str, float]]:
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


_MOST_PROMPTS = 128
_FEWEST_PROMPTS = 16
_FEWEST_MARKETS = 12
_FEWEST_MARKETS_IN_ALL = 3 * _FEWEST_MARKETS
_MOST_REPEATS = 3
"""A market's result is kept in at most this many times as many prompts as the median market's."""
_ENOUGH_PROMPTS = 8


def split_by_market(
    lists: Sequence[ActionList], share: float
) -> tuple[list[ActionList], list[ActionList]]:
    """Split the prompts into those to train on, and those that are held out on the newest markets.

    About `share` are held out, and no market's result is in both parts. The lists are oldest first.
    With too few prompts or markets to measure anything, none is held out.
    """
    wanted = min(int(share * len(lists)), _MOST_PROMPTS)
    unseen = _newest_markets(lists, len(lists) - wanted)
    showing = [number for number, listed in enumerate(lists) if listed.markets & unseen]
    count = min(wanted, len(showing))
    if count < _FEWEST_PROMPTS:
        return list(lists), []
    chosen = set(evenly_spread(showing, count))
    trained, held_out = [], []
    for number, listed in enumerate(lists):
        if number in chosen:
            held_out.append(listed.without(listed.markets - unseen))
        else:
            trained.append(listed.without(unseen))
    return trained, held_out


def evenly_spread(items: Sequence[T], count: int) -> list[T]:
    """Return this many of the items, at even steps from the first."""
    return [items[place * len(items) // count] for place in range(count)]


def _newest_markets(lists: Sequence[ActionList], start: int) -> set[str]:
    """Return the markets first shown from prompt `start` on, or earlier if those are too few.

    A busy game's last hundred prompts show one or two new markets, whose luck would end training.
    """
    first_shown: dict[str, int] = {}
    for number, listed in enumerate(lists):
        for market in listed.markets:
            first_shown.setdefault(market, number)
    if len(first_shown) < _FEWEST_MARKETS_IN_ALL:
        return set()
    start = min(start, sorted(first_shown.values())[-_FEWEST_MARKETS])
    return {market for market, number in first_shown.items() if number >= start} if start else set()


def limit_repeats(lists: Sequence[ActionList], seed: int) -> list[ActionList]:
    """Hide a common market's result in all but a random few of its prompts."""
    shown_in = defaultdict[str, list[int]](list)
    for number, listed in enumerate(lists):
        for market in sorted(listed.markets):
            shown_in[market].append(number)
    most = int(_MOST_REPEATS * median([len(numbers) for numbers in shown_in.values()] or [1]))
    rng, hidden = random.Random(seed), defaultdict[int, list[str]](list)
    for market, numbers in shown_in.items():
        for number in rng.sample(numbers, max(len(numbers) - most, 0)):
            hidden[number].append(market)
    return [listed.without(hidden[number]) for number, listed in enumerate(lists)]


def with_new_results(lists: Sequence[ActionList], seed: int) -> list[ActionList]:
    """Keep a random few of the prompts that show each result, and all that have a bonus.

    The game shows a market in hundreds of prompts, and all but a few teach its result nothing more.
    """
    shown, kept = Counter[tuple[str, str]](), set[int]()
    for number in random.Random(seed).sample(range(len(lists)), len(lists)):
        results = [(it.cluster, it.quote.market) for it in lists[number].results]
        is_new = any(shown[result] < _ENOUGH_PROMPTS for result in results)
        if is_new or any(action.bonus for action in lists[number].actions):
            shown.update(results)
            kept.add(number)
    return [lists[number] for number in sorted(kept)]
