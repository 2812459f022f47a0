"""A stand-in for the game's own bridge servers."""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse


def game_server(newer, executed, loses=()):
    """YES always wins $10 at the next tick."""
    app, gains, ticked = FastAPI(), {}, {}

    @app.api_route("/{route:path}", methods=["GET", "POST"])
    async def handle(route: str, request: Request):
        if route == "execute":
            executed.append(body := await request.json())
            gains[body["npcId"]] = 10 if body["action"]["type"] == "buy_yes" else -10
            return JSONResponse({"pnl": 999 * newer}, 502 if body["npcId"] in loses else 200)
        if route == "tick":
            ticked.update(gains)
        npc = route.partition("/")[2]
        market = {"id": 7, "question" if newer else "title": "Rain?", "yesPrice": 41, "noPrice": 59}
        older = {"id": "p", "side": "long", "size": 5, "unrealizedPnL": 77 * len(ticked)}
        return {
            "npcIds": ["a", "b", "c"],
            "npcId": npc,
            "balance": 995 + ticked.get(npc, 0),
            "marketState": {"predictionMarkets": [market]},
            "positions": [older],
            "recentNews": [{"content": "Clouds."}],
        }

    return app
