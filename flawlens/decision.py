"""From concept logits and a person's answers to a verdict."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from flawlens.bundle import PREDICTOR, Bundle
from flawlens.errors import FlawlensError, UnknownConceptError
from flawlens.manifest import OTHER, Concept, Thresholds
from flawlens.observation import Observation
from flawlens.regions import find_regions
from flawlens.result import ConceptResult, ModelReference, ProductResult, Region, Result, Verdict
from flawlens.runtime import Graph

Answers = Mapping[str, bool]
Floats = NDArray[np.float64]

SQUASH_SCALE = 4.0


def squash(logits: Floats) -> Floats:
    """Onto 0..1. A sigmoid would round strong defects into ties at 1."""
    return 0.5 + 0.5 * logits / (SQUASH_SCALE + np.abs(logits))


def predict_scores(predictor: Graph, logits: Floats) -> Floats:
    """(parts, concepts) -> (parts,)"""
    return squash(predictor.run(["label_logit"], logits)[0])


def calibrate(concepts: Sequence[Concept], logits: Floats) -> Floats:
    return np.asarray(logits * [c.slope for c in concepts] + [c.bias for c in concepts])


def sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits))


def entropy(logits: Floats) -> Floats:
    distance = np.abs(logits)
    return np.log1p(np.exp(-distance)) + distance * sigmoid(-distance)


def apply_answers(concepts: Sequence[Concept], logits: Floats, answers: Answers) -> Floats:
    answered = logits.copy()
    for index, concept in enumerate(concepts):
        if concept.name in answers:
            present = answers[concept.name]
            answered[index] = max(logits[index], concept.high) if present else min(logits[index], concept.low)
    return answered


def concept_index(concepts: Sequence[Concept], name: str) -> int:
    known = [concept.name for concept in concepts]
    if name not in known:
        raise UnknownConceptError(f"This model has no concept '{name}'. It has: {', '.join(known)}")
    return known.index(name)


def merge_answers(concepts: Sequence[Concept], answers: Answers, changes: Mapping[str, bool | None]) -> dict[str, bool]:
    """Answers add up, and None takes one back."""
    for name, answer in changes.items():
        concept_index(concepts, name)
        if answer is not None and not isinstance(answer, bool | np.bool_):
            raise FlawlensError(f"The answer for '{name}' must be True, False or None, not {answer!r}")
    return {name: bool(answer) for name, answer in {**answers, **changes}.items() if answer is not None}


def confirmed_defects(concepts: Sequence[Concept], answers: Answers) -> list[str]:
    return [c.name for c in concepts if c.kind == "defect" and answers.get(c.name)]


def decide(
    concepts: Sequence[Concept], score: float, answers: Answers, thresholds: Thresholds, reason: str | None
) -> Verdict:
    if confirmed_defects(concepts, answers):
        return "reject"
    if reason is not None or math.isnan(score):
        return "review"  # a useless photo says nothing about the part, either way
    if all(concept.name in answers for concept in concepts if concept.kind == "defect"):
        return "pass"
    if score > thresholds.reject:
        return "reject"
    return "review" if score > thresholds.review else "pass"


class Judge:
    """The label predictor and the rules around it. It never sees the image."""

    def __init__(self, bundle: Bundle, name: str) -> None:
        self.manifest = bundle.manifest
        self.concepts = bundle.manifest.concepts
        self.model = ModelReference(name=name, version=bundle.version)
        self._predictor = Graph(bundle.read(PREDICTOR))

    def score(self, logits: Floats, answers: Answers) -> float:
        return float(predict_scores(self._predictor, apply_answers(self.concepts, logits, answers)[None])[0])

    def outcome(
        self, logits: Floats, answers: Answers, thresholds: Thresholds, reason: str | None
    ) -> tuple[float, Verdict]:
        score = self.score(logits, answers)
        verdict = decide(self.concepts, score, answers, thresholds, reason)
        # Ruling out the named defects does not explain an unusual area. A held part waits for that answer.
        unexplained = answers and OTHER not in answers and calibrate(self.concepts, logits)[-1] > 0
        if verdict == "pass" and unexplained and self.score(logits, {}) > thresholds.review:
            return score, "review"
        return score, verdict

    def heat(self, observation: Observation, concept: str = OTHER) -> Floats:
        """A concept's map, on a scale where 0 is as far as good parts usually go."""
        index = concept_index(self.concepts, concept)
        values = observation.anomaly_map if concept == OTHER else observation.concept_maps[index]
        return self.concepts[index].slope * (values.astype(np.float64) - self.concepts[index].usual_peak)

    def judge(self, inspection_id: str, observation: Observation, answers: Answers, thresholds: Thresholds) -> Result:
        score, verdict = self.outcome(observation.logits, answers, thresholds, observation.reason)
        calibrated = calibrate(self.concepts, observation.logits)
        probabilities, entropies = sigmoid(calibrated), entropy(calibrated)
        # A person may confirm a defect that the model did not see, and then it has no place to point at.
        unseen = confirmed_defects(self.concepts, answers) and self.heat(observation).max() <= 0
        shows_defect = verdict != "pass" and observation.reason is None and not unseen
        return Result(
            id=inspection_id,
            model=self.model,
            verdict=verdict,
            reason=observation.reason,
            score=score,
            visual_score=float(squash(calibrated)[-1]),
            concepts=[
                ConceptResult(
                    name=self.concepts[index].name,
                    probability=float(probabilities[index]),
                    entropy=float(entropies[index]),
                    override=answers.get(self.concepts[index].name),
                )
                for index in np.argsort(-entropies, kind="stable")
            ],
            regions=self._regions(observation) if shows_defect else [],
            products=[
                ProductResult(name=self.manifest.products[index].name, probability=observation.products[index])
                for index in np.argsort(observation.products)[::-1]
            ],
        )

    def _regions(self, observation: Observation) -> list[Region]:
        other = self.concepts[-1]
        covers = self.manifest.input.region_box(observation.size)
        to_visual = other.slope * other.usual_peak + other.bias
        return [
            Region(box=box, peak=float(squash(np.array(heat + to_visual))))
            for box, heat in find_regions(self.heat(observation), covers)
        ]
