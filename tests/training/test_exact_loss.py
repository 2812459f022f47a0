"""The loss alone, on a table of logits with a row for each node of the tree."""

import math

import pytest
import torch

from babylon_rl.game.decision import BetResult
from babylon_rl.training.objectives.exact import anchor_weight, exact_loss
from babylon_rl.training.objectives.reply_tree import Branch, ReplyTree

VOCABULARY = 6
WAIT, YES, NO, OTHER = (0, 5), (1, 2, 2), (1, 2, 3), (1, 3)


def tree_of(rewards, priors=None):
    priors = priors or dict.fromkeys(rewards, 1)
    return ReplyTree([Branch(it, len(it), priors[it], rewards[it]) for it in rewards])


def logprobs(logits, tree):
    return [
        torch.stack([logits[reply[:at]].log_softmax(-1)[reply[at]] for at in range(len(reply))])
        for reply in (branch.reply for branch in tree.branches)
    ]


def trained_policy(tree, kl_weight=0.5, anchor=0.0, trust=0.0):
    logits = {node: torch.zeros(VOCABULARY, requires_grad=True) for node in tree.children}
    optimizer = torch.optim.Adam(logits.values(), lr=0.3, betas=(0.8, 0.9))
    for step in range(150):
        optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / 150)
        optimizer.zero_grad()
        exact_loss(logprobs(logits, tree), tree, kl_weight, anchor, trust)[0].backward()
        optimizer.step()
    found = logprobs(logits, tree)
    return {
        it.reply: math.exp(own.sum().item()) for it, own in zip(tree.branches, found, strict=True)
    }


def test_the_best_policy_is_the_prior_tilted_by_the_reward():
    rewards, priors = {WAIT: 0.0, YES: 0.6, NO: -1.0}, {WAIT: 0.6, YES: 0.2, NO: 0.2}
    tilted = {reply: priors[reply] * math.exp(rewards[reply] / 0.5) for reply in rewards}
    wanted = {reply: weight / sum(tilted.values()) for reply, weight in tilted.items()}
    assert trained_policy(tree_of(rewards, priors)) == pytest.approx(wanted, abs=0.02)


def test_nearly_all_probability_ends_on_listed_replies():
    assert sum(trained_policy(tree_of({WAIT: 0.0, YES: 0.0})).values()) > 0.99


def test_an_open_market_keeps_its_probability_and_does_not_bias_the_others():
    tree = tree_of({WAIT: 0.0, YES: 0.5, NO: -0.5, OTHER: None})
    policy = trained_policy(tree, anchor=anchor_weight(1))
    assert policy[OTHER] > 0.15
    assert policy[YES] / policy[WAIT] == pytest.approx(math.e, rel=0.1)


@pytest.mark.parametrize("trust", [0, 1])
def test_an_edge_in_a_resolved_market_does_not_count_against_an_open_one(trust):
    won = Branch(YES, 3, 1, 0.5, market="launch", bet=BetResult(0.5, won=True))
    lost = Branch(NO, 3, 1, -0.5, market="launch", bet=BetResult(0.5, won=False))
    tree = ReplyTree([Branch(WAIT, 2, 1, 0.0), won, lost, Branch(OTHER, 2, 1, None)])
    policy = trained_policy(tree, anchor=anchor_weight(1), trust=trust)
    assert policy[YES] > 0.5
    assert policy[OTHER] > 0.15


def test_the_expected_reward_is_over_what_can_be_paid():
    tree = tree_of({WAIT: 0.0, YES: 3.0, NO: -1.0, OTHER: None})
    even = {node: torch.zeros(VOCABULARY) for node in tree.children}
    _, metrics = exact_loss(logprobs(even, tree), tree, 0.1)
    assert metrics.expected_reward == pytest.approx((3 / 8 - 1 / 8) / (6 / 8))


def test_a_prompt_with_only_waiting_to_pay_gives_a_finite_gradient():
    tree = tree_of({WAIT: 0.0, YES: None, NO: None})
    logits = {node: torch.zeros(VOCABULARY, requires_grad=True) for node in tree.children}
    exact_loss(logprobs(logits, tree), tree, 0.1)[0].backward()
    assert all(row.grad.isfinite().all() for row in logits.values())
