"""A first look at each photo: its size, its content's fingerprint, and whether it shows anything."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from flawlens.errors import DataError
from flawlens.images import SENSOR_BITS, decode
from flawlens.manifest import Size
from training.backbones import load_backbone
from training.data.samples import Sample
from training.familiarity import Familiarity
from training.fingerprints import fingerprint
from training.options import TrainOptions
from training.recipes.teacher import Teacher

# A photo shows nothing if it varies by under this share of what is usual, and by under this many grey levels.
BLANK_SHARE, BLANK_LEVELS = 0.08, 2.5
THUMBNAIL, USUAL_BRIGHTNESS = (128, 128), 110


@dataclass(frozen=True)
class Survey:
    sample: Sample
    size: Size
    digest: str
    spread: float
    sensor_bits: int | None
    look: Tensor


def spread_of(photo: Image.Image) -> float:
    return float(np.asarray(photo.resize(THUMBNAIL, Image.Resampling.NEAREST).convert("L")).std())


def refuse_blank(spreads: Mapping[Path, float]) -> None:
    least = min(BLANK_SHARE * float(np.median(list(spreads.values()))), BLANK_LEVELS)
    if blank := next((path for path, spread in spreads.items() if spread <= least), None):
        raise DataError(f"{blank} is blank, so it would teach the model to pass blank photos; remove it")


def surveyor(options: TrainOptions) -> Callable[[Sample], Survey]:
    teacher = (
        Teacher(load_backbone(options.backbone), USUAL_BRIGHTNESS, THUMBNAIL) if options.recipe == "default" else None
    )

    def survey(sample: Sample) -> Survey:
        photo, look = decode(sample.path), torch.empty(0)
        if teacher and not sample.defective:
            small = _region(photo, options).resize(THUMBNAIL, Image.Resampling.BILINEAR, reducing_gap=1.0)
            look = Familiarity.look(teacher(torch.tensor(np.asarray(small.convert("RGB"))[None]))[1])[0]
        return Survey(sample, photo.size, fingerprint(sample.path), spread_of(photo), photo.info.get(SENSOR_BITS), look)

    return survey


def _region(photo: Image.Image, options: TrainOptions) -> Image.Image:
    """A region that does not fit is refused later, with the reason."""
    left, top, right, bottom = options.region or (0, 0, 0, 0)
    fits = 0 <= left < right <= photo.width and 0 <= top < bottom <= photo.height
    return photo.crop((left, top, right, bottom)) if fits else photo


def without_copies(surveys: list[Survey]) -> list[Survey]:
    """A copy on each side of the split would make the thresholds too tight."""
    first: dict[str, Survey] = {}
    for survey in surveys:
        kept, copy = first.setdefault(survey.digest, survey).sample, survey.sample
        if kept.defective != copy.defective:
            raise DataError(f"{kept.path} and {copy.path} are the same photo, filed as both good and defective")
        # A photo filed under two defects shows both.
        merged = {
            **copy.concepts,
            **kept.concepts,
            **{name: True for name, on in copy.concepts.items() if on},
        }
        first[survey.digest] = replace(first[survey.digest], sample=replace(kept, concepts=merged))
    return list(first.values())
