"""Fitting a forecaster's few weights, and measuring it on held-out markets.

A forecast's log-odds are `a` times the quoted price's, plus `b` times the model's logit, plus `c`.
One market appears in many prompts, with one result, so every fit weighs each market once. A weight
leaves its default only if the Bayesian information criterion says so. Without that, the noise in a
fit would pass for an edge at nearly every prompt.

Axes: N rows, K weights.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from statistics import fmean, median, mode
from typing import Any

import numpy as np
import scipy  # Its parts are loaded on first use, which keeps commands quick.
from numpy.typing import NDArray
from pydantic import TypeAdapter

from babylon_rl.errors import ModelError
from babylon_rl.game.markets import Payout, PerpOutcome, SideOutcome
from babylon_rl.rewards.forecasts import (
    Calibration,
    Forecaster,
    Terms,
    UnseenForecast,
    pool_features,
    quoted_log_odds,
)
from babylon_rl.settings import TrainingSettings
from babylon_rl.training.action_lists import Result

Array = NDArray[np.float64]

_RECENT_MARKETS = 1000
"""The model has changed since older forecasts. With far fewer, luck can hide a small edge."""
_LARGEST_WEIGHT = 4
"""A few markets that all end as forecast would otherwise make the forecast certain."""
_BINS = 5
_RESULTS_FILE = "results.json"
_RESULTS = TypeAdapter(list[Result])
_MARKETS_KEPT, _RESULTS_KEPT = 2000, 4
"""The game resolves that many markets in about five days."""


def fit_to_prices(results: Sequence[Result], settings: TrainingSettings) -> Forecaster:
    """Fit a forecaster that uses quoted prices and no model, to markets' results, oldest first."""
    return Forecaster(
        bets=_fit_quotes([result for result in results if result.quote.is_prediction]),
        perps=_fit_quotes([result for result in results if not result.quote.is_prediction]),
        terms=_fit_terms(results, settings.stake_shares),
        stakes=tuple(settings.stake_shares),
        risk_aversion=settings.risk_aversion,
        min_edge=settings.min_edge,
    )


def save_results(results: Sequence[Result], adapter: Path) -> None:
    """Save a few results of each recent market in an adapter's folder, for later fits.

    An hour's markets are far too few to fit anything by.
    """
    by_market = defaultdict[tuple[str, str], list[Result]](list)
    for result in results:
        by_market[result.cluster, result.quote.market].append(result)
    newest = list(by_market.values())[-_MARKETS_KEPT:]
    kept = [row for rows in newest for row in rows[:: math.ceil(len(rows) / _RESULTS_KEPT)]]
    (adapter / _RESULTS_FILE).write_bytes(_RESULTS.dump_json(kept))


def load_results(adapter: Path | None) -> list[Result]:
    """Return the results that an adapter and its ancestors were fitted on, oldest first."""
    if adapter is None or not (path := adapter / _RESULTS_FILE).exists():
        return []
    try:
        return _RESULTS.validate_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} holds no results. Restore the file, or delete it.") from error


def with_evidence(forecaster: Forecaster, added: Sequence[UnseenForecast]) -> Forecaster:
    """Return the forecaster with `added` among its recent forecasts, and `b` refitted on those."""
    changes: dict[str, Any] = {"evidence": ()}
    for name, is_prediction in (("bets", True), ("perps", False)):
        rows = [it for it in (*forecaster.evidence, *added) if it.is_prediction == is_prediction]
        recent = set(list(dict.fromkeys(row.cluster for row in rows))[-_RECENT_MARKETS:])
        rows = [row for row in rows if row.cluster in recent]
        changes[name] = _fit_logits(getattr(forecaster, name), rows)
        changes["evidence"] += tuple(rows)
    return forecaster.model_copy(update=changes)


def measure(forecaster: Forecaster, rows: Sequence[UnseenForecast]) -> dict[str, Any]:
    """Return the log loss of these forecasts beside the quote's, and how well calibrated they are.

    `calibration` has, for each fifth of the range, the mean forecast and how often it came true.
    """
    weight_N, up_N = _weights(rows), np.array([row.up for row in rows], float)
    kinds = (forecaster.bets if row.is_prediction else forecaster.perps for row in rows)
    forecast_N = np.array(
        [kind.log_odds(row.quoted, row.logit) for kind, row in zip(kinds, rows, strict=True)]
    )
    quoted_N, chance_N = np.array([row.quoted for row in rows]), scipy.special.expit(forecast_N)
    bin_N = np.minimum(chance_N * _BINS, _BINS - 1).astype(int)
    markets = weight_N.sum()
    return {
        "markets": round(markets),
        "log_loss": _log_loss(forecast_N, up_N, weight_N) / markets,
        "quote_log_loss": _log_loss(quoted_N, up_N, weight_N) / markets,
        "calibration": [
            {
                "markets": float(within_N.sum()),
                "forecast": float(np.average(chance_N, weights=within_N)),
                "came_true": float(np.average(up_N, weights=within_N)),
            }
            for within_N in (weight_N * (bin_N == number) for number in np.unique(bin_N))
        ],
    }


