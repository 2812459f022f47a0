"""What one agent is shown at one step. Each step draws its own headline."""

from dataclasses import dataclass
from datetime import datetime
from random import Random

from babylon_rl.game.actions import Side
from babylon_rl.game.board import Board, Holding, Quote
from babylon_rl.sim.live import words
from babylon_rl.sim.live.books import Account, Market
from babylon_rl.sim.live.exchange import Exchange

_FULL_POSTS = 20
_COMPACT_POST_SHARE = 0.3
"""The share of compact prompts that show a post."""


@dataclass(frozen=True)
class Post:
    """A post in an agent's feed."""

    id: str
    author_id: str
    text: str


@dataclass(frozen=True)
class Scene:
    """What one agent is shown at one step, and the true chances behind it."""

    time: datetime
    account: Account
    listed: list[Market]
    """The prediction markets on offer."""
    board: Board
    """Those, the perpetuals, and any other market in which it shows a position."""
    headlines: list[str]
    tip: tuple[Market, bool] | None
    """The market that a headline tells of, and whether it points to YES."""
    chances: dict[str, float]
    """The true chance of YES in each market on the board, given its quote and the headlines."""
    posts: list[Post]
    group_id: str
    chat_id: str
    comment_id: str


def draw_scene(exchange: Exchange, account: Account, time: datetime, rng: Random) -> Scene:
    """Draw the markets, headlines and posts that an agent is shown at this time."""
    options = exchange.options
    listed = _listed_markets(exchange, rng)
    subject, *others = rng.sample(listed, len(listed))
    tip, news = None, words.IDLE_NEWS
    if rng.random() >= options.idle_share:
        says_yes = subject.outcome == (rng.random() < options.headline_accuracy)
        tip, news = (subject, says_yes), words.GOOD_NEWS if says_yes else words.BAD_NEWS
    headlines = [f"{subject.company} {rng.choice(news)}"]
    if options.second_headline:
        headlines.append(f"{others[0].company} {rng.choice(words.IDLE_NEWS)}")
        rng.shuffle(headlines)

    board = _board(exchange, account, listed, time)
    chances = {
        quote.market: exchange.open[quote.market].chance
        for quote in board.quotes
        if quote.is_prediction
    }
    if tip:
        chances[subject.id] = _after_headline(subject.chance, tip[1], options.headline_accuracy)
    return Scene(
        time=time,
        account=account,
        listed=listed,
        board=board,
        headlines=headlines,
        tip=tip,
        chances=chances,
        posts=_full_feed(rng) if options.is_full else _compact_feed(rng),
        group_id=words.long_id(rng),
        chat_id=words.long_id(rng),
        comment_id=words.long_id(rng),
    )


def _listed_markets(exchange: Exchange, rng: Random) -> list[Market]:
    """List the newest, as the game does. A compact prompt has room for few, so it draws them."""
    options, count = exchange.options, exchange.options.markets_shown
    standing = [market for market in exchange.open.values() if market is not exchange.popular]
    listed = standing[::-1][:count] if options.is_full else rng.sample(standing, count)
    if exchange.popular and rng.random() < options.popular_share:
        listed[rng.randrange(count)] = exchange.popular
    return listed


def _board(exchange: Exchange, account: Account, listed: list[Market], time: datetime) -> Board:
    if not exchange.options.is_full:
        return Board(tuple(map(_quote, listed)), None, int(account.balance))
    holdings = []
    for market in exchange.open.values():
        for side in (Side.BUY_YES, Side.BUY_NO):
            held = market.positions.get((account.id, side.is_yes))
            if held and held.shares:
                holdings.append(Holding(market.id, side, held.shares, held.average_price))
    shown = dict.fromkeys([*listed, *(exchange.open[held.market] for held in holdings)])
    perps = [
        Quote(perp.ticker, perp.name, perp.price_at(time), False)
        for perp in exchange.perps.values()
    ]
    holdings += [held for held, _ in account.perps.values()]
    return Board((*map(_quote, shown), *perps), tuple(holdings), round(account.balance, 2))


def _quote(market: Market) -> Quote:
    return Quote(market.id, market.question, round(market.reserves.chance, 2), True)


def _after_headline(chance: float, says_yes: bool, accuracy: float) -> float:
    """Return the chance of YES once a headline is seen, by Bayes' rule."""
    if_yes = accuracy if says_yes else 1 - accuracy
    return chance * if_yes / (chance * if_yes + (1 - chance) * (1 - if_yes))


def _full_feed(rng: Random) -> list[Post]:
    return [
        Post(words.long_id(rng), words.long_id(rng), words.small_talk(rng))
        for _ in range(_FULL_POSTS)
    ]


def _compact_feed(rng: Random) -> list[Post]:
    if rng.random() >= _COMPACT_POST_SHARE:
        return []
    return [Post(str(rng.randrange(1, 10)), "", rng.choice(words.SHORT_POSTS))]
