"""What a prompt shows an agent: the markets with their quotes, its holdings and its balance."""

import calendar
import re
from bisect import bisect_left
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from functools import cached_property, lru_cache
from itertools import chain

from babylon_rl.game.actions import OPENING_SIDES, Side, Trade
from babylon_rl.game.sections import MARKETS, TICK, Kind, PromptSection, split_sections
from babylon_rl.settings import GameRules

_NUMBER = r"\d[\d,]{0,19}(?![\d,])(?:\.\d+)?"
"""A figure of up to 20 digits. A longer one is no price or balance, and could overflow."""
_DECIMALS = 12
"""Figures are rounded to this many places, so that dividing by one cannot overflow."""
_PREDICTION = re.compile(
    r"^[ \t]*- (?:\[(?P<short>[^\]\s]+)\]|Market #\d+ \(id: (?P<long>[^)\s]+)\):)"
    rf"(?P<title>.*)(?:\r?\n[ \t]*|\()YES: (?P<yes>{_NUMBER})%",
    re.MULTILINE,
)
_PERP = re.compile(
    rf"^[ \t]*- (?P<ticker>[\w.$-]+): (?P<title>.*) @ \$(?P<price>{_NUMBER})", re.MULTILINE
)
_HELD_SHARES = re.compile(
    r"^[ \t]*- (?P<side>YES|NO) on (?P<title>.*) \(marketId: (?P<market>[^)\s]+)\)\s*"
    rf"(?P<shares>{_NUMBER}) shares(?: \| avg cost: \$(?P<cost>{_NUMBER}))?"
    rf"(?: \| market: (?P<price>{_NUMBER})%)?",
    re.MULTILINE,
)
_HELD_PERP = re.compile(
    rf"^[ \t]*- (?P<side>LONG|SHORT) (?P<market>[\w.$-]+): \$(?P<size>{_NUMBER}) size"
    rf"(?:\s*entry: \$(?P<entry>{_NUMBER})(?: \S+ now: \$(?P<price>{_NUMBER}))?)?",
    re.MULTILINE,
)
_BALANCE = re.compile(rf"Balance(?:\*\*)?:(?:\*\*)? \$(-?{_NUMBER})")
_HAS_POSITIONS = re.compile(r"\n- Open Positions: [1-9]")
_NAME = re.compile(r"(?<=\W)[A-Z]\w{2,}")
"""A capitalised word that does not begin the question."""
_NOT_NAMES = {"The", "CEO", *calendar.month_name, *calendar.month_abbr, *calendar.day_name}


class Unpriced(StrEnum):
    """Why a prompt lacks the markets or positions that are needed to price a trade."""

    DROPPED = "markets_dropped"
    """The game left out its markets or the agent's positions, as it does when a prompt is long."""
    UNREADABLE = "unreadable_prompt"


@dataclass(frozen=True)
class Quote:
    """A market and its price, as a prompt shows them."""

    market: str
    title: str
    price: float
    """The chance of YES, or the perpetual's price."""
    is_prediction: bool
    event: str | None = None
    """The event that decides it, if known. Markets on one event are not independent evidence."""
    due: datetime | None = None
    """The set time at which a long or a short is valued. None means an hour after the trade."""
    label: str = ""
    """The venue's own id for the market, when `market` is `venue:id`. Empty in the game."""

    @property
    def name(self) -> str:
        """The id by which prompts and replies refer to the market."""
        return self.label or self.market


@dataclass(frozen=True)
class Holding:
    """A position that the agent holds, as a prompt shows it."""

    market: str
    side: Side
    """The side that opened it."""
    size: float
    """A number of shares, or a perpetual's size in money."""
    entry_price: float | None = None
    """What a share cost on average, or the price at which the perpetual was opened."""

    @property
    def cost(self) -> float:
        """The money put into the position. A share whose cost is not shown counts as 1."""
        return self.size * (self.entry_price or 1) if self.side.is_prediction else self.size


@dataclass(frozen=True)
class Board:
    """The markets, positions and balance that one prompt shows."""

    quotes: tuple[Quote, ...] = ()
    holdings: tuple[Holding, ...] | None = None
    """None where the prompt does not say what the agent holds."""
    balance: float | None = None
    unpriced: Unpriced | None = field(default=None, compare=False)
    news: tuple[str, ...] | None = None
    """The prompt's lines of news, if its venue lists them. With None, its text is searched."""
    venue: str | None = None
    """The import path of the user's venue, or "neutral". None is the game, in its own layout."""
    rules: GameRules | None = None
    """The venue's fees and limits, or None if the game's apply."""

    @property
    def least_stake(self) -> float:
        """The smallest stake to consider: the venue's minimum (a cent or more), or else 1."""
        return max(self.rules.min_stake, 0.01) if self.rules else 1

    @property
    def wealth(self) -> float | None:
        """The balance, which may be cents, plus the holdings' cost. None with no balance."""
        if self.balance is None:
            return None
        return max(self.balance, 0) + sum(holding.cost for holding in self.holdings or ())

    def quote(self, market: str, is_prediction: bool) -> Quote | None:
        """Return a market's quote, whatever the letter case, or None if it is not shown."""
        return self._by_market.get((market.upper(), is_prediction))

    def held(self, market: str, is_prediction: bool) -> list[Holding]:
        """Return the agent's positions in a market."""
        wanted = (market.upper(), is_prediction)
        return [
            holding
            for holding in self.holdings or ()
            if (holding.market.upper(), holding.side.is_prediction) == wanted
        ]

    def opposed_by(self, trade: Trade) -> Holding | None:
        """Return the held perpetual that this opening trade would reduce or flip, if any."""
        if trade.side.is_prediction or not trade.side.opens:
            return None
        held = self.held(trade.market, is_prediction=False)
        return next((holding for holding in held if holding.side != trade.side), None)

    @cached_property
    def _by_market(self) -> dict[tuple[str, bool], Quote]:
        return {(quote.market.upper(), quote.is_prediction): quote for quote in self.quotes[::-1]}


