"""JSON, names, numbers and times, as programs and spreadsheets spell them."""

import math
import re
import reprlib
import warnings
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Any

from pydantic_core import from_json

from babylon_rl.ingestion.refusals import Code, RecordError

MAX_DEPTH = 200
"""The parser's own limit. Real records nest about ten deep."""
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_MISSING = {"", "null", "none", "nan", "na", "n/a", "#n/a", "\\n", "-", "undefined"}
_ESCAPE = re.compile(rb"(?is)\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2})|.)")
_DECIMAL_POINT = re.compile(r"[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?")
_DECIMAL_COMMA = re.compile(r"(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+(e[-+]?\d+)?")
_SCIENTIFIC = re.compile(r"\d[.,](\d+)[Ee]\+(\d{1,2})")
_LARGEST = 1e30
_ZONE_HOURS = {"EST": -5, "EDT": -4, "PST": -8, "PDT": -7, "CET": 1, "CEST": 2, "JST": 9}


def parse_json(data: bytes) -> Any:
    """Half an emoji, which JavaScript leaves when it cuts a string, becomes U+FFFD."""
    try:
        return from_json(data, cache_strings="keys")
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep() from None
        if "surrogate" in str(error) or "hex escape" in str(error):
            mended = _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data)
            if mended != data:
                return parse_json(mended)
        raise invalid_json(str(error)) from None


def invalid_json(detail: str) -> RecordError:
    return RecordError(
        Code.INVALID_JSON,
        f"Not valid JSON ({detail}). Mend it; a file still being written is read when it changes.",
    )


def too_deep() -> RecordError:
    return RecordError(Code.TOO_DEEP, f"It nests deeper than {MAX_DEPTH} levels. Flatten it.")


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """One spelling for `finalPnL`, `final_pnl` and `Final PnL`."""
    return "".join(filter(str.isalnum, name.casefold()))


def storable(text: str) -> str:
    """PostgreSQL takes no NUL, and UTF-8 no half of a surrogate pair."""
    if text.isascii() and "\0" not in text:
        return text
    return text.encode(errors="backslashreplace").decode().replace("\0", "\ufffd")


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) < 64 and value.strip().lower() in _MISSING
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def to_number(value: Any) -> float | None:
    """Zero is a number. NaN and infinity are missing."""
    if type(value) is not float:
        if is_missing(value):
            return None
        try:
            value = float(_plain_number(value) if isinstance(value, str) else value)
        except RecordError:
            raise
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"{reprlib.repr(value)} is not a number") from None
    if -_LARGEST < value < _LARGEST:
        return float(value)
    if math.isfinite(value):
        raise ValueError(f"{value:g} is out of range")
    return None


def refuse_if_rounded(text: str) -> None:
    """Spreadsheets turn long ids and times into 1.74194E+12, and the lost digits do not return."""
    if (match := _SCIENTIFIC.fullmatch(text)) and len(match[1]) < int(match[2]):
        raise RecordError(
            Code.AMBIGUOUS, f"a spreadsheet has rounded it to {text}. Export the column as text"
        )


def _plain_number(spelt: str) -> str:
    text = re.sub(r"[\s'\u2019$€£]|usd|eur", "", spelt.lower()).replace("\u2212", "-")
    negative = text.startswith(("-", "(")) or text.endswith("-")
    digits = re.sub(r"^\((.*)\)$|^[-+](.*)$|^(.*)-$", r"\1\2\3", text)
    point = _DECIMAL_POINT.fullmatch(digits)
    comma = _DECIMAL_COMMA.fullmatch(digits)
    if point and comma:
        raise RecordError(
            Code.AMBIGUOUS,
            f"the comma in {spelt!r} may mark decimals or thousands. Write a plain number",
        )
    if point:
        digits = digits.replace(",", "")
    elif comma:
        digits = digits.replace(".", "").replace(",", ".")
    return "-" + digits if negative else digits


def to_time(value: Any) -> datetime | None:
    """A time with no zone is UTC. A number counts seconds, or thousandths, millionths or less."""
    if type(value) is int and 10**12 < value < 10**13:  # What every step has.
        return EPOCH + timedelta(0, 0, 0, value)
    if is_missing(value):
        return None
    try:
        time = value if isinstance(value, datetime) else _parse_time(value)
        if time is None:
            return None
        time = time.replace(tzinfo=UTC) if time.tzinfo is None else time.astimezone(UTC)
        if 1970 <= time.year < 3000:
            return time
    except RecordError:
        raise
    except (TypeError, ValueError, ArithmeticError, Warning):
        pass
    raise ValueError(f"{reprlib.repr(value)} is not a time. Write it as 2025-01-15T10:05:00Z")


def _parse_time(value: Any) -> datetime | None:
    if not isinstance(value, str):
        return _from_epoch(value)
    text = value.strip()
    if len(text) == 8 or not text.replace(".", "", 1).isdigit():  # Some epochs pass for ISO dates.
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    refuse_if_rounded(text)
    try:
        number = to_number(text)
    except ValueError:
        return _from_words(text)
    return _from_epoch(number or 0)


def _from_epoch(number: float) -> datetime | None:
    if number == 0:
        return None
    if not 1e8 < number < 1e20:
        raise ValueError
    while number > 1e14:
        number /= 1000
    return EPOCH + timedelta(milliseconds=round(number if number > 1e11 else number * 1000))


def _from_words(text: str) -> datetime:
    from dateutil import parser  # Slow to import, and seldom needed.

    # dateutil reads JavaScript's "GMT+0530 (India Standard Time)" with the opposite sign.
    text = re.sub(r"(?i)(?:GMT|UTC)(?=[-+]\d)| \(.*\)$", "", text[:100])
    zones = {name: hours * 3600 for name, hours in _ZONE_HOURS.items()}
    read = partial(parser.parse, text, default=EPOCH, tzinfos=zones)
    with warnings.catch_warnings(action="error"):  # An unknown zone must not pass for UTC.
        time = read()
        if time != read(default=EPOCH.replace(2004, 3, 3)):  # A year, month or day is not given.
            raise ValueError
        others = [] if re.match(r"\d{4}", text) else [read(dayfirst=True), read(yearfirst=True)]
    for other in others:
        if other != time:
            raise RecordError(
                Code.AMBIGUOUS,
                f"{text!r} may be {time:%d %B %Y} or {other:%d %B %Y}. Write it as YYYY-MM-DD",
            )
    return time
