"""What exact GRPO's loss teaches a table of logits, where one market's true chance is known.

The actions are listed and paid by replay. Both outcomes are weighed by their chance, so no luck
enters.
"""

import json
import math

import pytest
import torch

from babylon_rl.envs.bundles import RecordedPrompt
from babylon_rl.game.history import Resolution
from babylon_rl.game.markets import Reserves
from babylon_rl.settings import GameRules, RewardSettings, TrainingSettings
from babylon_rl.training.action_lists import ActionLister
from babylon_rl.training.objectives.exact import anchor_weight, exact_loss
from babylon_rl.training.objectives.reply_tree import Branch, ReplyTree
from tests.replays import market, replay

SETTINGS = TrainingSettings()
WORDS = ["WAIT", "TRADE", "buy_yes", "buy_no", 10, 20, 50]
STEPS = 80


def tree_for(price, resolution):
    prompt = (
        "# Your Current State\n- Balance: $1000\n# Available Prediction Markets\n"
        f'- [31] "Will it open?" (YES: {price:.0%})\n'
    )
    record = market(resolution, last_reserves=Reserves(20_000 * (1 - price), 20_000 * price))
    env = replay({"markets": {"31": record}}, rules=GameRules(payout="share"), prompt=prompt)
    logged = RecordedPrompt(env)
    branches = []
    for action in ActionLister([logged], SETTINGS, RewardSettings()).list_actions(logged).actions:
        reply = json.loads(action.reply)
        words = [reply["action"], *list(reply.get("parameters", {}).values())[1:]]
        tokens = tuple(map(WORDS.index, words))
        paid = {"reward": action.reward, "market": action.market, "bet": action.bet}
        branches.append(Branch(tokens, len(tokens), action.prior, **paid))
    return ReplyTree(branches)


def trained_policy(price, chance, trust=0):
    """Return the probability of each reply, by its words."""
    yes, no = tree_for(price, Resolution.YES), tree_for(price, Resolution.NO)
    logits = {node: torch.zeros(len(WORDS), requires_grad=True) for node in yes.children}

    def logprobs():
        table = {node: row.log_softmax(-1) for node, row in logits.items()}
        replies = (branch.reply for branch in yes.branches)
        return [
            torch.stack([table[reply[:at]][token] for at, token in enumerate(reply)])
            for reply in replies
        ]

    optimizer = torch.optim.Adam(logits.values(), betas=(0.8, 0.9))
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.4 * (1 - step / STEPS)
        optimizer.zero_grad()
        anchor = anchor_weight(step / STEPS)
        for tree, weight in ((yes, chance), (no, 1 - chance)):
            loss, _ = exact_loss(logprobs(), tree, SETTINGS.kl_weight, anchor, trust)
            (weight * loss).backward()
        optimizer.step()
    return {
        tuple(WORDS[token] for token in branch.reply): math.exp(found.sum().item())
        for branch, found in zip(yes.branches, logprobs(), strict=True)
    }


def chance_of(word, policy):
    return sum(chance for words, chance in policy.items() if word in words)


@pytest.mark.parametrize(("price", "trust"), [(0.1, 0), (0.5, 0), (0.1, 1)])
def test_where_the_price_is_fair_it_would_rather_wait(price, trust):
    assert chance_of("WAIT", trained_policy(price, chance=price, trust=trust)) > 0.6


@pytest.mark.parametrize("trust", [0, 1])
def test_where_long_shots_lose_it_prefers_waiting_and_the_favourite(trust):
    policy = trained_policy(0.1, chance=0.04, trust=trust)
    assert 3 * chance_of("buy_yes", policy) < chance_of("buy_no", policy)
    assert 3 * chance_of("buy_yes", policy) < chance_of("WAIT", policy)


def test_an_underpriced_long_shot_is_bought_though_it_mostly_loses():
    assert chance_of("buy_yes", trained_policy(0.1, chance=0.35)) > 0.7


def test_it_stakes_more_on_a_larger_edge():
    slight, large = (trained_policy(0.5, chance) for chance in (0.53, 0.8))
    assert chance_of(50, large) / chance_of(10, large) > 3 * chance_of(50, slight) / chance_of(
        10, slight
    )
