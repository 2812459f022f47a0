"""How the pages write numbers, times and the names of states."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from babylon_rl.game.causes import describe
from babylon_rl.store.call_links import SEVERAL
from babylon_rl.store.window_stats import NOT_SERVED

_NOTHING = "\N{EN DASH}"
_SERVERS = {
    "base": "Base model",
    "upstream": "Upstream",
    "fallback": "Fallback",
    SEVERAL: "Several versions",
    NOT_SERVED: "Not via the gateway",
}
_TONES = {
    "good": "promoted passed live deploy settled",
    "bad": "rejected failed rolled_back tainted lost rollback withdraw unreadable",
    "open": "inconclusive collecting open retrying held waiting force unsettled",
    "busy": "running canary widen shadow trained measured",
}
_TONE_OF = {name: tone for tone, names in _TONES.items() for name in names.split()}


def number(value: float | None, decimals: int = 0, sign: str = "") -> str:
    """Write a number with thousands apart, or a dash if it is unknown."""
    if value is None:
        return _NOTHING
    if not abs(value) < 1e12:
        return f"{value:{sign}.3g}"
    rounded = round(value, decimals) or 0
    return f"{rounded:{sign if rounded else ''},.{decimals}f}".replace("-", "\N{MINUS SIGN}")


def signed(value: float | None, decimals: int = 2) -> str:
    """Write a gain or a loss, with its sign."""
    return number(value, decimals, "+")


def share(value: float | None) -> str:
    """Write a share as a percentage. Only none reads as 0%, and only all as 100%."""
    if value is None:
        return _NOTHING
    if 0.995 <= value < 1:
        return ">99%"
    return "<1%" if 0 < value < 0.005 else f"{value:.0%}"


def when(time: datetime | None) -> str:
    """Write a time, such as `15 Jan 10:06`."""
    return f"{time.day} {time:%b %H:%M}" if time else _NOTHING


def duration(seconds: float | None) -> str:
    """Write a length of time in the largest unit of which it has about two."""
    if seconds is None:
        return _NOTHING
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"


def ago(time: datetime) -> str:
    """Say how long ago a time was."""
    seconds = (datetime.now(UTC) - time).total_seconds()
    if abs(seconds) < 90:
        return "just now"
    return f"{duration(seconds)} ago" if seconds > 0 else f"{duration(-seconds)} from now"


def figure(value: object) -> str:
    """Write a value of any of the types that a version's figures have."""
    if isinstance(value, datetime):
        return when(value)
    if isinstance(value, str):
        return value.replace("_", " ")
    assert value is None or isinstance(value, int | float)
    return number(value, 2 if isinstance(value, float) else 0)


FILTERS: dict[str, Callable[..., Any]] = {
    **{write.__name__: write for write in (number, signed, share, when, duration, ago, figure)},
    "short": lambda name: name if len(name) <= 12 else f"\N{HORIZONTAL ELLIPSIS}{name[-6:]}",
    "words": lambda name: str(name).replace("_", " "),
    "cause": lambda name: describe({name: 1}).removeprefix("1 ").replace(name, figure(name), 1),
    "server": lambda name: _SERVERS.get(name, name),
    "is_version": lambda name: name not in _SERVERS,
    "tone": lambda name: _TONE_OF.get(name, "quiet"),
}
