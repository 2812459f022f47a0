"""Parameters that the flows share. Prefect stores them, so its server is told to refuse secrets."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from babylon_rl.settings import Settings

_NO_PASSWORD: dict[str, Any] = {"not": {"type": "string", "pattern": r"\w:/+[^/]*@|password="}}
_PUBLIC_SETTINGS: dict[str, Any] = {
    "propertyNames": {"enum": [*Settings().dotted()]},
    "patternProperties": {"": _NO_PASSWORD},
}

Source = Annotated[str, Field(json_schema_extra=_NO_PASSWORD)]
# The rules stand outside the choice between a mapping and None, or a refusal would name no key.
Overrides = Annotated[dict[str, Any] | None, Field(json_schema_extra=_PUBLIC_SETTINGS)]


class Options(BaseModel):
    """The settings that are most often changed for one run. An empty one changes nothing."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    archetype: str | None = Field(
        None, serialization_alias="training.archetype", description="Whose adapter is trained."
    )
    learning_rate: float | None = Field(
        None, gt=0, serialization_alias="training.learning_rate", description="Its peak."
    )
    max_steps: int | None = Field(
        None, gt=0, serialization_alias="training.max_steps", description="The most steps to take."
    )
    minutes: float | None = Field(
        None, gt=0, serialization_alias="training.minutes", description="The longest to train for."
    )
    force: bool = Field(
        False,
        serialization_alias="readiness.force",
        description="Train on however little there is.",
    )
    evidence: Literal["replay", "scenarios", "snapshots"] | None = Field(
        None, serialization_alias="benchmark.evidence", description="What the gate judges by."
    )
    judge_only: bool = Field(
        False, serialization_alias="gate.judge_only", description="Judge it, but do not deploy it."
    )

    def over(self, overrides: Overrides) -> dict[str, Any]:
        """Return the overrides with these options added, under their settings' names."""
        return (overrides or {}) | self.model_dump(by_alias=True, exclude_defaults=True)


NO_OPTIONS = Options()
