"""Where the marks of the report's charts go. The template draws them, and escapes their labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 300, 110
_BINS = 24


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    length: float

    @classmethod
    def over(cls, values: Sequence[float], length: float) -> "Scale":
        low, high = min(values), max(values)
        return cls(low, high if high > low else low + 1, length)

    def __call__(self, value: float) -> float:
        return round((value - self.low) / (self.high - self.low) * self.length, 1)


@dataclass(frozen=True)
class Lines:
    x: Scale
    y: Scale
    points: list[str]


def lines(*series: Sequence[tuple[float, float]]) -> Lines | None:
    if not (every := [point for one in series for point in one]):
        return None
    x = Scale.over([p[0] for p in every], WIDTH)
    y = Scale.over([p[1] for p in every], HEIGHT)
    return Lines(x, y, [" ".join(f"{x(a)},{HEIGHT - y(b):g}" for a, b in one) for one in series])


@dataclass(frozen=True)
class Histogram:
    x: Scale
    bars: list[tuple[float, float, float]]
    """Each one's left edge, width and height."""


def histogram(values: Sequence[float], also_shown: Sequence[float], width: float) -> Histogram:
    x = Scale.over([*values, *also_shown], width)
    bar = width / _BINS
    counts = Counter(min(int(x(value) / bar), _BINS - 1) for value in values)
    tallest = max(counts.values(), default=1)
    return Histogram(x, [(at * bar, bar, HEIGHT * n / tallest) for at, n in counts.items()])
