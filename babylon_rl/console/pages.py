"""What every page shares: the settings, the store, and rendering a template."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, Request, Response

from babylon_rl.evaluation.pages import render_page
from babylon_rl.settings import Settings
from babylon_rl.store.database import Store, read_only_store

# No page has a script, so the browser is told to run none, and to fetch nothing from elsewhere.
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; "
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


def render(template: str, **values: Any) -> Response:
    """Answer with one of the console's pages."""
    page = render_page(__package__, template, **values)
    return Response(page, media_type="text/html", headers=HEADERS)
