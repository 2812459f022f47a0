"""The results of a release's trials can still be read, and shown in a report."""

from pathlib import Path

from tests.released.internals import result_for, write_run_report


def test_a_released_trial_is_reported(home):
    async def report(store):
        run = await result_for(store, "v1.0.0")
        await write_run_report(store, run, "released")
        return Path(run.report_path).read_text()

    page = home.use(report)
    assert "v1.0.0 promoted" in page
    stored = home.recorded()["commands"]["models"][0]["benchmark"]
    assert f"{stored['summary']['candidate']['pnl']:.2f}" in page
