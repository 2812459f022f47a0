"""Play as the rows of the game's tables, under the game's own column names."""

import json
from datetime import datetime, timedelta
from typing import Any

from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.board import Board
from babylon_rl.game.history import Resolution
from babylon_rl.game.markets import Reserves
from babylon_rl.sim.live.agents import Choice
from babylon_rl.sim.live.books import Account, Market, Position
from babylon_rl.sim.live.exchange import Exchange
from babylon_rl.sim.live.perps import PRICE_INTERVAL, Perp
from babylon_rl.sim.live.truth import Truth

TableRow = dict[str, Any]

_STEP_REWARD = 0.1
"""What the game gives any step that succeeds."""
_LAST_STEP_TIME = timedelta(milliseconds=10)
_ANSWERS = {Resolution.YES: True, Resolution.NO: False}


def environment_state(account: Account, exchange: Exchange) -> TableRow:
    """Return the account's state as the game logs it with a step."""
    bets = (
        held
        for market in exchange.open.values()
        for held in market.positions.values()
        if held.account is account and held.shares
    )
    return {
        "agentBalance": round(account.balance, 2),
        "agentPnL": round(account.pnl, 2),
        "openPositions": sum(1 for _ in bets) + len(account.perps),
    }


def step_row(truth: Truth, state: TableRow, choice: Choice, replies: list[str]) -> TableRow:
    """Return one step as the game logs it, with an LLM call for each reply."""
    action = {"actionType": choice.action, "parameters": choice.parameters, "success": True}
    if truth.trade and truth.receipt:
        action["result"] = _result(truth.trade, truth.receipt.shares, truth.board)
    call = {
        "model": "simulated-agent",
        "systemPrompt": truth.prompt.system,
        "userPrompt": truth.prompt.user,
        "temperature": 0.7,
        "maxTokens": 1000,
        "purpose": "reasoning",
    }
    return {
        "stepNumber": truth.step,
        "timestamp": round(truth.time.timestamp() * 1000),
        "environmentState": state,
        "providerAccesses": [],
        "llmCalls": [call | {"response": reply} for reply in replies],
        "action": action,
        "reward": _STEP_REWARD,
    }


def trajectory_row(
    name: str, account: Account, times: list[datetime], steps: list[TableRow]
) -> TableRow:
    """Return the row of `trajectories` for one agent's tick."""
    start, end = times[0], times[-1] + _LAST_STEP_TIME
    window = f"{start:%Y-%m-%dT%H}:00"
    actions = [step["action"]["actionType"] for step in steps]
    return {
        "id": name,
        "trajectoryId": name,
        "agentId": account.id,
        "archetype": "trader",
        "startTime": start,
        "endTime": end,
        "durationMs": (end - start) // timedelta(milliseconds=1),
        "windowId": window,
        "windowHours": 1,
        "scenarioId": window,
        "stepsJson": json.dumps(steps, ensure_ascii=False),
        "rewardComponentsJson": "{}",
        "metricsJson": "{}",
        "metadataJson": "{}",
        "totalReward": round(_STEP_REWARD * len(steps), 6),
        "episodeLength": len(steps),
        "finalStatus": "completed",
        "finalBalance": round(account.balance, 2),
        "finalPnL": round(account.pnl, 2),
        "tradesExecuted": actions.count("TRADE"),
        "postsCreated": actions.count("POST"),
        "isTrainingData": True,
        "isEvaluation": False,
        "usedInTraining": False,
        "createdAt": end,
        "updatedAt": end,
    }


def market_tables(exchange: Exchange, end: datetime) -> dict[str, list[TableRow]]:
    """Return every table but the trajectories. `market_outcomes` is empty, as the game's is."""
    markets, perps = exchange.markets.values(), exchange.perps.values()
    return {
        "Market": [_market(market) for market in markets],
        "Question": [_question(market, number) for number, market in enumerate(markets, 1)],
        "Position": [
            _position(market, held) for market in markets for held in market.positions.values()
        ],
        "PredictionPriceHistory": [row for market in markets for row in _price_history(market)],
        "Organization": [_organization(perp, end) for perp in perps],
        "PerpMarketSnapshot": [_snapshot(perp, end) for perp in perps],
        "StockPrice": [row for perp in perps for row in _stock_prices(perp)],
        "market_outcomes": [],
    }


