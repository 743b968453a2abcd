from typing import Annotated

from fastapi import APIRouter, Query

from app.dependencies import Admin, App
from app.schemas import ActivationRequest, Hours, ModelDetail, ThresholdRequest
from app.trends import Overview, Preview
from flawlens.manifest import Thresholds
from flawlens.records import ModelState

router = APIRouter(prefix="/v1/models", tags=["models"])


@router.get("")
def list_models(app: App) -> list[ModelState]:
    """The models that take traffic."""
    return [app.registry.state(name) for name in app.registry.names()]


@router.get("/{name}")
def get_model(name: str, app: App) -> ModelDetail:
    """Every version that has been served or proposed, and the log of changes."""
    return app.registry.detail(name)


@router.delete("/{name}", status_code=204)
def retire(name: str, app: App, caller: Admin) -> None:
    """Stop serving a model whose folder you have removed. Its parts can still be reviewed."""
    app.registry.retire(name, caller.name)


@router.get("/{name}/overview")
def overview(name: str, app: App, hours: Hours = 24) -> Overview:
    """Yield over time, defects by concept, drift by station, and the concepts that people overrule."""
    return app.trends.overview(name, hours)


@router.post("/{name}/reload")
def reload(name: str, app: App, _: Admin) -> ModelState:
    """Take up the bundle in the models folder now, or say why it is refused."""
    app.models_folder.reload(name)
    return app.registry.state(name)


@router.post("/{name}/activate")
def activate(name: str, request: ActivationRequest, app: App, caller: Admin) -> ModelState:
    """Serve a known version, at the thresholds that it last had."""
    app.registry.activate(name, request.version, caller.name)
    return app.registry.state(name)


@router.post("/{name}/rollback")
def roll_back(name: str, app: App, caller: Admin) -> ModelState:
    """Go back to the version before this one."""
    app.registry.roll_back(name, caller.name)
    return app.registry.state(name)


@router.get("/{name}/thresholds/preview")
def preview_thresholds(name: str, thresholds: Annotated[Thresholds, Query()], app: App) -> Preview:
    """What these thresholds would have done to recent parts."""
    return app.trends.preview(name, thresholds)


@router.put("/{name}/thresholds")
def set_thresholds(name: str, request: ThresholdRequest, app: App, caller: Admin) -> ModelState:
    """Judge new parts by these thresholds. Stored parts keep theirs."""
    app.registry.set_thresholds(
        name, Thresholds(review=request.review, reject=request.reject), request.version, caller.name
    )
    return app.registry.state(name)
