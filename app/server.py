from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from app.dependencies import NEEDS_KEY
from app.errors import handle_errors
from app.gate import Gate
from app.routes import exports, health, inspections, keys, models, pages, pictures, sessions, uploads, versions
from app.services import Services
from app.settings import Settings
from flawlens.records import ErrorBody

STATIC = Path(__file__).parents[1] / "static"
ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorBody, "description": "`error.message` names the cause."} for status in ("4XX", "5XX")
}


def create_app(settings: Settings) -> FastAPI:
    services = Services(settings)

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        with services.running():
            yield

    app = FastAPI(
        title="Flawlens",
        summary="Explainable visual inspection",
        version=version("flawlens"),
        lifespan=lifespan,
        responses=ERRORS,
        generate_unique_id_function=lambda route: route.name,
        # The built-in pages load their scripts from the internet; /docs is ours.
        docs_url=None,
        redoc_url=None,
    )
    app.state.services = services
    handle_errors(app)
    app.add_middleware(Gate, services=services)
    for routes in (uploads, inspections, pictures, models, versions, keys, exports):
        app.include_router(routes.router, dependencies=[NEEDS_KEY])
    for routes in (health, sessions, pages):
        app.include_router(routes.router)
    app.mount("/static", StaticFiles(directory=STATIC), name="static")
    return app
