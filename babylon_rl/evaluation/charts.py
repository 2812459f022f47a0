"""Where the marks of the report's charts go. The template draws them, and escapes their labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 300, 110
_BINS = 24


@dataclass(frozen=True)
class Scale:
    """Maps values to positions along an axis."""

    low: float
    high: float
    length: float

    @classmethod
    def over(cls, values: Sequence[float], length: float) -> "Scale":
        """Return the scale that just holds these values."""
        low, high = min(values), max(values)
        return cls(low, high if high > low else low + 1, length)

    def __call__(self, value: float) -> float:
        """Return a value's position."""
        return round((value - self.low) / (self.high - self.low) * self.length, 1)


@dataclass(frozen=True)
class Lines:
    """A line chart: its scales, and each line's points as SVG writes them."""

    x: Scale
    y: Scale
    points: list[str]


def lines(*series: Sequence[tuple[float, float]]) -> Lines | None:
    """Lay out one line for each series, or return None if there are no points."""
    points = [point for line in series for point in line]
    if not points:
        return None
    x = Scale.over([point[0] for point in points], WIDTH)
    y = Scale.over([point[1] for point in points], HEIGHT)
    drawn = [" ".join(f"{x(a)},{HEIGHT - y(b):g}" for a, b in line) for line in series]
    return Lines(x, y, drawn)


@dataclass(frozen=True)
class Histogram:
    """A histogram: its scale, and each bar's left edge, width and height."""

    x: Scale
    bars: list[tuple[float, float, float]]


def histogram(values: Sequence[float], also_shown: Sequence[float], width: float) -> Histogram:
    """Lay out a histogram of the values, on a scale that has room for `also_shown` too."""
    x = Scale.over([*values, *also_shown], width)
    bar = width / _BINS
    counts = Counter(min(int(x(value) / bar), _BINS - 1) for value in values)
    tallest = max(counts.values(), default=1)
    bars = [(index * bar, bar, HEIGHT * count / tallest) for index, count in counts.items()]
    return Histogram(x, bars)
