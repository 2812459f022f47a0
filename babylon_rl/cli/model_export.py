"""The command that takes a version out of the registry."""

from typing import Annotated, Literal

from typer import Option

from babylon_rl.cli.app import Invocation, command
from babylon_rl.cli.models import MODELS, Version
from babylon_rl.cli.storage import Target
from babylon_rl.errors import SettingsError
from babylon_rl.store.database import read_only_store


@command(under=MODELS)
async def export(
    call: Invocation,
    version: Version,
    folder: Target,
    merged: Annotated[
        bool, Option("--merged", help="Merge the adapter into the base model's weights.")
    ] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        Option(help="The precision of merged weights. Default: float32."),
    ] = None,
) -> None:
    """Write a version's adapter, or merged weights, to a folder with a model card."""
    from babylon_rl.release.export import export_model

    if dtype and not merged:
        raise SettingsError("--dtype applies to merged weights. Add --merged, or leave it out.")
    merge_as = (dtype or "float32") if merged else None
    async with read_only_store(settings := call.settings()) as store:
        done = await export_model(store, settings, version, folder.absolute(), merge_as)
    call.out.say(f"Exported {version} to {done.path}. {done.prompt_view or ''}".strip())
    if done.rounding is not None:
        call.out.say(f"On a test prompt, merging moved no probability by over {done.rounding:.1e}.")
    call.out.result(done)
