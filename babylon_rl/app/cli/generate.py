"""The command that writes simulated logs."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from babylon_rl.app.cli.command import Invocation, command
from babylon_rl.errors import SettingsError
from babylon_rl.game.chat import PromptForm
from babylon_rl.sim import recorder
from babylon_rl.sim.live.options import IDLE_SHARE_WITH_NEWS, LiveOptions, News
from babylon_rl.sim.recorder import Recording

_LIVE = "With --shape live"


@command()
async def generate(
    call: Invocation,
    out: Annotated[
        str, Argument(help="The folder to write to. With --shape live, also a postgres:// URL.")
    ],
    hours: Annotated[int, Option(min=1, max=100_000)] = Recording.hours,
    agents: Annotated[int, Option(min=1, help="Agents in each world.")] = Recording.agents,
    workers: Annotated[int, Option(min=1, help="Worlds played each hour.")] = Recording.workers,
    seed: int = Recording.seed,
    shape: Annotated[
        Literal["episodes", "game", "live"],
        Option(help="Whole episodes, single ticks, or the live game's tables and rules."),
    ] = Recording.shape,
    prompts: Annotated[
        PromptForm | None, Option(help="Default: compact, or full with --shape game.")
    ] = None,
    skill: Annotated[
        float | None, Option(min=0, max=1, help="One skill for all. 0 is random.")
    ] = None,
    outcomes: Annotated[bool, Option(help="Write what the markets did beside the logs.")] = True,
    world: Annotated[
        Literal["game", "headlines"] | None,
        Option(
            help="The game's economy (the default), or fair prices and telling headlines.",
            rich_help_panel=_LIVE,
        ),
    ] = None,
    news: Annotated[
        Path | None,
        Option(
            help="A JSONL file of real headlines, which tell of results.", rich_help_panel=_LIVE
        ),
    ] = None,
    decisions: Annotated[
        int | None,
        Option(help=f"Steps to log. Default: {LiveOptions.decisions}.", rich_help_panel=_LIVE),
    ] = None,
    markets: Annotated[
        int | None,
        Option(help="Markets in a prompt. Default: 3, or 8 if it is full.", rich_help_panel=_LIVE),
    ] = None,
    idle_share: Annotated[
        float | None,
        Option(
            help=f"The share of headlines that say nothing. Default: 1, or "
            f"{IDLE_SHARE_WITH_NEWS} with --news or --world headlines.",
            rich_help_panel=_LIVE,
        ),
    ] = None,
    second_headline: Annotated[
        bool | None,
        Option("--second-headline", help="Add an idle headline to each.", rich_help_panel=_LIVE),
    ] = None,
) -> None:
    """Write the logs of scripted agents in a simulated market."""
    call.settings()  # None applies here, but a wrong one is still an error.
    live_only = _given(
        decisions=decisions, markets=markets, idle_share=idle_share, second_headline=second_headline
    )
    if shape == "live":
        if workers > 1 or not outcomes:
            raise SettingsError(
                "--shape live plays one world and writes all its tables. "
                "Leave out --workers and --no-outcomes."
            )
        chosen = _news_from(news, call) | live_only | _given(prompts=prompts, skill=skill)
        preset = LiveOptions.headlines if world == "headlines" else LiveOptions
        options = preset(seed=seed, hours=hours, agents=agents, **chosen)
        count, place = await _write_live(options, out)
    else:
        if (flags := live_only | _given(world=world, news=news)) or _is_url(out):
            what = "--" + next(iter(flags)).replace("_", "-") if flags else "A URL"
            raise SettingsError(f"{what} works only with --shape live. Add that, or leave it out.")
        recording = Recording(hours, agents, workers, seed, shape, prompts, skill, outcomes)
        count, place = recorder.generate(Path(out), recording), Path(out)
    call.out.say(f"Wrote {count:,} scripted trajectories to {place}.")
    output = place.resolve() if isinstance(place, Path) else place
    call.out.result({"trajectories": count, "output": output})


def _news_from(path: Path | None, call: Invocation) -> dict[str, Any]:
    if path is None:
        return {}
    news = News.read(path)
    call.out.say(f"Left out {news.left_out:,} headlines that are not about exactly one company.")
    return {"news": news, "idle_share": IDLE_SHARE_WITH_NEWS}


async def _write_live(options: LiveOptions, out: str) -> tuple[int, Path | str]:
    """Simulate the game into `out`. Return the trajectory count, and `out` with no password."""
    from babylon_rl.sim.live.play import play, write_database, write_folder
    from babylon_rl.store.postgres import Postgres

    database = Postgres(out, "OUT") if _is_url(out) else None
    played = play(options)
    if database:
        await write_database(played, database)
    else:
        write_folder(played, Path(out))
    return len(played.tables["trajectories"]), database.name if database else Path(out)


def _is_url(out: str) -> bool:
    return "://" in out


def _given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
