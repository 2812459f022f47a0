"""The command that tries several training settings on the same data."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from babylon_rl.cli.app import TRAINING_FLAGS, Invocation, command
from babylon_rl.cli.output import progress_bars
from babylon_rl.errors import SettingsError
from babylon_rl.settings import load_settings
from babylon_rl.store.database import open_store

if TYPE_CHECKING:
    from babylon_rl.pipeline.experiment import Variant

_FLAGS = {key: flag for key, flag in TRAINING_FLAGS.items() if key != "readiness.force"}


@command(_FLAGS)
async def experiment(
    call: Invocation,
    tries: Annotated[
        list[str],
        Option("--try", metavar="'KEY=VALUE …'", help="A variant's settings. Give it for each."),
    ],
    validation_share: Annotated[
        float, Option(min=0.01, max=0.9, help="The share of the batch's hours to compare on.")
    ] = 0.2,
) -> None:
    """Train several settings on one batch, and compare them. It registers and deploys nothing."""
    from babylon_rl.pipeline.experiment import BASELINE, run_experiment

    variants = {BASELINE: call.settings()}
    for text in tries:
        variants[text] = load_settings(call.overrides | _changes(text), call.config)
    async with open_store(variants[BASELINE]) as store:
        with progress_bars():
            result = await run_experiment(store, variants, validation_share)
    call.out.table(_row(variant) for variant in result.variants if variant.validation)
    for variant in result.variants:
        if variant.error:
            call.out.say(f"{variant.name} failed. {variant.error}")
    call.out.say(
        f"Each was trained on {result.trained_on:,} trajectories, and answered "
        f"{result.decisions:,} later prompts. They traded in {result.markets:,} unseen markets."
    )
    call.out.result(result)


def _changes(text: str) -> dict[str, str]:
    pairs = [word.partition("=") for word in text.split()]
    if not pairs or not all(equals for _, equals, _ in pairs):
        raise SettingsError(
            "--try takes KEY=VALUE, or several with spaces between them, such as "
            "--try 'training.learning_rate=1e-3 training.lora_rank=8'."
        )
    return {key: value for key, _, value in pairs}


def _row(variant: "Variant") -> dict[str, Any]:
    figures, gain = variant.validation, variant.gain
    assert figures
    return {
        "Settings": variant.name,
        "Steps": variant.steps,
        "Seconds": variant.seconds,
        "Trades": figures.trades,
        "P&L per market": float(figures.pnl),
        "Growth per market over the first": gain and f"{gain.mean:+.3%}",
        "95% interval": f"± {gain.margin:.3%}" if gain and gain.margin is not None else None,
        "Readable replies": f"{figures.readable or 0:.0%}",
    }
