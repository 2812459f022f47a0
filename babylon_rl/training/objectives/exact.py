"""The exact objective: learning to forecast each market, and to write the best of all actions.

As *critic*, the model is asked a short question about each market, and is trained by log loss on
the result. A *baseline* question, about no market, measures its bias. The rules value every listed
action under its calibrated forecast, so no result's luck reaches the policy. The best policy for
those values has a closed form, and the replies are trained towards it by cross-entropy.
docs/learning.md has the formula.

Axes: A actions, Q quotes.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field

from babylon_rl.game.sections import FOR_WRITING
from babylon_rl.game.views import PromptView
from babylon_rl.models.chat import Question, encode_question
from babylon_rl.models.prefix_tree.tree import shared_length
from babylon_rl.rewards.forecasts import (
    BASELINE,
    Forecaster,
    UnseenForecast,
    load_forecaster,
    quoted_log_odds,
)
from babylon_rl.settings import JobSettings, Settings, TrainingSettings
from babylon_rl.store.database import Store
from babylon_rl.store.scores.pool import Signal
from babylon_rl.training.action_lists import ActionList, Result, evenly_spread, with_new_results
from babylon_rl.training.batch import load_action_lists
from babylon_rl.training.calibration import (
    fit_to_prices,
    load_results,
    measure,
    save_results,
    with_evidence,
)
from babylon_rl.training.objectives import Metrics, Objective
from babylon_rl.training.samples import Sample, SampleEncoder, distinct_tokens, in_order

if TYPE_CHECKING:
    from torch import Tensor

    from babylon_rl.training.trainer import Trainer

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class ActionTree:
    """A prompt as tokens, with the replies and the questions that branch from it."""

    listed: ActionList
    prompt: Tokens
    replies: tuple[Tokens, ...]
    """Each action's reply. Unless imitated, it stops at the token that sets it apart."""
    decided_after: tuple[int, ...]
    """How many tokens it takes to tell each reply from the others."""
    questions: tuple[Question, ...]
    """The question about each quoted market, and then the baseline question."""

    @property
    def origin(self) -> str:
        """The key of its trajectory."""
        return self.listed.origin

    def asked(self) -> list[Sample]:
        """Return a sample for each answer to each question."""
        return [
            Sample(self.prompt + question.tokens, (answer,), 0)
            for question in self.questions
            for answer in question.answers
        ]

    def samples(self) -> list[Sample]:
        """Return a sample for each reply, and then those of the questions."""
        return [*(Sample(self.prompt, reply, 0) for reply in self.replies), *self.asked()]

    def forecasts(self, logit_Q: "Tensor") -> list[UnseenForecast]:
        """Pair the model's logit for each market that has a result with its quote and result."""
        logits = dict(zip(self.listed.board.quotes, logit_Q.tolist(), strict=True))
        return [
            UnseenForecast(
                it.cluster,
                it.quote.is_prediction,
                quoted_log_odds(it.quote),
                logits[it.quote],
                it.up,
            )
            for it in self.listed.results
        ]


