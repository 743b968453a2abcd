"""Do the maps point at the defects? Compares them with the data set's masks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel

from flawlens.errors import DataError
from flawlens.heatmap import to_photo
from flawlens.manifest import Geometry
from training.data.samples import Sample
from training.evaluation.metrics import Estimate, Flags, aupro, bootstrap, pixel_auroc, pixel_counts, pixel_f1

SIDE = 256
LEVELS = 2048
RESAMPLES = 100
WHOLE_PHOTO = Geometry(frame=(SIDE, SIDE), tile=(SIDE, SIDE))


class PixelFigures(BaseModel):
    auroc: Estimate | None
    best_f1: Estimate | None
    aupro: Estimate | None


def open_mask(path: Path) -> Flags:
    """Any value above 0 is a defect, as VisA numbers its kinds."""
    try:
        with Image.open(path) as file:
            values = np.asarray(file if file.mode in ("P", "I;16") else file.convert("L"))
    except OSError as error:
        raise DataError(f"{path} cannot be read as a mask: {error}") from error
    # Masks drawn up to 255 may have soft edges.
    return values > (127 if values.max() == 255 else 0)


def read_mask(sample: Sample) -> Flags | None:
    """At SIDE x SIDE, or None if there is no mask."""
    if not sample.defective:
        return np.zeros((SIDE, SIDE), np.bool_)
    if sample.mask is None:
        return None
    return np.asarray(Image.fromarray(open_mask(sample.mask)).resize((SIDE, SIDE), Image.Resampling.NEAREST))


def _on_photo(values: NDArray[np.floating], geometry: Geometry) -> NDArray[np.float32]:
    return np.asarray(to_photo(values, geometry, (SIDE, SIDE), outside=float(values.min())))


def _counted(
    samples: Sequence[Sample], maps: Sequence[NDArray[np.floating]], geometry: Geometry
) -> tuple[NDArray[np.float32], list[str]]:
    """Pixels are counted in levels, so memory grows with the number of photos and not with their size."""
    stride = max(1, sum(values.size for values in maps) // 1_000_000)
    pooled = np.concatenate([values.ravel()[::stride] for values in maps])
    # Half of the edges follow the values' own spread, and half reach evenly into the rare high ones.
    even = np.linspace(pooled.min(), pooled.max(), LEVELS // 2)
    edges = np.sort([*np.quantile(pooled, np.linspace(0, 1, LEVELS // 2 - 1)), *even])
    counted, groups = [], []
    for sample, values in zip(samples, maps, strict=True):
        if (mask := read_mask(sample)) is not None:
            counted.append(pixel_counts(np.searchsorted(edges, _on_photo(values, geometry)), mask, LEVELS))
            groups.append(sample.group)
    return np.stack(counted), groups


def _has_masks(samples: Sequence[Sample]) -> bool:
    return any(sample.mask for sample in samples if sample.defective)


def pixel_auroc_of(
    samples: Sequence[Sample], maps: Sequence[NDArray[np.floating]], geometry: Geometry = WHOLE_PHOTO
) -> float | None:
    return pixel_auroc(_counted(samples, maps, geometry)[0].sum(0, np.float64)) if _has_masks(samples) else None


def pixel_figures(
    samples: Sequence[Sample], maps: Sequence[NDArray[np.floating]], geometry: Geometry = WHOLE_PHOTO
) -> PixelFigures | None:
    if not _has_masks(samples):
        return None
    counted, groups = _counted(samples, maps, geometry)
    counts = counted.reshape(len(counted), -1)

    def total(rows: NDArray[np.intp]) -> NDArray[np.float64]:
        summed = np.bincount(rows, minlength=len(counts)).astype(np.float32) @ counts
        return np.asarray(summed, np.float64).reshape(3, LEVELS)

    return PixelFigures(
        auroc=bootstrap(lambda rows: pixel_auroc(total(rows)), groups, RESAMPLES),
        best_f1=bootstrap(lambda rows: pixel_f1(total(rows)), groups, RESAMPLES),
        aupro=bootstrap(lambda rows: aupro(total(rows)), groups, RESAMPLES),
    )


def peak_is_on_defect(evidence: NDArray[np.floating], mask: Flags, geometry: Geometry) -> bool:
    """Within 1/24 of the photo's side, which is one cell of the default recipe's map."""
    row, column = (int(index) for index in np.unravel_index(_on_photo(evidence, geometry).argmax(), (SIDE, SIDE)))
    reach = round(SIDE / 24)
    return bool(mask[max(0, row - reach) : row + reach + 1, max(0, column - reach) : column + reach + 1].any())
