"""Training several settings on one batch, and comparing them on validation markets.

The validation markets come from what training may use, and never from the gate's holdout, so
choosing settings by them does not bias a later verdict. Nothing is registered or kept.
"""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from babylon_rl.envs.loading import ReplayLoader
from babylon_rl.envs.replay import same_markets
from babylon_rl.errors import SettingsError, SourceError, StoppedError, TrainingError
from babylon_rl.evaluation.eval_run import EvalRun
from babylon_rl.evaluation.players import Model, open_model_pool
from babylon_rl.evaluation.replay import ReplayEpisode
from babylon_rl.evaluation.results import build_result
from babylon_rl.evaluation.runner import EvalSet
from babylon_rl.evaluation.statistics import estimate, margin
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.windows import Window
from babylon_rl.pipeline.readiness import plan_training, save_batch
from babylon_rl.pipeline.training_data import load_training_data
from babylon_rl.progress import in_thread
from babylon_rl.rewards.scoring import score
from babylon_rl.settings import Settings
from babylon_rl.store.batches import BatchMember, delete_batch, read_members
from babylon_rl.store.database import Store
from babylon_rl.store.eval_results import Interval, PlayerSummary
from babylon_rl.store.leases import TRAINING, lease
from babylon_rl.store.unseen import seen_in_batches
from babylon_rl.training.job import Job, job_folder
from babylon_rl.training.launch import run_job
from babylon_rl.training.memory import check_hardware, visible_cards

BASELINE = "baseline"
_MAY_DIFFER = ("training.", "online.", "hardware.", "wandb.")
_NEVER = 2**62


class Variant(BaseModel):
    """One of the settings that were tried, and how its adapter fared."""

    name: str
    error: str | None = None
    """Why its training failed, if it did."""
    steps: int | None = None
    seconds: float | None = None
    validation: PlayerSummary | None = None
    gain: Interval | None = None
    """Its growth of the bankroll in a market, less that of the first variant that trained."""


class ExperimentResult(BaseModel):
    """How each variant fared on the same validation markets."""

    trained_on: int
    """The trajectories in the batch."""
    decisions: int
    """The validation prompts that each variant answered."""
    markets: int
    """The validation markets in which any variant traded."""
    variants: list[Variant]


async def run_experiment(
    store: Store, variants: Mapping[str, Settings], validation_share: float
) -> ExperimentResult:
    """Score, train each variant from the base model, and replay the batch's newest hours with it.

    The first variant's settings choose the batch, and say how replies are paid.
    """
    settings = next(iter(variants.values()))
    for name, variant in variants.items():
        await in_thread(_check_variant, name, variant, settings)
    await score(store, settings)
    async with lease(store, TRAINING):
        batch_id, held_out = await _split_batch(store, settings, validation_share)
        folder = _experiment_folder(settings, batch_id)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            async with store.read() as db:
                jobs, seen = {}, (await seen_in_batches(db, [batch_id])).clusters
            for name, variant in variants.items():
                data = await load_training_data(store, variant, batch_id)
                jobs[name] = Job(**vars(data), settings=variant.for_job())
                async with store.read() as db:  # Each objective notes the results that it shows.
                    seen |= (await seen_in_batches(db, [batch_id])).clusters
                    size = len(await read_members(db, batch_id))
            evidence = await _validation_set(store, settings, held_out, seen)
            results, markets = await in_thread(_train_and_compare, jobs, folder, evidence, settings)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            await delete_batch(store, batch_id)
    decisions = len(evidence.cases)
    return ExperimentResult(trained_on=size, decisions=decisions, markets=markets, variants=results)


def _check_variant(name: str, variant: Settings, baseline: Settings) -> None:
    usual = baseline.dotted()
    for key, value in variant.dotted().items():
        chooses_data = not key.startswith(_MAY_DIFFER) or key.startswith("training.archetype")
        if chooses_data and value != usual[key]:
            raise SettingsError(
                f"{name!r} changes {key}, but every variant must get the same data and the same "
                "test. Give that to all of them with --set."
            )
    if variant.training.mode == "online":
        raise SettingsError("An experiment trains on logs. Choose the mode offline or hybrid.")
    check_hardware(variant.for_job(), visible_cards(variant.hardware))


