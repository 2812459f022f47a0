"""The seven days that a page covers."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated

from fastapi import Query

from babylon_rl.store.trajectories import Span

Until = Annotated[date | None, Query(ge=date(1970, 2, 1), le=date(9000, 1, 1))]
"""A week's last day, as a page's address gives it."""
_DAYS = 7


@dataclass(frozen=True)
class Week:
    """Seven whole days in UTC."""

    last_day: date

    @property
    def days(self) -> list[datetime]:
        """The start of each day, oldest first."""
        last = datetime.combine(self.last_day, time(), UTC)
        return [last - timedelta(days=back) for back in reversed(range(_DAYS))]

    @property
    def span(self) -> Span:
        """Its first moment, and the first after it."""
        return self.days[0], self.days[-1] + timedelta(days=1)

    @property
    def earlier(self) -> date:
        """The last day of the week before."""
        return self.last_day - timedelta(days=_DAYS)

    @property
    def later(self) -> date | None:
        """The last day of the week after, unless this one reaches the present."""
        later = min(self.last_day + timedelta(days=_DAYS), today())
        return later if later > self.last_day else None


def today() -> date:
    """Return the date in UTC."""
    return datetime.now(UTC).date()
