"""An adapted model's score scales, thresholds and levels, from parts that are known to be good."""

from collections.abc import Sequence

import numpy as np

from flawlens.decision import Floats
from flawlens.inspector import Inspector
from flawlens.manifest import Calibration, Concept, Thresholds
from flawlens.observation import Observation, extract
from flawlens.parallel import parallel_map
from flawlens.runtime import Graph
from training.adaptation.model import Model
from training.calibration import FEW_PARTS, choose_thresholds, describe_other, usual_peak
from training.options import TrainOptions
from training.progress import Progress
from training.recipes.expert import frame_scores
from training.reference import Part

MOST_REPEATS = 4000


def as_on_the_line(parts: Sequence[Part], scores: Floats) -> list[int]:
    """The good parts' rows, with ordinary ones repeated for the passes that came with each held one.

    Without them, the thresholds would rise at every step.
    """
    good = [row for row, part in enumerate(parts) if part.is_good]
    ordinary = sorted((row for row in good if not parts[row].about.passes), key=lambda row: scores[row])
    ordinary = ordinary[: max(1, len(ordinary) * 9 // 10)] or [min(good, key=lambda row: scores[row])]
    repeats = min(MOST_REPEATS, sum(parts[row].about.passes for row in good))
    return good + [ordinary[n * len(ordinary) // repeats] for n in range(repeats)]


def normalise_products(model: Model, parent: Inspector, checked: Sequence[Part], products: set[int]) -> None:
    for index in sorted(products):
        if own := [part for part in checked if part.is_good and part.about.product == index]:
            expert = model.reading.visual.experts[index]
            scores = frame_scores(expert, model.reader, parent.manifest.input, [part.frame for part in own])
            model.reading.visual.normalise(
                index, scores[as_on_the_line(own, scores)], len({part.about.group for part in own})
            )


def observe_parts(parent: Inspector, extractor: Graph, parts: Sequence[Part], progress: Progress) -> list[Observation]:
    def observe(part: Part) -> Observation:
        return extract(extractor, parent.manifest.input, parent.normal, part.frame(), (1, 1))

    return list(progress(parallel_map(observe, parts), "Checking", len(parts)))


def describe_concepts(
    old: Sequence[Concept], seen: Sequence[Observation], good: list[int], defective: list[int], options: TrainOptions
) -> list[Concept]:
    visual = np.array([one.logits[-1] for one in seen])
    peaks = np.array([seen[row].anomaly_map.max() for row in good], float)
    named = [
        concept.model_copy(update={"usual_peak": usual_peak((seen[row].concept_maps[index] for row in good), options)})
        for index, concept in enumerate(old[:-1])
    ]
    return [*named, describe_other(visual[good], visual[defective], peaks, options)]


def set_thresholds(
    parts: Sequence[Part], scores: Floats, good: list[int], products: int, options: TrainOptions
) -> tuple[Thresholds, Calibration]:
    known = [part.about for part in parts if part.is_good]
    groups = [about.group for about in known] + [f"passed {n}" for n in range(len(good) - len(known))]
    has_rare_product = any(len({a.group for a in known if a.product == n}) < FEW_PARTS for n in range(products))
    thresholds, calibration = choose_thresholds(scores[good], groups, options, has_rare_product)
    return thresholds, calibration.model_copy(update={"good_parts": len({about.group for about in known})})
