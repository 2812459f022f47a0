"""Laying out the charts of the reports and the console. The macros of `parts.html` draw them.

Positions are percentages, so that a chart fits any width.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from babylon_rl.store.versions import ModelVersion

Points = Sequence[tuple[float, float]]
_MOST_POINTS = 300
_BINS = 24
_CURVES = {
    "validation_reward": "Reward on held-out markets",
    "expected_reward": "Reward on trained markets",
    "reward": "Reward of fresh replies",
    "loss": "Loss",
    "critic_loss": "Log loss of the forecasts",
    "logit_weight": "Weight of the model in the forecasts",
    "logprob_good": "Log-probability of the better replies",
    "logprob_bad": "Log-probability of the worse replies",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    "drift": "Drift from the start",
    "learning_rate": "Learning rate",
}


@dataclass(frozen=True)
class Scale:
    """Maps values to positions along an axis, from 0 at `low` to 100 at `high`."""

    low: float
    high: float

    @classmethod
    def over(cls, values: Sequence[float]) -> "Scale":
        """Return the scale that just holds these values."""
        low, high = min(values), max(values)
        return cls(low, high if high > low else low + 1)

    def __call__(self, value: float) -> float:
        """Return a value's position."""
        return round((value - self.low) / (self.high - self.low) * 100, 1)


def interval_scale(rows: Iterable[Mapping[str, Any]], mean: str = "mean") -> Scale:
    """Return the scale that holds zero, and each row's mean give or take its `margin`."""
    ends = [row[mean] + side * (row["margin"] or 0) for row in rows for side in (-1, 1)]
    return Scale.over([0, *ends])


def histogram(values: Sequence[float], scale: Scale) -> dict[float, int]:
    """Count values in equal bins along a scale that holds them, by each bin's lower edge."""
    width = (scale.high - scale.low) / _BINS
    counts = Counter(min(int((value - scale.low) / width), _BINS - 1) for value in values)
    return {scale.low + index * width: counts[index] for index in range(_BINS)}


@dataclass(frozen=True)
class Plot:
    """A line chart. Its y is measured from the top, as SVG and CSS do."""

    x: Scale
    lines: dict[str, str]
    """Each line's points, as SVG writes them."""
    guide: str
    """Likewise, those of a dashed line to measure them against."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    """Each tick's position and label."""


def plot(
    series: Mapping[str, Points],
    x_range: tuple[float, float] | None = None,
    x_labels: Mapping[float, str] | None = None,
    guide: Points = (),
) -> Plot | None:
    """Lay out a line for each series, or return None if there is no point to draw."""
    drawn = {name: _thinned(points) for name, points in series.items()}
    if not any(drawn.values()):
        return None
    across, up = zip(*guide, *(point for line in drawn.values() for point in line), strict=True)
    x = Scale.over(x_range or across)
    if x_labels is None:
        is_count = all(isinstance(value, int) for value in across)
        ticks = _round_ticks(x.low, x.high)
        x_labels = {tick: _label(tick) for tick in ticks if tick % 1 == 0 or not is_count}
    low, high = _padded(min(up), max(up))
    y = Scale(high, low)

    def written(points: Points) -> str:
        """Repeat the first point, so that a line of one point shows as a dot."""
        return " ".join(f"{x(left)},{y(top)}" for left, top in [*points[:1], *points])

    return Plot(
        x,
        {name: written(points) for name, points in drawn.items() if points},
        written(guide),
        [(x(tick), label) for tick, label in x_labels.items()],
        [(y(tick), _label(tick)) for tick in _round_ticks(low, high)],
    )


def training_curves(models: Sequence[ModelVersion]) -> dict[str, Plot]:
    """Chart each metric that training recorded, by title, with a line for each version."""
    plots = {
        title: plot({model.version: _curve(model, metric) for model in models})
        for metric, title in _CURVES.items()
    }
    return {title: chart for title, chart in plots.items() if chart}


def _curve(model: ModelVersion, metric: str) -> Points:
    steps = enumerate(model.metrics.get("curve", []), 1)
    return [(number, step[metric]) for number, step in steps if step.get(metric) is not None]


def _thinned(points: Points) -> list[tuple[float, float]]:
    finite = [point for point in points if math.isfinite(point[1])]
    return finite[: -1 : 1 + len(finite) // _MOST_POINTS] + finite[-1:]


def _padded(low: float, high: float) -> tuple[float, float]:
    """Leave some room around a range, and give one of a single value a height."""
    is_flat = math.isclose(low, high, rel_tol=1e-3, abs_tol=1e-12)
    margin = (abs(high) if abs(high) > 1e-9 else 1) / 10 if is_flat else (high - low) / 20
    return low - margin, high + margin


def _round_ticks(low: float, high: float) -> list[float]:
    """Return two to six round numbers, evenly spaced, within a range."""
    rough = (high - low) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(size * power for size in (1, 2, 2.5, 5, 10, 20) if size * power >= rough)
    return [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _label(tick: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(tick) < 1000 * size:
            return f"{tick / size:.4g}{suffix}"
    return f"{tick:.1e}".replace("e-0", "e-") if 0 < abs(tick) < 1e-4 else f"{tick:.4g}"
