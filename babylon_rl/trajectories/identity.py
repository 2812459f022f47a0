"""When two records are one trajectory, and what that trajectory is."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from hashlib import sha256

from babylon_rl.trajectories.schema import DEFAULT_ARCHETYPE, Trajectory
from babylon_rl.trajectories.validation import distinct_calls
from babylon_rl.trajectories.values import EPOCH

_LATEST_WINS = (
    "ai_judge_reward",
    "ai_judge_reasoning",
    "judged_at",
    "total_reward",
    "final_pnl",
    "is_training_data",
    "window_id",
    "scenario_id",
    "archetype",
    "updated_at",
)


def fingerprint(trajectory: Trajectory) -> str:
    """Agent, start and LLM calls. Ids are no guide: two workers can give out the same one."""
    start = trajectory.start_time
    when = (start - EPOCH) // timedelta(milliseconds=1) if start else trajectory.scenario_id
    digest = sha256(f"{trajectory.agent_id}\0{when}".encode())
    for calls in distinct_calls(trajectory):
        for call in calls:
            for text in (call.system_prompt, call.user_prompt, call.response):
                data = text.encode(errors="replace")
                if b"\r" in data:
                    data = data.replace(b"\r\n", b"\n")
                digest.update(b"\xff")  # No UTF-8 text holds this byte.
                digest.update(data)
    return digest.hexdigest()[:32]


def revision(trajectory: Trajectory) -> str:
    """Differs between two records of a trajectory when one of them has something to add."""
    parts = [getattr(trajectory, name) for name in _LATEST_WINS]
    parts += [bool(trajectory.is_evaluation), *(step.reward for step in trajectory.steps)]
    return sha256(ascii([str(part) for part in parts]).encode()).hexdigest()[:16]


def combine(copies: Sequence[Trajectory]) -> Trajectory:
    """The first record, with the latest of each score. Records with no date go by arrival."""
    if len(copies) == 1:
        return copies[0]
    merged = copies[0].model_copy(update={"steps": [step.model_copy() for step in copies[0].steps]})
    for copy in sorted(copies, key=_last_changed):
        for name in _LATEST_WINS:
            if getattr(copy, name) not in (None, "", DEFAULT_ARCHETYPE):
                setattr(merged, name, getattr(copy, name))
        if len(copy.steps) == len(merged.steps):
            for step, later in zip(merged.steps, copy.steps, strict=True):
                if later.reward is not None:
                    step.reward = later.reward
    if any(copy.is_evaluation for copy in copies):
        merged.is_evaluation = True
    return merged


def _last_changed(trajectory: Trajectory) -> datetime:
    return max(trajectory.judged_at or EPOCH, trajectory.updated_at or EPOCH)
