import time
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from babylon_rl import BabylonError, Window
from tests.records import START, WINDOW

ZONES = st.integers(-720, 840).map(lambda minutes: timezone(timedelta(minutes=minutes)))
TIMES = st.datetimes(
    datetime.fromisoformat("2000-01-01"), datetime.fromisoformat("2100-01-01"), timezones=ZONES
)
HOURS = st.integers(1, 48)


@given(TIMES, HOURS)
def test_every_moment_is_in_exactly_one_window(moment, hours):
    window = Window.containing(moment, hours)
    assert moment in window
    assert moment not in window.previous()
    assert window.end not in window
    assert window.previous().end == window.start
    assert (
        Window.from_id(window.id, hours)
        == window
        == Window.containing(moment.astimezone(UTC), hours)
    )


@given(TIMES, HOURS, st.integers(0, 20))
def test_a_range_has_no_gaps(last, hours, count):
    newest = Window.containing(last, hours)
    expected = [newest.previous(back) for back in range(count, -1, -1)]
    assert list(Window.between(last - timedelta(hours=hours * count), last, hours)) == expected


def test_a_window_is_complete_once_its_grace_has_passed():
    window = Window.from_id(WINDOW)
    assert not window.is_complete(5, now=window.end + timedelta(minutes=4))
    assert window.is_complete(5, now=window.end + timedelta(minutes=5))
    assert Window.current(24).previous().is_complete()


def test_the_machines_zone_plays_no_part(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Kathmandu")
        time.tzset()
        found = Window.from_id(WINDOW).start, Window.containing(START.replace(tzinfo=None)).id
    time.tzset()
    assert found == (START.replace(minute=0), WINDOW)


def test_a_wrong_id_shows_a_right_one():
    with pytest.raises(BabylonError, match="2025-01-15T10:00"):
        Window.from_id("yesterday")
