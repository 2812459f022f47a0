"""Playing a world (a simulated game), by default with scripted agents, and writing its tables."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from importlib.resources import files
from itertools import cycle
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from babylon_rl.errors import SettingsError
from babylon_rl.game.actions import GAME_ACTIONS, Side, Trade
from babylon_rl.game.board import Board, Holding
from babylon_rl.game.chat import Prompt
from babylon_rl.game.orders import Refusal
from babylon_rl.game.replies import Intent, as_action, compact_action, read_reply, write_compact
from babylon_rl.sim.live import options as words
from babylon_rl.sim.live import rows
from babylon_rl.sim.live.books import Account, Receipt
from babylon_rl.sim.live.exchange import Exchange
from babylon_rl.sim.live.options import LiveOptions
from babylon_rl.sim.live.rows import TableRow
from babylon_rl.sim.live.scene import MOST_STEPS, Scene, compact_prompt, draw_scene, full_prompt
from babylon_rl.sim.live.truth import Truth

if TYPE_CHECKING:
    import asyncpg

    from babylon_rl.store.postgres import Postgres

_STEP_TIME = timedelta(seconds=8)
_GOES_ON = {"full": 0.75, "compact": 0.4}
"""By prompt form, the chance of another step in a tick. Its last FINISH or WAIT is not logged."""
_LOW_BALANCE = 200
"""Below this an agent's owner pays in a new bankroll, which is no part of its P&L."""


@dataclass(frozen=True)
class Turn:
    """What a policy is told when an agent is to act."""

    agent: str
    time: datetime
    prompt: Prompt
    board: Board
    scripted: str
    """What the scripted agent would reply."""


AgentPolicy = Callable[[Turn], str]
"""A function that writes an agent's reply. Its trades change the prompts that follow."""


@dataclass(frozen=True)
class Play:
    """A world that has been played: the game's tables, and the truth behind each step."""

    tables: dict[str, list[TableRow]]
    """The rows of each of the game's tables, by its name."""
    truths: list[Truth]
    """What only the simulator knows of each logged step, oldest first."""


def play(options: LiveOptions, policy: AgentPolicy | None = None) -> Play:
    """Play a world to its end, by default with the scripted agents.

    >>> played = play(LiveOptions(hours=2, decisions=10))
    >>> len(played.truths), len(played.truths[0].chances)
    (10, 3)
    """
    return Game(options).play(options.hours, policy)


