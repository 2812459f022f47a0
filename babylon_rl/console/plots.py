"""Laying out line charts. Positions are percentages, so that a chart fits any width."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from babylon_rl.evaluation.charts import Scale

Points = Sequence[tuple[float, float]]
_MOST_POINTS = 300


@dataclass(frozen=True)
class Plot:
    """A line chart. Its y is measured from the top, as SVG and CSS do."""

    x: Scale
    lines: dict[str, str]
    """Each line's points, as SVG writes them."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    """Each tick's position and label."""


def plot(
    series: Mapping[str, Points],
    x_range: tuple[float, float] | None = None,
    x_labels: Mapping[float, str] | None = None,
) -> Plot | None:
    """Lay out a line for each series, or return None if there is no point to draw."""
    drawn = {name: _thinned(points) for name, points in series.items()}
    every = [point for points in drawn.values() for point in points]
    if not every:
        return None
    x = Scale.over(x_range or [point[0] for point in every], 100)
    if x_labels is None:
        x_labels = {tick: f"{tick:g}" for tick in _round_ticks(x.low, x.high) if tick % 1 == 0}
    low, high = _padded(min(point[1] for point in every), max(point[1] for point in every))
    y = Scale(high, low, 100)
    # A line of one point is drawn from that point to itself, which shows as a dot.
    lines = {
        name: " ".join(f"{x(across)},{y(up)}" for across, up in [points[0], *points])
        for name, points in drawn.items()
        if points
    }
    return Plot(
        x,
        lines,
        [(x(tick), label) for tick, label in x_labels.items()],
        [(y(tick), _label(tick)) for tick in _round_ticks(low, high)],
    )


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
