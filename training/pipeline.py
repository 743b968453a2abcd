"""From a data set to a bundle: check, train, export, calibrate, write."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch

from flawlens.bundle import (
    EXTRACTOR,
    FINGERPRINTS,
    IGNORE_MASK,
    PREDICTOR,
    REFERENCE,
    WEIGHTS,
    Bundle,
    check_destination,
    write_bundle,
)
from flawlens.decision import predict_scores
from flawlens.framing import cut_tiles
from flawlens.images import decode
from flawlens.manifest import Manifest, Product, Provenance
from flawlens.parallel import parallel_map
from flawlens.runtime import Graph
from training.backbones import backbone_label
from training.calibration import (
    FEW_PARTS,
    Measured,
    calibrate_concepts,
    choose_thresholds,
    frame_limits,
    logits_of,
    measure,
    rates_among,
    strengthen_answers,
)
from training.data.samples import Dataset
from training.examples import concept_examples, product_photo, reference_photos
from training.export import check_parity, export_predictor
from training.fingerprints import fingerprints_file
from training.options import TrainOptions
from training.photos import Photos, prepare_photos
from training.precision import MOST_LOST, share_of_rejects_lost
from training.progress import Progress, silent
from training.recipes.default import DefaultRun
from training.recipes.paper import PaperRun
from training.recipes.trained import Trained
from training.recipes.visual import Visual, fit_visual
from training.reference import About, Part, choose, pack

PARITY_PHOTOS = 3
MEASURED_GOOD, MEASURED_GOOD_EACH = 100, 30
# A held-out photo this many times further out than the rest probably shows a defect.
OUTLIER_FACTOR = 4


@dataclass(frozen=True)
class Outcome:
    bundle: Bundle
    unlearnable: tuple[str, ...]
    indistinct: tuple[str, ...]  # concepts that no defective photo is labelled as lacking
    suspects: tuple[Path, ...]  # "good" photos that set the thresholds, yet look defective
    products_unnamed_because: str | None


class VisualCache:
    """Keeps the last visual branch, for runs that differ only in their defects or their heads' settings."""

    def __init__(self) -> None:
        self._key: object = None
        self._visuals: dict[bool, Visual] = {}

    def get(self, photos: Photos, options: TrainOptions, int8: bool, progress: Progress) -> Visual:
        key = (photos.good, photos.framer.geometry, photos.framer.ignore_mask, options.backbone, options.seed)
        if key != self._key:
            self._key, self._visuals = key, {}
        if int8 not in self._visuals:
            self._visuals[int8] = fit_visual(photos, options, int8, progress)
        return self._visuals[int8]


def train(
    dataset: Dataset,
    out: Path,
    options: TrainOptions,
    progress: Progress = silent,
    cache: VisualCache | None = None,
) -> Outcome:
    check_destination(out)
    photos = prepare_photos(dataset, options, progress)
    for int8 in (options.precision == "auto", False):
        if options.recipe == "paper":
            trained = PaperRun(photos, options, progress).run()
        else:
            visual = (cache or VisualCache()).get(photos, options, int8, progress)
            trained = DefaultRun(photos, visual, options, progress).run()
        predictor_graph = export_predictor(trained.predictor, len(photos.concepts) + 1)
        checks = _check_export(trained, Graph(predictor_graph), photos, options, progress)
        if checks.get("int8_rejects_lost", 0) <= MOST_LOST:
            break
    return _calibrate_and_write(out, trained, predictor_graph, photos, checks, options, progress)


def _check_export(
    trained: Trained, predictor: Graph, photos: Photos, options: TrainOptions, progress: Progress
) -> dict[str, float]:
    exact = Graph(trained.float_graph)
    samples = [*photos.held_out[:PARITY_PHOTOS], *photos.defects[:PARITY_PHOTOS]]
    tiles = (
        (sample.path, cut_tiles(photos.framer.geometry, photos.frame(sample))[0])
        for sample in progress(samples, "Checking the export", len(samples))
    )
    checks = {"parity_difference": check_parity((trained.extractor, trained.predictor), (exact, predictor), tiles)}
    if trained.int8_graph:
        checks["int8_rejects_lost"] = share_of_rejects_lost(
            exact, Graph(trained.int8_graph), predictor, photos, options
        )
    return checks


