"""Playing by forecasts: the model says how likely each result is, and the rules do the rest.

Stakes, fees, pools and growth are arithmetic, which a language model learns slowly. So it is asked
only a short question about each market. Its answer is calibrated, the rules pay each trade under
either result, and the forecast weighs the two. Training, the gate and the gateway all come here.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from babylon_rl.envs.env import listed_actions
from babylon_rl.errors import ModelError
from babylon_rl.game import markets
from babylon_rl.game.actions import Trade
from babylon_rl.game.board import Board, Holding, Quote
from babylon_rl.game.chat import Prompt
from babylon_rl.game.history import QUOTE_ROUNDING
from babylon_rl.game.markets import (
    Curve,
    Payout,
    PerpOutcome,
    Pool,
    Reserves,
    SideOutcome,
    deposit_of,
    moves_price_too_far,
    side_price,
    size_limit,
)
from babylon_rl.game.orders import must_act
from babylon_rl.game.venues import board_of, venue_of
from babylon_rl.game.views import mentions
from babylon_rl.rewards.reward import value
from babylon_rl.settings import GameRules

FORECASTER_FILE = "forecaster.json"
BASELINE = ""
"""The key, in place of a market's, of a blank question. Other logits are measured from its own."""
_NEWS_CHARS, _NO_NEWS = 240, "No news."

Logits = Mapping[str, float]
"""By market or `BASELINE`, the model's log-odds of the first of `answers` against the second."""


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Calibration(_Frozen):
    """A forecast's log-odds are a·logit(quote) + b·(model's logit) + c: by default, the quote's."""

    a: float = 1.0
    b: float = 0.0
    c: float = 0.0

    def log_odds(self, quoted: float, logit: float = 0.0) -> float:
        """Return the forecast's log-odds, given the quote's and the model's."""
        return self.a * quoted + self.b * logit + self.c


class Terms(_Frozen):
    """Estimates of what trades pay. Prompts do not show that, so they are fitted from the logs."""

    payout: Payout = Payout.SHARE
    liquidity: float | None = None
    """The size of each reserve of a typical market at even odds, or None if it is not known."""
    pool: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    """Weights on `pool_features`. Their sum is the log of a winning share's gain over its cost."""
    move: float = 0.0
    """How far a perpetual typically moves in an hour, up or down, as a share of its price."""
    curves: dict[str, Curve] = {}
    """By ticker, the curve on which positions open, where its price stays apart from the quote."""

    def profit(
        self, trade: Trade, held: Holding | None, quote: Quote, up: bool, rules: GameRules
    ) -> float:
        """Return a trade's profit if the result is `up` (YES, or a rise), or if it is not."""
        if not quote.is_prediction:
            later = quote.price * (1 + self.move if up else 1 - self.move)
            moved = PerpOutcome(quote.price, later, self.curves.get(quote.market.upper()))
            return markets.perp_profit(trade, held, moved, rules)
        price, reserves = side_price(quoted_chance(quote), trade.side), self.reserves(quote)
        pool = None
        if reserves:  # As the only winners, the shares get all of this pool.
            deposit = deposit_of(trade.stake or 0, rules)
            shares = held.size if held else reserves.buy(trade.side.is_yes, deposit)[0]
            pool = Pool(0.0, self._winnings(price, shares))
        outcome = SideOutcome(trade.side.is_yes == up, price, reserves, pool, self.payout)
        if held:
            return markets.sale_profit(trade, held, outcome, rules)
        return markets.bet_profit(trade, outcome, rules)

    def at(self, board: Board) -> "Terms":
        """Return these terms, less pools and curves if the board's venue fills at its quotes."""
        is_plain = board.rules and board.rules.payout == "share"
        return Terms(move=self.move) if is_plain and self.payout is not Payout.SHARE else self

    def reserves(self, quote: Quote) -> Reserves | None:
        """Return a typical market's reserves at this quote, or None if bets fill at the quote."""
        if self.payout is Payout.SHARE or not self.liquidity:
            return None
        return Reserves(self.liquidity, self.liquidity).at_chance(quoted_chance(quote))

    def _winnings(self, price: float, shares: float) -> float:
        pairs = zip(self.pool, pool_features(price, max(shares, 1)), strict=True)
        return shares * math.exp(sum(weight * feature for weight, feature in pairs))


class UnseenForecast(NamedTuple):
    """What the model said of a market before it was trained on it, and how that market ended."""

    cluster: str
    is_prediction: bool
    quoted: float
    """The quote's log-odds."""
    logit: float
    up: bool


