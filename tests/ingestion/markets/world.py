"""A small made-up game: one bet, one perpetual, and the tables that settle them."""

import csv
import io
import json

from tests.records import WINDOW, call, lines, put, row, steps

PROMPT = """- Balance: $1000.00
- Market #1 (id: 31): "Will the bridge open?"
    YES: 25% | NO: 75% | Ends: 2025-03-18
- ACME: Acme Corp @ $100.00"""
SHARES = 3000 * 100 / 1100
"""What $100 buys of YES, from reserves of 3,000 and 1,000."""

FROM_THE_POOL = 200
"""The bet holds half of the winning shares, and the losers put in $400."""
AT_THE_QUOTE = 300
LOST = -100
AN_HOURS_MOVE = 10


def trader(agent, side, market):
    asked = {"marketId": market, "side": side, "amount": 100}
    reply = json.dumps({"action": "TRADE", "parameters": asked})
    (step,) = steps(agent, 1)
    step["llmCalls"] = [call(agent, userPrompt=PROMPT, response=reply)]
    step["action"] = {"actionType": "TRADE", "parameters": asked, "success": True}
    return row(agent, [step])


BET, PERPETUAL = trader(1, "buy_yes", "31"), trader(2, "open_long", "ACME")


def market(resolution=True, **changes):
    return {
        "id": "31",
        "resolved": True,
        "resolution": resolution,
        "yesShares": 3000,
        "noShares": 1000,
        "endDate": "2025-03-14T15:00:00",
        "updatedAt": "2025-03-14T15:00:00",
    } | changes


def position(user, side, shares, deposit, **changes):
    return {
        "id": f"p-{user}",
        "userId": user,
        "marketId": "31",
        "side": side,
        "shares": shares,
        "avgPrice": deposit / shares,
        "status": "resolved",
    } | changes


def price(time, value, organization="org-9"):
    return {"organizationId": organization, "price": value, "timestamp": f"2025-03-14T{time}:00"}


def outcome(result="YES", **changes):
    return {"windowId": WINDOW, "predictionMarketId": "31", "outcome": result} | changes


TABLES = {
    "Market": [market()],
    "Position": [
        position("agent-1", True, SHARES, 100),
        position("another", True, SHARES, 90),
        position("loser", False, 500, 400),
        position("seller", False, 500, 400, status="closed"),
    ],
    "PredictionPriceHistory": [
        {
            "marketId": "31",
            "yesShares": 3000,
            "noShares": 1000,
            "eventType": "trade",
            "createdAt": "2025-03-14T09:10:00",
        }
    ],
    "StockPrice": [price("09:00", 100), price("10:10", 110), price("10:30", 150)],
    "PerpMarketSnapshot": [{"ticker": "ACME", "organizationId": "org-9"}],
}


def paid(*pnl):
    """The bet, the other winner and the loser, each with what the game says that it made."""
    return [row | {"pnl": made} for row, made in zip(TABLES["Position"], pnl, strict=False)]


BY_THE_POOL, BY_REDEEMING = paid(200, 200, -400), paid(172.73, 182.73, -400)
REDEEMED = 172.73


def as_csv(*rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def dump(folder, **tables):
    for name, rows in tables.items():
        put(folder / f"{name}.jsonl", lines(*rows))
    return folder
