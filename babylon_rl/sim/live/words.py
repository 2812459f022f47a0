"""The simulated world's names, questions, headlines and small talk."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from random import Random

from babylon_rl.errors import SourceError

# fmt: off
COMPANIES = (
    "Alpha", "Apple", "Arch", "Bay", "Bell", "Bird", "Blue", "Book", "Cloud", "Core", "Delta",
    "Earth", "Edge", "Fire", "Fish", "Forest", "Free", "Gold", "Green", "Hill", "Iron", "King",
    "Lake", "Light", "Mars", "Moon", "North", "Ocean", "River", "Rock", "Sky", "Snow", "Solar",
    "Star", "Stone", "Sun", "Tree", "West", "Wind", "Wood",
)
"""Those that prediction markets ask about. Each is one token to a small model."""
LISTED = {
    "AXLE": "Axle Motors", "BRNE": "Brine Foods", "CNDR": "Cinder Energy", "DUSK": "Dusk Media",
    "ELM": "Elm Health", "FJRD": "Fjord Shipping", "GLNT": "Glint Chips", "HRTH": "Hearth Bank",
}
"""The companies that have a perpetual, by ticker."""
QUESTIONS = {
    "Launch?": "Will {} launch its new product on the promised day?",
    "Profit?": "Will {} report a profit for the quarter just ended?",
    "Deal?": "Will {} close the takeover that it has been talking about?",
    "Growth?": "Will {} add more customers than it did last month?",
    "Record?": "Will {} break its own sales record before the bell?",
    "Patent?": "Will {} be granted the patent that its rivals are contesting?",
}
"""The short form, and the full one."""
GOOD_NEWS = (
    "wins a contract", "beats forecasts", "gains customers", "gets approval", "raises its outlook",
    "passes its tests", "finds new backers", "is ahead of plan",
)
BAD_NEWS = (
    "loses a contract", "misses forecasts", "faces a lawsuit", "is denied approval",
    "cuts its outlook", "fails its tests", "runs low on cash", "is behind plan",
)
IDLE_NEWS = (
    "holds a meeting", "changes its logo", "moves office", "gives an interview", "hosts a lunch",
    "updates its site", "paints its lobby", "prints a calendar",
)
SHORT_POSTS = ("gm", "nice", "big day", "wow", "who is in?", "so quiet")
_OPENINGS = (
    "Everyone on my feed is talking about {}", "I have been watching {} since the open",
    "Somebody big seems to be circling {}", "The chart of {} looks like a mountain range",
    "My whole group chat has an opinion on {}", "Three people have now asked me about {}",
)
_ENDINGS = (
    "and I still cannot tell what the fuss is about.", "but the volume tells a duller story.",
    "so I am keeping my powder dry for another hour.", "and nobody has read a single filing.",
    "which usually means that nothing will happen.", "and the replies are better than the news.",
)
# fmt: on
_COMPANY = "{0}"


@dataclass(frozen=True, repr=False)
class News:
    """Headlines by their tone, each with `{0}` where the company's name goes."""

    good: tuple[str, ...]
    bad: tuple[str, ...]
    idle: tuple[str, ...]
    left_out: int = 0
    """How many of a file's headlines were about several companies, or none."""

    @classmethod
    def made_up(cls, source: str = "") -> "News":
        """Return the simulator's own headlines, each beginning with `source`."""
        tones = (GOOD_NEWS, BAD_NEWS, IDLE_NEWS)
        good, bad, idle = (tuple(f"{source}{_COMPANY} {text}" for text in own) for own in tones)
        return cls(good, bad, idle)

    @classmethod
    def read(cls, path: Path, split: str | None = None) -> "News":
        """Read JSON Lines of `template` and `labels`, perhaps only those with this `split`."""
        by_labels, where = defaultdict[tuple[object, ...], list[str]](list), "it"
        try:
            for number, line in enumerate(path.read_bytes().splitlines(), 1):
                where = f"line {number}"
                if line.strip() and split in (None, (row := json.loads(line)).get("split")):
                    labels = tuple(row["labels"]) if _COMPANY in row["template"] else ()
                    if not set(labels) <= {1, -1, 0}:
                        raise ValueError(f"the labels {labels} are not 1, -1 or 0")
                    by_labels[labels].append(row["template"].encode(errors="replace").decode())
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            raise SourceError(
                f"Cannot use the headlines in {path}: {where} gave {error!r}. Each line must be "
                'like {"template": "{0} beats forecasts", "labels": [1]}.'
            ) from error
        good, bad, idle = (tuple(by_labels.pop((label,), ())) for label in (1, -1, 0))
        if not (good and bad and idle):
            raise SourceError(
                f"{path} lacks good, bad or idle headlines about one company. "
                "Add some, with the labels [1], [-1] and [0]."
            )
        return cls(good, bad, idle, sum(map(len, by_labels.values())))

    def headline(self, company: str, says_up: bool | None, rng: Random) -> str:
        """Draw a good or a bad headline about a company or, for None, an idle one."""
        templates = {True: self.good, False: self.bad, None: self.idle}[says_up]
        return rng.choice(templates).replace(_COMPANY, company)


def small_talk(rng: Random) -> str:
    """Write a sentence that says nothing about any outcome."""
    opening = rng.choice(_OPENINGS).format(rng.choice(list(LISTED.values())))
    return f"{opening}, {rng.choice(_ENDINGS)}"


def handle(rng: Random) -> str:
    """Draw a user's name."""
    return f"{rng.choice(('quiet', 'lucky', 'early', 'salty'))}_trader{rng.randrange(100)}"


def long_id(rng: Random) -> str:
    """Draw an id of 18 digits, as the game's are."""
    return str(rng.randrange(10**17, 10**18))