class Forecaster(_Frozen):
    """All that turns a model's logits into trades. It is a file in the adapter's folder."""

    question: str = "{title} {news} That news is"
    answers: tuple[str, str] = (" good", " bad")
    bets: Calibration = Calibration()
    perps: Calibration = Calibration()
    terms: Terms = Terms()
    stakes: tuple[float, ...]
    """The stakes to choose among, as shares of the balance."""
    risk_aversion: float
    min_edge: float
    evidence: tuple[UnseenForecast, ...] = ()
    """The forecasts that `Calibration.b` was fitted on, oldest first. Later runs add to them."""

    def questions(self, prompt: Prompt) -> dict[str, str]:
        """Return the question for each market, and one under `BASELINE`, to ask the model.

        Markets whose calibration ignores the model are left out. If all are, it need not run.
        """
        if not (self.bets.b or self.perps.b):
            return {}
        quotes = board_of(prompt).quotes
        every = self.questions_about(quotes, prompt)
        wanted = [quote.market for quote in quotes if self.calibration(quote).b]
        return {market: every[market] for market in (*wanted, BASELINE)} if wanted else {}

    def questions_about(self, quotes: Sequence[Quote], prompt: Prompt) -> dict[str, str]:
        """Return each market's question, to follow the prompt, and last that of `BASELINE`.

        They repeat the lines that name the market. From a few hundred results a small model can
        learn what such a line means, but not how to find it in the prompt. A market's logit is
        measured from the baseline's, which cancels whatever moves every answer alike.
        """
        news = dict.fromkeys(quotes, "")
        for quote, line in mentions(prompt, quotes):
            news[quote] += f"{line.text.removesuffix('.')}. "
        parts = {it.market: (it.title, said[:_NEWS_CHARS].strip()) for it, said in news.items()}
        return {
            market: self.question.format(title=title, news=said or _NO_NEWS).strip()
            for market, (title, said) in (parts | {BASELINE: ("", "")}).items()
        }

    def calibration(self, quote: Quote) -> Calibration:
        """Return the calibration for this kind of market."""
        return self.bets if quote.is_prediction else self.perps

    def chance(self, quote: Quote, logits: Logits) -> float:
        """Return the forecast: the chance of YES, or that a perpetual is higher in an hour."""
        calibration = self.calibration(quote)
        logit = logit_of(quote, logits) if calibration.b else 0.0
        return (1 + math.tanh(calibration.log_odds(quoted_log_odds(quote), logit) / 2)) / 2

    def worth(
        self, trade: Trade, board: Board, logits: Logits, rules: GameRules, bankroll: float
    ) -> float:
        """Return a trade's expected value over waiting, as a share of the bankroll.

        It is valued on top of what the agent holds in that market, so that stakes do not pile up.
        A bet or a sale is charged `min_edge`, since what it pays is only an estimate.
        """
        quote = board.quote(trade.market, trade.side.is_prediction)
        if quote is None or not (quote.is_prediction or quote.price):
            return 0.0
        holdings = board.held(quote.market, quote.is_prediction)
        terms, rules = self.terms.at(board), board.rules or rules
        left = next((held for held in holdings if _exit(held).side is trade.side), None)
        amount = left.size * side_price(quote.price, left.side) if left else trade.stake or 0
        margin = self.min_edge * amount if quote.is_prediction else 0
        chance, total = self.chance(quote, logits), 0.0
        for up, weight in ((True, chance), (False, 1 - chance)):
            kept = -sum(terms.profit(_exit(it), it, quote, up, rules) for it in holdings)
            profit = terms.profit(trade, left, quote, up, rules) - margin
            before, after = (
                value(money / bankroll, self.risk_aversion) for money in (kept, kept + profit)
            )
            total += weight * (after - before)
        return total

    def save(self, adapter: Path) -> None:
        """Write it into an adapter's folder."""
        (adapter / FORECASTER_FILE).write_text(self.model_dump_json(), encoding="utf-8")


def load_forecaster(adapter: Path | None) -> Forecaster | None:
    """Return an adapter's forecaster, or None for an adapter that can only write its replies."""
    if adapter is None or not (path := adapter / FORECASTER_FILE).exists():
        return None
    try:
        return Forecaster.model_validate_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} is not a forecaster. Restore the file.") from error


