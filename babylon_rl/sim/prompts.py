"""Prompts and replies in the game's layout, and in a compact form that a CPU can train on."""

from babylon_rl.game.actions import Trade
from babylon_rl.game.chat import PromptForm
from babylon_rl.game.replies import write_reply
from babylon_rl.sim.simulation import Observation
from babylon_rl.sim.world import WorldQuote

_COMPACT_SYSTEM = "You trade in Babylon. Read the news, then reply in JSON: TRADE or WAIT."

_FULL_SYSTEM = """\
You are an autonomous agent in Babylon, a social game of prediction markets and perpetual futures. \
You have a balance, and you are judged by what you do with it. Each tick you read the news and the \
prices, and take one action. Headlines are often right and sometimes wrong, and prices catch up \
with them a tick later. Doing nothing is allowed, and costs nothing. Reply with one JSON object \
and no other text.

Your character: {archetype}."""

_FULL_USER = """\
# Actions
- TRADE: parameters are marketType (prediction or perp), marketId (the ticker for a perp), side \
and amount, and for a perp also leverage, from 1 to {max_leverage:g}.
  - On a prediction market, side is buy_yes, buy_no, sell_yes or sell_no. A share costs its \
quoted chance and pays $1 if it is right.
  - On a perp, side is open_long, open_short or close_position. The amount is your margin, and \
you lose all of it if you are liquidated.
- WAIT: do nothing this tick.

Opening a position costs a fee, and you cannot stake more than your balance.

# Reply format
{{"thought": "why", "action": "TRADE", "parameters": {{"marketType": "prediction", \
"marketId": "12", "side": "buy_yes", "amount": 50}}, "isFinish": true}}

# Perpetual markets
{climate}{perps}

# Prediction markets
{predictions}

# News
{headline}

# Your account
Balance: ${balance:.2f} | P&L: ${pnl:+.2f}
{positions}"""


def render_prompt(
    view: Observation, form: PromptForm, archetype: str = "trader"
) -> tuple[str, str]:
    """Write the system and user prompts. The compact form shows only the market in the news."""
    quotes = view.tick.quotes
    news = view.tick.news
    regime = view.regime and view.regime.name.lower()
    if form == "compact":
        quote = quotes[news.market]
        line = _quote_line(quote) + ("" if quote.is_prediction else f" ({regime} market)")
        return _COMPACT_SYSTEM, f"{line}\nNews: {news.headline}"
    positions = [f"- {held.market}: {held.side} ${held.stake:.2f}" for held in view.positions]
    return _FULL_SYSTEM.format(archetype=archetype.replace("default", "trader")), _FULL_USER.format(
        max_leverage=view.rules.game.max_leverage,
        climate=f"The market is {regime}.\n" if regime else "",
        perps="\n".join(_quote_line(quote) for quote in quotes.values() if not quote.is_prediction),
        predictions="\n".join(
            _quote_line(quote) for quote in quotes.values() if quote.is_prediction
        )
        or "None is open.",
        headline=news.headline,
        balance=view.balance,
        pnl=view.pnl,
        positions="\n".join(positions) or "No open positions.",
    )


def render_reply(trade: Trade | None, form: PromptForm, thought: str = "") -> str:
    """Write the reply that asks for a trade. Only the full form has a thought."""
    return write_reply(trade, thought if form == "full" else None)


def _quote_line(quote: WorldQuote) -> str:
    if quote.is_prediction:
        chances = f"YES: {quote.price:.0%} | NO: {1 - quote.price:.0%}"
        return f'- [{quote.market}] "{quote.title}"\n    {chances}'
    return f"- {quote.market}: {quote.title} @ ${quote.price:.2f}"
