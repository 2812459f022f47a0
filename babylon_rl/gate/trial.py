"""A candidate's trial: it and the incumbent face the same evidence until the gate can rule."""

import asyncio
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from babylon_rl.errors import ModelError, RegistryError
from babylon_rl.gate.eval_run import RewardFunction
from babylon_rl.gate.evidence import gather_evidence, logs_to_replay
from babylon_rl.gate.players import ForecastPlayer, Model, open_model_pool, remembering
from babylon_rl.gate.results import build_result
from babylon_rl.gate.runner import EVIDENCE_KINDS, EvalSet, unreadable_layout
from babylon_rl.gate.verdict import Trial, decide, promise
from babylon_rl.processes import in_thread
from babylon_rl.rewards.reward import load_archetype, reward
from babylon_rl.settings import DEFAULT_ARCHETYPE, Settings
from babylon_rl.store.artifacts import fetch_adapter
from babylon_rl.store.database import Store
from babylon_rl.store.registry.deployments import live_version, start_shadow
from babylon_rl.store.registry.evaluations import (
    EvalResult,
    StoredReply,
    TrialState,
    abandon_evaluation,
    evaluation_result,
    forget_replies,
    load_replies,
    open_evaluation,
    save_replies,
    save_result,
)
from babylon_rl.store.registry.lifecycle import record_trial, record_trial_failure, record_verdict
from babylon_rl.store.registry.runs import NOT_READY, PLAYERS, RunResult
from babylon_rl.store.registry.states import WAITING, VersionState
from babylon_rl.store.registry.versions import (
    ModelVersion,
    Verdict,
    get_version,
    lineage_of,
    list_versions,
)
from babylon_rl.training.launch.tracker import TrackedVerdict, track_verdict, tracking_mode
from babylon_rl.training.readiness import choose_evidence

_KEPT_WITH_THE_VERSION = {"evidence", "unit", "summary", "gain", "warnings", "forecasts"}
_REPLIES_KEPT_FOR = timedelta(days=30)
"""How long stored replies are kept. An open trial's stay, as on daily logs it lasts longer."""
_WORTH_ANOTHER_RUN = 0.1
"""An open trial goes on once its logs have grown by this share."""
_REVISION = 1
"""Raise this number when gains are paid or clustered differently, to restart open trials."""


async def benchmark(
    store: Store, settings: Settings, version: str, *, afresh: bool = False
) -> Mapping[str, Any]:
    """Play a version against the live model, and return the summary that is kept with it.

    A replay trial that is still open goes on where it stopped. Unless `afresh`, a result that an
    interrupted run stored but never judged is used as it is.
    """
    candidate = await get_version(store, version)
    live = await live_version(store, candidate.archetype)
    if live == version:
        raise RegistryError(f"{version} is live already. `babylon-rl benchmark` measures it.")
    stored = candidate.benchmark
    earlier = await _earlier_trial(store, candidate, live)
    is_half_done = not afresh and candidate.state is VersionState.MEASURED
    if stored and earlier and is_half_done:
        return stored

    tried = await _versions_tried(store, candidate, live)
    choice = await choose_evidence(store, settings, tried)
    accumulates = EVIDENCE_KINDS[choice.kind].accumulates
    if accumulates and stored and earlier and _is_open(candidate, earlier):
        evaluation_id, state = stored["evaluation"], earlier
    else:
        names = [version, live or "base"]
        opened = await open_evaluation(store, "gate", names, settings.gate, candidate.archetype)
        evaluation_id = opened.id
        state = TrialState(
            alpha=opened.level,
            revision=_REVISION,
            risk_aversion=settings.training.risk_aversion,
            scope=candidate.scope,
        )
    try:
        for model in tried:
            await in_thread(fetch_adapter, model, settings)
        if accumulates:
            state.logs = await logs_to_replay(store, tried)
        answered = await load_replies(store, Model.of(candidate).reply_key(settings.benchmark))
        seed, counted = f"{version}/{evaluation_id}", set(state.counted)
        evidence = await gather_evidence(store, settings, tried, seed, answered, counted)
        result, got_further = await _play(store, settings, tried, evidence, state)
    except BaseException as error:
        await abandon_evaluation(store, evaluation_id)
        if isinstance(error, ModelError | RegistryError):  # Or it would hold up every later run.
            await record_trial_failure(store, version, error)
        raise
    await save_result(store, evaluation_id, result)
    summary = result.model_dump(mode="json", include=_KEPT_WITH_THE_VERSION) | {
        "evaluation": evaluation_id,
        "evidence_reason": choice.reason,
        "venues": list(evidence.venues),
        "incumbent_version": live,
        "judge_only": settings.gate.judge_only,
        "has_backlog": got_further and evidence.complete_until is not None,
        "promise": promise(state),
        "lacking": max(0, settings.gate.min_clusters - state.clusters),
    }
    await record_trial(store, version, summary)
    return summary


