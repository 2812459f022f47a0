"""Commands for the machines that train, and the old package's training flags."""

from pathlib import Path
from typing import Annotated

from typer import Option

from babylon_rl.cli.app import Flags, Invocation, command
from babylon_rl.progress import in_thread
from babylon_rl.settings import built_in_profiles, load_settings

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
    """List the profiles, with the memory that each needs on a card, in GiB."""
    list_profiles(call)


def list_profiles(call: Invocation) -> None:
    from babylon_rl.training.memory import estimate, why_it_does_not_fit

    chosen, rows = call.settings(), []
    for name in dict.fromkeys([*built_in_profiles(), chosen.profile]):
        one = chosen if name == chosen.profile else load_settings({"profile": name}, ambient=False)
        needs = estimate(one.for_job())
        card = one.hardware.gpu_memory_gb
        with_vllm = one.vllm.memory_share > 0
        rows.append(
            {
                "profile": name,
                "model": one.training.base_model,
                "gpus": one.hardware.gpus,
                "weights": needs.weights,
                "optimizer": needs.optimizer,
                "activations": needs.activations,
                "vllm": float(needs.vllm),
                "total": needs.training + needs.vllm,
                "card": card,
                "fits": card and not why_it_does_not_fit(one.for_job(), card, with_vllm=with_vllm),
            }
        )
    call.out.listing(rows, "")


@command()
async def bridge(
    call: Invocation,
    host: Annotated[str, Option(help="Beyond loopback it needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 3001,
) -> None:
    """Serve the simulator on the game's bridge protocol."""
    from babylon_rl.cli.http import serve_http
    from babylon_rl.envs.bridge_server import bridge_app

    token = (secret := call.settings().bridge_token) and secret.get_secret_value()
    lacking = None if token else "SIMULATION_BRIDGE_TOKEN"
    await serve_http(bridge_app(token or None), host, port, call.out, lacking)


@command()
async def join(
    call: Invocation,
    node: Annotated[int, Option(help="This machine's number. The one that runs the flow is 0.")],
    once: Annotated[bool, Option("--once", help="End after one job.")] = False,
) -> None:
    """Lend this machine's ranks to the trainings of another machine that shares this home."""
    from babylon_rl.training import launch

    await in_thread(launch.join, call.settings().for_job(), node, call.out.say, once=once)
