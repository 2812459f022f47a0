"""The replies of a prompt's listed actions, as a tree of tokens."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from babylon_rl.game.decision import BetResult

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Branch:
    """One listed action."""

    reply: Tokens
    """Its tokens up to the one that tells it from the others, or all of them if it is imitated."""
    decided_after: int
    """How many tokens it takes to tell it from the others."""
    prior: float
    reward: float | None
    """None where it cannot be paid. It then counts as well formed, and as neither good nor bad."""
    imitation: float = 0.0
    """The weight of each token after the deciding one."""
    market: str | None = None
    bet: BetResult | None = None

    @property
    def is_paid(self) -> bool:
        return self.reward is not None


@dataclass(frozen=True)
class ReplyTree:
    """A node is a prefix of some reply, and an edge is that prefix with one more token."""

    branches: Sequence[Branch]

    @cached_property
    def edges(self) -> dict[Tokens, int]:
        """Map each edge to the index of its last token in the concatenation of all the replies.

        An edge is named by the prefix that it ends. One that replies share gets its first index.
        """
        positions: dict[Tokens, int] = {}
        prefixes = (
            branch.reply[: length + 1]
            for branch in self.branches
            for length in range(len(branch.reply))
        )
        for position, prefix in enumerate(prefixes):
            positions.setdefault(prefix, position)
        return positions

    @cached_property
    def children(self) -> dict[Tokens, list[Tokens]]:
        """Map each node to the edges that leave it."""
        found = defaultdict[Tokens, list[Tokens]](list)
        for edge in self.edges:
            found[edge[:-1]].append(edge)
        return found

    def passes(self, prefixes: Sequence[Tokens], device: torch.device) -> Tensor:
        """Return, for each prefix and each action, whether the action's reply begins with it."""
        rows = [
            [branch.reply[: len(prefix)] == prefix for branch in self.branches]
            for prefix in prefixes
        ]
        return torch.tensor(rows, device=device).reshape(-1, len(self.branches))
