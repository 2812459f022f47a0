"""Commands for the machines that train, and the flags that set how a run trains."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from babylon_rl.cli.app import Flags, Invocation, command
from babylon_rl.progress import in_thread
from babylon_rl.settings import JobSettings, built_in_profiles, load_settings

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
    """List the ready-made settings for each kind of machine, with their GiB and pace."""
    list_profiles(call)


def list_profiles(call: Invocation) -> None:
    """Print each built-in profile, and the chosen one as the other settings have changed it."""
    chosen = call.settings()
    every = {name: load_settings({"profile": name}, ambient=False) for name in built_in_profiles()}
    every[chosen.profile] = chosen
    call.out.listing([_profile_row(settings.for_job()) for settings in every.values()], "")


def _profile_row(settings: JobSettings) -> dict[str, Any]:
    from babylon_rl.training import estimates
    from babylon_rl.training.memory import why_it_does_not_fit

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
        "fits": fits(rolls_out=settings.training.rolls_out),
        "fits_online": fits(rolls_out=True),
        "host": estimates.host_memory(settings) if hardware.gpus else None,
        "decisions_per_hour": estimates.decisions_per_hour(settings),
    }


@command()
async def join(
    call: Invocation,
    node: Annotated[int, Option(help="This machine's number. The one that runs the flow is 0.")],
    once: Annotated[bool, Option("--once", help="End after one job.")] = False,
) -> None:
    """Lend this machine's GPUs to the trainings of another that shares this home."""
    from babylon_rl.training import launch

    await in_thread(launch.join, call.settings().for_job(), node, call.out.say, once=once)
