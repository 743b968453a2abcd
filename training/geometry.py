"""Choosing how photos become the networks' input."""

import io
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFilter

from flawlens.bundle import IGNORE_MASK
from flawlens.errors import DataError
from flawlens.framing import GRID, Framer
from flawlens.images import decode
from flawlens.manifest import Geometry, Size
from training.options import TrainOptions

DEFAULT_SIDE, PAPER_SIDE = 384, 224
# A defect needs about this many of the frame's pixels to be seen.
VISIBLE_PIXELS = 6
SHORTEST_SIDE = 128
# Up to this many tiles' worth of pixels, one larger tile is cheaper than several that overlap.
LARGEST_SINGLE_TILE = 2.5


def budget_share(size: Size) -> float:
    """Counts of pictures are given for the default size. This is the share of such a count that fits at `size`."""
    return min(1, DEFAULT_SIDE**2 / math.prod(size))


def choose_framer(sizes: Sequence[Size], options: TrainOptions) -> Framer:
    region = _region(sizes, options)
    widths, heights = (np.array(sizes) * (region[2] - region[0], region[3] - region[1])).T
    frame, tile = _frame_and_tile(float(np.median(widths * heights)), float(np.median(widths / heights)), options)
    geometry = Geometry(frame=frame, tile=tile, region=region, ignore=IGNORE_MASK if options.ignore else None)
    return Framer(geometry, _ignore_mask(geometry, sizes, options))


def _frame_and_tile(area: float, aspect: float, options: TrainOptions) -> tuple[Size, Size]:
    if options.recipe == "paper":
        side = _on_grid(options.size or PAPER_SIDE)
        return (side, side), (side, side)
    tile_area = (options.size or DEFAULT_SIDE) ** 2
    shrink = max(1, options.smallest_defect / VISIBLE_PIXELS)
    frame_area = max(tile_area, area / shrink**2)
    width, height = _on_grid(math.sqrt(frame_area * aspect)), _on_grid(math.sqrt(frame_area / aspect))
    if frame_area <= LARGEST_SINGLE_TILE * tile_area:
        return (width, height), (width, height)
    side = _on_grid(math.sqrt(1.5 * tile_area))
    tile_width, tile_height = (length if length <= 1.5 * side else side for length in (width, height))
    return (width, height), (tile_width, tile_height)


def _on_grid(length: float) -> int:
    return max(SHORTEST_SIDE, round(length / GRID) * GRID)


def _region(sizes: Sequence[Size], options: TrainOptions) -> tuple[float, float, float, float]:
    if options.region is None:
        return 0, 0, 1, 1
    if len(set(sizes)) > 1:
        raise DataError("A region is given in pixels, so the good photos must all have one size")
    (left, top, right, bottom), (width, height) = options.region, sizes[0]
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        raise DataError(f"The region {options.region} must be left, top, right, bottom inside {width}x{height}")
    return left / width, top / height, right / width, bottom / height


def _ignore_mask(geometry: Geometry, sizes: Sequence[Size], options: TrainOptions) -> bytes | None:
    if options.ignore is None:
        return None
    mask = decode(options.ignore).convert("L")
    usual = Counter(sizes).most_common(1)[0][0]
    if mask.size != usual:
        raise DataError(f"{options.ignore} is {mask.width}x{mask.height}, but the photos are {usual[0]}x{usual[1]}")
    white = mask.point(lambda value: 255 * (value > 127))
    # Any frame pixel that resizing mixes an ignored pixel into is ignored too.
    touched = Image.fromarray(Framer(geometry).frame(white)[..., 0]).filter(ImageFilter.MaxFilter(3))
    ignored = np.asarray(touched) > 0
    if not ignored.any() or ignored.all():
        raise DataError(f"{options.ignore} must be white where photos are ignored, and black elsewhere")
    buffer = io.BytesIO()
    Image.fromarray(ignored).save(buffer, "PNG")
    return buffer.getvalue()
