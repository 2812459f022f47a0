"""Windows: spans of whole UTC hours, named `YYYY-MM-DDTHH:00` by their start."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from babylon_rl.errors import SettingsError
from babylon_rl.ingestion.values import EPOCH


@dataclass(frozen=True, order=True)
class Window:
    """A time with no zone is taken as UTC, never as the machine's.

    >>> Window.containing(datetime(2025, 1, 15, 10, 59), hours=1).previous().id
    '2025-01-15T09:00'
    """

    start: datetime
    hours: int = 1

    @classmethod
    def containing(cls, time: datetime, hours: int = 1) -> "Window":
        """Windows are counted from 1970, so lengths that divide 24 start at midnight."""
        length = timedelta(hours=hours)
        return cls(EPOCH + (_in_utc(time) - EPOCH) // length * length, hours)

    @classmethod
    def current(cls, hours: int = 1) -> "Window":
        return cls.containing(datetime.now(UTC), hours)

    @classmethod
    def from_id(cls, window_id: str, hours: int = 1) -> "Window":
        try:
            start = datetime.strptime(window_id, "%Y-%m-%dT%H:00").replace(tzinfo=UTC)
        except ValueError:
            raise SettingsError(
                f"{window_id!r} is not a window id. Write it as 2025-01-15T10:00, in UTC."
            ) from None
        return cls.containing(start, hours)

    @classmethod
    def between(cls, first: datetime, last: datetime, hours: int = 1) -> Iterator["Window"]:
        """From the window that holds `first` to the one that holds `last`."""
        window = cls.containing(first, hours)
        while window.start <= _in_utc(last):
            yield window
            window = cls(window.end, hours)

    @property
    def id(self) -> str:
        return f"{self.start:%Y-%m-%dT%H}:00"

    @property
    def end(self) -> datetime:
        return self.start + timedelta(hours=self.hours)

    def previous(self, count: int = 1) -> "Window":
        return Window(self.start - timedelta(hours=self.hours * count), self.hours)

    def __contains__(self, time: datetime) -> bool:
        return self.start <= _in_utc(time) < self.end

    def is_complete(self, grace_minutes: float = 0, now: datetime | None = None) -> bool:
        return _in_utc(now or datetime.now(UTC)) >= self.end + timedelta(minutes=grace_minutes)


def window_id_of(hour: datetime | None, hours: int) -> str | None:
    return Window.containing(hour, hours).id if hour else None


def _in_utc(time: datetime) -> datetime:
    return time if time.tzinfo else time.replace(tzinfo=UTC)
