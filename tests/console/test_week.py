"""The console in a real browser, and the commands that show the same records."""

import asyncio
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

from babylon_rl.console.app import console_app
from babylon_rl.settings import load_settings
from tests.console.week import MARKED_AGENT, MARKUP, play_week
from tests.services import web_app

SECTIONS = ["/", "/week", "/versions", "/data", "/decisions"]
READ_PAGE = """() => ({
    title: document.title,
    text: document.body.innerText,
    injected: document.querySelectorAll("script, img").length,
    lines: document.querySelectorAll("polyline").length,
    parts: Object.fromEntries([...document.querySelectorAll("[id]")].map(e => [e.id, e.innerText])),
    rows: Object.fromEntries([...document.querySelectorAll("section[id]")].map(e => [
        e.id, [...e.querySelectorAll("tbody tr")].map(r => [...r.cells].map(c => c.innerText)),
    ])),
})"""


def look(page):
    """Return what the open page says at a laptop's width, and its width on a phone."""
    seen = SimpleNamespace(**page.evaluate(READ_PAGE))
    page.set_viewport_size({"width": 360, "height": 720})
    seen.phone_width = page.evaluate("document.documentElement.scrollWidth")
    page.set_viewport_size({"width": 1280, "height": 720})
    return seen


def stored(home):
    with closing(sqlite3.connect(home / "store.db")) as db:
        return list(db.iterdump())


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    folder = tmp_path_factory.mktemp("week")
    chosen = {"home": folder / "home", "benchmark.evidence": "scenarios", "windows.hours": 24}
    chosen |= {"gate.tests_per_day": 1}  # Its trials are then short, and none is a close call.
    settings = load_settings(chosen, ambient=False)
    with ThreadPoolExecutor() as apart:  # An event loop may be running in this thread.
        apart.submit(asyncio.run, play_week(settings, folder / "logs")).result()
    return settings


@pytest.fixture(scope="module")
def tour(week, browser, tmp_path_factory):
    """An operator's walk through an empty home, and then by links and forms through the week."""
    pages, empty_pages = {}, {}

    def walk(page):
        def click(name, target):
            with page.expect_navigation():
                page.locator(target).first.click()
            pages[name] = look(page)

        for path in SECTIONS:
            assert page.goto(empty_url + path).ok
            empty_pages[path] = look(page)
        page.goto(url)
        pages["now"] = look(page)
        click("week", "nav >> text=The week")
        click("run", "#calendar a.rejected")
        click("report", "#results >> text=Report")
        page.goto(f"{url}/versions")
        pages["versions"] = look(page)
        click("version", "#versions >> text=v1.0.3")
        click("compare", "button >> text=Compare")
        click("data", "nav >> text=Data")
        click("decisions", ".tabs >> text=Decisions")
        click("older", "a[rel=next]")
        page.select_option("[name=trade]", "settled")
        page.select_option("[name=served_by]", "v1.0.3")
        click("filtered", "button >> text=Filter")
        click("decision", "#decisions td a")
        page.goto(f"{url}/decisions?{urlencode({'agent_id': MARKED_AGENT})}")
        pages["marked list"] = look(page)
        click("marked", "#decisions td a")

    empty = load_settings({"home": tmp_path_factory.mktemp("empty") / "home"}, ambient=False)
    before = stored(week.home)
    with web_app(console_app(week)) as url, web_app(console_app(empty)) as empty_url:
        _, requests = browser(f"{url}/health", walk)
    return SimpleNamespace(
        pages=pages,
        empty_pages=empty_pages,
        outside=[asked for asked in requests if not asked.startswith((url, empty_url, "data:"))],
        wrote=stored(week.home) != before or empty.home.exists(),
    )


def amount(text):
    return float(text.replace("\N{MINUS SIGN}", "-").replace(",", ""))


def test_it_only_reads_and_fetches_nothing_from_outside(tour):
    assert not tour.wrote
    assert tour.outside == []


def test_an_empty_home_says_on_each_page_what_is_missing(tour):
    hints = ["No trajectory yet", "No run to show", "No model yet", "no trajectory", "No scored"]
    for path, hint in zip(SECTIONS, hints, strict=True):
        assert hint in tour.empty_pages[path].text
    assert "Base model" in tour.empty_pages["/"].parts["archetypes"]


def test_no_page_is_wider_than_a_phone(tour):
    seen = tour.pages | tour.empty_pages
    assert [name for name, page in seen.items() if page.phone_width > 360] == []


def test_markup_stays_text(tour):
    for page in tour.pages.values():
        assert (page.injected, page.title.endswith("babylon-rl")) == (0, True)
    marked = tour.pages["marked"].parts
    assert marked["prompt"].count(MARKUP) == 2
    assert MARKUP in marked["reply"]
    assert MARKUP in marked["origin"]
    assert MARKED_AGENT in marked["origin"]
    assert MARKUP in tour.pages["week"].parts["changes"]
    assert MARKUP in tour.pages["report"].parts["examples"]


def test_now_shows_what_serves_and_what_is_awaited(tour):
    words = " ".join(tour.pages["now"].parts["archetypes"].split())
    for said in ("live v1.0.5", "canary v1.0.6 serves 25% of agents", "shadow v1.0.7"):
        assert said in words
    assert "readiness.min_groups" in words


