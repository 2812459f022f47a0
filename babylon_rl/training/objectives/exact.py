"""Exact GRPO: the policy gradient over every action at a prompt, with nothing sampled.

The listed replies form a tree of tokens. At each node, the model's probabilities are split in two:

- Its *choice* among the node's children. Multiplied along a path, the choices give the policy over
  the listed actions. That is trained to earn the most reward while staying near a prior.
- The *mass* that it puts on those children at all. Raising that teaches the reply's format, and
  leaves the choice alone.

Axes: A actions, E edges of the tree, N nodes, F forks (nodes with a choice to make).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from babylon_rl.training.objectives.forecast import forecast_loss
from babylon_rl.training.objectives.reply_tree import ReplyTree

_FORECAST_WEIGHT = 0.75
_FORMAT_WEIGHT = 0.08
"""Small, because the words of posts cannot be predicted, and their noise would hide an edge."""
_MOST_FORMAT_BOOST = 6
"""While the policy strays from the listed replies, the format weighs up to this much more."""
_FIRST_ANCHOR, _LAST_ANCHOR = 0.1, 0.02
_ANCHORED_SHARE = 0.8


@dataclass(frozen=True)
class ExactMetrics:
    """What one prompt's loss shows about the policy."""

    expected_reward: float
    """Under the policy over the actions that can be paid."""
    kl: float
    """From the prior."""
    format_loss: float
    stray_loss: float
    """The part of the format's loss that comes before the choice of an action is made."""
    forecast_profit: float
    """What a share of the preferred side made, in the markets that the policy would choose."""


def exact_loss(
    logprobs: Sequence[Tensor],
    tree: ReplyTree,
    kl_weight: float,
    anchor: float = 0.0,
    trust: float = 0.0,
) -> tuple[Tensor, ExactMetrics]:
    """Return one prompt's loss, given the log-probability of each token of each branch.

    `anchor` comes from `anchor_weight`, and `trust` from `trust_in_forecasts`.
    """
    policy_A, mass_N = _choices_and_mass(logprobs, tree)
    prior_A = policy_A.new_tensor([branch.prior for branch in tree.branches])
    prior_A = prior_A / prior_A.sum()
    reward_A = policy_A.new_tensor([branch.reward or 0.0 for branch in tree.branches])

    reward_F, kl_F, weight_F = _expectations(policy_A, prior_A, reward_A, tree)
    choosing_N, imitating_N = _node_weights(tree, (prior_A + policy_A.detach().exp()) / 2)
    format_loss = -(choosing_N + imitating_N) @ mass_N
    stray_loss = -choosing_N @ mass_N.detach()
    format_weight = _FORMAT_WEIGHT * stray_loss.clamp(1, _MOST_FORMAT_BOOST)
    forecasting, forecast_profit = forecast_loss(policy_A, reward_A, tree.branches, trust)
    loss = (
        weight_F @ (kl_weight * kl_F - reward_F)
        + _FORECAST_WEIGHT * forecasting
        + format_weight * format_loss
        - anchor * prior_A @ policy_A
    )
    shown = torch.stack([reward_F[0], kl_F[0], format_loss, stray_loss, forecast_profit])
    return loss, ExactMetrics(*shown.tolist())


def anchor_weight(progress: float) -> float:
    """Return how much the prior is imitated, when this share of the steps has been taken.

    The policy gradient vanishes for an action that the policy has given up, even a good one. So the
    policy is first held near the prior, where every action's result counts, and is then let go.
    """
    left = max(1 - progress / _ANCHORED_SHARE, 0)
    return _LAST_ANCHOR + (_FIRST_ANCHOR - _LAST_ANCHOR) * left


def _choices_and_mass(logprobs: Sequence[Tensor], tree: ReplyTree) -> tuple[Tensor, Tensor]:
    """Return the log of the policy over the actions, and the log of the mass at each node."""
    logprob_E = torch.cat(list(logprobs))[list(tree.edges.values())]
    device = logprob_E.device
    nodes = {node: number for number, node in enumerate(tree.children)}
    node_E = torch.tensor([nodes[edge[:-1]] for edge in tree.edges], device=device)
    is_child_NE = node_E == torch.arange(len(nodes), device=device)[:, None]
    mass_N = logprob_E.where(is_child_NE, -torch.inf).logsumexp(-1)
    policy_A = (logprob_E - mass_N[node_E]) @ tree.passes(list(tree.edges), device).float()
    return policy_A, mass_N


def _expectations(
    policy_A: Tensor, prior_A: Tensor, reward_A: Tensor, tree: ReplyTree
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the expected reward, the KL from the prior, and a weight, under each fork.

    The first is the whole tree. A later fork counts by the prior, however seldom the policy reaches
    it, so a policy that waits for now goes on learning which trade would be best.
    """
    forks = [node for node, edges in tree.children.items() if len(edges) > 1]
    is_paid_A = policy_A.new_tensor([branch.is_paid for branch in tree.branches]).bool()
    within_FA = tree.passes([(), *forks[1:]], policy_A.device) & is_paid_A
    within_FA = within_FA[within_FA.any(-1)]
    policy_FA = _normalised(policy_A, within_FA)
    prior_FA = _normalised(prior_A.log(), within_FA)
    chance_FA = policy_FA.exp() * within_FA
    weight_F = (within_FA * prior_A).sum(-1)
    weight_F[0] = 1
    return chance_FA @ reward_A, (chance_FA * (policy_FA - prior_FA)).sum(-1), weight_F


def _node_weights(tree: ReplyTree, chance_A: Tensor) -> tuple[Tensor, Tensor]:
    """Return how often each node is reached before the last choice, and imitated after it."""
    passes_NA = tree.passes(list(tree.children), chance_A.device)
    depth_N1 = chance_A.new_tensor([[len(node)] for node in tree.children])
    decided_A = chance_A.new_tensor([branch.decided_after for branch in tree.branches])
    imitation_A = chance_A.new_tensor([branch.imitation for branch in tree.branches])
    is_choosing_NA = depth_N1 < decided_A
    return (
        (passes_NA & is_choosing_NA).float() @ chance_A,
        (passes_NA & ~is_choosing_NA).float() @ imitation_A,
    )


def _normalised(logprob_A: Tensor, within_FA: Tensor) -> Tensor:
    """Return log-probabilities that sum to one within each row, and 0 outside it."""
    total_F1 = logprob_A.where(within_FA, -torch.inf).logsumexp(-1, keepdim=True)
    return (logprob_A - total_F1).where(within_FA, 0)
