"""Exact GRPO: the policy gradient over every action at a prompt, with nothing sampled.

The listed replies form a tree of tokens. At each node, the model's probabilities are split in two:

- Its *choice* among the node's children. Multiplied along a path, the choices give the policy over
  the listed actions. That is trained to earn the most reward while staying near a prior.
- The *mass* that it puts on those children at all. Raising that teaches the reply's format, and
  leaves the choice alone.

Axes: A actions, E edges of the tree, N nodes, F forks (nodes with a choice to make).
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from babylon_rl.game.decision import BetResult

_FORMAT_WEIGHT = 0.08
_FORECAST_WEIGHT = 0.75
_SELECTION_WEIGHT = 2.0
_MOST_FORMAT_BOOST = 6
_EXPLORATION = 1.0
"""The weight of choices further down the tree, apart from how often the policy reaches them.
A policy that waits for now thus goes on learning which trade would be best."""
_FIRST_ANCHOR, _LAST_ANCHOR = 0.2, 0.02
_ANCHORED_SHARE = 0.8

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Branch:
    """One listed action."""

    reply: Tokens
    """Up to the token that tells it from the others, or whole if it is imitated."""
    decided_after: int
    """How many tokens it takes to tell."""
    prior: float
    reward: float | None
    """None where it cannot be paid. It then counts as well formed, and as neither good nor bad."""
    imitation: float = 0.0
    """The weight of each token after the deciding one."""
    market: str | None = None
    bet: BetResult | None = None


@dataclass(frozen=True)
class ReplyTree:
    branches: Sequence[Branch]

    @cached_property
    def edges(self) -> dict[Tokens, int]:
        """Each distinct beginning of a reply, and its last token's place among all the tokens."""
        places: dict[Tokens, int] = {}
        beginnings = (
            branch.reply[: length + 1]
            for branch in self.branches
            for length in range(len(branch.reply))
        )
        for place, beginning in enumerate(beginnings):
            places.setdefault(beginning, place)
        return places

    @cached_property
    def children(self) -> dict[Tokens, list[Tokens]]:
        """The edges that leave each node."""
        found = defaultdict[Tokens, list[Tokens]](list)
        for edge in self.edges:
            found[edge[:-1]].append(edge)
        return found

    def passes(self, beginnings: Sequence[Tokens], like: Tensor) -> Tensor:
        """Return, for each beginning and each action, whether the action's reply begins so."""
        rows = [
            [branch.reply[: len(beginning)] == beginning for branch in self.branches]
            for beginning in beginnings
        ]
        return torch.tensor(rows, device=like.device).reshape(-1, len(self.branches))


@dataclass(frozen=True)
class ExactMetrics:
    expected_reward: float
    """Under the policy over the actions that can be paid."""
    kl: float
    """From the prior."""
    format_loss: float


def anchor_weight(progress: float) -> float:
    """Return how much the prior is imitated, when this share of the steps has been taken.

    The policy gradient vanishes for an action that the policy has given up, even a good one. So the
    policy is first held near the prior, where every action's result counts, and is then let go.
    """
    left = max(1 - progress / _ANCHORED_SHARE, 0)
    return _LAST_ANCHOR + (_FIRST_ANCHOR - _LAST_ANCHOR) * left


