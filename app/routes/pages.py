"""The inspectors' pages. They read through the same services as REST, and change things through REST."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from app.dependencies import App
from app.rendering import render
from app.routes.sessions import SIGNED_IN
from app.schemas import Hours, Search
from flawlens.records import TRIAL_STATION

router = APIRouter(include_in_schema=False)

VERSIONS_SHOWN = 20


@router.get("/", dependencies=[SIGNED_IN])
def review_page(request: Request, app: App, model: str = "") -> Response:
    return render(request, "review.html", models=app.registry.names(), model=model, part_id="")


@router.get("/parts/{id}", dependencies=[SIGNED_IN])
def part_page(id: str, request: Request, app: App) -> Response:
    app.reviews.part(id)
    return render(request, "review.html", models=app.registry.names(), model="", part_id=id)


@router.get("/try", dependencies=[SIGNED_IN])
def try_page(request: Request, app: App) -> Response:
    return render(request, "try.html", models=app.registry.names(), station=TRIAL_STATION)


@router.get("/history", dependencies=[SIGNED_IN])
def history_page(search: Annotated[Search, Query()], request: Request, app: App) -> Response:
    models = app.registry.names()
    concepts = {
        c.name for name in models for c in app.registry.live(name).inspector.manifest.concepts if c.kind == "defect"
    }
    filters = search.model_dump(mode="json", exclude_none=True, exclude={"before", "limit"})
    page = app.history.search(search)
    return render(request, "history.html", page=page, filters=filters, models=models, concepts=sorted(concepts))


@router.get("/overview", dependencies=[SIGNED_IN])
def overview_page(request: Request, app: App, model: str = "", hours: Hours = 24) -> Response:
    models = app.registry.names()
    model = model or next(iter(models), "")
    overview = app.trends.overview(model, hours) if model else None
    return render(request, "overview.html", models=models, model=model, hours=hours, overview=overview)


@router.get("/models", dependencies=[SIGNED_IN])
def models_page(request: Request, app: App) -> Response:
    served = app.registry.names()
    unloaded = {name: problem for name, problem in app.registry.problems.items() if name not in served}
    return render(
        request, "models.html", models=[app.registry.detail(name, VERSIONS_SHOWN) for name in served], unloaded=unloaded
    )


@router.get("/docs")
def reference_page(request: Request) -> Response:
    return render(request, "reference.html", api=request.app.openapi())
