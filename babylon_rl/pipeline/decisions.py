"""Each scored decision, with its prompt and its reply, for programs that use the library."""

from collections.abc import AsyncIterator

from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.store.database import Store, pages
from babylon_rl.store.score_listings import NamedScore, named_scores
from babylon_rl.store.scores import DecisionScore
from babylon_rl.store.trajectories import all_keys

_AT_ONCE = 200


class LoggedDecision(DecisionScore):
    """One LLM call in which an agent chose an action, and every part of its reward."""

    trajectory_id: str
    agent_id: str
    system_prompt: str
    user_prompt: str
    reply: str


async def read_scores(store: Store) -> AsyncIterator[NamedScore]:
    """Yield the stored score of each trajectory that has one, oldest first."""
    async for page in _scores_by_key(store):
        for score in page.values():
            yield score


async def read_decisions(store: Store) -> AsyncIterator[LoggedDecision]:
    """Yield every decision of each scored trajectory, oldest first."""
    async for page in _scores_by_key(store):
        async with store.read() as db:
            trajectories = await load_trajectories(db, list(page))
        for key, score in page.items():
            for decision in score.decisions:
                step, index = decision.place
                call = trajectories[key].steps[step].llm_calls[index]
                yield LoggedDecision(
                    **dict(decision),
                    trajectory_id=score.trajectory_id,
                    agent_id=score.agent_id,
                    system_prompt=call.system_prompt,
                    user_prompt=call.user_prompt,
                    reply=call.response,
                )


async def _scores_by_key(store: Store) -> AsyncIterator[dict[str, NamedScore]]:
    """No transaction stays open while the caller works, however long that takes."""
    async with store.read() as db:
        keys = await all_keys(db)
    for page in pages(keys, _AT_ONCE):
        async with store.read() as db:
            found = await named_scores(db, page)
        yield {key: found[key] for key in page if key in found}
