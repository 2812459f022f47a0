"""Which LLM calls can be learnt from, and which trajectories are admitted."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from babylon_rl.game.replies import is_decision
from babylon_rl.ingestion.chat_rows import NO_SYSTEM_TURN
from babylon_rl.ingestion.refusals import Code, RecordError
from babylon_rl.ingestion.schema import LLMCall, Step, Trajectory
from babylon_rl.settings import IngestSettings, archetype_name

_FILLER_REPLY = re.compile(r"I will [^\n]{1,100}\.(\s*$|\s+(Reasoning|Parameters):)")
_PLACEHOLDER = re.compile(
    r"(?i)[\W_]*(placeholder[\w ]{0,40}|\w+ placeholder|todo|tbd|n/a|null|none|undefined|redacted"
    r"|object object|lorem ipsum[\w ,.]*"
    r"|no (system prompt|user prompt|prompt|response)[\w ]{0,20})?"
    r"[\W_]*|\{\{ ?\w+ ?\}\}"
)
_PLACEHOLDER_CHARS = 200
_NPC_ENGINE = {"market-decision-engine", "market-decision-model"}


@dataclass
class CallCheck:
    distinct: list[list[LLMCall]]
    usable: list[list[LLMCall]] = field(default_factory=list)
    """For each step that has any, its usable calls."""
    faults: set[Code] = field(default_factory=set)

    @property
    def count(self) -> int:
        return sum(map(len, self.usable))


def distinct_calls(trajectory: Trajectory) -> list[list[LLMCall]]:
    """Each step's answered calls, with one that was logged twice counted once."""
    seen: set[tuple[object, ...]] = set()

    def is_new(call: LLMCall, index: int, step: Step) -> bool:
        place = index if step.step_number is None else (step.step_number, step.timestamp)
        text = (call.system_prompt, call.user_prompt, call.response)
        marks = {(place, text), (call.call_id or place, text)}
        new = seen.isdisjoint(marks)
        seen.update(marks)
        return new

    return [
        [call for call in step.llm_calls if call.response.strip() and is_new(call, index, step)]
        for index, step in enumerate(trajectory.steps)
    ]


def check_calls(trajectory: Trajectory, min_chars: int) -> CallCheck:
    """A bad call costs that call and no more."""
    check = CallCheck(distinct_calls(trajectory))
    for calls in check.distinct:
        usable = []
        for call in calls:
            if fault := _fault(call, min_chars):
                check.faults.add(fault)
            else:
                usable.append(call)
        if usable:
            check.usable.append(usable)
    return check


def decision_calls(trajectory: Trajectory, min_chars: int) -> list[LLMCall]:
    """The usable calls that chose an action, whatever purpose the logger gave them."""
    return [
        call
        for calls in check_calls(trajectory, min_chars).usable
        for call in calls
        if (call.purpose or "action").lower() == "action" or is_decision(call.response)
    ]


def admit(trajectory: Trajectory, calls: CallCheck, settings: IngestSettings) -> None:
    """Raise `RecordError` unless the trajectory may be stored. Lasting faults are told first."""
    _check_kind(trajectory)
    _check_calls(calls, settings)
    _check_filters(trajectory, settings)


def is_unfinished(trajectory: Trajectory) -> bool:
    if trajectory.final_status:
        return trajectory.final_status.lower() == "active"
    return any(str(action.action_type).lower() == "pending" for action in trajectory.actions[-1:])


def _fault(call: LLMCall, min_chars: int) -> Code | None:
    system = call.system_prompt.strip()
    user = call.user_prompt.strip()
    reply = call.response.strip()
    made_up = user.startswith("Current state:") and user.endswith("What action should you take?")
    if made_up and _FILLER_REPLY.match(reply):
        return Code.FILLER
    for text in (system, user, reply):
        if 0 < len(text) < _PLACEHOLDER_CHARS and _PLACEHOLDER.fullmatch(text):
            return Code.FILLER
    prompts = [user] if NO_SYSTEM_TURN in (call.model_extra or {}) else [system, user]
    if min(map(len, prompts)) < min_chars or (len(reply) < min_chars and not is_decision(reply)):
        return Code.CALLS_TOO_SHORT
    return None


def _check_kind(trajectory: Trajectory) -> None:
    if is_unfinished(trajectory):
        raise RecordError(
            Code.UNFINISHED, "The episode is still running. It is taken once it ends."
        )
    if trajectory.is_benchmark_run:
        raise RecordError(Code.BENCHMARK_RUN, "It is a benchmark run, which is not training data.")
    if trajectory.is_training_data is False and not trajectory.is_evaluation:
        raise RecordError(Code.NOT_TRAINING_DATA, "isTrainingData is false. Set it to use this.")
    if not trajectory.steps:
        raise RecordError(Code.NO_STEPS, "It has no steps. Check that the recorder saves them.")
    models = {call.model for step in trajectory.steps for call in step.llm_calls}
    if trajectory.agent_id in _NPC_ENGINE or (models and models <= _NPC_ENGINE):
        raise RecordError(
            Code.NO_SIGNAL,
            "The NPC engine makes its prompts up afterwards and records no P&L, so it carries "
            "no signal. Record autonomous agents instead.",
        )


def _check_calls(calls: CallCheck, settings: IngestSettings) -> None:
    steps = len(calls.usable)
    if steps >= settings.min_llm_steps:
        return
    if steps:
        raise RecordError(
            Code.TOO_FEW_LLM_STEPS,
            f"{steps} of its steps have a usable LLM call, and ingest.min_llm_steps is "
            f"{settings.min_llm_steps}. Lower it to admit this.",
        )
    if Code.CALLS_TOO_SHORT in calls.faults:
        raise RecordError(
            Code.CALLS_TOO_SHORT,
            f"Every call has a prompt or reply shorter than ingest.min_call_chars, "
            f"{settings.min_call_chars}. Lower it to admit this.",
        )
    if calls.faults:
        raise RecordError(
            Code.FILLER, "Its text is filler that no model wrote. Log the agents' real LLM calls."
        )
    raise RecordError(
        Code.NO_LLM_CALLS,
        "No step has an answered LLM call. Turn on call logging. The game's version of November "
        "2025 never records one, so its logs cannot be trained on: use a later version.",
    )


def _check_filters(trajectory: Trajectory, settings: IngestSettings) -> None:
    score = trajectory.ai_judge_reward
    start = trajectory.start_time
    if settings.archetype and trajectory.archetype != archetype_name(settings.archetype):
        raise RecordError(
            Code.OTHER_ARCHETYPE,
            f"It is a {trajectory.archetype}, and ingest.archetype is {settings.archetype}.",
        )
    if (actions := len(trajectory.actions)) < settings.min_actions:
        raise RecordError(
            Code.TOO_FEW_ACTIONS,
            f"It has {actions} actions, and ingest.min_actions is {settings.min_actions}.",
        )
    if settings.scored_only and score is None:
        raise RecordError(Code.UNSCORED, "It has no judge score, and ingest.scored_only is on.")
    if (floor := settings.min_judge_score) is not None and (score is None or score < floor):
        raise RecordError(
            Code.LOW_JUDGE_SCORE,
            f"Its judge score is {'missing' if score is None else score}, "
            f"and ingest.min_judge_score is {floor:g}.",
        )
    if (
        (hours := settings.lookback_hours)
        and start
        and datetime.now(UTC) - start > timedelta(hours=hours)
    ):
        raise too_old(hours)


def too_old(hours: float) -> RecordError:
    return RecordError(Code.TOO_OLD, f"It began before ingest.lookback_hours, {hours:g} hours ago.")
