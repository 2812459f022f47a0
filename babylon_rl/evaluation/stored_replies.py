"""A player that is asked each recorded prompt only once, in this run or any other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256

from babylon_rl.evaluation.players import ForecastPlayer
from babylon_rl.evaluation.replay import ReplayEpisode
from babylon_rl.evaluation.runner import Episode, Player
from babylon_rl.game.chat import Prompt, Reply
from babylon_rl.store.replies import StoredReply


def prompt_digest(prompt: Prompt) -> str:
    """Return the digest under which replies to a prompt are stored."""
    parts: list[object] = [prompt.system.strip(), prompt.user.strip()]
    if prompt.board:  # Its text may not show what the model is asked about.
        parts += [(quote.market, quote.title) for quote in prompt.board.quotes]
    return sha256(ascii(parts).encode()).hexdigest()[:32]


def remembering(
    player: Player,
    model: str,
    stored: Mapping[str, StoredReply],
    save: Callable[[list[StoredReply]], None],
) -> Player:
    """Return a player that gives the `stored` replies, and passes each new batch to `save`."""
    if isinstance(player, ForecastPlayer):
        return replace(player, ask=remembering(player.ask, model, stored, save))
    known = {digest: Reply(reply.text, reply.truncated) for digest, reply in stored.items()}

    def answer(episodes: Sequence[Episode]) -> list[Reply | None]:
        digests = [prompt_digest(episode.prompt()) for episode in episodes]
        by_digest = dict(zip(digests, episodes, strict=True))
        unasked = {digest: episode for digest, episode in by_digest.items() if digest not in known}
        replies = player(list(unasked.values())) if unasked else []
        new = []
        for (digest, episode), reply in zip(unasked.items(), replies, strict=True):
            if reply is not None:
                known[digest] = reply
                key = episode.key if isinstance(episode, ReplayEpisode) else None
                new.append(
                    StoredReply(
                        model=model,
                        prompt=digest,
                        text=reply.text,
                        truncated=reply.truncated,
                        key=key,
                    )
                )
        if new:
            save(new)
        return [known.get(digest) for digest in digests]

    return answer
