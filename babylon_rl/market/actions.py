"""The one parser of what agents say, in every vocabulary that the game has used."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from pydantic_core import from_json


class Side(StrEnum):
    BUY_YES = "buy_yes"
    BUY_NO = "buy_no"
    SELL_YES = "sell_yes"
    SELL_NO = "sell_no"
    OPEN_LONG = "open_long"
    OPEN_SHORT = "open_short"
    CLOSE_POSITION = "close_position"

    @property
    def opens(self) -> bool:
        return self.startswith(("buy", "open"))

    @property
    def is_prediction(self) -> bool:
        return self.startswith(("buy", "sell"))


@dataclass(frozen=True)
class Trade:
    market: str
    side: Side
    stake: float | None = None
    """The money put in, which for a perpetual is the margin. None sells or closes everything."""
    leverage: float = 1.0


@dataclass(frozen=True)
class Decision:
    """What a reply asks for. Holding and social actions have no trade."""

    trade: Trade | None = None


HOLD = Decision()

# fmt: off
_WITHOUT_TRADE = {
    "", "hold", "wait", "finish", "post", "comment", "respond", "like", "repost", "follow", "dm",
    "group_message", "create_post", "create_comment",
}
_SIDES: dict[tuple[str, str], Side] = {
    **{(verb, side): side for verb in ("trade", "trading_decision") for side in Side},
    **{(side, ""): side for side in Side},
    **{
        (verb, word): side
        for word, side, verbs in [
            ("yes", Side.BUY_YES, ["trade", "trading_decision", "buy", "buy_prediction"]),
            ("no", Side.BUY_NO, ["trade", "trading_decision", "buy", "buy_prediction"]),
            ("yes", Side.SELL_YES, ["sell"]),
            ("no", Side.SELL_NO, ["sell"]),
            ("long", Side.OPEN_LONG, ["trade", "trading_decision", "open_perp"]),
            ("short", Side.OPEN_SHORT, ["trade", "trading_decision", "open_perp"]),
        ]
        for verb in verbs
    },
    ("close_perp", ""): Side.CLOSE_POSITION,
}
# fmt: on
_WRAPPING = re.compile(r"(?:<think>(.*?)</think>)?\s*(?:```(?:json)?)?(.*?)(?:```)?", re.DOTALL)


@dataclass(frozen=True)
class ReplyJson:
    """A reply's JSON object, which has an `action`, whether or not that can be carried out."""

    fields: dict[str, Any]
    thought: str
    bare: bool


def read_reply(text: str) -> ReplyJson | None:
    """One JSON object, perhaps fenced or after a `<think>` block."""
    if not (match := _WRAPPING.fullmatch(text := text.strip())):
        return None
    try:
        fields = from_json(match[2].encode())
    except ValueError:
        return None
    if not isinstance(fields, dict) or not isinstance(fields.get("action"), str):
        return None
    thought = _first(fields, "thought", "reasoning") or match[1] or ""
    return ReplyJson(fields, str(thought), bare=match[2] == text)


def could_be_read(beginning: str) -> bool:
    return beginning.lstrip()[:1] in ("", "{", "<", "`")


def parse_reply(text: str) -> Decision | None:
    """What a reply asks for, or None if it is unreadable.

    >>> parse_reply('{"action": "buy_yes", "marketId": 7, "amount": 5}').trade
    Trade(market='7', side=<Side.BUY_YES: 'buy_yes'>, stake=5.0, leverage=1.0)
    """
    if (reply := read_reply(text)) is None:
        return None
    nested = reply.fields.get("parameters") or reply.fields.get("trade")
    return parse_action(
        reply.fields["action"], nested if isinstance(nested, dict) else reply.fields
    )


def parse_action(action: str, parameters: Mapping[str, Any]) -> Decision | None:
    verb = action.strip().lower()
    if verb in _WITHOUT_TRADE:
        return HOLD
    word = str(_first(parameters, "side", "outcome", "direction", "action") or "").lower()
    side = _SIDES.get((verb, word)) or _SIDES.get((verb, ""))
    market = _first(parameters, "marketId", "market_id", "market", "ticker", "positionId")
    leverage = positive(parameters.get("leverage") or 1)
    if side is None or not isinstance(market, str | int) or leverage is None:
        return None
    stake = positive(parameters.get("amount"))
    if stake is None and (size := positive(parameters.get("size"))):
        stake = size / leverage
    if stake is None and (side.opens or _first(parameters, "amount", "size") not in (None, 0)):
        return None
    return Decision(Trade(str(market), side, stake, leverage))


def _first(parameters: Mapping[str, Any], *keys: str) -> Any:
    return next((parameters[key] for key in keys if parameters.get(key) not in (None, "")), None)


def positive(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 1e-9 < number < 1e30 and not isinstance(value, bool) else None
