"""Commands that run the whole loop, and the flags that set how a run trains."""

import logging
import os
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from babylon_rl.app.cli.command import (
    INGEST_FLAGS,
    TRAINING_FLAGS,
    WINDOW_FLAGS,
    Flags,
    Invocation,
    command,
    progress_bars,
)
from babylon_rl.app.cli.data import Sources
from babylon_rl.app.cli.evaluation import DEPLOY_FLAG, EVIDENCE_FLAGS, show_run
from babylon_rl.app.cli.models import STRATEGY_FLAGS
from babylon_rl.errors import SettingsError, SourceError
from babylon_rl.processes import in_thread, report
from babylon_rl.settings import SECRETS, Settings, built_in_profiles, load_settings
from babylon_rl.store.database import open_store
from babylon_rl.tasks import plan

if TYPE_CHECKING:
    from babylon_rl.store.registry.runs import RunResult

TRAINER_FLAGS: Flags = {
    key: (kind, Option(flag, help=text, rich_help_panel="Training"))
    for key, kind, flag, text in [
        ("training.base_model", str, "--model", "The base model."),
        ("training.mode", str, "--mode", "offline, online or hybrid."),
        ("training.max_steps", int, "--steps", "The most steps to take."),
        ("training.minutes", float, "--minutes", "The most time to spend on them."),
        ("training.trajectories_per_step", int, "--batch-size", "Trajectories in a step."),
        ("training.learning_rate", float, "--lr", "The peak learning rate."),
        ("training.min_learning_rate", float, "--min-lr", "Where it ends."),
        ("training.schedule", str, "--lr-scheduler", "plateau, constant, linear or cosine."),
        ("training.warmup_steps", int, "--warmup-steps", "Steps before the peak."),
        ("checkpoints.folder", Path, "--save-path", "Where checkpoints go."),
        ("checkpoints.every", int, "--save-every", "Steps between checkpoints."),
        ("checkpoints.keep", int, "--keep-checkpoints", "How many are kept."),
        (
            "checkpoints.resume",
            Path,
            "--resume",
            "A checkpoint that was moved. Others need no flag.",
        ),
        ("online.bridge_url", str, "--bridge-url", "Roll out against this bridge."),
        ("online.hybrid_ratio", float, "--hybrid-online-ratio", "The share of online steps."),
        ("wandb.project", str, "--wandb-project", "The W&B project."),
        ("wandb.entity", str, "--wandb-entity", "The W&B team."),
        ("wandb.run_name", str, "--wandb-run-name", "The W&B run's name."),
    ]
}


@command()
async def profiles(call: Invocation) -> None:
    """List the ready-made settings for each kind of machine, with estimates of GiB and pace."""
    list_profiles(call)


def list_profiles(call: Invocation) -> None:
    """Print each built-in profile, and the chosen one as the other settings have changed it."""
    chosen = call.settings()
    every = {name: load_settings({"profile": name}, ambient=False) for name in built_in_profiles()}
    every[chosen.profile] = chosen
    call.out.listing([_profile_row(settings) for settings in every.values()], "")
    call.out.say("Every figure is an estimate from the model's shape. None was measured on a GPU.")


def _profile_row(whole: Settings) -> dict[str, Any]:
    from babylon_rl.training.launch import estimates
    from babylon_rl.training.launch.estimates import why_it_does_not_fit
    from babylon_rl.training.objectives import rolls_out

    settings, run = whole.for_job(), estimates.estimate_run(whole)
    hardware, needs = settings.hardware, estimates.training_memory(settings)
    card = hardware.gpu_memory_gb
    vllm_share = settings.vllm.beside_training().memory_share * (card or 0.0)

    def fits(*, rolls_out: bool) -> bool | None:
        if card is None:
            return None
        starts_vllm = not settings.vllm.url
        return not why_it_does_not_fit(settings, card, starts_vllm=starts_vllm, rolls_out=rolls_out)

    return {
        "profile": settings.profile,
        "model": settings.training.base_model,
        "gpus": hardware.gpus,
        "weights": needs.weights,
        "optimiser": needs.optimizer,
        "activations": needs.activations,
        "vllm": vllm_share,
        "total": needs.total + vllm_share,
        "card": card,
        "fits": fits(rolls_out=rolls_out(settings.training)),
        "fits_online": fits(rolls_out=True),
        "host": estimates.host_memory(settings) if hardware.gpus else None,
        "decisions_per_hour": run and run.decisions_per_hour,
        "steps": run and run.steps,
        "markets": run and run.markets,
        "trial_minutes": run and run.trial_minutes,
        "run_minutes": run and run.minutes,
        "agents": run and run.agents,
    }


@command()
async def join(
    call: Invocation,
    node: Annotated[int, Option(help="This machine's number. The one that runs the flow is 0.")],
    once: Annotated[bool, Option("--once", help="End after one job.")] = False,
) -> None:
    """Lend this machine's GPUs to the trainings of another that shares this home."""
    from babylon_rl.training.launch import candidate

    await in_thread(candidate.join, call.settings().for_job(), node, call.out.say, once=once)


