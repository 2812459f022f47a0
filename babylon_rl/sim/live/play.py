"""Playing a world: agents take ticks in turn, and each step is logged as the game logs it."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import cycle
from random import Random

from babylon_rl.game.actions import Trade
from babylon_rl.game.chat import Prompt
from babylon_rl.sim.live import agents, rows, words
from babylon_rl.sim.live.books import Account
from babylon_rl.sim.live.exchange import Exchange
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.prompts import MOST_STEPS, compact_prompt, full_prompt
from babylon_rl.sim.live.rows import TableRow
from babylon_rl.sim.live.scene import Scene, draw_scene
from babylon_rl.sim.live.truth import Truth

_STEP_TIME = timedelta(seconds=8)
_GOES_ON = {"full": 0.75, "compact": 0.4}
"""The chance of one more step. The FINISH or WAIT that comes in its place is never logged."""
_LOW_BALANCE = 200
"""Below this an agent's owner pays in a new bankroll, which is no part of its P&L."""


@dataclass(frozen=True)
class Play:
    """A world that has been played: the game's tables, and the truth behind each step."""

    tables: dict[str, list[TableRow]]
    """The rows of each of the game's tables, by its name."""
    truths: list[Truth]
    """One for each logged step, oldest first."""


def play(options: LiveOptions) -> Play:
    """Play a world to its end.

    >>> played = play(LiveOptions(hours=2, decisions=10))
    >>> len(played.truths), len(played.truths[0].chances)
    (10, 3)
    """
    end = options.end or datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
    end = end.astimezone(UTC) if end.tzinfo else end.replace(tzinfo=UTC)
    start = end - timedelta(hours=options.hours)
    game = _Game(options, Exchange(options, start, end))
    spacing = timedelta(milliseconds=3_600_000 * options.hours // (options.decisions + 1))
    trajectories, accounts = [], cycle(game.accounts)
    while (logged := len(game.truths)) < options.decisions:
        first = start + spacing * (logged + 1)
        steps = min(game.tick_length(), options.decisions - logged)
        times = [first + step * min(spacing, _STEP_TIME) for step in range(steps)]
        trajectories.append(game.tick(next(accounts), times))
    game.exchange.advance(end)
    tables = {"trajectories": trajectories} | rows.market_tables(game.exchange, end)
    return Play(tables, game.truths)


class _Game:
    def __init__(self, options: LiveOptions, exchange: Exchange) -> None:
        self.options, self.exchange = options, exchange
        self.rng = rng = Random(f"{options.seed}/agents")
        self.accounts = [
            Account(words.long_id(rng), words.handle(rng), options.bankroll)
            for _ in range(options.agents)
        ]
        self.truths: list[Truth] = []
        self._past_trades: dict[Account, list[str]] = defaultdict(list)

    def tick_length(self) -> int:
        """Draw how many steps an agent's tick has."""
        steps = 1
        while steps < MOST_STEPS and self.rng.random() < _GOES_ON[self.options.prompts]:
            steps += 1
        return steps

    def tick(self, account: Account, times: list[datetime]) -> TableRow:
        """Play one agent's tick, a step at each of these times, and return its trajectory."""
        trajectory_id = words.long_id(self.rng)
        steps: list[TableRow] = []
        for time in times:
            self.exchange.advance(time)
            if account.balance < _LOW_BALANCE:
                account.balance += max(self.options.bankroll, _LOW_BALANCE)
            scene = draw_scene(self.exchange, account, time, self.rng)
            steps.append(self._step(scene, trajectory_id, steps))
        return rows.trajectory_row(trajectory_id, account, times, steps)

    def _step(self, scene: Scene, trajectory_id: str, earlier: list[TableRow]) -> TableRow:
        account, prompt = scene.account, self._prompt(scene, earlier)
        state = rows.environment_state(account, self.exchange)
        choice, replies = self._ask(scene)
        receipt = None
        if trade := choice.trade:
            receipt = self.exchange.execute(account, trade, scene.time)
            self._past_trades[account].append(_history_line(trade, scene.time))
        self.truths.append(
            Truth(
                trajectory_id=trajectory_id,
                step=len(earlier),
                time=scene.time,
                prompt=prompt,
                reply=replies[-1],
                trade=trade,
                receipt=receipt,
                board=scene.board,
                chances=scene.chances,
                markets={market: self.exchange.markets[market] for market in scene.chances},
                cancelled_share=self.options.cancelled_share,
            )
        )
        return rows.step_row(self.truths[-1], state, choice, replies)

    def _prompt(self, scene: Scene, earlier: list[TableRow]) -> Prompt:
        if not self.options.is_full:
            return compact_prompt(scene)
        done = [step["action"]["actionType"] for step in earlier]
        return full_prompt(scene, self.exchange, done, self._past_trades[scene.account], self.rng)

    def _ask(self, scene: Scene) -> tuple[agents.Choice, list[str]]:
        """Return the action that the game carries out, and the replies that it was given."""
        options, rng = self.options, self.rng
        choice = agents.choose(scene, options, rng)
        reply = agents.reply_for(choice, scene, options, rng)
        cut_off = reply[: -len(reply) // 4]
        if rng.random() < options.fallback_share:
            return agents.Choice("LIKE", {"postId": _any_post(scene, rng)}), [cut_off]
        return choice, [cut_off, reply] if rng.random() < options.retry_share else [reply]


def _any_post(scene: Scene, rng: Random) -> str:
    return rng.choice(scene.posts).id if scene.posts else words.long_id(rng)


def _history_line(trade: Trade, time: datetime) -> str:
    amount = f" ${trade.stake:.0f}" if trade.stake else ""
    return f"- [{time:%b %d %H:%M}] {trade.side.upper()} {trade.market}{amount}"
