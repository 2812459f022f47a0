"""Why a record is set aside."""

from enum import StrEnum

from babylon_rl.errors import BabylonError


class Code(StrEnum):
    """The cause for which a record is set aside."""

    UNREADABLE_FILE = "unreadable_file"
    INVALID_JSON = "invalid_json"
    INVALID_CSV = "invalid_csv"
    TOO_LARGE = "too_large"
    TOO_DEEP = "too_deep"
    READER_FAULT = "reader_fault"
    NOT_A_TRAJECTORY = "not_a_trajectory"
    MISSING_FIELD = "missing_field"
    INVALID_FIELD = "invalid_field"
    AMBIGUOUS = "ambiguous"
    UNFINISHED = "unfinished"
    BENCHMARK_RUN = "benchmark_run"
    NOT_TRAINING_DATA = "not_training_data"
    NO_STEPS = "no_steps"
    NO_LLM_CALLS = "no_llm_calls"
    FILLER = "filler"
    NO_SIGNAL = "no_signal"
    CALLS_TOO_SHORT = "calls_too_short"
    TOO_FEW_LLM_STEPS = "too_few_llm_steps"
    TOO_FEW_ACTIONS = "too_few_actions"
    UNSCORED = "unscored"
    LOW_JUDGE_SCORE = "low_judge_score"
    OTHER_ARCHETYPE = "other_archetype"
    TOO_OLD = "too_old"
    SIMULATED_AMONG_REAL = "simulated_among_real"
    REAL_AMONG_SIMULATED = "real_among_simulated"
    FORGOTTEN = "forgotten"
    """It is only counted, and nothing of it is stored."""


_CHECKS: dict[str, str] = {
    Code.CALLS_TOO_SHORT: "ingest.min_call_chars",
    Code.TOO_FEW_LLM_STEPS: "ingest.min_llm_steps",
    Code.SIMULATED_AMONG_REAL: "ingest.mix_simulated",
    Code.REAL_AMONG_SIMULATED: "ingest.mix_simulated",
}
FILTERS: dict[str, str] = {
    Code.TOO_FEW_ACTIONS: "ingest.min_actions",
    Code.UNSCORED: "ingest.scored_only",
    Code.LOW_JUDGE_SCORE: "ingest.min_judge_score",
    Code.OTHER_ARCHETYPE: "ingest.archetype",
    Code.TOO_OLD: "ingest.lookback_hours",
}
SETTING_BEHIND = _CHECKS | FILTERS
"""For each code that a setting causes, the name of that setting."""


class RecordError(BabylonError, ValueError):
    """One record cannot be used. It is set aside, and the records around it are still read."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(code, reason)
        self.code = code
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


def unforeseen(error: Exception) -> RecordError:
    """Return the refusal of a record on which a reader failed in a way that it does not handle."""
    if isinstance(error, MemoryError):
        return RecordError(Code.TOO_LARGE, "There was not enough memory to read it. Split it.")
    return RecordError(
        Code.READER_FAULT,
        f"babylon-rl failed to read it ({type(error).__name__}: {error}). Please report this, "
        "with the record from `babylon-rl export --rejected`.",
    )
