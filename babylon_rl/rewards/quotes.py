"""The price that a prompt quoted. `rewards.quote_parser` names a function to use instead."""

import re


def parse_quote(prompt: str, market: str, side: str) -> float | None:
    """What one share of this side cost, from 0 to 1, or the perpetual's price.

    >>> parse_quote('- [7] "Rain?"\\n    YES: 41% | NO: 59%', "7", "buy_no")
    0.59
    """
    name = re.escape(market)
    if side.endswith(("yes", "no")):
        listed = rf"^[ \t]*- (?:\[{name}\]|Market #\d+ \(id: {name}\):).*\n[ \t]*"
        found = re.search(listed + r"YES: (\d+(?:\.\d+)?)% \| NO: (\d+(?:\.\d+)?)%", prompt, re.M)
        return float(found[1 if side.endswith("yes") else 2]) / 100 if found else None
    found = re.search(rf"^[ \t]*- {name}: .* @ \$(\d[\d,]*(?:\.\d+)?)", prompt, re.M | re.I)
    return float(found[1].replace(",", "")) if found else None
