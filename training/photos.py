"""A data set's training photos: checked, split and ready to read. Pixels are read when needed, never kept."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from flawlens.errors import DataError
from flawlens.framing import Framer
from flawlens.images import SENSOR_BITS, Pixels, decode
from flawlens.manifest import Size
from flawlens.parallel import parallel_map
from training.data.samples import ConceptSpec, Dataset, Sample
from training.data.splits import by_kind, hold_out
from training.fingerprints import fingerprint
from training.geometry import choose_framer
from training.options import TrainOptions
from training.progress import Progress

MIN_GOOD_PHOTOS = 8
HELD_OUT_SHARE = 0.2
HELD_OUT_REJECTS = 3  # with this many above the reject threshold, more photos add little
MAX_DEFECTS = 400
# A photo shows nothing if it varies by under this share of what is usual, and by under this many grey levels.
BLANK_SHARE, BLANK_LEVELS = 0.08, 2.5
THUMBNAIL = (128, 128)


@dataclass(frozen=True)
class Photos:
    framer: Framer
    concepts: tuple[ConceptSpec, ...]  # those that training can learn
    unlearnable: tuple[str, ...]
    good: tuple[Sample, ...]
    held_out: tuple[Sample, ...]  # good photos that only calibration sees
    defects: tuple[Sample, ...]
    synthetic: tuple[Sample, ...]  # defects too, but they set no threshold and count in no figure
    good_sizes: tuple[Size, ...]
    fingerprints: tuple[str, ...]
    fewest_sensor_bits: int | None
    labelled_by_model: str | None

    @property
    def normal(self) -> list[bool]:
        return [concept.kind == "normal" for concept in self.concepts] + [False]

    def frame(self, sample: Sample) -> Pixels:
        return self.framer.frame(decode(sample.path))


def concept_targets(concepts: Sequence[ConceptSpec], samples: Sequence[Sample]) -> np.ndarray:
    """(samples, concepts) of 1, 0, or NaN where there is no label."""
    values = [[sample.concepts.get(concept.name, np.nan) for concept in concepts] for sample in samples]
    return np.array(values, np.float32).reshape(len(samples), len(concepts))


@dataclass(frozen=True)
class _Survey:
    sample: Sample
    size: Size
    digest: str
    spread: float
    sensor_bits: int | None


def _survey(sample: Sample) -> _Survey:
    photo = decode(sample.path)
    small = photo.resize(THUMBNAIL, Image.Resampling.NEAREST).convert("L")
    return _Survey(
        sample, photo.size, fingerprint(sample.path), float(np.asarray(small).std()), photo.info.get(SENSOR_BITS)
    )


def prepare_photos(dataset: Dataset, options: TrainOptions, progress: Progress) -> Photos:
    surveyed = progress(parallel_map(_survey, dataset.train), "Checking photos", len(dataset.train))
    surveys = _without_copies(list(surveyed))
    good = [survey for survey in surveys if not survey.sample.defective]
    if len(good) < MIN_GOOD_PHOTOS:
        raise DataError(
            f"{dataset.root} has too few good photos to train on: {len(good)} different ones, where at least "
            f"{MIN_GOOD_PHOTOS} are needed and 100 or more work best"
        )
    usual_spread = np.median([survey.spread for survey in good])
    if blank := next(
        (survey for survey in good if survey.spread <= min(BLANK_SHARE * usual_spread, BLANK_LEVELS)), None
    ):
        raise DataError(f"{blank.sample.path} is blank, so it would teach the model to pass blank photos; remove it")

    defects, synthetic = (
        _spread_over_kinds(
            [s.sample for s in surveys if s.sample.defective and s.sample.synthetic == made], options.seed
        )
        for made in (False, True)
    )
    fit, held_out = _split_good([survey.sample for survey in good], defects, options)
    if not held_out:
        raise DataError(f"{dataset.root}: the good photos need at least two groups, so that one can be held out")
    targets = concept_targets(dataset.concepts, [*fit, *defects, *synthetic])
    learnable = ((targets == 1).any(axis=0) & (targets == 0).any(axis=0)) & bool(defects or synthetic)
    sizes = tuple(survey.size for survey in good)
    return Photos(
        framer=choose_framer(sizes, options),
        concepts=tuple(concept for concept, known in zip(dataset.concepts, learnable, strict=True) if known),
        unlearnable=tuple(c.name for c, known in zip(dataset.concepts, learnable, strict=True) if not known),
        good=tuple(fit),
        held_out=tuple(held_out),
        defects=tuple(defects),
        synthetic=tuple(synthetic),
        good_sizes=sizes,
        fewest_sensor_bits=min((survey.sensor_bits for survey in good if survey.sensor_bits), default=None),
        labelled_by_model=dataset.labelled_by_model,
        fingerprints=tuple(survey.digest for survey in surveys),
    )


def _without_copies(surveys: list[_Survey]) -> list[_Survey]:
    """A copy on each side of the split would make the thresholds too tight."""
    first: dict[str, _Survey] = {}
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


def _split_good(good: list[Sample], defects: list[Sample], options: TrainOptions) -> tuple[list[Sample], list[Sample]]:
    trained_groups = {sample.group for sample in (*defects, *good) if sample.defective or sample.synthetic}
    free = [sample for sample in good if sample.group not in trained_groups]
    enough = math.ceil(HELD_OUT_REJECTS / options.false_reject_rate) - 1
    fit, held_out = hold_out(free, min(enough, max(3, round(HELD_OUT_SHARE * len(good)))), options.seed)
    fit += [sample for sample in good if sample.group in trained_groups]
    random.Random(options.seed).shuffle(fit)  # a recipe that takes the first few gets a fair sample
    return fit, held_out


def _spread_over_kinds(defects: list[Sample], seed: int) -> list[Sample]:
    """At most MAX_DEFECTS, dropping from the commonest types only."""
    ranked = []
    for samples in by_kind(defects).values():
        random.Random(seed).shuffle(samples)
        ranked += list(enumerate(samples))
    return [sample for _, sample in sorted(ranked, key=lambda entry: entry[0])[:MAX_DEFECTS]]
