"""Writing a prompt's sections in the live game's layout. `board.read_board` reads them back."""

from collections.abc import Sequence

from babylon_rl.game.board import Board, Holding, Quote
from babylon_rl.game.chat import Prompt
from babylon_rl.game.markets import side_price

_SYSTEM = "You are a {archetype} in Feed, a social game of markets. Reply with one JSON object."
_TRADING_RULES = """\
# Available Actions
- TRADE: parameters are marketType (prediction or perp), marketId (the ticker for a perp), side \
and amount.
  - On a prediction market, side is buy_yes, buy_no, sell_yes or sell_no. Amount 0 sells all.
  - On a perp, side is open_long, open_short or close_position.
- WAIT: do nothing now.

# Output Format (JSON only, no markdown)
{"thought": "why", "action": "TRADE", "parameters": {"marketType": "prediction", \
"marketId": "12", "side": "buy_yes", "amount": 50}, "isFinish": false}

Your decision (JSON only):"""


def trading_prompt(board: Board, news: Sequence[str], archetype: str) -> Prompt:
    """Write a whole prompt for an agent that can only trade or wait."""
    sections = [
        state_section(board),
        positions_section(board),
        predictions_section(board),
        perps_section(board),
        section("World Events", [f"- {story}" for story in news], "No recent events."),
        _TRADING_RULES,
    ]
    return Prompt(_SYSTEM.format(archetype=archetype), "\n\n".join(sections))


def section(heading: str, lines: Sequence[str], if_empty: str = "") -> str:
    return "\n".join([f"# {heading}", *(lines or [if_empty])])


def state_section(board: Board) -> str:
    return section("Your Current State", [f"- Balance: ${max(board.balance or 0, 0):.2f}"])


def positions_section(board: Board) -> str:
    lines = [
        _holding_lines(holding, board.quote(holding.market, holding.side.is_prediction))
        for holding in board.holdings or ()
    ]
    return section("Your Open Positions", lines, "No open positions.")


def predictions_section(board: Board) -> str:
    lines = [
        f'- Market #{number} (id: {quote.market}): "{_one_line(quote.title)}"\n'
        f"    YES: {quote.price:.0%} | NO: {1 - quote.price:.0%}"
        for number, quote in enumerate((it for it in board.quotes if it.is_prediction), 1)
    ]
    return section("Available Prediction Markets", lines, "No active prediction markets.")


def perps_section(board: Board) -> str:
    lines = [
        f"- {quote.market}: {_one_line(quote.title)} @ ${quote.price:.2f}"
        for quote in board.quotes
        if not quote.is_prediction
    ]
    return section("Available Perp Markets", lines, "No perp markets available.")


def _holding_lines(holding: Holding, quote: Quote | None) -> str:
    direction, entry = holding.side.rpartition("_")[2].upper(), holding.entry_price
    if holding.side.is_prediction:
        title = _one_line(quote.title)[:35] if quote else ""
        facts = [f"{holding.size:.1f} shares"]
        facts += [f"avg cost: ${entry:.2f}"] if entry else []
        facts += [f"market: {side_price(quote.price, holding.side):.0%}"] if quote else []
        head = f'  - {direction} on "{title}..." (marketId: {holding.market})'
        return f"{head}\n    {' | '.join(facts)}"
    head = f"  - {direction} {holding.market}: ${holding.size:.0f} size"
    return f"{head}\n    entry: ${entry:.2f} → now: ${quote.price:.2f}" if entry and quote else head


def _one_line(text: str) -> str:
    return " ".join(text.split())
