"""The simulator as an environment, which pays any number of replies to one tick."""

import random
from collections.abc import Sequence
from dataclasses import replace

from babylon_rl.envs.env import Policy, listed_actions, sample_groups
from babylon_rl.game.actions import Trade
from babylon_rl.game.chat import PromptForm, Reply
from babylon_rl.game.decision import Decision, Settlement, TradeState
from babylon_rl.game.replies import write_reply
from babylon_rl.game.venues import read_decision
from babylon_rl.settings import GameRules, OnlineSettings
from babylon_rl.sim.episodes import CAST, Episode, episode_world


class SimulatorEnv:
    """The tick at which an episode stands, for as long as it stands there."""

    def __init__(self, episode: Episode, form: PromptForm, persona: str) -> None:
        self.episode = episode
        self.board, self.prompt = episode.shown(form, persona)

    def actions(self, stakes: Sequence[float]) -> list[Trade | None]:
        """List the trades that the account can make at these stakes."""
        listed = listed_actions(self.board, self.episode.rules, stakes)
        return [trade for trade in listed if not self.pay(Reply(write_reply(trade))).refusal]

    def pay(self, reply: Reply) -> Decision:
        """Return what a reply would add by the world's end, and leave the account as it is."""
        episode = self.episode
        decision = read_decision(self.prompt, reply, self.board, episode.rules, episode.bankroll)
        if (trade := decision.trade) is None:
            return decision
        if refusal := episode.exchange.refusal(episode.account, trade):
            return replace(decision, refusal=refusal, trade=None)
        return replace(
            decision, settlement=Settlement(TradeState.SETTLED, episode.gain_from(trade))
        )


class SimulatorRollouts:
    """A source of rollouts in simulated worlds."""

    def __init__(self, online: OnlineSettings, rules: GameRules, archetype: str) -> None:
        self.online = online
        self.rules = rules
        self.archetype = archetype

    def envs(self, seed: str) -> list[SimulatorEnv]:
        """Draw `online.states` environments, each from a world of its own."""
        states = (self._state(f"{seed}/{number}") for number in range(self.online.states))
        return [SimulatorEnv(state, self.online.prompts, self.archetype) for state in states]

    def play(self, seed: str, policy: Policy) -> list[list[Decision]]:
        """Return a group of `online.group_size` paid replies for each environment."""
        return sample_groups(self.envs(seed), self.online.group_size, policy)

    def _state(self, seed: str) -> Episode:
        """Go some way into an episode, with the positions that a scripted agent would hold."""
        episode, rng = Episode.of(episode_world(seed, self.rules)), random.Random(seed)
        agent = rng.choice(CAST)
        for _ in range(rng.randrange(episode.ticks)):
            episode.step(agent.decide(episode, rng))
        return episode
