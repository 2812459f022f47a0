"""The facts that are taken from a trajectory while it is parsed, for the stages that follow."""

from collections.abc import Sequence

from babylon_rl.game.replies import read_older
from babylon_rl.ingestion.identity import fingerprint
from babylon_rl.ingestion.schema import Action, Trajectory
from babylon_rl.ingestion.validation import call_fault, distinct_calls, is_example, measure_call
from babylon_rl.ingestion.values import storable
from babylon_rl.store.staging import TrajectoryFacts
from babylon_rl.store.trajectories import TrajectorySummary

_NPC_ENGINE = {"market-decision-engine", "market-decision-model"}
_MAX_MARKET_CHARS = 200


def gather_facts(trajectory: Trajectory, min_call_chars: int) -> TrajectoryFacts:
    """Summarise a trajectory, and measure each of its LLM calls."""
    calls_by_step = distinct_calls(trajectory)
    calls = [
        measure_call(step, call, min_call_chars)
        for step, step_calls in enumerate(calls_by_step)
        for call in step_calls
    ]
    actions = trajectory.actions
    answered = [call for of_step in calls_by_step for call in of_step]
    has_example = not answered or any(map(is_example, answered))
    is_for_training = has_example and trajectory.is_training_data is not False
    # The recorder's default scenario is the window's id, which says no more than the window does.
    scenario = None if trajectory.scenario_id == trajectory.window_id else trajectory.scenario_id
    summary = TrajectorySummary(
        key=fingerprint(trajectory, calls_by_step),
        trajectory_id=trajectory.trajectory_id,
        agent_id=trajectory.agent_id,
        archetype=trajectory.archetype or "",
        scenario_id=scenario,
        market=_first_market(actions),
        start_time=trajectory.start_time,
        hour=trajectory.hour,
        pnl=trajectory.pnl,
        judge_score=trajectory.ai_judge_reward,
        llm_calls=sum(call_fault(call, min_call_chars) is None for call in calls),
        actions=len(actions),
        is_evaluation=bool(trajectory.is_evaluation),
        simulated=trajectory.is_simulated,
        trainable=is_for_training and not (trajectory.is_evaluation or trajectory.is_benchmark_run),
    )
    return TrajectoryFacts(
        summary=summary,
        calls=calls,
        short_reply_chars=min_call_chars,
        steps=len(trajectory.steps),
        is_benchmark_run=trajectory.is_benchmark_run,
        is_excluded=not (is_for_training or trajectory.is_evaluation),
        is_from_npc_engine=_is_from_npc_engine(trajectory),
    )


def _first_market(actions: Sequence[Action]) -> str | None:
    for action in actions:
        intent = read_older(action.action_type or "", action.parameters)
        if intent and intent.order:
            return storable(intent.order.market[:_MAX_MARKET_CHARS])
    return None


def _is_from_npc_engine(trajectory: Trajectory) -> bool:
    models = {call.model for step in trajectory.steps for call in step.llm_calls}
    return trajectory.agent_id in _NPC_ENGINE or bool(models and models <= _NPC_ENGINE)