async def gate(store: Store, settings: Settings, version: str) -> tuple[Verdict, str]:
    """Judge a version by its stored trial, and record the verdict with its reason."""
    stored = (await get_version(store, version)).benchmark
    assert stored
    result = await evaluation_result(store, stored["evaluation"])
    assert result.trial
    ruling = result.ruling = decide(result.trial, settings.gate)
    reason = ruling.reason
    layout = unreadable_layout(result.skipped, result.summary["candidate"].decisions)
    if layout and ruling.verdict is not Verdict.PROMOTED:
        reason = f"{layout} {reason}"
    await save_result(store, stored["evaluation"], result, ruling.verdict.value)
    await record_verdict(
        store,
        version,
        ruling.verdict,
        reason,
        judge_only=stored["judge_only"] or settings.gate.judge_only,
        awaits_evidence=ruling.awaits_evidence,
    )
    is_collecting = (await get_version(store, version)).state is VersionState.COLLECTING
    if is_collecting and settings.deploy.strategy == "shadow":
        await start_shadow(store, version)
    await send_verdict(store, settings, version)
    return ruling.verdict, reason


async def version_with_new_evidence(store: Store, settings: Settings) -> str | None:
    """Return a version that is collecting evidence, if another run would add enough to it.

    That is so when enough new logs or results have come, while a backlog of decisions is being
    worked through, and when its trial must start again. Hours that were pruned take nothing away.
    """
    training = settings.training
    live = await live_version(store, training.archetype)
    for model in await list_versions(
        store,
        archetype=training.archetype,
        base_model=training.base_model,
        states={VersionState.COLLECTING},
    ):
        stored = model.benchmark
        if not (stored and model.has_adapter):
            continue
        state = await _earlier_trial(store, model, live)
        if state is None or stored.get("has_backlog"):
            return model.version
        logs = await logs_to_replay(store, await _versions_tried(store, model, live))
        new = sum(max(amount - state.logs.get(hour, 0), 0) for hour, amount in logs.items())
        if new > _WORTH_ANOTHER_RUN * sum(state.logs.values()):
            return model.version
    return None


async def _earlier_trial(
    store: Store, candidate: ModelVersion, live: str | None
) -> TrialState | None:
    """Return the candidate's last trial, or None if the incumbent or the method has changed."""
    stored = candidate.benchmark
    if not stored or stored["incumbent_version"] != live:
        return None
    state = (await evaluation_result(store, stored["evaluation"])).trial
    return state if state and state.revision == _REVISION else None


def _is_open(candidate: ModelVersion, state: TrialState) -> bool:
    """Tell whether a replay trial is undecided, and so can go on at its significance level."""
    is_undecided = candidate.verdict in (None, Verdict.INCONCLUSIVE)
    return is_undecided and state.unit == "market" and state.alpha > 0


async def _versions_tried(
    store: Store, candidate: ModelVersion, live: str | None
) -> list[ModelVersion]:
    return [candidate, await get_version(store, live)] if live else [candidate]


