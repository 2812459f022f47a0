"""Settings, in layers: defaults, profile, config file, environment, flags."""

import logging
import os
import re
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from babylon_rl.errors import SettingsError

logger = logging.getLogger(__name__)

Share = Annotated[float, Field(ge=0, le=1)]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
DEFAULT_ARCHETYPE = "default"
ENV_PREFIX = "BABYLON_RL_"
CONFIG_NAME = "babylon-rl.toml"
DEMO_MARKER = "DEMO"
SECRETS = ("store_url", "database_url", "judge_api_key")


def _absolute_if_local(model: str) -> str:
    """A run may start in another folder than the one where the model was named."""
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model


def _public_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write it as https://HOST/v1")
    if "@" in parts.netloc or parts.query:
        raise ValueError("it is stored, so give any key as BABYLON_RL_JUDGE_API_KEY instead")
    return url


def archetype_name(spelt: str) -> str:
    """`Social_Butterfly` is `social-butterfly`."""
    return re.sub(r"[\s_]+", "-", spelt.strip().lower())


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class IngestSettings(Section):
    min_call_chars: NonNegativeInt = 20
    min_llm_steps: PositiveInt = 1
    min_actions: NonNegativeInt = 0
    min_judge_score: float | None = None
    scored_only: bool = False
    archetype: str | None = None
    lookback_hours: Annotated[float, Field(gt=0, le=1_000_000)] | None = None


class WindowSettings(Section):
    hours: Annotated[int, Field(ge=1, le=8760)] = 1
    grace_minutes: Annotated[float, Field(ge=0, le=1_000_000)] = 5


class RewardSettings(Section):
    max_group_size: Annotated[int, Field(ge=3)] = 16
    horizon_hours: Annotated[float, Field(ge=0, le=100_000)] = 72
    pnl_scale: PositiveFloat = 10
    default_bankroll: PositiveFloat = 1000
    archetypes_file: AbsolutePath | None = None
    quote_parser: str = "babylon_rl.rewards.quotes:parse_quote"
    function: str | None = None
    function_weight: NonNegativeFloat = 1


class JudgeSettings(Section):
    url: Annotated[str, AfterValidator(_public_url)] | None = None
    model: str | None = None
    use_recorded: bool = False
    weight: NonNegativeFloat = 0.5
    context_tokens: Annotated[int, Field(ge=1000)] = 16_000
    reply_tokens: PositiveInt = 1500
    tokens_per_run: NonNegativeInt = 2_000_000
    concurrency: PositiveInt = 4
    attempts: PositiveInt = 3
    backoff_seconds: NonNegativeFloat = 1
    timeout_seconds: PositiveFloat = 120
    seed: int = 0

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.url and not self.model:
            raise ValueError("judge.url needs a judge.model too")
        return self


class ReadinessSettings(Section):
    min_groups: PositiveInt = 10
    min_scored: NonNegativeInt = 100
    continue_from: NonNegativeInt = 1000
    max_trajectories: PositiveInt = 2000
    force: bool = False


class TrainingSettings(Section):
    base_model: Annotated[str, Field(min_length=1), AfterValidator(_absolute_if_local)] = (
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    archetype: Annotated[str, Field(min_length=1), AfterValidator(archetype_name)] = (
        DEFAULT_ARCHETYPE
    )
    lora_rank: PositiveInt = 16
    lora_alpha: PositiveInt = 32
    learning_rate: PositiveFloat = 3e-4
    min_learning_rate: NonNegativeFloat = 5e-5
    warmup_steps: NonNegativeInt = 3
    max_grad_norm: PositiveFloat = 1.0
    even_stakes: bool = True
    gradient_history: NonNegativeInt = 12
    trajectories_per_step: PositiveInt = 6
    max_passes: PositiveInt = 3
    repeat_budget_tokens: NonNegativeInt = 60_000
    max_sample_tokens: Annotated[int, Field(ge=16)] = 4096
    row_tokens: PositiveInt = 4096
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0


class BenchmarkSettings(Section):
    episodes: Annotated[int, Field(ge=2)] = 50
    prompts: Literal["compact", "full"] | None = None
    max_reply_tokens: PositiveInt | None = None
    batch_size: PositiveInt = 50


class GateSettings(Section):
    daily_error_rate: Annotated[float, Field(gt=0, lt=1)] = 0.05
    tests_per_day: PositiveInt = 24
    max_unreadable: Share = 0.05
    max_drawdown: Share = 0.25


class Settings(BaseSettings):
    """Everything that a run can be told. Build it with `load_settings`."""

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, env_nested_delimiter="__", env_ignore_empty=True, frozen=True
    )

    home: AbsolutePath = Path(".babylon-rl")
    profile: str = "cpu"
    store_url: SecretStr | None = None
    database_url: SecretStr | None = None
    judge_api_key: SecretStr | None = None
    ingest: IngestSettings = IngestSettings()
    windows: WindowSettings = WindowSettings()
    rewards: RewardSettings = RewardSettings()
    judge: JudgeSettings = JudgeSettings()
    readiness: ReadinessSettings = ReadinessSettings()
    training: TrainingSettings = TrainingSettings()
    benchmark: BenchmarkSettings = BenchmarkSettings()
    gate: GateSettings = GateSettings()

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        # load_settings puts the environment between the config file and the flags.
        return (sources["init_settings"],)

    def public(self) -> dict[str, Any]:
        """The settings without their secrets, fit to store and to show."""
        return self.model_dump(mode="json", exclude=set(SECRETS))

    def dotted(self) -> dict[str, Any]:
        """The public settings under the names that `--set` takes."""
        flat: dict[str, Any] = {}
        for name, value in self.public().items():
            is_section = isinstance(value, dict)
            flat |= (
                {f"{name}.{key}": one for key, one in value.items()}
                if is_section
                else {name: value}
            )
        return flat