def _result(trade: Trade, shares: float, board: Board) -> TableRow:
    word = trade.side.rpartition("_")[2]
    if trade.side.is_prediction:
        side = word.upper() if trade.side.opens else f"sold_{word.upper()}"
        return {"marketId": trade.market, "side": side, "shares": shares}
    if trade.side is Side.CLOSE_POSITION:
        closed = board.held(trade.market, is_prediction=False)[0]
        word = closed.side.replace("open", "closed")
    return {"ticker": trade.market, "side": word}


def _last_change(market: Market) -> datetime:
    return market.trades[-1][0] if market.resolution is Resolution.OPEN else market.ends_at


def _reserves(reserves: Reserves) -> TableRow:
    return {
        "yesShares": round(reserves.yes, 6),
        "noShares": round(reserves.no, 6),
        "liquidity": round(reserves.yes + reserves.no, 6),
    }


def _market(market: Market) -> TableRow:
    return {
        "id": market.id,
        "question": market.question,
        **_reserves(market.reserves),
        "resolved": market.resolution is not Resolution.OPEN,
        "resolution": _ANSWERS.get(market.resolution),
        "endDate": market.ends_at,
        "createdAt": market.opened_at,
        "updatedAt": _last_change(market),
    }


def _question(market: Market, number: int) -> TableRow:
    states = {Resolution.OPEN: "active", Resolution.CANCELLED: "cancelled"}
    return {
        "id": market.id,
        "questionNumber": number,
        "text": market.question,
        "scenarioId": 1,
        "outcome": market.outcome,
        "rank": 1,
        "resolutionDate": market.ends_at,
        "status": states.get(market.resolution, "resolved"),
        "resolvedOutcome": _ANSWERS.get(market.resolution),
        "createdAt": market.opened_at,
        "updatedAt": _last_change(market),
    }


def _position(market: Market, held: Position) -> TableRow:
    states = {Resolution.OPEN: "active", Resolution.CANCELLED: "cancelled"}
    status = states.get(market.resolution, "resolved") if held.shares else "closed"
    resolved_at = None if status in ("active", "closed") else market.ends_at
    return {
        "id": f"{market.id}-{held.account.id}-{'yes' if held.yes else 'no'}",
        "userId": held.account.id,
        "marketId": market.id,
        "side": held.yes,
        "shares": round(held.shares, 6),
        "avgPrice": round(held.average_price, 6),
        "status": status,
        "pnl": None if held.pnl is None else round(held.pnl, 2),
        "resolvedAt": resolved_at,
        "createdAt": held.opened_at,
        "updatedAt": resolved_at or held.updated_at,
    }


def _price_history(market: Market) -> list[TableRow]:
    events = [(time, reserves, reserves.chance, "trade") for time, reserves in market.trades]
    if market.resolution in _ANSWERS:
        events.append((market.ends_at, market.reserves, float(market.outcome), "resolution"))
    return [
        {
            "id": f"{market.id}-{number}",
            "marketId": market.id,
            "yesPrice": round(chance, 8),
            "noPrice": round(1 - chance, 8),
            **_reserves(reserves),
            "eventType": event,
            "source": "user_trade" if event == "trade" else "system",
            "createdAt": time,
        }
        for number, (time, reserves, chance, event) in enumerate(events)
    ]


def _organization_id(perp: Perp) -> str:
    return perp.name.lower().replace(" ", "-")


def _organization(perp: Perp, end: datetime) -> TableRow:
    return {
        "id": _organization_id(perp),
        "name": perp.name,
        "ticker": perp.ticker,
        "description": "A simulated company.",
        "type": "company",
        "currentPrice": perp.prices[-1],
        "createdAt": perp.start,
        "updatedAt": end,
    }


def _snapshot(perp: Perp, end: datetime) -> TableRow:
    return {
        "ticker": perp.ticker,
        "organizationId": _organization_id(perp),
        "name": perp.name,
        "currentPrice": perp.prices[-1],
        "createdAt": perp.start,
        "updatedAt": end,
    }


def _stock_prices(perp: Perp) -> list[TableRow]:
    previous = [perp.prices[0], *perp.prices]
    return [
        {
            "id": f"{perp.ticker}-{number}",
            "organizationId": _organization_id(perp),
            "price": price,
            "change": round(price - previous[number], 2),
            "changePercent": round(100 * (price / previous[number] - 1), 4),
            "timestamp": perp.start + number * PRICE_INTERVAL,
        }
        for number, price in enumerate(perp.prices)
    ]
