"""A candidate's trial: it and the incumbent face the same evidence, until the gate can rule."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from babylon_rl.errors import ModelError, RegistryError
from babylon_rl.evaluation import history
from babylon_rl.evaluation.causes import unreadable_layout
from babylon_rl.evaluation.episodes import EvalSet
from babylon_rl.evaluation.eval_run import EvalRun
from babylon_rl.evaluation.gate import InterimAnalysis, PairedResults, decide, plan_analyses
from babylon_rl.evaluation.metrics import mean_drawdown, per_cluster
from babylon_rl.evaluation.players import Model, open_model_pool
from babylon_rl.evaluation.runner import Player, yardstick
from babylon_rl.game.decision import Decision
from babylon_rl.pipeline.evidence import gather_evidence
from babylon_rl.pipeline.holdout import choose_evidence
from babylon_rl.pipeline.lifecycle import record_trial, record_trial_failure, record_verdict
from babylon_rl.progress import in_thread
from babylon_rl.rewards.archetypes import load_archetype
from babylon_rl.rewards.reward import Reward, advantages, reward
from babylon_rl.settings import DEFAULT_ARCHETYPE, GateSettings, Settings
from babylon_rl.store.adapters import fetch_adapter
from babylon_rl.store.database import Store
from babylon_rl.store.deployments import live_version
from babylon_rl.store.states import VersionState
from babylon_rl.store.versions import (
    Verdict,
    get_version,
    list_versions,
)

_KEPT_WITH_THE_VERSION = ("evidence", "unit", "summary", "gain", "available", "lacking", "warnings")


async def benchmark(
    store: Store, settings: Settings, version: str, *, afresh: bool = False
) -> dict[str, Any]:
    """Try a version against the model now live. A trial that a run left half done is reused."""
    candidate = await get_version(store, version)
    live = await live_version(store, candidate.archetype)
    stored = candidate.benchmark
    if live == version:
        raise RegistryError(f"{version} is live already. `babylon-rl benchmark` measures it.")
    is_half_done = not afresh and candidate.state is VersionState.MEASURED
    if is_half_done and stored and stored["incumbent_version"] == live:
        return stored
    tried = [candidate, *([await get_version(store, live)] if live else [])]
    models = {"candidate": Model.of(candidate)}
    models |= {"incumbent": Model.of(tried[1])} if live else {}
    models["base"] = Model(candidate.base_model)
    judged_by = None
    if candidate.archetype != DEFAULT_ARCHETYPE:
        own = load_archetype(candidate.archetype, settings.rewards.archetypes_file)
        judged_by = partial(reward, archetype=own, settings=settings.rewards)

    names = [version, live or "base"]
    number, level = await history.open_evaluation(
        store, "gate", names, settings.gate, candidate.archetype
    )
    try:
        for model in tried:
            await in_thread(fetch_adapter, model, settings)
        evidence = await gather_evidence(store, settings, tried, f"{version}/{number}")

        def run() -> dict[str, Any]:
            with open_model_pool(settings, evidence.form) as lineup:
                players = {name: lineup.player(model) for name, model in models.items()}
                return try_players(evidence, players, level, settings.gate, judged_by)

        result = await in_thread(run)
    except BaseException as error:  # Nobody saw a result, so the budget is given back.
        await history.close_evaluation(store, number, level=0, outcome="failed")
        if isinstance(error, ModelError | RegistryError):  # Or it would hold up every later run.
            await record_trial_failure(store, version, error)
        raise
    await history.close_evaluation(
        store, number, result=result, level=0 if result["lacking"] else level
    )
    stored = {key: result[key] for key in _KEPT_WITH_THE_VERSION}
    stored |= {
        "evaluation": number,
        "evidence_reason": (await choose_evidence(store, settings, tried)).reason,
        "incumbent_version": live,
        "judge_only": settings.gate.judge_only,
    }
    await record_trial(store, version, stored)
    return stored


async def gate(store: Store, settings: Settings, version: str) -> tuple[Verdict, str]:
    """Judge a version by its stored trial, and record the verdict."""
    stored = (await get_version(store, version)).benchmark
    assert stored
    result = await history.evaluation_result(store, stored["evaluation"])
    look = InterimAnalysis(**result["look"] | {"is_last": True})
    ruling = decide(PairedResults.model_validate(result["tally"]), look, settings.gate)
    assert ruling
    verdict, reason = ruling
    if verdict is Verdict.INCONCLUSIVE and not look.level:
        reason = "Today's error budget is spent. Judge it tomorrow with `babylon-rl gate`."
    if verdict is not Verdict.PROMOTED and (
        cause := unreadable_layout(
            result.get("skipped", {}), result["summary"]["candidate"]["decisions"]
        )
    ):
        reason = f"{cause} {reason}"
    await history.close_evaluation(store, stored["evaluation"], outcome=verdict.value)
    await record_verdict(
        store,
        version,
        verdict,
        reason,
        judge_only=stored["judge_only"] or settings.gate.judge_only,
        awaits_evidence=bool(stored["lacking"]) and stored["evidence"] == "replay",
    )
    return verdict, reason


async def version_with_new_evidence(store: Store, settings: Settings) -> str | None:
    """Return a version that is collecting evidence, and may now have enough for a verdict."""
    training = settings.training
    live = await live_version(store, training.archetype)
    for model in await list_versions(
        store,
        archetype=training.archetype,
        base_model=training.base_model,
        states={VersionState.COLLECTING},
    ):
        assert model.benchmark
        tried = [model, *([await get_version(store, live)] if live else [])]
        evidence = await gather_evidence(store, settings, tried, model.version)
        needed = model.benchmark["available"] + model.benchmark["lacking"]
        if model.has_adapter and evidence.available >= needed:
            return model.version
    return None


def try_players(
    evidence: EvalSet,
    players: Mapping[str, Player],
    level: float,
    settings: GateSettings,
    reward: Callable[[Decision], Reward] | None = None,
) -> dict[str, Any]:
    """`players` has a candidate, the base model, and an incumbent if one of ours is live.

    Until then the incumbent is the base model, or in replay the agents' own recorded replies.
    """
    seats, name = dict(players), "the live model"
    if "incumbent" not in seats and evidence.kind == "replay":
        seats["incumbent"] = yardstick("scripted")
        name = "the recorded replies"
    elif "incumbent" not in seats:
        seats["incumbent"] = seats.pop("base")
        name = "the base model"
    match = EvalRun(evidence, seats)
    # In replay a later decision can fall in an earlier cluster, so there is one look.
    early = settings.stop_early and evidence.kind != "replay"
    for look in plan_analyses(len(evidence.cases), level, early=early):
        match.play_until(look.cases)
        if decide(tally := _tally(match, name, reward), look, settings):
            break
    return match.result("candidate", "incumbent") | {
        "tally": tally.model_dump(),
        "look": vars(look),
        "available": evidence.available,
        "lacking": max(0, settings.min_clusters - tally.settled),
    }


def _tally(
    match: EvalRun, incumbent: str, reward: Callable[[Decision], Reward] | None
) -> PairedResults:
    moves, found = match.moves["candidate"], match.clusters()
    clusters, over_reward = list(found), None
    if reward:
        # Both moves of a decision go in one cluster, even if only one of them traded.
        gains = defaultdict[str, float](float)
        for ours, theirs in zip(moves, match.moves["incumbent"], strict=True):
            pair = advantages([[reward(ours.decision)], [reward(theirs.decision)]])
            cluster = ours.cluster if ours.decision.trade else theirs.cluster
            gains[cluster] += pair[0][0] - pair[1][0] if pair else 0
        over_reward = list(gains.values())
    return PairedResults(
        unit=match.unit,
        settled=len(clusters),
        archetypes=[move.archetype for move in found.values()],
        pnl=per_cluster(moves, clusters),
        over_incumbent=match.differences("candidate", "incumbent", clusters),
        over_base=match.differences("candidate", "base", clusters)
        if "base" in match.moves
        else None,
        reward_over_incumbent=over_reward,
        incumbent=incumbent,
        unreadable=sum(not move.decision.is_readable for move in moves) / max(len(moves), 1),
        drawdown=mean_drawdown(move for move in moves if move.cluster in found),
    )
