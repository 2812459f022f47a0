"""What to tell the user when much of the evidence could not be used."""

from collections.abc import Mapping

from babylon_rl.game.causes import loss_warning

UNREADABLE_PROMPT = "unreadable_prompt"
OVER_CONTEXT = "over_context"
TRAINED_ON = "trained_on"


def replay_warnings(
    skipped: Mapping[str, int], left_out: Mapping[str, int], played: int
) -> list[str]:
    """Warn of recorded decisions that were not played, and of played ones that did not count."""
    looked_at = played + sum(skipped.values())
    warnings = [
        loss_warning(skipped, looked_at, "the recorded decisions could not be replayed"),
        loss_warning(left_out, played, "the replayed decisions were left out"),
    ]
    return [warning for warning in warnings if warning]


def unreadable_layout(skipped: Mapping[str, int], played: int) -> str | None:
    """Name the prompts' layout as the cause, if it kept most recorded decisions out of replay."""
    unreadable = skipped.get(UNREADABLE_PROMPT, 0)
    if unreadable <= played:
        return None
    return (
        f"The markets in {unreadable:,} recorded prompts are in a layout that cannot be read, so "
        "no reply to them can be paid. Set rules.venues to a venue that reads it."
    )
