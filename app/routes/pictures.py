"""Photos and heatmaps. They are drawn when they are asked for."""

import io
from collections.abc import Callable
from mimetypes import guess_type
from typing import Any

from fastapi import APIRouter, Response
from PIL import Image

from app.dependencies import App, run_in
from app.refusals import NotFoundError
from app.services import Services
from flawlens.images import decode

router = APIRouter(prefix="/v1", tags=["pictures"], default_response_class=Response)

LONGEST_PREVIEW_SIDE = 4096
# A part's pictures never change, which lets a page fetch the next part's ahead of time.
CACHE = {"Cache-Control": "private, max-age=3600"}


def _gives(media_type: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {}}}}


@router.get("/inspections/{id}/heatmap.png", responses=_gives("image/png"))
async def heatmap(id: str, app: App, concept: str | None = None) -> Response:
    """A transparent layer of the photo's size. With `concept`, it shows where that concept's evidence lies."""
    return await _draw(app, lambda: app.reviews.part(id).inspection.heatmap(concept), "PNG", compress_level=1)


@router.get("/inspections/{id}/preview.jpg", responses=_gives("image/jpeg"))
async def preview(id: str, app: App) -> Response:
    """The photo as the model read it: upright, 8-bit, and in a format that every browser shows."""

    def shrink() -> Image.Image:
        photo = decode(_photo(app, app.reviews.photo_name(id)))
        photo.thumbnail((LONGEST_PREVIEW_SIDE, LONGEST_PREVIEW_SIDE))
        return photo

    return await _draw(app, shrink, "JPEG", quality=92)


@router.get("/inspections/{id}/image", responses=_gives("image/*"))
async def image(id: str, app: App) -> Response:
    """The uploaded file, byte for byte."""
    name = await run_in(app.painters, lambda: app.reviews.photo_name(id))
    content = await run_in(app.painters, lambda: _photo(app, name))
    return Response(content, media_type=guess_type(name)[0] or "image/webp", headers=CACHE)


@router.get("/models/{name}/versions/{version}/{file:path}", responses=_gives("image/jpeg"))
def example(name: str, version: str, file: str, app: App) -> Response:
    """One of a version's reference photos or concept examples."""
    bundle = app.registry.known_bundle(name, version)
    if file not in bundle.manifest.pictures:
        raise NotFoundError("This version has no such example.")
    return Response(bundle.read(file), media_type="image/jpeg", headers=CACHE)


def _photo(app: Services, name: str) -> bytes:
    try:
        return app.stores.photos.get(name)
    except FileNotFoundError:
        raise NotFoundError("This photo is missing from storage.") from None


async def _draw(app: Services, draw: Callable[[], Image.Image], kind: str, **options: int) -> Response:
    def encode() -> bytes:
        buffer = io.BytesIO()
        draw().save(buffer, kind, **options)
        return buffer.getvalue()

    return Response(await run_in(app.painters, encode), media_type=f"image/{kind.lower()}", headers=CACHE)