def test_the_week_shows_each_run_and_each_versions_pnl(tour, week):
    page = tour.pages["week"]
    totals = " ".join(page.parts["totals"].split())
    assert totals.endswith("Runs 8 Promoted 4 Rejected 3 Rolled back 1 Failed 1")
    assert "v1.0.1 is live again" in page.parts["changes"]
    with closing(sqlite3.connect(week.home / "store.db")) as db:
        earned = db.execute("""
            SELECT served_by, total(value ->> 'profit')
            FROM scores JOIN trajectories t ON t.key = scores.key, json_each(decisions)
            WHERE waiting = 0 AND served_by LIKE 'v%' GROUP BY served_by
        """).fetchall()
    shown = {row[0]: amount(row[2]) for row in page.rows["pnl"]}
    assert [version for version, _ in earned] == ["v1.0.1", "v1.0.3", "v1.0.5"]
    for version, pnl in earned:
        assert shown[version] == round(pnl)
    assert page.lines == len(shown)


def test_a_run_leads_to_its_report(tour):
    assert "unreadable to the game" in tour.pages["run"].parts["reason"]
    assert tour.pages["report"].title == "v1.0.0 rejected · babylon-rl"


def test_versions_that_differ_in_a_setting_look_different(tour):
    assert "Learning rate" in tour.pages["versions"].parts["versions"]
    compared = tour.pages["compare"]
    assert compared.rows["settings"] == [["training.learning_rate", "0.0005", "0.001"]]
    assert compared.lines == 2 * tour.pages["version"].lines > 0


def test_a_version_shows_its_lineage_checks_and_history(tour):
    parts = tour.pages["version"].parts
    assert re.findall(r"v1\.0\.\d", parts["lineage"]) == ["v1.0.1", "v1.0.3"]
    assert "Beats the live model" in parts["verdict"]
    assert parts["history"].split("\n")[1] == "rolled back"


def test_the_funnel_accounts_for_every_trajectory(tour, week, cli):
    parts = tour.pages["data"].parts
    funnel = parts["funnel"].replace(",", "")
    accepted, *_, left = map(int, re.findall(r"^(\d+)$", funnel, re.MULTILINE))
    assert accepted == len(cli("trajectories", "--home", week.home))
    assert accepted - sum(map(int, re.findall(r"less (\d+)", funnel))) == left > 0
    assert "invalid_json" in parts["rejects"]
    assert "Trade" in parts["actions"]
    assert "Median" in parts["lengths"]


def test_decisions_are_filtered_and_paged(tour):
    first, older, filtered = (
        tour.pages[name].rows["decisions"] for name in ("decisions", "older", "filtered")
    )
    assert len(first) >= 25
    assert {row[0] for row in first}.isdisjoint(row[0] for row in older)
    assert {(row[2], row[3]) for row in filtered} == {("v1.0.3", "Trade")}


def test_a_decision_shows_the_other_actions_and_parts_that_add_up(tour):
    parts = tour.pages["decision"].parts
    assert "Available Prediction Markets" in parts["prompt"]
    assert (parts["alternatives"].count("Buy "), parts["alternatives"].count("chosen")) == (6, 1)
    *components, total = tour.pages["decision"].rows["reward"]
    assert [row[0] for row in components] == ["P&L", "Format", "Reasoning", "Behaviour"]
    assert sum(amount(row[-1]) for row in components) == pytest.approx(amount(total[-1]), abs=3e-3)


def test_runs_lists_each_run_with_its_version(week, cli):
    listed = cli("runs", "--home", week.home, "--limit", 3)
    assert [run["outcome"] for run in listed] == ["promoted", "promoted", "failed"]
    assert listed[0]["results"][0]["version"] == "v1.0.6"
    assert re.search(r"v1.0.4 +rejected", cli("runs", "--home", week.home, as_json=False).stdout)


def test_models_show_gives_the_lineage_the_checks_and_the_report(week, cli):
    shown = cli("models", "show", "v1.0.5", "--home", week.home)
    assert [ancestor["version"] for ancestor in shown["ancestors"]] == ["v1.0.1"]
    assert shown["children"] == ["v1.0.6", "v1.0.7"]
    assert {check["status"] for check in shown["checks"]} == {"passed"}
    assert shown["report_path"] == str(week.home / "reports/v1.0.5.html")
    unjudged = cli("models", "show", "v1.0.7", "--home", week.home, as_json=False).stdout
    assert "v1.0.1 > v1.0.5 > v1.0.7" in unjudged
    assert "no version" in cli("models", "show", "v9", "--home", week.home, code=2)["error"]


def test_models_diff_gives_the_settings_that_differ(week, cli):
    words = ["models", "diff", "v1.0.0", "v1.0.1", "--home", week.home]
    diff = cli(*words)
    assert diff["settings"] == {"training.learning_rate": [0.005, 0.0005]}
    assert [figures["verdict"] for figures in diff["figures"]] == ["rejected", "promoted"]
    assert re.search(r"learning_rate +0.005 +0.0005", cli(*words, as_json=False).stdout)