class Exact(Objective):
    """Learns to forecast each market, and to write the action that is best by those forecasts."""

    action_lists: list[ActionList]
    validation: list[ActionList] = Field(default_factory=list)
    """The held-out prompts, on which the forecasts are measured."""
    known_markets: list[str] = Field(default_factory=list)
    """Those of its markets that the parent was trained on, which cannot calibrate a forecast."""
    _results: list[Result]
    _by_prices: Forecaster
    _left_out: int

    learns_from = "what every trade at each prompt would have paid"
    signal = Signal.OUTCOME
    is_noisy = False
    needs_whole_prompts = True

    @classmethod
    async def load(cls, store: Store, settings: Settings, batch_id: int) -> Self:
        batch = await load_action_lists(store, settings, batch_id)
        return cls(
            action_lists=batch.trained,
            validation=batch.held_out,
            known_markets=sorted(batch.known_markets),
            skipped=batch.skipped,
        )

    @staticmethod
    def prompts_per_step(settings: Settings) -> int:
        return settings.training.prompts_per_step

    def depth(self, settings: TrainingSettings) -> float:
        """Return `exact_depth`, or all layers with online steps, whose prefixes need them all."""
        return settings.exact_depth if settings.mode == "offline" else 1.0

    def learning_rate_share(self, trainer: "Trainer") -> float:
        return trainer.settings.training.exact_rate_factor

    def view(self, trainer: "Trainer") -> PromptView:
        """Return a rule that shortens the prompts to fit. For `trades` it omits help with posts."""
        lists = (*self.action_lists, *self.validation)
        omitted = FOR_WRITING if trainer.settings.new_scope == "trades" else ()
        return trainer.view_for(((it.prompt, it.longest_reply) for it in lists), omitted=omitted)

    def plan(self, trainer: "Trainer") -> list[list[ActionTree]]:
        """Fit a forecaster to prices, and return steps, shuffled to part a market's prompts."""
        training, parent = trainer.settings.training, load_forecaster(trainer.job.parent)
        self._results = load_results(trainer.job.parent)
        self._results += (result for listed in self.action_lists for result in listed.results)
        self._by_prices = fit_to_prices(self._results, training)
        trainer.state["evidence"] = parent.evidence if parent else ()
        trainer.state["trained_on"] = sorted(self.known_markets)

        lists = self.action_lists
        if trainer.settings.new_scope == "trades":  # Its posts are never used, so need no practice.
            lists = with_new_results(lists, training.seed)
        self._left_out = len(self.action_lists) - len(lists)
        trees = self._encode(lists, trainer.encoder)
        rng, size = random.Random(training.seed), training.prompts_per_step
        cost = sum(distinct_tokens(in_order(tree.samples())) for tree in trees)
        affordable = training.repeat_budget_tokens / max(cost, 1)
        wanted = int(len(trees) * max(1, min(training.max_passes, affordable)))
        shuffled: list[ActionTree] = []
        while len(shuffled) < wanted:
            shuffled += rng.sample(trees, min(len(trees), wanted - len(shuffled)))
        return [shuffled[at : at + size] for at in range(0, wanted, size)]

    def backward(self, trainer: "Trainer", examples: Sequence[ActionTree]) -> Metrics:
        """Set the gradient of the mean loss per prompt.

        What the model says of a market before its first update on it is kept, to calibrate by.
        """
        import torch

        state, weight = trainer.state, trainer.settings.training.critic_weight
        forecaster = self._forecaster(state)

        def loss(number: int, logprobs: list["Tensor"]) -> tuple["Tensor", Any]:
            tree = examples[number]
            replies, answers = logprobs[: len(tree.replies)], logprobs[len(tree.replies) :]
            logit_Q = _logits(torch.cat(answers))
            critic = _critic_loss(tree, self._by_prices, logit_Q)
            policy, shown = _policy_loss(tree, replies, forecaster, logit_Q, trainer.settings)
            shown |= {"critic_loss": critic.item()}
            return (weight * critic + policy) / len(examples), (shown, tree.forecasts(logit_Q))

        metrics, notes = trainer.gradient.of_trees([tree.samples() for tree in examples], loss)
        shown, forecasts = zip(*notes, strict=True)
        unseen = _unseen([row for rows in forecasts for row in rows], state)
        state["evidence"] = [*forecaster.evidence, *unseen]
        state["trained_on"] += sorted({row.cluster for row in unseen})
        means = {name: fmean(prompt[name] for prompt in shown) for name in shown[0]}
        return metrics | means | {"logit_weight": forecaster.bets.b}

    def finish(self, trainer: "Trainer") -> Metrics:
        """Measure the forecasts on the held-out markets, and then let those calibrate them too.

        A run that had time for only a share of its steps reads that share of the held-out prompts.
        """
        trees = self._encode(self.validation, trainer.encoder)
        share = len(trainer.curve) / trainer.planned_steps
        trees = evenly_spread(trees, math.ceil(share * len(trees)))
        answers = trainer.gradient.read_trees([tree.asked() for tree in trees])
        forecasts = map(ActionTree.forecasts, trees, map(_logits, answers))
        held_out = _unseen([row for rows in forecasts for row in rows], trainer.state)
        before = self._forecaster(trainer.state)
        forecaster = with_evidence(before, held_out)
        if trainer.ranks.leads:
            (adapter := trainer.folder / "adapter").mkdir(parents=True, exist_ok=True)
            forecaster.save(adapter)
            newest = (result for listed in self.validation for result in listed.results)
            save_results([*self._results, *newest], adapter)
        return {
            "calibration": forecaster.model_dump(include={"bets", "perps"}),
            "prompts_with_no_new_result": self._left_out,
            "held_out_forecasts": measure(before, held_out) if held_out else None,
        }

    def _forecaster(self, state: dict[str, Any]) -> Forecaster:
        return with_evidence(self._by_prices, [UnseenForecast(*row) for row in state["evidence"]])

    def _encode(self, lists: Sequence[ActionList], encoder: SampleEncoder) -> list[ActionTree]:
        """Tokenise each prompt with its replies and questions. Drop those that do not fit."""
        chat, asker, trees = encoder.chat, self._by_prices, []
        for listed in lists:
            whole = [tuple(chat.encode_reply(action.reply)) for action in listed.actions]
            ends = _tokens_to_tell_apart(whole)
            replies = tuple(
                reply if action.imitation else reply[:end]
                for action, reply, end in zip(listed.actions, whole, ends, strict=True)
            )
            asked = asker.questions_about(listed.board.quotes, listed.prompt)
            questions = tuple(
                encode_question(asked[market], asker.answers, chat.encode_text)
                for market in (*(quote.market for quote in listed.board.quotes), BASELINE)
            )
            if prompt := encoder.fit(listed.prompt, max(map(len, replies))):
                trees.append(ActionTree(listed, prompt, replies, ends, questions))
        return trees


