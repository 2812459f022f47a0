"""A version's states, and the next action. Nothing here trains or loads a model."""

import shutil

import pytest

from babylon_rl import deploy, live_version, rollback
from babylon_rl.errors import ModelError, RegistryError
from babylon_rl.release.deployments import promote
from babylon_rl.store.registry.lifecycle import (
    record_lost_adapters,
    record_trial,
    record_trial_failure,
    record_verdict,
)
from babylon_rl.store.registry.states import VersionState, move, transition_history
from babylon_rl.store.registry.versions import Verdict, get_version
from babylon_rl.store.scores.batches import create_batch
from babylon_rl.store.scores.pool import Signal
from babylon_rl.tasks.next_action import next_action
from babylon_rl.training.launch.job import job_folder
from tests.versions import add_placeholder, judge, measure


@pytest.fixture
def settings(configure):
    """Online training is always ready, so the next action shows whatever holds it up."""
    return configure({"training.mode": "online"})


async def passed(store, parent=None, archetype="default"):
    return await judge(store, await add_placeholder(store, parent, archetype))


async def state(store, version):
    return (await get_version(store, version)).state


async def action(store, archetype="default"):
    found = await next_action(store, store.opened_with, archetype)
    return found.kind, found.version


@pytest.fixture
async def canary(store):
    await deploy(store, version := await passed(store), percent=10)
    return version


async def test_a_version_is_judged_then_deployed_and_each_step_is_recorded(store, settings):
    version = await add_placeholder(store)
    assert await action(store) == ("judge", version)
    await judge(store, version)
    assert await action(store) == ("deploy", version)
    await promote(store, settings, version)
    assert await action(store) == ("train", None)
    history = [transition.state for transition in await transition_history(store)]
    assert history == ["trained", "measured", "passed", "live"]


async def test_a_transition_that_is_not_in_the_table_is_refused(store):
    version = await add_placeholder(store)
    with pytest.raises(RegistryError, match="is trained, so it cannot become passed"):
        async with store.write() as db:
            await move(db, version, VersionState.PASSED, "Because.")


async def test_a_canary_holds_up_the_next_deploy_but_not_training(store, settings, canary):
    waiting = await passed(store)
    assert await promote(store, settings, waiting) is None
    assert await action(store) == ("train", None)


async def test_a_waiting_version_is_judged_against_the_canary_that_succeeded(store, canary):
    waiting = await passed(store, parent=canary)
    await deploy(store, canary)
    assert await action(store) == ("judge", waiting)
    await judge(store, waiting)
    assert await action(store) == ("deploy", waiting)


async def test_a_waiting_version_is_deployed_after_an_unrelated_canary_fails(store, canary):
    waiting = await passed(store)
    await rollback(store)
    assert await action(store) == ("deploy", waiting)


async def test_a_rollback_taints_every_descendant(store, settings, canary):
    child = await passed(store, parent=canary)
    grandchild = await passed(store, parent=child)
    await rollback(store)
    assert [await state(store, version) for version in (child, grandchild)] == ["tainted"] * 2
    assert await promote(store, settings, grandchild) is None
    assert (await next_action(store, settings, "default")).plan.start.parent is None


async def test_a_version_whose_parent_was_rolled_back_in_its_training_is_tainted(store, canary):
    batch_id = await create_batch(store, canary, [], Signal.REPLY)
    await rollback(store)
    assert await state(store, await add_placeholder(store, batch_id=batch_id)) == "tainted"


async def test_an_interrupted_training_is_resumed_unless_its_parent_was_rolled_back(
    store, settings, canary
):
    batch_id = await create_batch(store, canary, [], Signal.REPLY)
    (job_folder(settings.for_job(), batch_id) / "step-1").mkdir(parents=True)
    await add_placeholder(store, archetype="degen")
    assert await action(store) == ("resume", None)
    await rollback(store)
    assert await action(store) == ("train", None)


async def test_a_tainted_version_stays_so_if_it_passes_but_an_operator_may_deploy_it(store, canary):
    child = await passed(store, parent=canary)
    await rollback(store)
    assert await state(store, await judge(store, child)) == "tainted"
    await deploy(store, child)
    assert await live_version(store) == child


async def test_a_rollback_does_not_return_to_a_descendant_of_what_it_takes_down(store):
    first, parent = await passed(store), await passed(store)
    for version in (first, await passed(store, parent=parent), parent):
        await deploy(store, version)
    assert (await rollback(store)).version == first


async def test_a_pass_against_a_model_that_was_replaced_in_the_trial_does_not_count(store):
    other = await passed(store)
    await measure(store, version := await add_placeholder(store))
    await deploy(store, other)
    await record_verdict(store, version, Verdict.PROMOTED, "It beat the base model.")
    assert await action(store) == ("judge", version)


async def test_an_archetype_that_faced_the_default_is_judged_again_when_that_changes(store):
    degen = await passed(store, archetype="degen")
    await deploy(store, await passed(store))
    assert await action(store, "degen") == ("judge", degen)


async def test_a_waiting_version_is_overtaken_only_by_one_that_passes(store, canary):
    waiting = await passed(store)
    await judge(store, await add_placeholder(store), "rejected")
    assert await state(store, waiting) == "passed"
    await passed(store)
    assert await state(store, waiting) == "superseded"


async def test_only_the_most_promising_and_the_newest_go_on_collecting_evidence(store):
    versions = []
    for promise in (-2.0, 1.5, 0.5, -1.0):
        versions.append(version := await add_placeholder(store))
        await record_trial(store, version, {"incumbent_version": None, "promise": promise})
        await record_verdict(store, version, Verdict.INCONCLUSIVE, "", awaits_evidence=True)
    states = [await state(store, version) for version in versions]
    assert states == ["superseded", "collecting", "superseded", "collecting"]


async def test_a_version_that_was_only_judged_is_held(store):
    version = await judge(store, await add_placeholder(store), judge_only=True)
    assert (await state(store, version), await action(store)) == ("held", ("train", None))


async def test_a_trial_that_fails_twice_no_longer_holds_up_training(store):
    version = await add_placeholder(store)
    await record_trial_failure(store, version, ModelError("It is away."))
    assert await action(store) == ("judge", version)
    await record_trial_failure(store, version, ModelError("It is away."))
    assert await action(store) == ("train", None)


async def test_one_failure_does_not_end_a_trial_that_is_collecting_evidence(store):
    version = await add_placeholder(store)
    await judge(store, version, "inconclusive", awaits_evidence=True)
    assert await state(store, version) == "collecting"
    await record_trial_failure(store, version, ModelError("It is away."))
    assert await action(store) == ("judge", version)


async def test_a_version_whose_adapter_is_gone_holds_nothing_up_and_is_marked_lost(store):
    version = await passed(store)
    shutil.rmtree(store.home / "models")
    assert await action(store) == ("train", None)
    await record_lost_adapters(store)
    assert await state(store, version) == "lost"
