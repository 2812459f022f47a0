"""A world: every price, headline and outcome of one episode, drawn in advance from a seed.

Each tick one company makes news, about a new prediction market or about its perpetual. The price
catches up with the headline on the next tick. Beside the headline, the only edge is a regime's
drift, so trading a side at random loses the fees.
"""

import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum

from babylon_rl.game import board
from babylon_rl.settings import GameRules
from babylon_rl.sim.settlement import SIMULATOR_RULES

# fmt: off
COMPANIES = (
    "Acme", "Bolt", "Core", "Dawn", "Echo", "Flux", "Grid", "Helix", "Iris", "Jade", "Kite", "Luna",
)
GOALS = ("ship on time", "win the contract", "hit its target", "turn a profit", "close the deal")
HEADLINES = {
    +1: ("reports record orders", "beats all forecasts", "wins strong praise", "sees sales surge"),
    -1: ("reports heavy losses", "misses all forecasts", "faces a probe", "sees sales collapse"),
    0: ("holds its usual meeting", "moves to a new office"),
}
# fmt: on


@dataclass(frozen=True)
class Climate:
    """How perpetuals' prices move in a regime."""

    rising: float
    """The chance that a perpetual's next move is up."""
    jump: float
    """The size of the move that follows news, as a share of the price."""
    noise: float
    """The size of the move on other ticks."""
    persistence: float | None = None
    """The chance that such a move goes the way of the one before, where that plays a part."""


class Regime(Enum):
    """The kind of market that a world has."""

    CALM = Climate(rising=0.5, jump=0.08, noise=0.005)
    BULL = Climate(rising=0.6, jump=0.10, noise=0.01)
    BEAR = Climate(rising=0.4, jump=0.10, noise=0.01)
    VOLATILE = Climate(rising=0.5, jump=0.16, noise=0.02)
    CHOPPY = Climate(rising=0.5, jump=0.06, noise=0.03, persistence=0.1)
    TRENDING = Climate(rising=0.5, jump=0.10, noise=0.03, persistence=0.9)
    BREAKOUT = Climate(rising=0.5, jump=0.15, noise=0.001)
    PUMP = Climate(rising=0.75, jump=0.12, noise=0.04)


_USUAL = [Regime.CALM, Regime.BULL, Regime.BEAR, Regime.VOLATILE]


@dataclass(frozen=True)
class WorldRules:
    """The sizes and chances from which a world is drawn."""

    ticks: int = 3
    bankroll: float = 1000.0
    companies: int = 4
    perp_share: float = 0.3
    news_accuracy: float = 0.85
    """How often a headline with a tone points the right way."""
    idle_news_share: float = 0.1
    market_life: int = 2
    """Ticks from a prediction market's opening to its resolution."""
    depth: float | None = None
    """Opening a position of this size would double the price paid. By default nothing moves it."""
    posted_share: float = 0.0
    """How much of the news comes as somebody's post."""
    game: GameRules = SIMULATOR_RULES
    """The fees and limits."""

    def chance_up(self, prior: float, tone: int) -> float:
        """Return the chance of YES, or of a rise, given a headline's tone, by Bayes' rule."""
        if tone == 0:
            return prior
        likelihood = self.news_accuracy if tone > 0 else 1 - self.news_accuracy
        return prior * likelihood / (prior * likelihood + (1 - prior) * (1 - likelihood))


@dataclass(frozen=True)
class WorldQuote(board.Quote):
    """A quote in a simulated world."""

    rose: bool | None = None
    """Which way a perpetual last moved."""


@dataclass(frozen=True)
class News:
    """One tick's headline. Its tone is 1 if it is good, -1 if it is bad, and 0 if it is idle."""

    market: str
    headline: str
    tone: int


@dataclass(frozen=True)
class Tick:
    """All that can be known at one moment."""

    quotes: Mapping[str, WorldQuote]
    news: News
    resolved: Mapping[str, float]
    """Prediction markets that have just resolved, with 1 for YES and 0 for NO."""


@dataclass(frozen=True)
class World:
    """Every tick of one episode, and the price at which each market ends."""

    rules: WorldRules
    regime: Regime | None
    ticks: tuple[Tick, ...]
    final_prices: Mapping[str, float]


def make_world(seed: str, rules: WorldRules | None = None, regime: Regime | None = None) -> World:
    """Draw a world from a seed. With no regime, one of the usual four is drawn too."""
    rules, rng = rules or WorldRules(), random.Random(seed)
    regime = regime or rng.choice(_USUAL)
    companies = rng.sample(COMPANIES, rules.companies)
    quotes = {
        name.upper(): WorldQuote(
            name.upper(), name, float(rng.randint(20, 99)), is_prediction=False
        )
        for name in sorted(companies)
    }
    first_id = rng.randint(10, 90)
    outcomes: dict[str, float] = {}
    ticks = []
    for number in range(rules.ticks):
        ending = str(first_id + number - rules.market_life)
        resolved = {ending: outcomes[ending]} if quotes.pop(ending, None) else {}
        company = companies[number % len(companies)]
        if rng.random() < rules.perp_share:
            market, prior = company.upper(), regime.value.rising
        else:
            market = str(first_id + number)
            prior = rng.randint(35, 65) / 100
            quotes[market] = WorldQuote(market, f"Will {company} {rng.choice(GOALS)}?", prior, True)
        up = rng.random() < prior
        tone = _draw_tone(up, rules, rng)
        headline = f"{company} {rng.choice(HEADLINES[tone])}."
        if rules.posted_share and rng.random() < rules.posted_share:
            headline = f"@insider{rng.randint(1, 9)} posts: {headline}"
        news = News(market, headline, tone)
        ticks.append(Tick(quotes, news, resolved))
        if quotes[market].is_prediction:
            outcomes[market] = float(up)
        quotes = {
            key: _next_quote(quote, news, up, rules, regime.value, rng)
            for key, quote in quotes.items()
        }
    final_prices = {key: quote.price for key, quote in quotes.items()} | outcomes
    return World(rules, regime, tuple(ticks), final_prices)


def _draw_tone(up: bool, rules: WorldRules, rng: random.Random) -> int:
    if rng.random() < rules.idle_news_share:
        return 0
    truthful = rng.random() < rules.news_accuracy
    return 1 if up == truthful else -1


def _next_quote(
    quote: WorldQuote, news: News, up: bool, rules: WorldRules, climate: Climate, rng: random.Random
) -> WorldQuote:
    in_the_news = quote.market == news.market
    if quote.is_prediction:
        chance = rules.chance_up(quote.price, news.tone) if in_the_news else quote.price
        return replace(quote, price=chance)
    if not in_the_news:
        rising = climate.rising
        if climate.persistence is not None and quote.rose is not None:
            rising = climate.persistence if quote.rose else 1 - climate.persistence
        up = rng.random() < rising
    move = climate.jump if in_the_news else climate.noise
    return replace(quote, price=quote.price * (1 + (move if up else -move)), rose=up)