def _logits(answers: "Tensor") -> "Tensor":
    """Return each quote's log-odds less the baseline's, from the answers' log-probabilities."""
    log_odds = answers[::2] - answers[1::2]
    return log_odds[:-1] - log_odds[-1]


def _critic_loss(tree: ActionTree, by_prices: Forecaster, logit_Q: "Tensor") -> "Tensor":
    """Return the forecasts' mean log loss. The logit need only correct what the prices say."""
    import torch

    losses = []
    for result in tree.listed.results:
        quote = result.quote
        offset = by_prices.calibration(quote).log_odds(quoted_log_odds(quote))
        log_odds = offset + logit_Q[tree.listed.board.quotes.index(quote)]
        losses.append(-torch.nn.functional.logsigmoid(log_odds if result.up else -log_odds))
    return torch.stack(losses).mean() if losses else logit_Q.new_zeros(())


def _policy_loss(
    tree: ActionTree,
    logprobs: Sequence["Tensor"],
    forecaster: Forecaster,
    logit_Q: "Tensor",
    settings: JobSettings,
) -> tuple["Tensor", Metrics]:
    """Return the cross-entropy from the best policy plus the imitation loss, and metrics."""
    import torch

    listed, training = tree.listed, settings.training
    markets = (quote.market for quote in listed.board.quotes)
    logits = dict(zip(markets, logit_Q.tolist(), strict=True)) | {BASELINE: 0.0}
    values, choices, imitation = [], [], logprobs[0].new_zeros(())
    for action, logprob_N, end in zip(listed.actions, logprobs, tree.decided_after, strict=True):
        worth = action.trade and forecaster.worth(
            action.trade, listed.board, logits, settings.rules, listed.bankroll
        )
        values.append(listed.scale * (worth or 0) + action.bonus)
        choices.append(logprob_N[:end].sum())
        weight = action.imitation * min(1, training.ending_tokens / max(len(logprob_N) - end, 1))
        imitation = imitation - weight * logprob_N[end:].sum()
    choice_A, value_A = torch.stack(choices), imitation.new_tensor(values)
    prior_A = imitation.new_tensor([action.prior for action in listed.actions])
    best_A = (prior_A.log() + value_A / training.kl_weight).softmax(0)
    cross_entropy = -best_A @ choice_A
    shown = {
        "expected_reward": (choice_A.softmax(0) @ value_A).item(),
        "policy_kl": (cross_entropy - torch.special.entr(best_A).sum()).item(),
    }
    return cross_entropy + imitation, shown


def _unseen(forecasts: Sequence[UnseenForecast], state: dict[str, Any]) -> list[UnseenForecast]:
    trained_on = set(state["trained_on"])
    return [row for row in forecasts if row.cluster not in trained_on]


def _tokens_to_tell_apart(replies: Sequence[Tokens]) -> tuple[int, ...]:
    """Return, for each reply, how many of its first tokens tell it from all the others."""
    needed = dict.fromkeys(replies, 1)
    for first, second in pairwise(sorted(needed)):
        for reply in (first, second):
            needed[reply] = max(needed[reply], shared_length(first, second) + 1)
    return tuple(needed[reply] for reply in replies)
