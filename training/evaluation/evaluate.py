"""Scoring an exported bundle on labelled photos."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from flawlens.decision import Floats, calibrate, sigmoid
from flawlens.errors import DataError
from flawlens.framing import cut_tiles
from flawlens.images import decode
from flawlens.inspector import Inspection, Inspector
from flawlens.manifest import Calibration, Thresholds
from flawlens.observation import BASELINE_OUTPUT
from flawlens.parallel import parallel_map
from flawlens.result import ModelReference, Verdict
from flawlens.spreadsheet import fold
from training.data.samples import Dataset, Sample
from training.evaluation.interventions import InterventionFigures, intervention_figures
from training.evaluation.localisation import PixelFigures, peak_is_on_defect, pixel_figures, read_mask
from training.evaluation.metrics import (
    Estimate,
    Flags,
    Rows,
    auroc,
    bootstrap,
    calibration_error,
    f1,
    mean_known,
    rate,
)
from training.fingerprints import fingerprint, trained_fingerprints
from training.progress import Progress, silent

EXPOSURE_CHANGE = 0.15


class ImageFigures(BaseModel):
    """At the bundle's own thresholds. F1 counts a held part as flagged."""

    auroc: Estimate | None
    f1: Estimate | None
    escape_rate: Estimate | None
    false_reject_rate: Estimate | None
    good_hold_rate: Estimate | None
    review_rate: Estimate | None


class ConceptFigures(BaseModel):
    positives: int
    auroc: Estimate | None
    auroc_among_defective: Estimate | None
    f1: Estimate | None
    calibration_error: Estimate | None
    evidence_on_defect: Estimate | None


class TypeFigures(BaseModel):
    photos: int
    in_training: bool
    auroc: Estimate | None
    held: Estimate | None


class PhotoResult(BaseModel):
    file: str
    kind: str
    score: float
    verdict: Verdict
    reason: str | None


class Evaluation(BaseModel):
    model: ModelReference
    data: str
    concepts_labelled_by_model: str | None = None
    good: int
    defective: int
    left_out_as_trained_on: int
    thresholds: Thresholds
    promised: Calibration
    image: ImageFigures
    visual_auroc: Estimate | None
    concepts_only_auroc: Estimate | None
    exposure: ImageFigures
    exposure_concept_auroc: Estimate | None
    pixel: PixelFigures | None
    concept_mean: ConceptFigures | None
    concepts: dict[str, ConceptFigures]
    concepts_not_learned: list[str]
    types: dict[str, TypeFigures]
    interventions: InterventionFigures | None
    photos: list[PhotoResult]


@dataclass(frozen=True)
class Scored:
    sample: Sample
    inspection: Inspection
    exposed: Inspection  # the same photo, made a little brighter or darker
    baseline: float


def score_photos(inspector: Inspector, samples: Sequence[Sample], progress: Progress) -> list[Scored]:
    gains = np.random.default_rng(0).uniform(1 - EXPOSURE_CHANGE, 1 + EXPOSURE_CHANGE, len(samples))

    def score(index: int) -> Scored:
        photo = decode(samples[index].path)
        exposed = photo.point(lambda level: min(255, round(level * gains[index])))
        inspection = inspector.inspect_photo(photo)
        baseline = float(inspection.observation.logits[-1])
        if len(inspector.manifest.concepts) > 1:
            tiles = cut_tiles(inspector.manifest.input, inspector.framer.frame(photo))
            baseline = max(float(inspector.extractor.run([BASELINE_OUTPUT], tile[None])[0][0]) for tile in tiles)
        changed = inspector.inspect_photo(exposed)
        changed = replace(changed, observation=replace(changed.observation, concept_maps=np.empty(0, np.float32)))
        return Scored(samples[index], inspection, changed, baseline)

    return list(progress(parallel_map(score, range(len(samples))), "Scoring", len(samples)))


def evaluate(bundle: Path, dataset: Dataset, progress: Progress = silent) -> tuple[Evaluation, list[Scored]]:
    """Uses the data set's test photos, or all of a plain folder, less synthetic ones and any that it was made from."""
    inspector = Inspector(bundle, threads=1)
    offered = [sample for sample in dataset.test or dataset.train if not sample.synthetic]
    trained_on = trained_fingerprints(inspector.bundle)
    seen = {sample.group for sample in (*dataset.train, *dataset.test) if fingerprint(sample.path) in trained_on}
    samples = [sample for sample in offered if sample.group not in seen]
    if not samples:
        raise DataError(f"{dataset.root} has no photos that {bundle} was not made from; evaluate on new ones")
    scored = score_photos(inspector, samples, progress)
    manifest, judge = inspector.manifest, inspector.judge
    defective, groups = _labels(scored)
    logits = np.stack([one.inspection.observation.logits for one in scored])
    # As if the visual branch had seen nothing, which is how the paper scores its bottleneck.
    from_concepts = np.array([judge.score(np.append(row[:-1], judge.concepts[-1].low), {}) for row in logits])
    named = list(range(len(manifest.concepts) - 1))
    labelled = [index for index in named if any(manifest.concepts[index].name in s.concepts for s in samples)]
    concepts = _Concepts(inspector, scored)

    return Evaluation(
        model=judge.model,
        data=dataset.name,
        concepts_labelled_by_model=dataset.labelled_by_model,
        good=int((~defective).sum()),
        defective=int(defective.sum()),
        left_out_as_trained_on=len(offered) - len(samples),
        thresholds=manifest.thresholds,
        promised=manifest.calibration,
        image=_image_figures([one.inspection for one in scored], defective, groups),
        visual_auroc=_auroc(defective, logits[:, -1], groups),
        concepts_only_auroc=_auroc(defective, from_concepts, groups) if named else None,
        exposure=_image_figures([one.exposed for one in scored], defective, groups),
        exposure_concept_auroc=concepts.mean(auroc, labelled, exposed=True),
        pixel=pixel_figures(samples, [one.inspection.observation.anomaly_map for one in scored], manifest.input),
        concept_mean=concepts.figures(labelled) if labelled else None,
        concepts={manifest.concepts[index].name: concepts.figures([index]) for index in labelled},
        concepts_not_learned=[c.name for c in dataset.concepts if c.name not in {m.name for m in manifest.concepts}],
        types=_type_figures(inspector, scored),
        interventions=intervention_figures(
            judge,
            samples,
            logits,
            [one.inspection.result.reason for one in scored],
            np.array([one.baseline for one in scored]),
        ),
        photos=[
            PhotoResult(
                file=one.sample.path.relative_to(dataset.root).as_posix(),
                kind=one.sample.kind,
                **one.inspection.result.model_dump(include={"score", "verdict", "reason"}),
            )
            for one in scored
        ],
    ), scored


