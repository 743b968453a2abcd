"""A data set's training photos: checked, split and ready to read. Pixels are read when needed, never kept."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flawlens.errors import DataError
from flawlens.framing import Framer
from flawlens.images import Pixels, decode
from flawlens.manifest import Size
from flawlens.parallel import parallel_map
from training.data.samples import ConceptSpec, Dataset, Sample
from training.data.splits import by_kind, hold_out
from training.geometry import choose_framer
from training.options import TrainOptions
from training.products.discovery import Found, find_products
from training.progress import Progress
from training.reference import in_turns
from training.survey import refuse_blank, surveyor, without_copies

MIN_GOOD_PHOTOS = 8
HELD_OUT_SHARE = 0.2
HELD_OUT_REJECTS = 3  # with this many above the reject threshold, more photos add little
MAX_DEFECTS = 400


@dataclass(frozen=True)
class ProductPhotos:
    name: str
    good: tuple[Sample, ...]
    held_out: tuple[Sample, ...]

    @property
    def parts_held_out(self) -> int:
        return len({sample.group for sample in self.held_out})


@dataclass(frozen=True)
class Photos:
    framer: Framer
    concepts: tuple[ConceptSpec, ...]  # those that training can learn
    unlearnable: tuple[str, ...]
    good: tuple[Sample, ...]
    held_out: tuple[Sample, ...]  # good photos that only calibration sees
    defects: tuple[Sample, ...]
    synthetic: tuple[Sample, ...]  # defects too, but they set no threshold and count in no figure
    products: tuple[ProductPhotos, ...]  # `good` and `held_out` take from each in turn
    product_shares: Mapping[Sample, Tensor]
    products_unnamed_because: str | None
    good_sizes: tuple[Size, ...]
    fingerprints: Mapping[Sample, str]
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


def prepare_photos(dataset: Dataset, options: TrainOptions, progress: Progress) -> Photos:
    surveyed = progress(parallel_map(surveyor(options), dataset.train), "Checking photos", len(dataset.train))
    surveys = without_copies(list(surveyed))
    good = [survey for survey in surveys if not survey.sample.defective]
    if len(good) < MIN_GOOD_PHOTOS:
        raise DataError(
            f"{dataset.root} has too few good photos to train on: {len(good)} different ones, where at least "
            f"{MIN_GOOD_PHOTOS} are needed and 100 or more work best"
        )
    refuse_blank({survey.sample.path: survey.spread for survey in good})

    defects, synthetic = (
        _spread_over_kinds(
            [s.sample for s in surveys if s.sample.defective and s.sample.synthetic == made], options.seed
        )
        for made in (False, True)
    )
    sizes = tuple(survey.size for survey in good)
    framer, samples = choose_framer(sizes, options), [survey.sample for survey in good]
    found = Found([""], [samples])
    if options.recipe == "default":
        found = find_products(samples, torch.stack([survey.look for survey in good]), options)
    products = [
        _split_good(name, members, defects, options, len(found.names) > 1)
        for name, members in zip(found.names, found.members, strict=True)
    ]
    fit, held_out = in_turns(p.good for p in products), in_turns(p.held_out for p in products)
    if not held_out:
        raise DataError(f"{dataset.root}: the good photos need at least two groups, so that one can be held out")
    digests = {survey.sample: survey.digest for survey in surveys}
    unseen = {digests[sample] for sample in held_out}
    synthetic = [sample for sample in synthetic if sample.made_from not in unseen]
    targets = concept_targets(dataset.concepts, [*fit, *defects, *synthetic])
    learnable = ((targets == 1).any(axis=0) & (targets == 0).any(axis=0)) & bool(defects or synthetic)
    return Photos(
        framer=framer,
        concepts=tuple(concept for concept, known in zip(dataset.concepts, learnable, strict=True) if known),
        unlearnable=tuple(c.name for c, known in zip(dataset.concepts, learnable, strict=True) if not known),
        good=tuple(fit),
        held_out=tuple(held_out),
        defects=tuple(defects),
        synthetic=tuple(synthetic),
        products=tuple(products),
        product_shares=found.shares,
        products_unnamed_because=found.unnamed_because,
        good_sizes=sizes,
        fewest_sensor_bits=min((survey.sensor_bits for survey in good if survey.sensor_bits), default=None),
        labelled_by_model=dataset.labelled_by_model,
        fingerprints=digests,
    )


def held_out_count(photos: int, options: TrainOptions) -> int:
    enough = math.ceil(HELD_OUT_REJECTS / options.false_reject_rate) - 1
    return min(enough, max(3, round(HELD_OUT_SHARE * photos))) if photos >= MIN_GOOD_PHOTOS else max(1, photos // 3)


def _split_good(
    name: str, good: list[Sample], defects: list[Sample], options: TrainOptions, mixed: bool
) -> ProductPhotos:
    trained_groups = {sample.group for sample in (*defects, *good) if sample.defective or sample.synthetic}
    free = [sample for sample in good if sample.group not in trained_groups]
    doubted = {sample.group for sample in good if sample.doubted}
    fair = [sample for sample in free if sample.group not in doubted]
    pool = fair if len(fair) >= MIN_GOOD_PHOTOS else free
    fit, held_out = hold_out(pool, held_out_count(min(len(good), 3 * len(pool)), options), options.seed)
    in_pool = set(pool)
    fit += [sample for sample in free if sample not in in_pool]
    fit += [sample for sample in good if sample.group in trained_groups]
    random.Random(options.seed).shuffle(fit)  # a recipe that takes the first few gets a fair sample
    if mixed and not held_out:  # a rare product may have been photographed on one part only
        held_out = [fit.pop()]
    return ProductPhotos(name, tuple(fit), tuple(held_out))


def _spread_over_kinds(defects: list[Sample], seed: int) -> list[Sample]:
    """At most MAX_DEFECTS, dropping from the commonest types only."""
    kinds = list(by_kind(defects).values())
    for samples in kinds:
        random.Random(seed).shuffle(samples)
    return in_turns(kinds)[:MAX_DEFECTS]
