"""What every page shares: the settings, the store, and rendering a template."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Depends, Request, Response
from jinja2 import Environment, PackageLoader, StrictUndefined

from babylon_rl.console.wording import FILTERS
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store, read_only_store

# No page has a script, so the browser is told to run none, and to fetch nothing from elsewhere.
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self' 'unsafe-inline'; "
    "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def _settings(request: Request) -> Settings:
    settings: Settings = request.app.state.settings
    return settings


async def _store(request: Request) -> AsyncIterator[Store]:
    """Open the store afresh for each request, since it may have been made or restored since."""
    async with read_only_store(_settings(request)) as store:
        yield store


PageSettings = Annotated[Settings, Depends(_settings)]
PageStore = Annotated[Store, Depends(_store)]


def link(path: str, **query: object) -> str:
    """Return the address of a page, with those of the parameters that have a value."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= FILTERS
_TEMPLATES.globals["link"] = link


def render(template: str, **values: Any) -> Response:
    """Render a page. Every value is escaped, so an agent's text stays text."""
    html = _TEMPLATES.get_template(f"{template}.html").render(values, now=datetime.now(UTC))
    # A log may hold half of a surrogate pair, which UTF-8 cannot.
    return Response(html.encode(errors="replace"), media_type="text/html", headers=HEADERS)