async def _play(
    store: Store,
    settings: Settings,
    tried: Sequence[ModelVersion],
    evidence: EvalSet,
    state: TrialState,
) -> tuple[EvalResult, bool]:
    """Run the trial in a thread, and return its result and whether the candidate said anything new.

    In replay, each batch of new replies is stored as it comes.
    """
    models = dict(zip(("candidate", "incumbent"), map(Model.of, tried), strict=False))
    models["base"] = Model(tried[0].base_model, scope=tried[0].scope)
    remembered = models if EVIDENCE_KINDS[evidence.kind].accumulates else {}
    keys = {name: model.reply_key(settings.benchmark) for name, model in remembered.items()}
    stored = {name: await load_replies(store, key) for name, key in keys.items()}
    waiting = await list_versions(store, states=WAITING)
    needed = (Model.of(model).reply_key(settings.benchmark) for model in waiting)
    await forget_replies(store, datetime.now(UTC) - _REPLIES_KEPT_FOR, kept=needed)
    loop, saved = asyncio.get_running_loop(), set[str]()

    def save(replies: list[StoredReply]) -> None:
        asyncio.run_coroutine_threadsafe(save_replies(store, replies), loop).result()
        saved.update(reply.model for reply in replies)

    def run() -> EvalResult:
        with open_model_pool(settings) as pool:
            players = {name: pool.player(model) for name, model in models.items()}
            timed = players["candidate"]
            for name, key in keys.items():
                players[name] = remembering(players[name], key, stored[name], save)
            served = {name: model.as_served(players[name]) for name, model in models.items()}
            trial = Trial(evidence, served, state, _archetype_reward(tried[0], settings))
            trial.play(settings.gate, timed)
            result = build_result(trial.run, "candidate", "incumbent")
            if remembered and isinstance(player := players["candidate"], ForecastPlayer):
                played = [case() for case in evidence.cases[: trial.run.played]]
                result.forecasts = player.measured(played)
            return result

    result = await in_thread(run)
    result.trial = state
    return result, keys.get("candidate") in saved


def _archetype_reward(candidate: ModelVersion, settings: Settings) -> RewardFunction | None:
    if candidate.archetype == DEFAULT_ARCHETYPE:
        return None
    archetype = load_archetype(candidate.archetype, settings.rewards.archetypes_file)
    return partial(reward, archetype=archetype, settings=settings)


async def result_for(store: Store, version: str) -> RunResult:
    """Return the result of a run that ended with the verdict on this version."""
    model = await get_version(store, version)
    assert model.verdict and model.reason and model.benchmark  # noqa: PT018
    summary = model.benchmark["summary"]
    return RunResult(
        outcome=model.verdict,
        reason=model.reason,
        base_model=model.base_model,
        archetype=model.archetype,
        version=version,
        state=model.state,
        state_reason=model.state_reason,
        adapter_path=str(model.adapter_path),
        incumbent_version=model.benchmark["incumbent_version"],
        live_version=await live_version(store, model.archetype),
        pnl={player: summary.get(player, {}).get("pnl") for player in PLAYERS},
        evidence=model.benchmark["evidence"],
        evidence_reason=model.benchmark.get("evidence_reason"),
        benchmark=summary,
    )


async def result_when_waiting(store: Store, settings: Settings, reason: str) -> RunResult:
    """Return the result of a run that found nothing to do for the archetype."""
    training = settings.training
    return RunResult(
        outcome=NOT_READY,
        reason=reason,
        base_model=training.base_model,
        archetype=training.archetype,
        live_version=await live_version(store, training.archetype),
    )


async def send_verdict(store: Store, settings: Settings, version: str) -> None:
    """Add a version's trial, verdict and lineage to the W&B run that trained it, if it had one."""
    if tracking_mode(settings.wandb) == "off":
        return
    model = await get_version(store, version)
    if not (model.metrics.get("wandb_run_id") and model.benchmark):
        return
    ancestors = (await lineage_of(store, model))[1:]
    verdict = TrackedVerdict(
        run_id=model.metrics["wandb_run_id"],
        project=model.settings["wandb"]["project"],
        entity=model.settings["wandb"]["entity"],
        summary={
            "version": version,
            "verdict": model.verdict,
            "reason": model.reason,
            "state": model.state,
            "incumbent": model.benchmark["incumbent_version"],
            "evidence": model.benchmark["evidence"],
            "gain": model.benchmark["gain"],
        },
        players=model.benchmark["summary"],
        collection=f"adapter-{model.archetype}",
        aliases=[version, model.served_name],
        parent_alias=ancestors[0].served_name if ancestors else None,
        lineage={
            "version": version,
            "ancestors": [ancestor.version for ancestor in ancestors],
            "base_model": model.base_model,
            "base_revision": model.metrics.get("base_revision"),
            "archetype": model.archetype,
            "trajectories": model.trajectories,
            "adapter_path": str(model.adapter_path),
        },
    )
    await in_thread(track_verdict, verdict, settings.for_job())
