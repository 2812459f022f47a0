"""Our simulator behind the game's bridge protocol, with a route that forks it."""

import hmac
from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import cycle
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import Field
from starlette.exceptions import HTTPException

from babylon_rl.envs.bridge_protocol import BridgeMessage, BridgeScenario, describe
from babylon_rl.game.actions import Trade
from babylon_rl.game.board import Board
from babylon_rl.game.orders import Refusal, carry_out
from babylon_rl.game.replies import read_older
from babylon_rl.settings import GameRules
from babylon_rl.sim.simulation import Simulation
from babylon_rl.sim.world import make_world

Json = dict[str, Any]
_AS_ASKED = GameRules(max_leverage=1e30, min_stake=0)
"""An action is read without limits, so that the simulator can say which one it breaks."""


class InitRequest(BridgeMessage):
    """The body of `POST /init`."""

    npcs: Annotated[int, Field(alias="numNPCs", ge=1, le=10_000)] = 20
    seed: int = 0
    archetypes: list[str] | None = None


class ExecuteRequest(BridgeMessage):
    """The body of `POST /execute`."""

    npc_id: str
    action: Json


class ForkRequest(BridgeMessage):
    """The body of `POST /fork`: actions to try, each from the NPC's present state."""

    npc_id: str
    actions: Annotated[list[Json], Field(max_length=10_000)]


class BridgeGame:
    """The simulation that a bridge serves.

    Every NPC faces one world. When that ends the next begins, and balances carry over.
    """

    def __init__(self, init: InitRequest) -> None:
        names = (f"npc-{number}" for number in range(init.npcs))
        self.archetypes = dict(zip(names, cycle(init.archetypes or ["trader"])))
        self.seed, self.ticks = init.seed, 0
        self._new_world(dict.fromkeys(self.archetypes))

    def account(self, npc: str) -> Simulation:
        """Return an NPC's account, or refuse the request with a 404."""
        if npc not in self.accounts:
            raise HTTPException(404, f"There is no NPC {npc!r}. GET /npcs lists them.")
        return self.accounts[npc]

    def scenario(self, npc: str) -> BridgeScenario:
        """Describe what an NPC sees, in the protocol's terms."""
        view = self.account(npc).view()
        return describe(npc, self.archetypes[npc], view)

    def tick(self) -> None:
        """Move every account on one tick, and start a new world if this one has ended."""
        self.ticks += 1
        for account in self.accounts.values():
            account.advance()
        if account.done:
            self._new_world({npc: account.balance for npc, account in self.accounts.items()})

    def _new_world(self, balances: dict[str, float | None]) -> None:
        world = make_world(f"bridge/{self.seed}/{self.ticks}")
        self.accounts = {npc: Simulation(world, balance) for npc, balance in balances.items()}


def bridge_app(token: str | None = None) -> FastAPI:
    """Build the bridge's web app. No handler awaits anything, so requests cannot interleave."""
    app = FastAPI(title="babylon-rl bridge", docs_url=None, redoc_url=None)
    games = list[BridgeGame]()
    _guard(app, token)

    def game() -> BridgeGame:
        if not games:
            raise HTTPException(400, "There is no simulation yet. POST /init first.")
        return games[0]

    @app.get("/health")
    async def health() -> Json:
        counts = {
            "tickCount": games[0].ticks if games else 0,
            "npcCount": len(games[0].accounts) if games else 0,
        }
        return {"status": "healthy", "initialized": bool(games), "canFork": True} | counts

    @app.post("/init")
    async def init(body: InitRequest) -> Json:
        games[:] = [BridgeGame(body)]
        cast = game().archetypes
        return {"status": "initialized", "npcIds": list(cast), "archetypes": cast}

    @app.get("/npcs")
    async def npcs() -> Json:
        cast = [{"id": npc, "archetype": kind} for npc, kind in game().archetypes.items()]
        return {"npcs": cast, "count": len(cast)}

    @app.get("/scenario/{npc}")
    async def scenario(npc: str) -> BridgeScenario:
        return game().scenario(npc)

    @app.get("/scenarios")
    async def scenarios() -> Json:
        every = [game().scenario(npc) for npc in game().accounts]
        return {"scenarios": every, "count": len(every)}

    @app.post("/execute")
    async def execute(body: ExecuteRequest) -> Json:
        before = (account := game().account(body.npc_id)).pnl
        fill = account.execute(_trade(body.action))
        return {
            "success": fill.error is None,
            "pnl": account.pnl - before,
            "newBalance": account.balance,
            "newPositions": game().scenario(body.npc_id).positions,
            "socialImpact": {},
            "events": [],
        } | ({"error": fill.error} if fill.error else {})

    @app.post("/fork")
    async def fork(body: ForkRequest) -> Json:
        account = game().account(body.npc_id)
        return {"results": [{"pnl": account.gain_from(_trade(action))} for action in body.actions]}

    @app.post("/tick")
    async def tick() -> Json:
        game().tick()
        return {"tickNumber": game().ticks, "events": [], "marketChanges": []}

    @app.post("/reset")
    async def reset() -> Json:
        games.clear()
        return {"status": "reset"}

    return app


def _trade(action: Json) -> Trade | None:
    named = action | {"positionId": str(action.get("positionId") or "").partition("@")[0]}
    intent = read_older(str(action.get("type")), named, _AS_ASKED)
    if intent and intent.order is None:
        return None
    if intent and intent.order:
        order = replace(intent.order, amount=intent.order.amount or 0)
        if not isinstance(trade := carry_out(order, Board(), _AS_ASKED), Refusal):
            return trade
    raise HTTPException(400, "The action needs a known type, a market and an amount.")


def _guard(app: FastAPI, token: str | None) -> None:
    @app.middleware("http")
    async def authorise(
        request: Request, go_on: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        given = request.headers.get("authorization", "").encode()
        is_open = not token or request.url.path == "/health"
        if is_open or hmac.compare_digest(given, f"Bearer {token}".encode()):
            return await go_on(request)
        return JSONResponse({"error": "Send SIMULATION_BRIDGE_TOKEN as a Bearer token."}, 401)

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        return JSONResponse({"error": error.detail}, error.status_code)

    @app.exception_handler(RequestValidationError)
    async def explain(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return JSONResponse({"error": f"{'.'.join(map(str, first['loc']))}: {first['msg']}"}, 400)
