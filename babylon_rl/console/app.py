"""The console's web app: its pages, who may see them, and how an error is shown."""

from collections.abc import Mapping

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from babylon_rl.console import data, decision, edge, now, versions, week
from babylon_rl.console.access import check_access
from babylon_rl.console.pages import render
from babylon_rl.errors import BabylonError, RegistryError
from babylon_rl.settings import Settings


def console_app(settings: Settings) -> FastAPI:
    """Build the console. It opens the store for each request, and never writes to it."""
    app = FastAPI(openapi_url=None)
    app.state.settings = settings

    async def guard(request: Request) -> None:
        check_access(request, settings.console_key)

    for pages in (now, edge, week, versions, data, decision):
        app.include_router(pages.router, dependencies=[Depends(guard)])

    @app.get("/health")
    async def health() -> Response:
        return Response("ok", media_type="text/plain")

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: HTTPException) -> Response:
        return _error_page(error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def refuse_address(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return _error_page(400, f"The address's `{first['loc'][-1]}` is wrong: {first['msg']}.")

    @app.exception_handler(BabylonError)
    async def explain(_: Request, error: BabylonError) -> Response:
        return _error_page(404 if isinstance(error, RegistryError) else 503, str(error))

    return app


def _error_page(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    response = render("error", status=status, message=message)
    response.status_code = status
    response.headers.update(headers or {})
    return response
