"""The objectives, each a pure function that gives a loss, and which one suits a source."""

from collections.abc import Sequence
from enum import StrEnum

from babylon_rl.store.scores import DecisionScore


class Objective(StrEnum):
    """What training learns from. docs/learning.md compares them."""

    EXACT = "exact"
    SAMPLED = "sampled"
    TAPERED = "tapered"
    IMITATION = "imitation"


def choose_objective(setting: str, decisions: Sequence[DecisionScore]) -> Objective:
    """Return the objective that is set or, for `auto`, the one that most decisions allow."""
    if setting != "auto":
        return Objective(setting)
    if 2 * sum(decision.lists_actions for decision in decisions) > len(decisions):
        return Objective.EXACT
    if 2 * sum(decision.demonstration for decision in decisions) > len(decisions):
        return Objective.IMITATION
    return Objective.TAPERED