def choose_reply(
    forecaster: Forecaster,
    prompt: Prompt,
    logits: Logits,
    rules: GameRules,
    board: Board | None = None,
) -> str | None:
    """Return the reply with the trade of the highest expected value, or a wait if none gains.

    `logits` answers `forecaster.questions`. A `board` stands in for the prompt's own. Where the
    prompt forbids waiting, it is the trade that loses least. It is None where there is nothing to
    choose by: the prompt does not show its markets or its balance, or a logit is not finite.
    """
    board = board or board_of(prompt)
    rules = board.rules or rules
    if board.unpriced or not board.wealth or not all(map(math.isfinite, logits.values())):
        return None
    stakes = listed_stakes(forecaster.stakes, board.balance or 0, board.least_stake)
    terms = forecaster.terms.at(board)
    worth = {
        trade: forecaster.worth(trade, board, logits, rules, board.wealth) if trade else 0.0
        for trade in listed_actions(board, rules, stakes)
        if (_is_accepted(trade, board, terms, rules) if trade else not must_act(prompt))
    }
    if not worth:
        return None
    best = max(worth, key=worth.__getitem__)
    return venue_of(board).write_reply(best, board, _thought(forecaster, best, board, logits))


def listed_stakes(shares: Sequence[float], balance: float, least: float = 1) -> list[float]:
    """Return these shares of a balance, each at the nearest of 1, 2, 5, 10, 20 and so on.

    Round stakes are easier for a model to learn to write.

    >>> listed_stakes([0.0003, 0.0487, 0.104, 0.26, 0.8], 1000)
    [1, 50, 100, 200, 1000]
    >>> listed_stakes([0.01, 0.1], 400, least=25)
    [25, 50]
    """
    stakes = set[float]()
    for amount in (max(share * balance, least) for share in shares):
        ladder = (step * 10 ** math.floor(math.log10(amount)) for step in (1, 2, 5, 10))
        stakes.add(max(min((abs(math.log(it / amount)), it) for it in ladder)[1], least))
    return sorted(stakes)


def logit_of(quote: Quote, logits: Logits) -> float:
    """Return the model's logit for a market, less its logit for the `BASELINE` question."""
    return logits[quote.market] - logits[BASELINE]


def quoted_chance(quote: Quote) -> float:
    """Return a quote's chance of YES, kept just inside 0 and 1. A perpetual's is 0.5."""
    least = QUOTE_ROUNDING / 2
    return min(max(quote.price, least), 1 - least) if quote.is_prediction else 0.5


def quoted_log_odds(quote: Quote) -> float:
    """Return the log-odds that a quote implies."""
    return _log_odds(quoted_chance(quote))


def pool_features(price: float, shares: float) -> tuple[float, ...]:
    """Return the predictors of winnings: 1, the price's log-odds, log shares, and their product."""
    quoted, size = _log_odds(price), math.log(shares)
    return 1.0, quoted, size, quoted * size


def _log_odds(chance: float) -> float:
    return math.log(chance / (1 - chance))


def _exit(held: Holding) -> Trade:
    return Trade(held.market, held.side.exit)


def _is_accepted(trade: Trade, board: Board, terms: Terms, rules: GameRules) -> bool:
    """Tell whether a trade has a quote, and keeps within a usual market's limits."""
    quote, stake = board.quote(trade.market, trade.side.is_prediction), trade.stake or 0
    if quote is None or not (quote.is_prediction or quote.price):
        return False
    if not trade.side.opens:
        return True
    if not quote.is_prediction:
        held = sum(holding.size for holding in board.held(trade.market, is_prediction=False))
        return held + stake <= size_limit(0, rules)
    if (reserves := terms.reserves(quote)) is None:
        return True
    _, after = reserves.buy(trade.side.is_yes, deposit_of(stake, rules))
    return not moves_price_too_far(reserves.chance, after.chance, rules)


def _thought(forecaster: Forecaster, trade: Trade | None, board: Board, logits: Logits) -> str:
    quote = trade and board.quote(trade.market, trade.side.is_prediction)
    has_read = any(forecaster.calibration(it).b for it in ([quote] if quote else board.quotes))
    basis = "From the text and the prices" if has_read else "From the prices alone"
    if not quote:
        return f"{basis}, no trade is worth its risk."
    chance = forecaster.chance(quote, logits)
    if quote.is_prediction:
        return f"{basis}, I put YES on {quote.name} at {chance:.0%}, against {quote.price:.0%}."
    curve = forecaster.terms.curves.get(quote.market.upper())
    fill = f" It opens near ${curve.price:.2f}." if curve else ""
    return f"{basis}, I put a rise of {quote.name} from ${quote.price:.2f} at {chance:.0%}.{fill}"
