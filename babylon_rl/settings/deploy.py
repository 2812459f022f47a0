"""The settings of the stages that store a model and put it to use."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from babylon_rl.settings.fields import (
    Section,
    Share,
    StorageUrl,
    comma_separated,
)


class DeploySettings(Section):
    """These say how a version that passed is [deployed](deploys.md#deploys)."""

    strategy: Literal["auto", "immediate", "gradual", "test", "shadow"] = "auto"
    """A new version goes to every agent (`immediate`), to a growing share of them (`gradual`), or
    only to those named (`test`). With `shadow` it is [a shadow](serving.md#shadows) while it
    collects evidence, and goes to every agent once it has passed. With `auto` the loop deploys
    gradually if agents call the gateway, and any other deploy is immediate."""
    percent: Annotated[int, Field(ge=1, le=100)] = 10
    """The percentage of agents that a gradual deploy starts with."""
    agents: str | None = None
    """The agents that get a new version first, with commas between them."""

    @property
    def audience(self) -> tuple[int | None, list[str]]:
        """Return the percentage and the agents that get a version first. With neither, all do."""
        named = comma_separated(self.agents) if self.strategy in ("gradual", "test") else []
        return self.percent if self.strategy == "gradual" else None, named

    @model_validator(mode="after")
    def _names_its_agents(self) -> Self:
        if self.strategy == "test" and not comma_separated(self.agents):
            raise ValueError("the strategy `test` needs --agents")
        return self


class CanarySettings(Section):
    """These say how canaries and live versions are [watched](deploys.md#the-watch)."""

    error_rate: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The greatest chance that a version whose trades do no harm is ever rolled back for them."""
    stage_hours: NonNegativeFloat = 6
    """A canary runs this long before it is widened."""
    min_calls: PositiveInt = 200
    """A canary must be asked this many calls before it is widened."""
    min_settled: NonNegativeInt = 30
    """A canary needs this many settled trades before it is widened."""
    max_extra_failures: Share = 0.2
    """A version is rolled back if more than this share of its replies are unreadable. A canary
    beside a live version is rolled back if its share of failed calls is higher by more than
    this."""


class StorageSettings(Section):
    """This says where archives and adapters are [stored](deploys.md#storage)."""

    url: StorageUrl | None = None
    """A folder, or a bucket as `s3://BUCKET/PREFIX`. By default it is a folder in the home."""


class GameSettings(Section):
    """These say what is written to [the game's tables](deploys.md#the-games-tables)."""

    write: bool = False
    """Mirror the registry into the game's database."""
    model_id_prefix: str = "babylon-rl"
    """The start of each model's id there."""