async def _split_batch(
    store: Store, settings: Settings, validation_share: float
) -> tuple[int, list[BatchMember]]:
    """Save a batch without its newest hours, and return its id and those hours' members."""
    afresh = settings.readiness.model_copy(update={"force": True, "continue_from": _NEVER})
    plan = await plan_training(store, settings.model_copy(update={"readiness": afresh}))
    if not plan.ready:
        raise SourceError(f"There is nothing to train on. {plan.reason}")
    whole = await save_batch(store, plan)
    async with store.read() as db:
        members = await read_members(db, whole)
    await delete_batch(store, whole)
    hours = sorted({member.hour for member in members if member.hour})
    if len(hours) < 2:
        raise SourceError("An experiment needs scored logs from two hours or more. Ingest more.")
    newest = set(hours[-min(math.ceil(validation_share * len(hours)), len(hours) - 1) :])
    trained = [member.key for member in members if member.hour not in newest]
    held_out = [member for member in members if member.hour in newest]
    return await save_batch(store, replace(plan, keys=trained)), held_out


def _experiment_folder(settings: Settings, batch_id: int) -> Path:
    """Name it as a job's, so that pruning finds it after a crash, but so that no run resumes it."""
    usual = job_folder(settings.for_job(), batch_id)
    return usual.with_name(usual.name.replace(settings.learning_digest(), "experiment"))


async def _validation_set(
    store: Store, settings: Settings, members: Sequence[BatchMember], seen: set[str]
) -> EvalSet:
    """Return an even sample of these decisions. A market that was trained on pays nothing."""
    trained_on = {name for cluster in seen for name in same_markets(cluster)}
    loader = ReplayLoader(settings.rewards, settings.rules, settings.ingest)
    episodes = []
    async with store.read() as db:
        for hour, rows in groupby(members, lambda member: member.hour):
            assert hour
            loaded = await load_trajectories(db, [row.key for row in rows])
            envs = await loader.load(db, loaded, Window.containing(hour))
            episodes += [
                ReplayEpisode(key, env, loaded[key].archetype or "", hour, trained_on)
                for key in loaded
                for env in envs[key]
                if env.has_quotes and env.history.source
            ]
    if not episodes:
        raise SourceError(
            "No decision in the validation hours can be replayed. Ingest the game's market tables "
            "with the logs."
        )
    episodes.sort(key=lambda episode: episode.time)
    episodes = episodes[:: math.ceil(len(episodes) / settings.benchmark.replay_decisions)]
    cases = [partial(replace, episode) for episode in episodes]
    return EvalSet("replay", cases, ["nothing"], [episode.time for episode in episodes])


def _train_and_compare(
    jobs: Mapping[str, Job], folder: Path, evidence: EvalSet, settings: Settings
) -> tuple[list[Variant], int]:
    """Return each variant's figures, and the number of markets that they rest on."""
    variants, models = {}, {}
    for number, (name, job) in enumerate(jobs.items()):
        try:
            metrics: dict[str, Any] = run_job(job, folder / str(number))
        except StoppedError:
            raise
        except TrainingError as error:  # That a setting diverges is a result too.
            variants[name] = Variant(name=name, error=str(error))
            continue
        variants[name] = Variant(name=name, steps=metrics["steps"], seconds=metrics["seconds"])
        adapter = folder / str(number) / "adapter"
        models[name] = Model(job.settings.training.base_model, adapter, settings.serve.new_scope)
    if not models:
        return list(variants.values()), 0

    with open_model_pool(settings) as pool:
        players = {name: model.as_served(pool.player(model)) for name, model in models.items()}
        run = EvalRun(evidence, players, risk_aversion=settings.training.risk_aversion)
        while not run.is_over:
            run.play_round()
    first, *others = models
    summary = build_result(run, first, "nothing").summary
    clusters = run.take_closed_clusters()
    for name in models:
        variants[name].validation = summary[name]
    for name in others:
        gain = estimate([run.gain_in(cluster, name, first).result for cluster in clusters])
        variants[name].gain = Interval(mean=gain.mean, margin=margin(gain))
    return list(variants.values()), len(clusters)