@command()
async def demo(call: Invocation, seed: Annotated[int, Option(min=0)] = 0) -> None:
    """Simulate agents' logs, and run the whole loop on them."""
    from babylon_rl.app.cli.demo import (
        DEMO_SETTINGS,
        claim_demo_home,
        show_both_ways,
        write_demo_logs,
    )

    if call.config:
        raise SettingsError("The demo reads no config file. Change its settings with --set.")
    overrides = DEMO_SETTINGS | {"training.seed": seed} | call.overrides
    load_settings(overrides, ambient=False)  # A mistake must not cost the last demo's results.
    home = await claim_demo_home(call)
    settings = load_settings(overrides | {"home": home}, ambient=False)
    write_demo_logs(home, seed, call.out)
    result = await _run_flow(settings, [str(home / "logs")])
    show_run(result, call.out)
    if result.adapter_path and not call.out.as_json:
        show_both_ways(Path(result.adapter_path), settings, seed, call.out)

    program = sys.argv[0] if os.path.basename(sys.argv[0]) == "babylon-rl" else "babylon-rl"
    call.out.say("\nNext, try:")
    for words in ("console", "serve", "models", "score", "rollback"):
        call.out.say("  " + shlex.join([program, words, "--home", os.path.relpath(home)]))
    call.out.say(f"  {shlex.quote(program)} run YOUR_LOGS --profile cpu")


@command(
    {
        **INGEST_FLAGS,
        **WINDOW_FLAGS,
        **TRAINING_FLAGS,
        **TRAINER_FLAGS,
        **EVIDENCE_FLAGS,
        **STRATEGY_FLAGS,
        **DEPLOY_FLAG,
    }
)
async def run(
    call: Invocation,
    sources: Sources = None,
    no_wandb: Annotated[bool, Option("--no-wandb", help="Send nothing to W&B.")] = False,
    unchecked: Annotated[
        bool, Option("--skip-validation", help="Train even if the memory estimate says no.")
    ] = False,
    only_list: Annotated[bool, Option("--list-profiles", help="As `profiles`.")] = False,
) -> None:
    """Run the loop once: ingest, score, train, benchmark, gate and deploy."""
    from babylon_rl.training.launch.estimates import check_hardware, visible_cards

    if only_list:
        return list_profiles(call)
    call.overrides |= {"wandb.mode": "off"} if no_wandb else {}
    call.overrides |= {"hardware.check": False} if unchecked else {}
    stored = storable_sources(call, sources)
    settings = call.settings()
    check_hardware(settings.for_job(), visible_cards(settings.hardware))
    return show_run(await _run_flow(settings, stored), call.out)


def storable_sources(call: Invocation, sources: list[str] | None) -> list[str]:
    """Return the sources in a form that Prefect may store as parameters.

    A database's URL may hold a password, so it moves to `call.overrides`, leaving a placeholder.
    """
    from babylon_rl.ingestion.inputs import GAME_DATABASE, is_database, resolve_source

    resolved = [resolve_source(source) for source in sources or []]
    if urls := {source for source in resolved if is_database(source)} - {GAME_DATABASE}:
        if len(urls) > 1:
            raise SourceError("A run reads one database. `babylon-rl ingest` the others first.")
        call.overrides["database_url"] = urls.pop()
    return [GAME_DATABASE if is_database(source) else source for source in resolved]


async def _run_flow(settings: Settings, sources: list[str]) -> "RunResult":
    from babylon_rl.app.server import prefect_server

    async with open_store(settings):
        pass  # A store that cannot be opened should say so before Prefect takes time to start.
    overrides = settings.dotted() | {name: None for name in SECRETS if not getattr(settings, name)}
    os.environ.update(settings.secret_variables() | plan.HEARTBEAT)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    with redirect_stdout(sys.stderr), progress_bars():
        report("Starting Prefect", 0, 1)
        async with prefect_server(settings.home):
            from prefect import tags

            from babylon_rl.flows.train import train

            _hush_prefect()
            report("Starting Prefect", 1, 1)
            with tags(plan.TAG):
                return await train(sources, overrides=overrides)


def _hush_prefect() -> None:
    """Hide Prefect's routine lines, and errors that the command prints. Its server keeps all."""

    def is_news(record: logging.LogRecord) -> bool:
        routine = record.levelno < logging.WARNING or record.getMessage().startswith(
            ("Finished in state", "Crash detected")
        )
        return not (routine or hasattr(record, "explained"))

    for logger in (
        logging.root,
        *map(logging.getLogger, ("prefect.flow_runs", "prefect.task_runs")),
    ):
        for handler in logger.handlers:
            if isinstance(handler, logging.StreamHandler):
                handler.addFilter(is_news)
