from typing import Literal

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from app.dependencies import NEEDS_KEY, App
from app.refusals import UnavailableError

router = APIRouter(tags=["operations"])

FULL_DISK_BYTES = 5_000_000


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@router.get("/healthz")
async def healthz() -> Health:
    """The process is alive."""
    return Health()


@router.get("/readyz")
def readyz(app: App) -> Health:
    """A model is loaded, the disk or the bucket takes photos, and the database is not locked."""
    if not app.registry.names():
        raise UnavailableError("No model is loaded.")
    if app.retention.free_bytes() < FULL_DISK_BYTES:
        raise UnavailableError("The disk is full.")
    app.stores.check_writable()
    return Health()


@router.get("/metrics", dependencies=[NEEDS_KEY], response_class=PlainTextResponse)
def metrics(app: App) -> PlainTextResponse:
    """Prometheus metrics. They show a plant's yield, so they need a key."""
    return PlainTextResponse(generate_latest(app.metrics.registry), media_type=CONTENT_TYPE_LATEST)
