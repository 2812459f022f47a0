"""One message of a chat, in any library's spelling, as a role and its text."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from babylon_rl.ingestion.fields import folded, to_flag, unpacked
from babylon_rl.ingestion.values import fold

_ROLES = {"developer": "system", "function": "tool", "human": "user", "ai": "assistant"}
_CALL_PARTS = {"tooluse", "toolcall"}
_MEDIA_PARTS = {"image", "imageurl", "inputimage", "inputaudio", "file", "inputfile", "document"}


@dataclass(frozen=True)
class Turn:
    """One message of a chat."""

    role: str
    text: str
    calls_tools: bool = False
    is_example: bool = True
    """A reply with a `weight` of 0 is only context for the turns after it."""


def read_turn(message: Any) -> Turn:
    """Read a message, or the choice that holds one.

    A tool call is written as the game's replies are, so that one which names an action is a
    decision like any other.

    >>> read_turn({"role": "assistant", "function_call": {"name": "like", "arguments": "{}"}}).text
    '{"action": "like", "parameters": {}}'
    """
    fields = folded(message)
    if "role" not in fields and isinstance(fields.get("message"), dict):
        fields = {"role": "assistant"} | folded(fields["message"])
    role = fold(str(fields.get("role")))
    parts = _listed(fields.get("content") or fields.get("refusal"))
    calls = [
        *(part for part in parts if _kind(part) in _CALL_PARTS),
        *_listed(fields.get("toolcalls") or fields.get("functioncall")),
    ]
    text = "".join(_text_of(part) for part in parts if _kind(part) not in _CALL_PARTS)
    lines = filter(None, [text, *map(_as_action, calls)])
    is_example = not is_off(fields.get("weight"))
    return Turn(_ROLES.get(role, role), "\n".join(lines), bool(calls), is_example)


def is_off(value: Any) -> bool:
    """Tell whether a weight or a label is zero or false, in any usual spelling."""
    with suppress(ValueError):
        return value in (0, "0.0") or to_flag(value) is False
    return False


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _kind(part: Any) -> str:
    return fold(str(folded(part).get("type")).replace("-", ""))


def _text_of(part: Any) -> str:
    """Return a part's text. One that has none is kept as JSON, and media only by its kind."""
    if isinstance(part, str):
        return part
    if folded(part).get("text", "") is None:  # Arrow gives each part every key that any part has.
        part = {key: value for key, value in part.items() if value is not None}
    fields = folded(part)
    if "text" in fields or _kind(part).endswith("text"):
        return str(fields.get("text") or "")
    if "thinking" in fields:
        return f"<think>{fields['thinking']}</think>"
    if _kind(part) in _MEDIA_PARTS:
        return f"[{fields['type']}]"
    return json.dumps(part, ensure_ascii=False)


def _as_action(call: Any) -> str:
    fields = folded(call) | folded(folded(call).get("function"))
    arguments = fields.get("arguments") or fields.get("input") or fields.get("args") or {}
    with suppress(ValueError):  # Arguments that are not JSON stay as the model wrote them.
        arguments = unpacked(arguments)
    name = fields.get("name") or fields.get("toolname")
    return json.dumps({"action": name, "parameters": arguments}, ensure_ascii=False)