def read_board(prompt: str) -> Board:
    """Read the board from a prompt in any of the game's layouts. Other text gives an empty one.

    Only the game's own words are read, so a post that imitates them changes nothing.

    >>> [(it.market, it.title, it.price) for it in read_board('- [7] "Rain?" (YES: 41.0%)').quotes]
    [('7', 'Rain?', 0.41)]
    """
    sections = [section for section in split_sections(prompt) if section.kind is Kind.BOARD]
    text = "".join(section.text for section in sections)
    positions = next((section.text for section in sections if "positions" in section.name), None)
    held = _holdings(text if positions is None else positions)
    listed = [_listed_quotes(section.text) for section in sections]
    quotes: dict[tuple[str, bool], Quote] = {}
    for quote in chain(*listed, (quote for _, quote in held if quote)):
        quotes.setdefault((quote.market.upper(), quote.is_prediction), quote)
    says_holdings = held or positions is not None or "No open positions" in text
    unpriced = None
    lacks_markets = not (any(listed) or any("markets" in section.name for section in sections))
    lacks_positions = not says_holdings and _HAS_POSITIONS.search(text)
    if (lacks_markets or lacks_positions) and any(section.name == TICK for section in sections):
        unpriced = Unpriced.DROPPED
    elif not quotes or any(map(_is_unread, sections)):
        unpriced = Unpriced.UNREADABLE
    balance = _BALANCE.search(text)
    return Board(
        tuple(quotes.values()),
        tuple(holding for holding, _ in held) if says_holdings else None,
        _number(balance[1]) if balance else None,
        unpriced,
    )


def board_lines(text: str) -> set[int]:
    """Return the numbers, from 0, of the lines that show a quote, a position or a balance."""
    numbers, line_ends = set[int](), [end.start() for end in re.finditer("\n", text)]
    for pattern in (_PREDICTION, _PERP, _HELD_SHARES, _HELD_PERP, _BALANCE):
        for match in pattern.finditer(text):
            first = bisect_left(line_ends, match.start())
            numbers.update(range(first, first + match[0].count("\n") + 1))
    return numbers


def _is_unread(section: PromptSection) -> bool:
    """Tell whether a section lists markets, of which no quote could be read."""
    if _listed_quotes(section.text) or not MARKETS.search(section.name):
        return False
    listed = section.text.partition("\n")[2].strip()
    return bool(re.search(r"\d", listed)) and not listed.startswith("No ")


@lru_cache(maxsize=256)  # Agents see the same markets, and the same positions throughout a tick.
def _listed_quotes(text: str) -> list[Quote]:
    bets = [
        Quote(line["short"] or line["long"], _title(line["title"]), chance, True)
        for line in _PREDICTION.finditer(text)
        if (chance := _number(line["yes"]) / 100) <= 1
    ]
    return bets + [
        Quote(line["ticker"], line["title"], _number(line["price"]), False)
        for line in _PERP.finditer(text)
    ]


@lru_cache(maxsize=256)
def _holdings(text: str) -> list[tuple[Holding, Quote | None]]:
    """List each position, with the quote beside it: its market may no longer be listed."""
    held = []
    for line in _HELD_SHARES.finditer(text):
        side, quote = OPENING_SIDES[line["side"].lower()], None
        cost = _number(line["cost"]) if line["cost"] else None
        price = _number(line["price"]) / 100 if line["price"] else None
        if price is not None and price <= 1:  # It is the price of the side that is held.
            chance = price if side.is_yes else 1 - price
            quote = Quote(line["market"], _title(line["title"]), chance, True)
        held.append((Holding(line["market"], side, _number(line["shares"]), cost), quote))
    for line in _HELD_PERP.finditer(text):
        side, ticker = OPENING_SIDES[line["side"].lower()], line["market"]
        entry = _number(line["entry"]) if line["entry"] else None
        quote = Quote(ticker, ticker, _number(line["price"]), False) if line["price"] else None
        held.append((Holding(ticker, side, _number(line["size"]), entry), quote))
    return held


def _number(text: str) -> float:
    return round(float(text.replace(",", "")), _DECIMALS)


def _title(text: str) -> str:
    return text.strip().strip('"').removesuffix("...")


def names_in(question: str) -> list[str]:
    """Return the proper names in a market's question, judging by their capitals.

    >>> names_in("Will the CEO of Acme leave for Bolt by June?")
    ['Acme', 'Bolt']
    """
    return [word for word in _NAME.findall(question) if word not in _NOT_NAMES]
