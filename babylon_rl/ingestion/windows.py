"""Windows: spans of whole UTC hours, named `YYYY-MM-DDTHH:00` by their start."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from babylon_rl.errors import SettingsError
from babylon_rl.ingestion.values import EPOCH


@dataclass(frozen=True, order=True)
class Window:
    """A span of whole hours. A time with no zone is taken as UTC, never as the machine's.

    >>> Window.containing(datetime(2025, 1, 15, 10, 59), hours=1).previous().id
    '2025-01-15T09:00'
    """

    start: datetime
    hours: int = 1

    @classmethod
    def containing(cls, time: datetime, hours: int = 1) -> "Window":
        """Return the window that holds a time.

        Windows are counted from 1970, so lengths that divide 24 start at midnight.
        """
        length = timedelta(hours=hours)
        return cls(EPOCH + (_in_utc(time) - EPOCH) // length * length, hours)

    @classmethod
    def current(cls, hours: int = 1) -> "Window":
        """Return the window that holds the present moment."""
        return cls.containing(datetime.now(UTC), hours)

    @classmethod
    def from_id(cls, window_id: str, hours: int = 1) -> "Window":
        """Return the window that holds the hour which an id names."""
        try:
            start = datetime.strptime(window_id, "%Y-%m-%dT%H:00").replace(tzinfo=UTC)
        except ValueError:
            raise SettingsError(
                f"{window_id!r} is not a window id. Write it as 2025-01-15T10:00, in UTC."
            ) from None
        return cls.containing(start, hours)

    @classmethod
    def between(cls, first: datetime, last: datetime, hours: int = 1) -> Iterator["Window"]:
        """Yield the windows from the one that holds `first` to the one that holds `last`."""
        window = cls.containing(first, hours)
        while window.start <= _in_utc(last):
            yield window
            window = cls(window.end, hours)

    @property
    def id(self) -> str:
        """Its start, written as `YYYY-MM-DDTHH:00`."""
        return f"{self.start:%Y-%m-%dT%H}:00"

    @property
    def end(self) -> datetime:
        """The first moment after it."""
        return self.start + timedelta(hours=self.hours)

    @property
    def span(self) -> tuple[datetime, datetime]:
        """Its start and its end."""
        return self.start, self.end

    def previous(self, count: int = 1) -> "Window":
        """Return the window that is `count` windows earlier."""
        return Window(self.start - timedelta(hours=self.hours * count), self.hours)

    def __contains__(self, time: datetime) -> bool:
        return self.start <= _in_utc(time) < self.end

    def is_complete(self, grace_minutes: float = 0, now: datetime | None = None) -> bool:
        """Tell whether it has ended, and the grace period for late logs has passed."""
        return _in_utc(now or datetime.now(UTC)) >= self.end + timedelta(minutes=grace_minutes)


def window_id_of(hour: datetime | None, hours: int) -> str | None:
    """Return the id of the window of this length that holds an hour, if there is an hour."""
    return Window.containing(hour, hours).id if hour else None


def _in_utc(time: datetime) -> datetime:
    return time if time.tzinfo else time.replace(tzinfo=UTC)
