"""The pages Data: where a week's trajectories went, and a list of their decisions."""

from collections import Counter
from dataclasses import dataclass
from datetime import date
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from babylon_rl.console.pages import PageSettings, PageStore, render
from babylon_rl.console.period import Until, Week, today
from babylon_rl.game.replies import read_reply, with_older_replies
from babylon_rl.ingestion.catalogue import load_trajectories
from babylon_rl.ingestion.refusals import SETTING_BEHIND
from babylon_rl.ingestion.values import storable
from babylon_rl.settings import GameRules
from babylon_rl.store.database import Connection
from babylon_rl.store.decisions import DecisionFilter, PageStart, decision_page
from babylon_rl.store.rejects import rejects_by_code
from babylon_rl.store.scores import DropReason
from babylon_rl.store.training_pool import newest_start
from babylon_rl.store.window_stats import (
    CountedWindow,
    WindowStats,
    add_stats,
    counted_windows,
    uncounted_trajectories,
)

router = APIRouter()
_BINS = 20
_NO_REWARD = {
    DropReason.WAITING: "waiting for their markets' results",
    DropReason.NO_REWARD: "with nothing to be rewarded by",
    DropReason.OUT_OF_RANGE: "with a number that is out of range",
    DropReason.ERROR: "that could not be replayed",
}
_NO_ADVANTAGE = {
    DropReason.ALONE: "alone in their group",
    DropReason.TIED: "tied with the rest of their group",
}


@dataclass(frozen=True)
class Stage:
    """How many trajectories reached one stage, and why the others of the stage before did not."""

    name: str
    count: int
    lost: dict[str, int]


@dataclass(frozen=True)
class Lengths:
    """The lengths of some prompts, in characters."""

    quantiles: dict[str, int]
    bins: dict[int, int]
    """How many prompts fall in each bin, by its lower edge."""


@router.get("/data")
async def data(store: PageStore, until: Until = None) -> Response:
    """Show what became of a week's data."""
    async with store.read() as db:
        week, windows = await _week_of_data(db, until)
        rejects = await rejects_by_code(db)
    stats = add_stats(windows)
    return render(
        "data",
        week=week,
        until=until,
        stats=stats,
        uncounted=uncounted_trajectories(windows),
        funnel=_funnel(sum(window.trajectories for window in windows), stats),
        rejects=rejects,
        setting_behind=SETTING_BEHIND,
        lengths=_lengths(stats.prompt_chars),
    )


@router.get("/decisions")
async def decisions(
    store: PageStore,
    settings: PageSettings,
    given: Annotated[DecisionFilter, Depends()],
    until: Until = None,
    window: int | None = None,
    skip: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> Response:
    """List a page of a week's decisions."""
    wanted = DecisionFilter(**{name: storable(value.strip()) for name, value in given})
    start = None if window is None else PageStart(window, skip)
    async with store.read() as db:
        week, windows = await _week_of_data(db, until)
        page = await decision_page(db, windows, wanted, start)
        logs = await load_trajectories(db, list({made.origin.key for made in page.decisions}))
    gists, rules = [], with_older_replies(settings.rules)
    for made in page.decisions:
        step, call = made.score.place
        gists.append(_gist(logs[made.origin.key].steps[step].llm_calls[call].response, rules))
    return render(
        "decisions",
        week=week,
        until=until,
        stats=add_stats(windows),
        uncounted=uncounted_trajectories(windows),
        wanted=wanted.model_dump(),
        rows=list(zip(page.decisions, gists, strict=True)),
        start=start,
        following=page.next,
    )


async def _week_of_data(db: Connection, until: date | None) -> tuple[Week, list[CountedWindow]]:
    """Return the week that is named, or else the newest that has data, with its windows.

    Trajectories that have no time are counted with the newest week.
    """
    newest = await newest_start(db)
    newest_day = min(newest.date(), today()) if newest else today()
    week = Week(until or newest_day)
    return week, await counted_windows(db, week.span, with_timeless=week.last_day >= newest_day)


def _gist(reply: str, rules: GameRules) -> str:
    """Return a reply's parameters and its thought, or the reply itself if it has neither."""
    intent = read_reply(reply, rules)
    parts = [*map(str, intent.parameters.values()), intent.thought] if intent else []
    return " \N{MIDDLE DOT} ".join(filter(None, parts)) or reply


def _funnel(accepted: int, stats: WindowStats) -> list[Stage]:
    unscored = {
        "kept for evaluation, or not for training": stats.kept_apart,
        "in an open window, or not scored yet": accepted - stats.scored - stats.kept_apart,
    }
    funnel = [Stage("Accepted", accepted, {}), Stage("Scored", stats.scored, unscored)]
    for name, causes in (("Given a reward", _NO_REWARD), ("Given an advantage", _NO_ADVANTAGE)):
        lost = {words: stats.dropped[cause] for cause, words in causes.items()}
        funnel.append(Stage(name, funnel[-1].count - sum(lost.values()), lost))
    return funnel


def _lengths(counts: Counter[int]) -> Lengths | None:
    if not counts:
        return None
    shares = {"Shortest": 0, "Median": 0.5, "95th percentile": 0.95, "Longest": 1}
    quantiles: dict[str, int] = {}
    seen = 0
    for length, count in sorted(counts.items()):
        seen += count
        for name, share in shares.items():
            if seen >= share * counts.total():
                quantiles.setdefault(name, length)
    # Lengths are rounded to two figures, so a bin is a whole number of the coarsest of those steps.
    shortest, longest = min(counts), max(counts)
    step = 10 ** max(len(str(longest)) - 2, 0)
    width = step * ((longest - shortest) // (step * _BINS) + 1)
    bins = dict.fromkeys(range(shortest // width * width, longest + 1, width), 0)
    for length, count in counts.items():
        bins[length // width * width] += count
    return Lengths(quantiles, bins)
