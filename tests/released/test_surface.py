"""What programs may rely on. Add to it; never take away.

The JSON keys and the deployments need a home and a server, and are in `test_carrying_on.py`.
"""

import json

import pytest

import babylon_rl
from tests.released import surface
from tests.released.homes import DATA


@pytest.mark.parametrize("section", surface.SECTIONS)
def test_everything_released_is_still_there(release, section):
    released = json.loads((DATA / release / "surface.json").read_text())[section]
    broken = surface.broken_promises(released, surface.SECTIONS[section]())
    assert not broken, "\n".join([f"These break programs written for {release}:", *broken])


@pytest.fixture
def broken_by(monkeypatch):
    """Returns what would break if a public `lambda store, reason=None` became another function."""

    def describe(function):
        monkeypatch.setitem(vars(babylon_rl), "rollback", function)
        return surface.library()

    released = describe(lambda store, reason=None: None)
    return lambda function: surface.broken_promises(released, describe(function))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda store: None, "reason is missing"),
        (lambda store, why=None: None, "reason is missing"),
        (lambda store, reason: None, "reason/default is missing"),
        (lambda store, reason="": None, "reason/default was 'None', and is \"''\""),
        (lambda store, *, reason=None: None, "reason/position is missing"),
        (lambda store, /, reason=None: None, "store/keyword is missing"),
        (lambda store, new=1, reason=None: None, "reason/position was 1, and is 2"),
        (lambda store, reason=None, *, new: None, "new is new, and must be optional"),
    ],
)
def test_a_breaking_change_is_named(broken_by, function, message):
    assert broken_by(function) == [f"/rollback/parameters/{message}"]


@pytest.mark.parametrize(
    "function",
    [
        lambda store, reason=None, new=1: None,
        lambda store, reason=None, **more: None,
        lambda store=None, reason=None: None,
    ],
)
def test_an_addition_passes(broken_by, function):
    assert broken_by(function) == []