def exact_loss(
    logprobs: Sequence[Tensor], tree: ReplyTree, kl_weight: float, anchor: float = 0.0
) -> tuple[Tensor, ExactMetrics]:
    """Return one prompt's loss, given the log-probability of each token of each branch."""
    logprob_E = torch.cat(list(logprobs))[list(tree.edges.values())]
    nodes = {node: number for number, node in enumerate(tree.children)}
    node_E = torch.tensor([nodes[edge[:-1]] for edge in tree.edges], device=logprob_E.device)
    is_child_NE = node_E == torch.arange(len(nodes), device=node_E.device)[:, None]
    mass_N = logprob_E.where(is_child_NE, -torch.inf).logsumexp(-1)
    policy_A = (logprob_E - mass_N[node_E]) @ tree.passes(list(tree.edges), logprob_E).float()

    prior_A = logprob_E.new_tensor([branch.prior for branch in tree.branches])
    prior_A = prior_A / prior_A.sum()
    format_loss = -(_node_weights(tree, (prior_A + policy_A.detach().exp()) / 2) * mass_N).sum()

    # The first row is the whole tree, and each of the others is what lies under a later fork.
    forks = [node for node, edges in tree.children.items() if len(edges) > 1]
    is_paid_A = logprob_E.new_tensor([branch.reward is not None for branch in tree.branches]).bool()
    within_FA = tree.passes([(), *forks[1:]], logprob_E) & is_paid_A
    within_FA = within_FA[within_FA.any(-1)]
    reward_A = logprob_E.new_tensor([branch.reward or 0.0 for branch in tree.branches])
    policy_FA, prior_FA = (_normalised(it, within_FA) for it in (policy_A, prior_A.log()))
    chance_FA = policy_FA.exp() * within_FA
    reward_F = chance_FA @ reward_A
    kl_F = (chance_FA * (policy_FA - prior_FA)).sum(-1)
    weight_F = _EXPLORATION * (within_FA * prior_A).sum(-1)
    weight_F[0] = 1

    loss = weight_F @ (
        kl_weight * kl_F - reward_F
    ) + _FORMAT_WEIGHT * format_loss * format_loss.detach().clamp(1, _MOST_FORMAT_BOOST)
    loss = loss + _FORECAST_WEIGHT * _forecast_loss(policy_A, tree) - anchor * prior_A @ policy_A
    return loss, ExactMetrics(reward_F[0].item(), kl_F[0].item(), format_loss.item())


def _forecast_loss(policy_A: Tensor, tree: ReplyTree) -> Tensor:
    """Return the log loss of each market's outcome, summed over the markets.

    The forecast is the quoted odds times the policy's own odds between the two sides. So a policy
    that knows nothing does best with no preference, and one that has an edge prefers that side,
    whether it is the favourite or not. This gradient neither grows with the payout nor vanishes.
    """
    sides = defaultdict[str | None, dict[BetResult, list[int]]](dict)
    for number, branch in enumerate(tree.branches):
        if branch.bet:
            sides[branch.market].setdefault(branch.bet, []).append(number)
    chosen, excess = [], []
    for bets in sides.values():
        if len(bets) == 2:
            lost, won = sorted(bets, key=lambda bet: bet.won)
            lost_logprob, won_logprob = (policy_A[bets[bet]].logsumexp(0) for bet in (lost, won))
            log_odds = won_logprob - lost_logprob + math.log(won.price / lost.price)
            excess.append(math.log(won.price) - logsigmoid(log_odds))
            chosen.append(won_logprob.logaddexp(lost_logprob))
    if not excess:
        return policy_A.new_zeros(())
    excess_M, chosen_M = torch.stack(excess), torch.stack(chosen).softmax(0)
    forecast = (chosen_M.detach() + 1 / len(chosen_M)) @ excess_M
    return forecast + _SELECTION_WEIGHT * chosen_M @ excess_M.detach()


def _node_weights(tree: ReplyTree, chance_A: Tensor) -> Tensor:
    """Weigh a node by how often it is reached or, past the last choice, as it is imitated."""
    passes_NA = tree.passes(list(tree.children), chance_A)
    depth_N1 = chance_A.new_tensor([[len(node)] for node in tree.children])
    decided_A = chance_A.new_tensor([branch.decided_after for branch in tree.branches])
    imitation_A = chance_A.new_tensor([branch.imitation for branch in tree.branches])
    return (passes_NA * chance_A.where(depth_N1 < decided_A, imitation_A)).sum(-1)


def _normalised(logprob_A: Tensor, within_FA: Tensor) -> Tensor:
    """Return log-probabilities that sum to one within each row, and 0 outside it."""
    total_F1 = logprob_A.where(within_FA, -torch.inf).logsumexp(-1, keepdim=True)
    return (logprob_A - total_F1).where(within_FA, 0)