def _labels(scored: Sequence[Scored]) -> tuple[Flags, list[str]]:
    return np.array([one.sample.defective for one in scored]), [one.sample.group for one in scored]


def _auroc(truth: Flags, scores: Floats, groups: Sequence[str]) -> Estimate | None:
    estimate = bootstrap(lambda rows: auroc(truth[rows], scores[rows]), groups)
    if estimate and estimate.low == 1:
        # No resample of a perfect result is imperfect, so bound it by the smaller class's independent pairs.
        pairs = min(len(set(np.array(groups)[side])) for side in (truth, ~truth))
        return Estimate(value=1, low=0.025 ** (1 / pairs), high=1)
    return estimate


def _image_figures(inspections: Sequence[Inspection], defective: Flags, groups: Sequence[str]) -> ImageFigures:
    verdicts, names = np.array([one.result.verdict for one in inspections]), np.array(groups)
    held = verdicts != "pass"
    return ImageFigures(
        auroc=_auroc(defective, np.array([one.result.score for one in inspections]), groups),
        f1=bootstrap(lambda rows: f1(defective[rows], held[rows]), groups),
        escape_rate=rate(~held[defective], names[defective].tolist()),
        false_reject_rate=rate(verdicts[~defective] == "reject", names[~defective].tolist()),
        good_hold_rate=rate(held[~defective], names[~defective].tolist()),
        review_rate=rate(verdicts == "review", groups),
    )


def _type_figures(inspector: Inspector, scored: Sequence[Scored]) -> dict[str, TypeFigures]:
    trained = set(map(fold, inspector.manifest.training.defect_photos))
    figures = {}
    for kind in sorted({one.sample.kind for one in scored if one.sample.defective}):
        with_good = [one for one in scored if one.sample.kind == kind or not one.sample.defective]
        defective, groups = _labels(with_good)
        held = np.array([one.inspection.result.verdict != "pass" for one in with_good])
        figures[kind] = TypeFigures(
            photos=int(defective.sum()),
            in_training=fold(kind) in trained,
            auroc=_auroc(defective, np.array([one.inspection.result.score for one in with_good]), groups),
            held=rate(held[defective], np.array(groups)[defective].tolist()),
        )
    return figures


class _Concepts:
    def __init__(self, inspector: Inspector, scored: Sequence[Scored]) -> None:
        self._manifest, self._scored = inspector.manifest, scored
        self._defective, self._groups = _labels(scored)
        concepts = inspector.manifest.concepts
        self._truth = np.array([[one.sample.concepts.get(c.name, np.nan) for c in concepts] for one in scored], float)
        self._plain = sigmoid(calibrate(concepts, np.stack([one.inspection.observation.logits for one in scored])))
        self._exposed = sigmoid(calibrate(concepts, np.stack([one.exposed.observation.logits for one in scored])))
        self._masks = [read_mask(one.sample) if one.sample.defective else None for one in scored]

    def mean(
        self,
        metric: Callable[[Flags, Floats], float],
        columns: Sequence[int],
        *,
        exposed: bool = False,
        defective_only: bool = False,
    ) -> Estimate | None:
        probabilities = self._exposed if exposed else self._plain

        def one_concept(rows: Rows, column: int) -> float:
            rows = rows[~np.isnan(self._truth[rows, column]) & (self._defective[rows] | (not defective_only))]
            return metric(self._truth[rows, column] == 1, probabilities[rows, column])

        return bootstrap(lambda rows: mean_known(list(map(partial(one_concept, rows), columns))), self._groups)

    def figures(self, columns: Sequence[int]) -> ConceptFigures:
        pointed = [
            (
                peak_is_on_defect(one.inspection.observation.concept_maps[column], mask, self._manifest.input),
                one,
            )
            for column in columns
            if self._manifest.concepts[column].kind == "defect"
            for one, mask, truth in zip(self._scored, self._masks, self._truth[:, column], strict=True)
            if truth == 1 and mask is not None and mask.any()
        ]
        return ConceptFigures(
            positives=int((self._truth[:, columns] == 1).sum()),
            auroc=self.mean(auroc, columns),
            auroc_among_defective=self.mean(auroc, columns, defective_only=True),
            f1=self.mean(lambda truth, probabilities: f1(truth, probabilities > 0.5), columns),
            calibration_error=self.mean(calibration_error, columns),
            evidence_on_defect=rate(np.array([hit for hit, _ in pointed]), [one.sample.group for _, one in pointed]),
        )
