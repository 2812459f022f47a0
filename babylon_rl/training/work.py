"""What a trainer is given, whichever engine it is."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from babylon_rl.envs.bundles import RecordedPrompt
from babylon_rl.game.sections import FOR_WRITING
from babylon_rl.settings import JobSettings
from babylon_rl.training.action_lists import ActionList
from babylon_rl.training.learner import Learner
from babylon_rl.training.rollouts import Rollouts
from babylon_rl.training.samples import LoggedReply, LoggedTrajectory, SampleEncoder


class SampledPrompt(NamedTuple):
    """A recorded prompt at which fresh replies will be sampled."""

    number: int
    """Its position among the job's recorded prompts."""
    prompt: tuple[int, ...]
    origin: str


@dataclass(frozen=True)
class Work:
    """The data to train on, where to put the result, and how to report and to stop."""

    groups: Sequence[Sequence[LoggedTrajectory]]
    folder: Path
    """For the checkpoints, and in the end for `adapter/`."""
    parent: Path | None = None
    rollouts: Rollouts | None = None
    on_step: Callable[[dict[str, Any]], None] = lambda _: None
    should_stop: Callable[[], bool] = lambda: False
    check_packing: bool = False
    action_lists: Sequence[ActionList] = ()
    validation: Sequence[ActionList] = ()
    known_markets: Collection[str] = ()
    recorded: Sequence[RecordedPrompt] = ()
    recorded_validation: Sequence[RecordedPrompt] = ()

    def encoder(self, learner: Learner, settings: JobSettings) -> SampleEncoder:
        """Return an encoder with the prompt view that suits all of this data."""
        replies = [reply for group in self.groups for logged in group for reply in logged]
        listed = [*self.action_lists, *self.validation]
        replies += (LoggedReply(it.prompt, it.longest_reply, 0) for it in listed)
        recorded = [*self.recorded, *self.recorded_validation]
        replies += (LoggedReply(env.prompt, "", 0) for env in recorded)
        max_tokens = settings.training.max_sample_tokens
        reserved = settings.online.max_reply_tokens if self.recorded else 0
        omitted = FOR_WRITING if listed and settings.new_scope == "trades" else ()
        fitted = SampleEncoder.for_logs(
            [replies], learner.chat, max_tokens - reserved, self.parent, omitted
        )
        return SampleEncoder(learner.chat, max_tokens, fitted.view)

    def sampled_prompts(self, encoder: SampleEncoder, reply_tokens: int) -> list[SampledPrompt]:
        """Return the recorded prompts that leave room for a reply. The encoder counts the rest."""
        fitted = [encoder.fit_as_served(env.prompt, reply_tokens) for env in self.recorded]
        return [
            SampledPrompt(number, tokens, self.recorded[number].origin)
            for number, tokens in enumerate(fitted)
            if tokens
        ]
