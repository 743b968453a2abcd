"""The small photos that a bundle carries, for inspectors to compare with."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from flawlens.bundle import EXAMPLES
from flawlens.images import decode, encode_bare
from flawlens.manifest import Concept, Geometry
from training.calibration import Measured

EXAMPLES_EACH = 3
REFERENCE_SIDE, CLOSE_UP_SIDE = 768, 224
CLOSE_UP_SHARE = 0.45  # of a tile


def reference_photos(good: Sequence[Measured]) -> dict[str, bytes]:
    typical = sorted(good, key=lambda one: one.seen.logits[-1])[:EXAMPLES_EACH]
    return {f"{EXAMPLES}/good-{n}.jpg": _jpeg(decode(one.sample.path), REFERENCE_SIDE) for n, one in enumerate(typical)}


def product_photo(index: int, photo: Image.Image) -> tuple[str, bytes]:
    return f"{EXAMPLES}/product-{index}.jpg", _jpeg(photo, REFERENCE_SIDE)


def concept_examples(
    index: int, concept: Concept, measured: Sequence[Measured], geometry: Geometry
) -> dict[str, bytes]:
    """Close-ups of the clearest labelled examples, one for each physical part."""
    showing = [one for one in measured if one.sample.concepts.get(concept.name)]
    by_group = {one.sample.group: one for one in sorted(showing, key=lambda one: one.seen.logits[index])}
    clearest = sorted(by_group.values(), key=lambda one: -one.seen.logits[index])[:EXAMPLES_EACH]
    return {
        f"{EXAMPLES}/concept-{index}-{n}.jpg": _jpeg(_close_up(one, index, concept, geometry), CLOSE_UP_SIDE)
        for n, one in enumerate(clearest)
    }


def _close_up(example: Measured, index: int, concept: Concept, geometry: Geometry) -> Image.Image:
    photo = decode(example.sample.path)
    photo = photo.crop(geometry.region_box(photo.size))
    if concept.kind == "normal":
        return photo
    evidence = example.seen.concept_maps[index]
    row, column = np.unravel_index(evidence.argmax(), evidence.shape)
    side = min(*photo.size, round(CLOSE_UP_SHARE * geometry.tile[0] * photo.width / geometry.frame[0]))
    left = int(np.clip((column + 0.5) / evidence.shape[1] * photo.width - side / 2, 0, photo.width - side))
    top = int(np.clip((row + 0.5) / evidence.shape[0] * photo.height - side / 2, 0, photo.height - side))
    return photo.crop((left, top, left + side, top + side))


def _jpeg(picture: Image.Image, side: int) -> bytes:
    return encode_bare(picture, side, "JPEG", quality=88)
