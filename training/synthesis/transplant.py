"""Real defects, moved onto good photos at a place that looks like the one they came from."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from scipy import ndimage, signal

from flawlens.heatmap import to_photo
from flawlens.images import decode
from flawlens.inspector import Inspector
from training.brushes import Field
from training.data.samples import Sample
from training.synthesis.generator import Discarded, Made
from training.synthesis.painters import frame_pixel
from training.synthesis.surface import find_part

# In the frame's pixels.
SURROUNDINGS, FEATHER, SEARCH_CELL = 24, 3, 4
ANGLES = 24
NEAR_BEST = 1.3
SHARE_OF_PEAK = 0.45
LARGEST_SHARE = 0.3  # a defect that covers more, such as a part upside down, is not a patch


def locate_defect(inspector: Inspector, sample: Sample) -> Image.Image | None:
    """A rough mask, from the heatmap of a model of the good photos. None if it sees no one place."""
    inspection = inspector.inspect(sample.path)
    anomaly = inspection.observation.anomaly_map
    if inspection.result.verdict == "pass" or inspection.result.reason:
        return None
    usual, size = float(np.median(anomaly)), inspection.observation.size
    fine = np.asarray(to_photo(anomaly, inspector.manifest.input, size, outside=usual))
    areas, _ = ndimage.label(fine >= usual + SHARE_OF_PEAK * (fine.max() - usual))
    if np.mean(inspection.judge.heat(inspection.observation) > 0) > LARGEST_SHARE:
        return None
    return Image.fromarray(areas == areas.flat[fine.argmax()])


@dataclass(frozen=True)
class _Graft:
    sample: Sample
    pixels: Image.Image
    mask: Image.Image
    known: Image.Image  # the crop may reach outside its photo
    brightness: float  # of its whole photo


def _cut(sample: Sample, mask: Image.Image) -> _Graft | None:
    photo = decode(sample.path)
    mask, unit = mask.convert("L").resize(photo.size), frame_pixel(photo)
    box = mask.getbbox()
    if box is None or np.asarray(mask).mean() > 255 * LARGEST_SHARE:
        return None
    across, down = (box[0] + box[2]) // 2, (box[1] + box[3]) // 2
    reach = round(np.hypot(box[2] - box[0], box[3] - box[1]) / 2 + SURROUNDINGS * unit)
    square = (across - reach, down - reach, across + reach, down + reach)
    soft = mask.crop(square).filter(ImageFilter.GaussianBlur(FEATHER * unit)).point(lambda level: min(255, 3 * level))
    known = Image.new("L", photo.size, 255).crop(square)
    return _Graft(sample, photo.crop(square), soft, known, float(np.asarray(photo).mean()))


def _look(picture: Image.Image, brightness: float, cell: int) -> Field:
    """Shade, and the grain in each direction, so that a graft is not laid across the grain."""
    grey = np.asarray(picture.convert("L"), np.float32) / max(brightness, 1)
    layers = (grey, *(2 * np.abs(slope) for slope in np.gradient(grey)))
    return np.stack([np.asarray(Image.fromarray(layer).reduce(cell)) for layer in layers])


class Transplanted:
    name = "transplanted"

    def __init__(self, masks: Mapping[Sample, Image.Image]) -> None:
        self._grafts: dict[str, list[_Graft]] = {}
        for sample, mask in masks.items():
            if graft := _cut(sample, mask):
                self._grafts.setdefault(sample.kind, []).append(graft)

    @property
    def kinds(self) -> list[str]:
        return list(self._grafts)

    def make(self, photo: Image.Image, kind: str, random: np.random.Generator) -> Made:
        graft = self._grafts[kind][random.integers(len(self._grafts[kind]))]
        side, mirrored = round(graft.mask.width * random.uniform(0.85, 1.15)), random.random() < 0.5
        layers = [layer.resize((side, side)) for layer in (graft.pixels, graft.mask, graft.known)]
        if mirrored:
            layers = [layer.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for layer in layers]
        angle, (across, down) = _find_place(photo, layers, graft.brightness, random)
        pixels, soft, known = (layer.rotate(angle, Image.Resampling.BICUBIC) for layer in layers)
        box = (across - side // 2, down - side // 2, across - side // 2 + side, down - side // 2 + side)
        inside = (np.asarray(known) == 255) & (np.asarray(Image.new("1", photo.size, 1).crop(box)))
        new, old = np.asarray(pixels.convert(photo.mode), np.float32), np.asarray(photo.crop(box), np.float32)
        ring = inside & (np.asarray(soft) == 0)
        opacity = Image.fromarray(np.where(inside, np.asarray(soft), 0).astype(np.uint8))
        if not ring.any() or np.asarray(opacity).sum() < 0.5 * np.asarray(soft).sum():
            raise Discarded("the defect did not fit in the photo")
        matched = new * (old[ring].mean(axis=0) + 1) / (new[ring].mean(axis=0) + 1)
        picture, mask = photo.copy(), Image.new("1", photo.size)
        picture.paste(Image.fromarray(matched.clip(0, 255).astype(np.uint8)), box, opacity)
        mask.paste(Image.fromarray(np.asarray(opacity) > 200), box)
        if not mask.getbbox():
            raise Discarded("the defect did not fit in the photo")
        return Made(picture, mask, graft.sample.concepts, graft.sample)


def _find_place(
    photo: Image.Image, layers: list[Image.Image], brightness: float, random: np.random.Generator
) -> tuple[float, tuple[int, int]]:
    """An angle and a centre, drawn from those where the defect's surroundings match about as well as anywhere."""
    cell = max(1, round(SEARCH_CELL * frame_pixel(photo)))
    scene = _look(photo, float(np.asarray(photo).mean()), cell)
    ones, squares = np.ones_like(scene[:1]), np.square(scene).sum(axis=0, keepdims=True)
    angles = np.arange(ANGLES) * 360 / ANGLES + random.uniform(-4, 4)
    sums = np.concatenate([squares, scene, ones])

    def mismatch(angle: float) -> Field:
        pixels, soft, known = (layer.rotate(angle, Image.Resampling.BILINEAR) for layer in layers)
        look = _look(pixels, brightness, cell)
        # Nearer cells count for more. So does the defect's own place a little, or a head would land on a shank.
        covered = np.asarray(soft.reduce(cell), np.float32) / 255
        nearness = ndimage.gaussian_filter(covered, SURROUNDINGS / SEARCH_CELL / 2)
        usable = ndimage.binary_erosion(np.asarray(known.reduce(cell)) == 255)
        ring = (usable * nearness / nearness.max() * (1 - 0.7 * covered))[None].astype(np.float32)
        # The squared difference under the ring, at every place at once.
        kernels = np.concatenate([ring, -2 * ring * look, ring * np.square(look).sum(axis=0)])
        total = signal.fftconvolve(sums, kernels[:, ::-1, ::-1], "same", axes=(1, 2)).sum(axis=0)
        overlap = signal.fftconvolve(ones[0], ring[0, ::-1, ::-1], "same")
        return np.where(overlap > max(0.01, 0.6 * ring.sum()), total / overlap.clip(0.01), np.inf)

    part = Image.fromarray(ndimage.binary_dilation(find_part(photo), iterations=3)).resize(scene.shape[:0:-1])
    costs: NDArray[np.float64] = np.where(np.asarray(part), np.stack([mismatch(angle) for angle in angles]), np.inf)
    if not np.isfinite(costs.min()):
        raise Discarded("the defect did not fit in the photo")
    choices = np.argwhere(costs <= NEAR_BEST * abs(costs.min()))
    turn, row, column = choices[random.integers(len(choices))]
    return float(angles[turn]), (int(column * cell + cell // 2), int(row * cell + cell // 2))