def load_settings(
    overrides: Mapping[str, Any] | None = None, config: Path | None = None, *, ambient: bool = True
) -> Settings:
    """Resolve the settings. `overrides` has dotted keys, and wins over every other layer.

    With `ambient` off, the config file and the environment are left out.

    >>> load_settings({"training.lora_rank": 8}).training.lora_rank
    8
    """
    surroundings = [_config_file(config), _environment()] if ambient else []
    chosen = _merge(*surroundings, *map(_nest, (overrides or {}).items()))
    profiles = tomllib.loads(files("babylon_rl").joinpath("profiles.toml").read_text())
    name = str(chosen.get("profile", "cpu"))
    if name not in profiles:
        raise SettingsError(f"There is no profile {name!r}. Choose from: {', '.join(profiles)}.")
    try:
        settings = Settings(**_merge(profiles[name], chosen))
    except ValidationError as error:
        raise SettingsError(" ".join(map(_explain, error.errors()))) from None
    # Whatever the environment says, a command in the demo's home must not reach production.
    if os.path.exists(settings.home / DEMO_MARKER):
        return settings.model_copy(update=dict.fromkeys(SECRETS))
    return settings


def _config_file(path: Path | None) -> dict[str, Any]:
    if path is None:
        return _config_file(Path(CONFIG_NAME)) if os.path.exists(CONFIG_NAME) else {}
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"Cannot read the config file {path}: {error}. It must be a TOML file in UTF-8."
        ) from None


def _environment() -> dict[str, Any]:
    for variable in os.environ:
        key = variable.removeprefix(ENV_PREFIX).lower().partition("__")[0]
        if variable.startswith(ENV_PREFIX) and key not in Settings.model_fields:
            logger.warning("%s is not a setting.%s", variable, _suggestion(key))
    game_names = {"database_url": "DATABASE_URL", "training.base_model": "BASE_MODEL"}
    game = [_nest((key, os.environ[name])) for key, name in game_names.items() if os.getenv(name)]
    try:
        return _merge(*game, EnvSettingsSource(Settings)())
    except ValueError as error:
        raise SettingsError(
            f"Cannot read the environment: {error}. Write {ENV_PREFIX}SECTION__KEY=value."
        ) from None


def _nest(setting: tuple[str, Any]) -> dict[str, Any]:
    key, value = setting
    section, _, rest = key.partition(".")
    return {section: _nest((rest, value)) if rest else value}


def _merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            below = merged.get(key)
            both_tables = isinstance(below, Mapping) and isinstance(value, Mapping)
            merged[key] = _merge(merged[key], value) if both_tables else value
    return merged


def _explain(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"There is no setting {key}.{_suggestion(key)}"
    problem = error["msg"].removeprefix("Value error, ")
    return f"The setting {key} is wrong: {problem[0].lower()}{problem[1:]}."


def _suggestion(key: str) -> str:
    close = get_close_matches(key, [*Settings().dotted(), *SECRETS], n=1, cutoff=0.5)
    return f" Did you mean {close[0]}?" if close else " `babylon-rl settings` lists them."