class Game:
    """A world that is played a stretch of hours at a time."""

    def __init__(self, options: LiveOptions) -> None:
        self.options, self.exchange = options, Exchange.opened(options)
        self._rng = rng = Random(f"{options.seed}/agents")
        self.accounts = [
            Account(words.long_id(rng), f"{words.handle(rng)}_{number}", options.bankroll)
            for number in range(options.agents)
        ]
        self._in_turn = cycle(self.accounts)
        self._played_until, self._steps_given = self.exchange.start, 0
        self._trajectories: list[TableRow] = []
        self._truths: list[Truth] = []
        self._past_trades: dict[Account, list[str]] = defaultdict(list)

    def play(self, hours: float, policy: AgentPolicy | None = None) -> Play:
        """Play the ticks that begin in the next hours, and return all that has been played."""
        options, exchange = self.options, self.exchange
        self._played_until = until = min(self._played_until + timedelta(hours=hours), exchange.end)
        spacing = timedelta(milliseconds=3_600_000 * options.hours // (options.decisions + 1))
        while (left := options.decisions - self._steps_given) and (
            first := exchange.start + spacing * (self._steps_given + 1)
        ) < until:
            steps = min(self._tick_length(), left)
            self._steps_given += steps
            self._tick([first + step * min(spacing, _STEP_TIME) for step in range(steps)], policy)
        exchange.advance(until)
        tables = {"trajectories": list(self._trajectories)} | rows.market_tables(exchange)
        return Play(tables, list(self._truths))

    def _tick_length(self) -> int:
        steps = 1
        while steps < MOST_STEPS and self._rng.random() < _GOES_ON[self.options.prompts]:
            steps += 1
        return steps

    def _tick(self, times: list[datetime], policy: AgentPolicy | None) -> None:
        """Play the next agent's tick, a step at each of these times, or until it ends the tick."""
        account, name = next(self._in_turn), words.long_id(self._rng)
        steps: list[TableRow] = []
        for time in times:
            self.exchange.advance(time)
            if account.balance < _LOW_BALANCE:
                account.balance += max(self.options.bankroll, _LOW_BALANCE)
            if (step := self._step(account, name, steps, policy)) is None:
                break
            steps.append(step)
        if steps:
            row = rows.trajectory_row(
                name, account.id, times[: len(steps)], steps, account.balance, account.pnl
            )
            self._trajectories.append(row)

    def _step(
        self, account: Account, name: str, earlier: list[TableRow], policy: AgentPolicy | None
    ) -> TableRow | None:
        options, exchange = self.options, self.exchange
        scene = draw_scene(exchange, account, self._rng)
        prompt = self._prompt(scene, earlier)
        state = rows.environment_state(
            account.balance, account.pnl, len(exchange.holdings(account))
        )
        reply = scripted_reply(scene, options, self._rng)
        turn = Turn(account.id, scene.time, prompt, scene.board, reply)
        replies = [policy(turn)] if policy else self._with_slips(reply)
        intent = read_reply(replies[-1], options.rules)
        if intent and intent.action.ends_tick:
            return None
        action, trade, receipt = self._carry_out(intent, scene)
        step, time, reply = len(earlier), scene.time, replies[-1]
        self._truths.append(Truth(name, step, time, prompt, reply, trade, receipt, scene, options))
        return rows.step_row(step, time, state, prompt, replies, action)

    def _prompt(self, scene: Scene, earlier: list[TableRow]) -> Prompt:
        if not self.options.is_full:
            return compact_prompt(scene)
        done = [step["action"]["actionType"] for step in earlier]
        return full_prompt(scene, self.exchange, done, self._past_trades[scene.account], self._rng)

    def _with_slips(self, reply: str) -> list[str]:
        """Return a scripted agent's replies at a step. Now and then the first is cut off."""
        cut_off = reply[: -len(reply) // 4]
        if self._rng.random() < self.options.fallback_share:
            return [cut_off]
        return [cut_off, reply] if self._rng.random() < self.options.retry_share else [reply]

    def _carry_out(
        self, intent: Intent | None, scene: Scene
    ) -> tuple[TableRow, Trade | None, Receipt | None]:
        """Act on a reply, and return its logged action, trade and receipt. Unreadable is LIKE."""
        if intent is None:
            post = self._rng.choice(scene.posts).id if scene.posts else words.long_id(self._rng)
            return rows.action_row("LIKE", {"postId": post}), None, None
        if intent.order is None:
            refusal = Refusal.MISSING_PARAMETER if intent.missing else None
            return rows.action_row(intent.action.name, intent.parameters, refusal), None, None
        trade = self.exchange.accept(scene.account, intent.order, scene.board)
        if isinstance(trade, Refusal):
            return rows.action_row(intent.action.name, intent.parameters, trade), None, None
        receipt = self.exchange.execute(scene.account, trade)
        self._past_trades[scene.account].append(_history_line(trade, scene.time))
        return rows.trade_row(trade, receipt, scene), trade, receipt


def _history_line(trade: Trade, time: datetime) -> str:
    amount = f" ${trade.stake:.0f}" if trade.stake else ""
    return f"- [{time:%b %d %H:%M}] {trade.side.upper()} {trade.market}{amount}"


_FULL_TRADE_SHARE = 0.2
_COMPACT_SOCIAL_SHARE = 2 / 3
"""The chance of a social action, and not a trade, at a compact prompt that shows a post."""
_PERP_SHARE, _EXIT_SHARE = 0.3, 0.3
_MOST_POSITIONS = 6
# fmt: off
_FULL_MIX = {
    "LIKE": 24, "COMMENT": 22, "POST": 14, "DM": 8, "FOLLOW": 7, "REPOST": 6, "GROUP_MESSAGE": 6,
    "REPLY_COMMENT": 5, "REPLY_CHAT": 3, "UNFOLLOW": 1, "CREATE_GROUP": 1, "INVITE_TO_GROUP": 1,
    "SHARE_INFORMATION": 1, "LEAVE_GROUP": 1,
}
# fmt: on
_COMPACT_MIX = {"LIKE": 3, "COMMENT": 1, "POST": 1}
_NEEDS = {action.name: action.needs for action in GAME_ACTIONS}


def scripted_reply(scene: Scene, options: LiveOptions, rng: Random) -> str:
    """Choose an agent's next action, and write the reply. A compact one has no thought."""
    if options.is_full:
        is_social = rng.random() >= _FULL_TRADE_SHARE
    else:
        is_social = bool(scene.posts) and rng.random() < _COMPACT_SOCIAL_SHARE
    if is_social:
        action, parameters = _social_action(scene, options, rng)
    else:
        write = as_action if options.is_full else compact_action
        action, parameters = write(_choose_trade(scene, options, rng))
    if not options.is_full:
        return write_compact(action, parameters)
    thought = f"I see that {rng.choice(scene.headlines)}. {words.small_talk(rng)}"
    reply = {"thought": thought, "action": action, "parameters": parameters, "isFinish": False}
    return json.dumps(reply, indent=2)


def _social_action(scene: Scene, options: LiveOptions, rng: Random) -> tuple[str, dict[str, Any]]:
    mix = _FULL_MIX if options.is_full else _COMPACT_MIX
    action = rng.choices(list(mix), list(mix.values()))[0]
    post = rng.choice(scene.posts)
    known = {
        "postId": post.id,
        "userId": post.author_id,
        "recipientId": post.author_id,
        "commentId": scene.comment_id,
        "chatId": scene.chat_id,
        "groupId": scene.group_id,
        "name": f"{rng.choice(words.COMPANIES)} watchers",
        "content": words.small_talk(rng) if options.is_full else rng.choice(words.SHORT_POSTS),
    }
    return action, {name: known[name] for name in _NEEDS[action]}


def _choose_trade(scene: Scene, options: LiveOptions, rng: Random) -> Trade:
    stake, board = rng.choice(options.stakes), scene.board
    holdings = board.holdings or ()
    if len(holdings) >= _MOST_POSITIONS:
        return _exit(rng.choice(holdings), rng)
    if scene.says_up is not None and rng.random() < options.skill:
        return scene.trade_on_subject(scene.says_up, stake)
    if holdings and rng.random() < _EXIT_SHARE:
        return _exit(rng.choice(holdings), rng)
    if scene.perps and rng.random() < _PERP_SHARE:
        ticker = rng.choice([perp for perp in scene.perps if not board.held(perp, False)])
        return Trade(ticker, rng.choice((Side.OPEN_LONG, Side.OPEN_SHORT)), stake)
    return Trade(rng.choice(scene.listed).id, rng.choice((Side.BUY_YES, Side.BUY_NO)), stake)


def _exit(holding: Holding, rng: Random) -> Trade:
    stake = rng.choice((None, 10)) if holding.side.is_prediction else None
    return Trade(holding.market, holding.side.exit, stake)


_PLAYERS = "User"
"""A table that every real game has, even before it has any rows, and that we never make."""


def write_folder(played: Play, folder: Path, *, replace: bool = False) -> None:
    """Write each table as `<name>.jsonl`. Without `replace`, raise if any is there already."""
    paths = {name: folder / f"{name}.jsonl" for name in played.tables}
    with writing_to(folder):
        if not replace and (taken := [path.name for path in paths.values() if path.exists()]):
            raise SettingsError(
                f"{folder} already holds {taken[0]}, which may be a real game's. "
                "Choose a new folder, or empty this one."
            )
        folder.mkdir(parents=True, exist_ok=True)
        for name, table in played.tables.items():
            with paths[name].open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(row, default=as_iso) + "\n" for row in table)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn an OSError in the block into a SettingsError that says to choose another folder."""
    try:
        yield
    except OSError as error:
        raise SettingsError(
            f"Cannot write logs to {folder}: {error.strerror}. Choose a folder that can be written."
        ) from error


async def write_database(played: Play, database: "Postgres") -> None:
    """Create the game's tables and fill them, in one transaction."""
    schema = files(__package__).joinpath("tables.sql").read_text(encoding="utf-8")
    async with database.driver_transaction() as db:
        if database.schema:
            use_schema = "SELECT set_config('search_path', quote_ident($1), true)"
            await db.execute(use_schema, database.schema)
        if sign := await _sign_of_a_game(db, list(played.tables)):
            raise SettingsError(
                f"{database.name} {sign}, so it may be a real game's, and nothing was written. "
                "Create an empty database, and give its URL."
            )
        await db.execute(schema)
        for name, table in played.tables.items():
            if table:
                columns = list(table[0])
                records = ([_as_stored(row[column]) for column in columns] for row in table)
                await db.copy_records_to_table(name, records=records, columns=columns)


async def _sign_of_a_game(db: "asyncpg.Connection", names: list[str]) -> str | None:
    for name in (*names, _PLAYERS):
        if await db.fetchval("SELECT to_regclass(quote_ident($1)) IS NULL", name):
            continue
        if name == _PLAYERS:
            return f'has a "{name}" table'
        if await db.fetchval(f'SELECT true FROM "{name}" LIMIT 1'):
            return f'already has rows in "{name}"'
    return None


def as_iso(time: datetime) -> str:
    """Write a time as the game does in JSON."""
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _as_stored(value: Any) -> Any:
    """Return a value for the game's database: a time loses its zone, as its columns hold UTC."""
    return value.replace(tzinfo=None) if isinstance(value, datetime) else value
