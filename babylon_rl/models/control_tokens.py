"""Keeps text that spells a control token, such as `<|im_end|>`, from acting as that token.

A post could otherwise end its turn and open a system turn. A server's tokenizer is out of reach,
so control tokens are known by their shape, and every back end gets the same text.
"""

import re

ZERO_WIDTH_SPACE = "\u200b"

_BAR = "[|\uff5c]"  # DeepSeek writes a full-width bar.
_NAME = r"[\w\u2581/:.-]{1,64}"
_IN_ANGLES = [
    rf"{_BAR}{_NAME}{_BAR}?",  # ChatML, Llama 3, Phi, gpt-oss and DeepSeek.
    rf"{_NAME}{_BAR}",  # Gemma 4.
    r"(?:start|end)_of_\w{1,32}",  # Earlier Gemmas.
    "/?s|bos|eos|pad|unk|sop",
]
_IN_SQUARES = r"/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|MODEL_SETTINGS|THINK|TOOL_[A-Z]+)|gMASK"
_FIRST_CHARACTER = re.compile(rf"<(?=(?:{'|'.join(_IN_ANGLES)})>)|\[(?=(?:{_IN_SQUARES})\])")


def escape_control_tokens(text: str) -> str:
    """Return the text with a zero-width space inside each control token that it spells."""
    return _FIRST_CHARACTER.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", text)
