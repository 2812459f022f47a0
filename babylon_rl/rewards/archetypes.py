"""What each archetype is rewarded for: archetypes.toml, under the user's own file."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, TypeAdapter, ValidationError

from babylon_rl.errors import SettingsError
from babylon_rl.rewards.parts import Habit
from babylon_rl.settings import DEFAULT_ARCHETYPE, Section, archetype_name


class Weights(Section):
    """How much each component of a decision's reward counts."""

    pnl: NonNegativeFloat
    format: NonNegativeFloat
    reasoning: NonNegativeFloat
    behaviour: NonNegativeFloat


class Archetype(Section):
    """What one kind of agent is rewarded for, and what the judge is told to look for."""

    weights: Weights
    habits: Annotated[dict[Habit, PositiveFloat], Field(min_length=1)]
    rubric: str


def load_archetype(name: str, user_file: Path | None) -> Archetype:
    """Return the archetype of this name, or the default if there is none."""
    table = load_archetypes(user_file)
    return table.get(name, table[DEFAULT_ARCHETYPE])


def load_archetypes(user_file: Path | None) -> dict[str, Archetype]:
    """Return the built-in archetypes with the user's file laid over them.

    What the user's file leaves out comes from the archetype of that name, else the default.
    """
    table = tomllib.loads(files(__package__).joinpath("archetypes.toml").read_text())
    try:
        overrides = tomllib.loads(user_file.read_text(encoding="utf-8-sig")) if user_file else {}
        for spelt, changes in overrides.items():
            name = archetype_name(spelt)
            base = table.get(name, table[DEFAULT_ARCHETYPE])
            table[name] = base | changes | {"weights": base["weights"] | changes.get("weights", {})}
        return TypeAdapter(dict[str, Archetype]).validate_python(table)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (OSError, ValueError, TypeError, AttributeError) as error:
        problem = str(error)
    raise SettingsError(
        f"Cannot use rewards.archetypes_file, {user_file}: {problem}. "
        "It needs a TOML table for each archetype, with weights, habits or rubric."
    )
