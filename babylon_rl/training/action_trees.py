"""A prompt's listed actions as tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from babylon_rl.models.chat import ChatFormat
from babylon_rl.models.prefix_tree.tree import shared_length
from babylon_rl.training.action_lists import ActionList
from babylon_rl.training.objectives.reply_tree import Branch, ReplyTree, Tokens
from babylon_rl.training.samples import LoggedReply, Sample, SampleEncoder

_IMITATED_TOKENS = 12
"""A longer ending weighs no more than this many tokens, or posts would drown out the trades."""


@dataclass(frozen=True)
class ActionTree:
    """A prompt, and the replies of its listed actions that branch from it."""

    prompt: Tokens
    branches: tuple[Branch, ...]
    origin: str = ""

    @property
    def replies(self) -> ReplyTree:
        """Return the branches as the loss takes them."""
        return ReplyTree(self.branches)

    def samples(self) -> list[Sample]:
        """Return a sample for each branch, in order, for packing."""
        return [Sample(self.prompt, branch.reply, branch.reward or 0) for branch in self.branches]


def encode_trees(lists: Sequence[ActionList], encoder: SampleEncoder) -> list[ActionTree]:
    """Tokenise each prompt and its actions. The encoder counts a prompt that does not fit."""
    trees = []
    for listed in lists:
        branches = encode_branches(listed, encoder.chat)
        if prompt := encoder.fit(listed.prompt, max(len(branch.reply) for branch in branches)):
            trees.append(ActionTree(prompt, branches, listed.origin))
    return trees


def count_markets(trees: Iterable[ActionTree], *, only_bets: bool = False) -> int:
    """Count the markets whose results pay these prompts, or only those that pay bets."""
    branches = (branch for tree in trees for branch in tree.branches)
    return len({branch.market for branch in branches if branch.bet or not only_bets} - {None})


def longest_reply(listed: ActionList) -> LoggedReply:
    """Return the prompt with its longest reply, which is what its view must leave room for."""
    return LoggedReply(listed.prompt, max((action.reply for action in listed.actions), key=len), 0)


def encode_branches(listed: ActionList, chat: ChatFormat) -> tuple[Branch, ...]:
    """Tokenise the listed replies, as the branches of a tree.

    A reply that is not imitated ends at the first token that sets it apart from the others. What
    follows is the same for any action of its kind, so one whole reply is enough to teach it.
    """
    replies = [tuple(chat.encode_reply(action.reply)) for action in listed.actions]
    deciding = _tokens_to_tell_apart(replies)
    branches = []
    for action, reply in zip(listed.actions, replies, strict=True):
        decided_after = deciding[reply]
        weight = min(1, _IMITATED_TOKENS / max(len(reply) - decided_after, 1))
        kept = reply if action.imitation else reply[:decided_after]
        branches.append(
            Branch(
                reply=kept,
                decided_after=decided_after,
                prior=action.prior,
                reward=action.reward,
                imitation=action.imitation * weight,
                market=action.market,
                bet=action.bet,
            )
        )
    return tuple(branches)


def _tokens_to_tell_apart(replies: Sequence[Tokens]) -> dict[Tokens, int]:
    """Count the tokens that tell each reply from its neighbours in order, and so from all."""
    needed = dict.fromkeys(replies, 1)
    for first, second in pairwise(sorted(needed)):
        for reply in (first, second):
            needed[reply] = max(needed[reply], shared_length(first, second) + 1)
    return needed