def _fit_quotes(results: Sequence[Result]) -> Calibration:
    """Fit `a`, `c`, both or neither, whichever has the lowest information criterion."""
    if not results:
        return Calibration()
    weight_N, up_N = _weights(results), np.array([result.up for result in results], float)
    quoted_N = np.array([quoted_log_odds(result.quote) for result in results])

    def fitted(names: Sequence[str]) -> tuple[float, Calibration]:
        def loss(values: Sequence[float]) -> float:
            weights = {"a": 1.0, "c": 0.0} | dict(zip(names, values, strict=True))
            return _log_loss(weights["a"] * quoted_N + weights["c"], up_N, weight_N)

        bounds = [(0 if name == "a" else -_LARGEST_WEIGHT, _LARGEST_WEIGHT) for name in names]
        start = [0.0] * len(names)
        best = scipy.optimize.minimize(loss, start, bounds=bounds).x.tolist() if names else []
        criterion = loss(best) + len(names) * _penalty(weight_N)
        return criterion, Calibration(**dict(zip(names, best, strict=True)))

    fits = (fitted(names) for count in range(3) for names in combinations("ac", count))
    return min(fits, key=lambda fit: fit[0])[1]


def _fit_logits(calibration: Calibration, rows: Sequence[UnseenForecast]) -> Calibration:
    """Fit `b`, the model's weight. `a` and `c` stay, since the model is trained on top of them."""
    b = 0.0
    if rows:
        weight_N, up_N = _weights(rows), np.array([row.up for row in rows], float)
        base_N = np.array([calibration.log_odds(row.quoted) for row in rows])
        logit_N = np.array([row.logit for row in rows])

        def loss(weight: float) -> float:
            return _log_loss(base_N + weight * logit_N, up_N, weight_N)

        best = scipy.optimize.minimize_scalar(loss, bounds=(0, _LARGEST_WEIGHT))
        b = float(best.x) if best.fun + _penalty(weight_N) < loss(0) else 0.0
    return calibration.model_copy(update={"b": b})


def _fit_terms(results: Sequence[Result], stakes: Sequence[float]) -> Terms:
    """Fit how trades pay: the commonest payout rule, pools' payouts and perpetuals' moves."""
    perps = [(it.quote, it.outcome) for it in results if isinstance(it.outcome, PerpOutcome)]
    moves = [abs(moved.later_after(0) / moved.quote - 1) for _, moved in perps]
    latest = {quote.market.upper(): moved for quote, moved in perps}
    terms = Terms(
        move=min(fmean(moves or [0]), 0.5),
        curves={name: it.curve for name, it in latest.items() if it.curve and it.prices_return},
    )
    bets = [(it, it.outcome) for it in results if isinstance(it.outcome, SideOutcome)]
    payout = mode([outcome.payout for _, outcome in bets] or [Payout.SHARE])
    if payout is Payout.SHARE:
        return terms
    features, paid, products, winners = [], [], [], []
    for result, outcome in bets:
        if outcome.payout is payout and outcome.reserves and outcome.pool:
            products.append(outcome.reserves.yes * outcome.reserves.no)
            price = outcome.price if outcome.won else 1 - outcome.price
            for stake in stakes:
                shares = max(outcome.reserves.buy(result.up, stake * result.bankroll)[0], 1)
                features.append(pool_features(price, shares))
                paid.append(outcome.pool.plus(True, shares, 0).winnings(shares) / shares)
                winners.append(result)
    pool = _fit_mean(np.array(features), np.array(paid), _weights(winners))
    liquidity = math.sqrt(median(products))
    return terms.model_copy(update={"payout": payout, "liquidity": liquidity, "pool": pool})


def _fit_mean(feature_NK: Array, target_N: Array, weight_N: Array) -> tuple[float, ...]:
    """Fit the log of a mean by Poisson regression, whose fit is unbiased however skewed it is.

    A unit ridge keeps the weights finite where the markets are few, or no pool has paid.
    """

    def loss(weight_K: Array) -> float:
        log_N = feature_NK @ weight_K
        return float(weight_N @ (np.exp(log_N) - target_N * log_N) + weight_K @ weight_K / 2)

    return tuple(scipy.optimize.minimize(loss, np.zeros(feature_NK.shape[1])).x.tolist())


def _weights(rows: Sequence[Result] | Sequence[UnseenForecast]) -> Array:
    counts = Counter(row.cluster for row in rows)
    return np.array([1 / counts[row.cluster] for row in rows])


def _log_loss(log_odds_N: Array, up_N: Array, weight_N: Array) -> float:
    return float(weight_N @ (np.logaddexp(0, log_odds_N) - up_N * log_odds_N))


def _penalty(weight_N: Array) -> float:
    """Return the log loss that one more weight must save. With few markets it is Akaike's, 1."""
    return max(math.log(weight_N.sum()) / 2, 1)
