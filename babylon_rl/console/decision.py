"""The page of one decision: its prompt, its reply, the other actions, and its reward."""

from dataclasses import dataclass, field

from fastapi import APIRouter, HTTPException, Response

from babylon_rl.console.pages import PageSettings, PageStore, render
from babylon_rl.envs.loading import ReplayLoader
from babylon_rl.envs.replay import ReplayEnv
from babylon_rl.game.actions import Side
from babylon_rl.game.chat import Reply
from babylon_rl.game.decision import Settlement
from babylon_rl.game.replies import write_reply
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.values import storable
from babylon_rl.ingestion.windows import Window
from babylon_rl.rewards.archetypes import load_archetype
from babylon_rl.rewards.forecasts import listed_stakes
from babylon_rl.rewards.reward import Reward
from babylon_rl.store.decisions import decision_origin, versions_given
from babylon_rl.store.scores import get_scores

router = APIRouter()


@dataclass
class Alternative:
    """One side of one market, and what trading it would have paid."""

    market: str
    title: str
    side: Side
    was_chosen: bool
    paid: dict[float | None, Settlement] = field(default_factory=dict)
    """By stake, smallest first. None is leaving the whole position."""

    @property
    def profit(self) -> float | None:
        """What the largest stake would have made."""
        return [*self.paid.values()][-1].profit


@router.get("/decisions/{key}/{number}")
async def decision(store: PageStore, settings: PageSettings, key: str, number: int) -> Response:
    """Show a trajectory's decision. They are numbered from 1."""
    key = storable(key)
    loader = ReplayLoader(settings.rewards, settings.rules, settings.ingest)
    async with store.read() as db:
        origin, score = await decision_origin(db, key), (await get_scores(db, [key])).get(key)
        if not (origin and score and 1 <= number <= len(score.decisions)):
            raise HTTPException(404, "There is no such decision. It may have been pruned.")
        logs = await load_trajectories(db, [key])
        window = Window.containing(origin.hour, settings.windows.hours) if origin.hour else None
        envs = (await loader.load(db, logs, window))[key]
        trained = await versions_given(db, key)
    made = score.decisions[number - 1]
    step, call = made.place
    env = next((env for env in envs if env.call.place == made.place), None)
    shares = settings.training.stake_shares
    stakes = listed_stakes(shares, env.logged.bankroll) if env else []
    archetype = load_archetype(origin.archetype, settings.rewards.archetypes_file)
    weights = {"recorded": 1.0, **archetype.weights.model_dump()}
    return render(
        "decision",
        origin=origin,
        position=number,
        score=score,
        made=made,
        call=logs[key].steps[step].llm_calls[call],
        trade=env.logged.trade if env else None,
        stakes=stakes,
        alternatives=_alternatives(env, stakes) if env else [],
        reward=Reward(made.parts, weights, score.opinions.bonus),
        trained=trained,
    )


def _alternatives(env: ReplayEnv, stakes: list[float]) -> list[Alternative]:
    """Pay every trade that the prompt allowed, as training does, and put the best first."""
    chosen = env.logged.trade
    found: dict[tuple[str, Side], Alternative] = {}
    for trade in filter(None, env.actions(stakes)):
        bet = (trade.market.upper(), trade.side)
        if bet not in found:
            quote = env.call.board.quote(trade.market, trade.side.is_prediction)
            title = quote.title.strip(' "') if quote else ""
            was_chosen = chosen is not None and bet == (chosen.market.upper(), chosen.side)
            found[bet] = Alternative(trade.market, title, trade.side, was_chosen)
        stake = trade.stake if trade.side.opens else None
        found[bet].paid[stake] = env.pay(Reply(write_reply(trade))).settlement
    return sorted(found.values(), key=lambda other: (other.profit is None, -(other.profit or 0)))
