"""What the reports and the console share: their templates, and how they write numbers and times.

`templates/page.html` is the frame of every page, and `templates/parts.html` holds their pieces.
"""

import shlex
from datetime import UTC, datetime
from functools import cache
from typing import Any
from urllib.parse import urlencode

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from babylon_rl.evaluation.charts import interval_scale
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
    "good": "promoted passed edge live deploy settled",
    "bad": "rejected failed rolled_back tainted lost rollback withdraw unreadable",
    "open": "inconclusive unknown collecting open retrying held waiting force override unsettled",
    "busy": "running canary widen shadow trained measured",
}
_TONE_OF = {name: tone for tone, names in _TONES.items() for name in names.split()}


def render_page(package: str, template: str, **values: Any) -> bytes:
    """Render one of a package's templates. Every value is escaped, so an agent's text is text."""
    page = _environment(package).get_template(f"{template}.html")
    # A log may hold half of a surrogate pair, which UTF-8 cannot.
    return page.render(values, now=datetime.now(UTC)).encode(errors="replace")


def link(path: str, **query: object) -> str:
    """Return the address of a page, with those of the parameters that have a value."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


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


@cache
def _environment(package: str) -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(__package__)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {"link": link, "interval_scale": interval_scale}
    environment.filters |= {
        **{write.__name__: write for write in (number, signed, share, when, duration, ago, figure)},
        "change": lambda value: _NOTHING if value is None else f"{signed(100 * value, 1)}%",
        "short": lambda name: name if len(name) <= 12 else f"\N{HORIZONTAL ELLIPSIS}{name[-6:]}",
        "shell": lambda path: shlex.quote(str(path)),
        "words": lambda name: str(name).replace("_", " "),
        "causes": describe,
        "cause": lambda name: describe({name: 1}).removeprefix("1 ").replace(name, figure(name), 1),
        "server": lambda name: _SERVERS.get(name, name),
        "is_version": lambda name: name not in _SERVERS,
        "tone": lambda name: _TONE_OF.get(name, "quiet"),
    }
    return environment