def _calibrate_and_write(
    out: Path,
    trained: Trained,
    predictor_graph: bytes,
    photos: Photos,
    checks: dict[str, float],
    options: TrainOptions,
    progress: Progress,
) -> Outcome:
    graph = trained.int8_graph or trained.float_graph
    predictor, geometry = Graph(predictor_graph), photos.framer.geometry
    samples = [
        *photos.held_out,
        *photos.good[: max(MEASURED_GOOD, MEASURED_GOOD_EACH * len(photos.products))],
        *photos.defects,
        *photos.synthetic,
    ]
    measured = list(
        progress(parallel_map(partial(measure, Graph(graph), photos), samples), "Calibrating", len(samples))
    )
    held_out, trained_on = measured[: len(photos.held_out)], measured[len(photos.held_out) :]
    real = [one for one in measured if not one.sample.synthetic]
    good, defects = ([one for one in real if one.sample.defective == side] for side in (False, True))

    groups, rates = [sample.group for sample in photos.held_out], rates_among(photos.held_out, options)
    has_rare_product = len(photos.products) > 1 and any(p.parts_held_out < FEW_PARTS for p in photos.products)
    if rates != options:
        checks["held_out_were_doubted"] = 1
    thresholds, calibration = choose_thresholds(
        predict_scores(predictor, logits_of(held_out)), groups, rates, has_rare_product
    )
    concepts = calibrate_concepts(photos, held_out, trained_on, trained.unseen_logits, rates)
    if options.recipe == "default":
        concepts = strengthen_answers(concepts, predictor, thresholds.reject)
    if len(unseen := _unseen_logits(defects, trained)):
        checks["unseen_defects"] = len(unseen)
        checks["unseen_defects_held"] = int((predict_scores(predictor, unseen) > thresholds.review).sum())

    files = reference_photos(held_out)
    references = tuple(files)
    for index, concept in enumerate(concepts[:-1]):
        examples = concept_examples(index, concept, real[len(held_out) :], geometry)
        concepts[index] = concept.model_copy(update={"examples": tuple(examples)})
        files |= examples
    files |= {EXTRACTOR: graph, PREDICTOR: predictor_graph, WEIGHTS: _weights(trained)}
    files[FINGERPRINTS] = fingerprints_file(photos.fingerprints.values())
    if options.recipe == "default":
        carried = choose(_known_parts(photos, measured), geometry, len(photos.products))
        files[REFERENCE], checks["carried_photos"] = pack(carried), len(carried)
    products = []
    for index, product in enumerate(photos.products if len(photos.products) > 1 else ()):
        name, files[name] = product_photo(index, decode(product.good[0].path))
        products.append(
            Product(name=product.name, good_photos=len(product.good), held_out=len(product.held_out), reference=name)
        )
    if photos.framer.ignore_mask:
        files[IGNORE_MASK] = photos.framer.ignore_mask

    manifest = Manifest(
        input=geometry,
        concepts=tuple(concepts),
        thresholds=thresholds,
        calibration=calibration,
        frame=frame_limits(photos, good, defects),
        references=references,
        products=tuple(products),
        training=Provenance(
            recipe=options.recipe,
            backbone=backbone_label(options.backbone),
            precision="int8" if trained.int8_graph else "float32",
            good_photos=trained.good_photos,
            defect_photos=Counter(sample.kind for sample in photos.defects),
            synthetic_photos=Counter(sample.kind for sample in photos.synthetic),
            labelled_by_model=photos.labelled_by_model,
            settings=options.model_dump(
                mode="json", exclude={"recipe", "backbone", "text_model", "ignore", "pretrain_on"}
            )
            | {"pretrained_on_products": options.pretrain_on is not None},
            measured=checks,
        ),
        checksums={},
    )
    return Outcome(
        write_bundle(out, manifest, files),
        photos.unlearnable,
        _indistinct(photos),
        _suspects(held_out),
        photos.products_unnamed_because,
    )


def _known_parts(photos: Photos, measured: Sequence[Measured]) -> list[Part]:
    held_out = set(photos.held_out)
    return [
        Part(
            About(
                digest=photos.fingerprints[one.sample],
                kind=one.sample.kind,
                group=one.sample.group,
                concepts=dict(one.sample.concepts),
                rehearsed=one.sample.synthetic or not (one.sample.defective or one.sample in held_out),
                original=True,
                product=one.seen.product,
            ),
            partial(photos.frame, one.sample),
        )
        for one in measured
    ]


def _unseen_logits(defects: Sequence[Measured], trained: Trained) -> np.ndarray:
    """Whole rows of logits, for the defects that some head was not trained on."""
    unseen = []
    for one in defects:
        missing = np.full(len(one.seen.logits) - 1, np.nan)
        unseen.append(np.append(trained.unseen_logits.get(one.sample, missing), one.seen.logits[-1]))
    return np.array([row for row in unseen if not np.isnan(row).any()])


def _indistinct(photos: Photos) -> tuple[str, ...]:
    defects = [concept.name for concept in photos.concepts if concept.kind == "defect"]
    lacked = {name for s in (*photos.defects, *photos.synthetic) for name, present in s.concepts.items() if not present}
    return tuple(name for name in defects if name not in lacked) if len(defects) > 1 else ()


def _suspects(held_out: Sequence[Measured]) -> tuple[Path, ...]:
    scores = logits_of(held_out)[:, -1]
    median, high = np.percentile(scores, [50, 90])
    limit = median + OUTLIER_FACTOR * max(high - median, 1)
    return tuple(one.sample.path for one, score in zip(held_out, scores, strict=True) if score > limit)


def _weights(trained: Trained) -> bytes:
    parts = {"extractor": trained.extractor, "predictor": trained.predictor}
    return safetensors.torch.save(
        {
            f"{part}.{name}": value.contiguous()
            for part, module in parts.items()
            for name, value in module.state_dict().items()
        }
    )
