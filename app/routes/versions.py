"""Bundles out and in, for `flawlens adapt`."""

from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from app.dependencies import Admin, App
from app.refusals import RefusalError
from flawlens.archive import unzip_bundle, zip_bundle
from flawlens.records import ModelState

router = APIRouter(prefix="/v1/models/{name}", tags=["models"])

ZIP = {"application/zip": {"schema": {"type": "string", "format": "binary"}}}


@router.get("/bundles/{version}", response_class=Response, responses={200: {"content": ZIP}})
def download_bundle(name: str, version: str, app: App, _: Admin) -> Response:
    """A known version's files, as a zip."""
    return Response(zip_bundle(app.registry.known_bundle(name, version)), media_type="application/zip")


@router.post("/candidates", openapi_extra={"requestBody": {"required": True, "content": ZIP}})
async def propose_bundle(name: str, request: Request, app: App, caller: Admin) -> ModelState:
    """Offer an adapted version, as a zip. It goes live only if it checked as no worse and was allowed to."""
    app.registry.live(name)
    with TemporaryFile() as archive, TemporaryDirectory() as folder:
        async for chunk in request.stream():
            archive.write(chunk)
        bundle = await run_in_threadpool(unzip_bundle, archive, Path(folder, name))
        if not bundle.manifest.adaptation:
            raise RefusalError("This bundle was not made by adaptation. Put a retrained one in the models folder.")
        await run_in_threadpool(app.registry.take_up, name, bundle, caller.name, in_folder=False)
    return app.registry.state(name)
