"""Replay: recorded prompts that no model trained on, settled against what the market really did."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import groupby

from sqlalchemy import func, or_, select
from sqlalchemy.ext.asyncio import AsyncConnection

from babylon_rl.evaluation.episodes import Evidence
from babylon_rl.evaluation.runner import Case, Move
from babylon_rl.inference.chat import Prompt, Reply
from babylon_rl.market.actions import Side, Trade
from babylon_rl.market.agents import STAKE
from babylon_rl.market.prompts import render_reply
from babylon_rl.market.world import Rules
from babylon_rl.release.registry import ancestry
from babylon_rl.rewards.decisions import Choice, choices
from babylon_rl.rewards.hindsight import Hindsight, State, hindsight_for
from babylon_rl.rewards.plugins import Plugin
from babylon_rl.rewards.reward import bankroll_of
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.storage.store import Store
from babylon_rl.storage.tables import batch_members, scores, trajectories
from babylon_rl.trajectories.catalogue import load_trajectories
from babylon_rl.trajectories.windows import Window


@dataclass
class ReplayEpisode:
    """One recorded decision. Its cluster is the market that the player chooses."""

    key: str
    choice: Choice
    hour: datetime
    archetype: str
    bankroll: float
    hindsight: Hindsight
    trained_on: frozenset[str]
    done: bool = False

    def prompt(self) -> Prompt:
        return Prompt(self.choice.call.system_prompt, self.choice.call.user_prompt)

    def yardstick(self, name: str) -> Reply:
        """`scripted` is the recorded reply, and `random` takes either side of its market."""
        if name == "scripted":
            return _Recorded(self.choice.call.response)
        trade = self.choice.trade
        rng = random.Random(f"{self.key}{self.choice.place}")
        if name == "nothing" or trade is None:
            return Reply(render_reply(None, "full"))
        bets = (Side.BUY_YES, Side.BUY_NO)
        perps = (Side.OPEN_LONG, Side.OPEN_SHORT)
        side = rng.choice(bets if trade.side.is_prediction else perps)
        return Reply(render_reply(replace(trade, side=side, stake=trade.stake or STAKE), "full"))

    def step(self, reply: Reply) -> Move:
        self.done, choice = True, self.choice
        idle = Move(f"{self.hour}", "replay", self.archetype, self.prompt(), reply, self.bankroll)
        if not isinstance(reply, _Recorded):
            if (trade := reply.trade) and self._would_be_refused(trade):
                return replace(idle, refused=True)
            if trade and not (trade.side.opens or self._is_known_to_be_held(trade)):
                return replace(idle, counts=False)
            result = choice.result if trade and not trade.side.opens and not trade.stake else {}
            choice = Choice(
                choice.place, choice.call, "trade" if trade else "", trade, result, True
            )
        settled = self.hindsight.settle(choice, self.hour)
        if settled.state is State.NO_TRADE:
            return idle
        if settled.market is None or settled.profit is None or settled.market in self.trained_on:
            return replace(idle, counts=False)
        profit = settled.profit
        return replace(idle, cluster=settled.market, pnl=profit, trade=choice.trade, gain=profit)

    def _would_be_refused(self, trade: Trade) -> bool:
        quote = self.hindsight.quote(self.choice.call.user_prompt, trade.market, trade.side.value)
        recorded = self.choice.trade
        leverage = max(Rules.max_leverage, recorded.leverage if recorded else 1)
        is_too_large = (trade.stake or 0) > self.bankroll or trade.leverage > leverage
        return trade.side.opens and (quote is None or is_too_large)

    def _is_known_to_be_held(self, sale: Trade) -> bool:
        """The logs list no holdings. But what the agent itself sold, it had."""
        sold = self.choice.trade if self.choice.executed else None
        if sold is None or (sold.market, sold.side) != (sale.market, sale.side):
            return False
        return (sale.stake or 0) <= (sold.stake or 0)


class _Recorded(Reply):
    """Settled by the game's own record of the trade, as it was for training."""


async def replay_evidence(
    store: Store, settings: Settings, versions: Sequence[str], archetype: str = DEFAULT_ARCHETYPE
) -> Evidence:
    """Evaluation rows and settled windows after the last that any of `versions` trained on."""
    rewards = settings.rewards
    most = settings.benchmark.replay_decisions
    now = datetime.now(UTC)
    quote = Plugin("rewards.quote_parser", rewards.quote_parser)
    blank = partial(Hindsight, timedelta(hours=rewards.horizon_hours), quote, now)
    cases, available = list[Case](), set[str]()
    async with store.read() as db:
        batches = [batch for version in versions for batch in await ancestry(db, version)]
        trained_on, last_hour = await _trained_on(db, batches)
        is_later = (
            trajectories.c.hour > last_hour if last_hour else trajectories.c.hour.is_not(None)
        )
        query = (
            select(*trajectories.c["key", "hour", "archetype"])
            .outerjoin_from(trajectories, scores)
            .where(or_(trajectories.c.is_evaluation, is_later & (scores.c.waiting == 0)))
            .where(trajectories.c.hour.is_not(None))
            .order_by(trajectories.c.hour.desc(), trajectories.c.key)
        )
        if archetype != DEFAULT_ARCHETYPE:
            query = query.where(trajectories.c.archetype == archetype)
        hours = [list(rows) for _, rows in groupby(await db.execute(query), lambda row: row.hour)]
        for number, rows in enumerate(hours[:most]):
            # Markets are what counts, so the decisions are spread over all the hours.
            allowed = len(cases) + (most - len(cases)) // min(len(hours) - number, most - number)
            keys = [row.key for row in rows[: allowed - len(cases)]]
            hour = rows[0].hour
            hindsight = await hindsight_for(db, keys, Window.containing(hour), blank)
            loaded = await load_trajectories(db, list(hindsight))
            for row in (row for row in rows if row.key in loaded):
                bankroll = bankroll_of(loaded[row.key], rewards)
                for choice in choices(loaded[row.key], settings.ingest.min_call_chars):
                    known = (hour, row.archetype, bankroll, hindsight[row.key], trained_on)
                    case = partial(ReplayEpisode, row.key, choice, *known)
                    move = case().step(_Recorded(""))
                    if move.counts and len(cases) < allowed and _fits(choice, settings):
                        cases.append(case)
                        available |= {move.cluster} if move.trade else set()
    return Evidence("replay", cases, ("nothing", "random", "scripted"), available=len(available))


def _fits(choice: Choice, settings: Settings) -> bool:
    """A prompt too long for the server would fail the trial. A token is two characters or more."""
    characters = len(choice.call.system_prompt) + len(choice.call.user_prompt)
    return characters < 2 * settings.vllm.context_tokens


async def _trained_on(
    db: AsyncConnection, batches: list[int]
) -> tuple[frozenset[str], datetime | None]:
    own = batch_members.c.batch_id.in_(batches)
    rows = await db.scalars(select(batch_members.c.decisions).where(own))
    markets = frozenset(one["market"] for decisions in rows for one in decisions if one["market"])
    last = select(func.max(trajectories.c.hour)).join_from(batch_members, trajectories).where(own)
    return markets, await db.scalar(last)
