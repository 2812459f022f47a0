"""What is stored with a version about its training and its latest trial.

Commands print these as they are, so they are typed dictionaries. A version of an earlier release
lacks the newer keys, and keys that are not listed here are kept.
"""

from typing import Any

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict


@with_config(ConfigDict(extra="allow"))
class TrainingMetrics(TypedDict, total=False):
    """How a version's training went."""

    objective: str
    mode: str
    base_revision: str | None
    steps: int
    planned_steps: int
    cut_short: bool
    seconds: float
    tokens: int
    computed_tokens: int
    prompt_tokens: float | None
    """The median length of the prompts that it trained on."""
    prompt_view: str | None
    samples: dict[str, int]
    """How many samples were kept, shortened and dropped."""
    sample_causes: dict[str, int]
    skipped: dict[str, int]
    """The decisions that gave no sample, by cause."""
    trained: dict[str, int]
    """How many trajectories and samples it reached."""
    calibration: dict[str, dict[str, float]]
    """The weights `a`, `b` and `c` of its forecasts, for `bets` and for `perps`."""
    held_out_forecasts: dict[str, Any] | None
    """Their `log_loss` on held-out `markets`, the `quote_log_loss`, and their `calibration`."""
    curve: list[dict[str, Any]]
    """The metrics of each step."""
    wandb_run_id: str | None


@with_config(ConfigDict(extra="allow"))
class TrialSummary(TypedDict, total=False):
    """The main results of a version's latest trial."""

    evaluation: int
    """The id under which the whole `EvalResult` is stored."""
    evidence: str
    evidence_reason: str
    venues: list[str]
    """The names of those that its prompts came from. The game's is empty."""
    unit: str
    incumbent_version: str | None
    summary: dict[str, dict[str, Any]]
    """The fields of each player's `PlayerSummary`."""
    gain: dict[str, Any]
    """The fields of the `Interval` of its gain over the incumbent."""
    forecasts: dict[str, Any] | None
    warnings: list[str]
    judge_only: bool
    has_backlog: bool
    """Whether it left logs for the next run."""
    promise: float
    """The logarithm of the evidence that it will pass. The most promising trial keeps its place."""
    lacking: int
    """How many more clusters the gate needs before it can rule."""
