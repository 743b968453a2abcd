"""One step of adaptation: learn, set thresholds on parts known to be good, check, and write a new version."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from flawlens.bundle import (
    EXTRACTOR,
    FINGERPRINTS,
    PREDICTOR,
    REFERENCE,
    WEIGHTS,
    Bundle,
    check_destination,
    write_bundle,
)
from flawlens.decision import predict_scores
from flawlens.errors import DataError
from flawlens.inspector import Inspector
from flawlens.manifest import Adaptation, Concept, Thresholds
from flawlens.observation import Observation, extract
from flawlens.parallel import parallel_map
from flawlens.runtime import Graph
from training.adaptation.admission import admit_products
from training.adaptation.check import Judged, compare
from training.adaptation.intake import Incoming, sort_parts
from training.adaptation.learning import Teaching
from training.adaptation.model import Model
from training.adaptation.online import Settings
from training.calibration import choose_thresholds, describe_other, exceedance, strengthen_answers
from training.fingerprints import trained_fingerprints
from training.loop import start_run
from training.options import TrainOptions
from training.progress import Progress, silent
from training.recipes.expert import frame_scores
from training.recipes.mixture import normalise
from training.reference import Part, choose, pack, unpack

ADRIFT = 3  # times the stated hold rate
FEWEST_KNOWN_GOOD, MOST_CHECKED = 3, 600


class NothingToLearnError(DataError):
    pass


@dataclass(frozen=True)
class Request:
    stream: Sequence[Incoming]
    references: Sequence[Incoming] = ()
    new_products: Mapping[str, Sequence[Path]] = field(default_factory=dict)
    thresholds: Thresholds | None = None  # those that the parent is served at, if they are not its own
    allow_live: bool = False
    seed: int = 0
    settings: Settings = field(default_factory=Settings)


@dataclass(frozen=True)
class Adapted:
    bundle: Bundle
    adaptation: Adaptation
    left_out: Counter[str]


def adapt(folder: Path, out: Path, request: Request, progress: Progress = silent) -> Adapted:
    if out.resolve() == folder.resolve():
        raise DataError(f"The new version may be worse, so it cannot replace {folder}; choose another folder")
    check_destination(out)
    parent = Inspector(folder, threads=1)
    model, known, served_at = Model.open(parent.bundle), unpack(parent.bundle), request.thresholds
    rates = {name: parent.manifest.training.settings[name] for name in ("false_reject_rate", "hold_rate")}
    options = TrainOptions.model_validate({**rates, "seed": request.seed, "device": "cpu"})
    start_run(options)
    teaching = Teaching(model, parent.manifest, request.seed, progress)

    admitted = admit_products(parent, teaching, request.new_products, options)
    served_at = served_at or parent.manifest.thresholds
    new = sort_parts(
        admitted.inspector, served_at, request.stream, request.references, [*known, *admitted.parts], progress
    )
    fresh = {part.about.digest for part in (*new.learn, *new.check)}  # a person's newer word replaces an older one
    known = [*admitted.parts, *(part for part in known if part.about.digest not in fresh)]
    if not (new.learn or admitted.parts):
        causes = " ".join(f"{count}: {cause}" for cause, count in new.left_out.items())
        raise NothingToLearnError(f"There is nothing to learn from. {causes}".strip())
    # The newest come first, but the first thresholds' photos are never all pushed out.
    learned = [part.changed(rehearsed=part.is_good) for part in reversed(new.learn) if part.about.kind]
    offered = _alternating([*reversed(new.check), *learned], known)
    reference = choose(offered, parent.manifest.input, max(1, len(admitted.products)))
    checked = _checked(reference, offered)
    if sum(part.is_good for part in checked) < min(FEWEST_KNOWN_GOOD, parent.manifest.calibration.good_parts):
        raise DataError(
            f"{folder} carries no reference parts, and thresholds need parts that are known to be good: give "
            "--reference a folder with good/ photos that it was not trained on, or train it again"
        )

    teaching.learn_stream(new.learn, known, request.settings)
    changed = {part.about.product for part in (*new.learn, *admitted.parts)}
    if admitted.products:
        _normalise(model, parent, checked, changed if parent.manifest.products else set(range(len(admitted.products))))
    teaching.learn_answers(new.learn, known)

    graph, predictor = model.graph(), Graph(parent.bundle.read(PREDICTOR))
    old, seen = (_observe(parent, extractor, checked, progress) for extractor in (parent.extractor, Graph(graph)))
    old_logits, logits = (np.stack([one.logits for one in some]) for some in (old, seen))
    scores = predict_scores(predictor, logits)
    good = _as_on_the_line(checked, scores)
    groups = [part.about.group for part in checked if part.is_good]
    groups += [f"passed {n}" for n in range(len(good) - len(groups))]
    thresholds, calibration = choose_thresholds(scores[good], groups, options)
    defective = [row for row, part in enumerate(checked) if part.is_defective]
    concepts = _concepts(parent.manifest.concepts, seen, good, defective, options)

    before = Judged(predict_scores(predictor, old_logits), old_logits[:, -1], served_at)
    after, everything = Judged(scores, logits[:, -1], thresholds), range(len(checked))
    names = [product.name for product in admitted.products] or [""]
    rival = before
    if (
        served_at == parent.manifest.thresholds
        and np.mean(before.scores[good] > served_at.review) > ADRIFT * calibration.hold_rate
    ):
        # A parent that holds most good parts holds every defect too. It has to match the stated rates first.
        rival = replace(before, thresholds=choose_thresholds(before.scores[good], groups, options)[0])
    finding, because = compare(checked, rival, after, changed, names, options.hold_rate)
    adaptation = Adaptation(
        parent=parent.bundle.version,
        unlabelled_parts=sum(not part.about.kind for part in new.learn),
        confirmed_good=sum(part.is_good for part in new.learn),
        confirmed_defective=sum(part.is_defective for part in new.learn),
        admitted=tuple(request.new_products),
        checked_good=len(checked) - len(defective),
        checked_defects=len(defective),
        compared_at=served_at,
        before=before.figures(checked, everything),
        after=after.figures(checked, everything),
        finding=finding,
        because=because,
        allowed_live=request.allow_live,
    )
    parts = len({part.about.group for part in checked if part.is_good})
    manifest = parent.manifest.model_copy(
        update={
            "concepts": tuple(strengthen_answers(concepts, predictor, thresholds.reject)),
            "thresholds": thresholds,
            "calibration": calibration.model_copy(update={"good_parts": parts}),
            "frame": admitted.frame,
            "products": admitted.products,
            "adaptation": adaptation,
        }
    )
    digests = trained_fingerprints(parent.bundle) | fresh | {part.about.digest for part in admitted.parts}
    files = {name: parent.bundle.read(name) for name in parent.manifest.checksums} | admitted.files
    files |= {EXTRACTOR: graph, WEIGHTS: model.weights(), REFERENCE: pack(reference)}
    files[FINGERPRINTS] = "\n".join(sorted(digests)).encode()
    return Adapted(write_bundle(out, manifest, files), adaptation, new.left_out)


def _alternating(new: Sequence[Part], old: Sequence[Part]) -> list[Part]:
    """Within each role, so that any leading share has new and old parts alike."""
    places: Counter[tuple[bool, int, str | None, bool]] = Counter()
    ranked = []
    for is_old, part in (*((False, part) for part in new), *((True, part) for part in old)):
        role = (is_old, part.about.product, part.about.kind, part.about.rehearsed)
        places[role] += 1
        ranked.append((places[role], part))
    return [part for _, part in sorted(ranked, key=lambda entry: entry[0])]


def _checked(kept: Sequence[Part], offered: Sequence[Part]) -> list[Part]:
    """Also those that the bundle has no room to keep, up to as many as training would hold out."""
    first = {part.about.digest for part in kept}
    ordered = [*kept, *(part for part in offered if part.about.digest not in first)]
    return [part for part in ordered if not part.about.rehearsed][:MOST_CHECKED]


def _as_on_the_line(parts: Sequence[Part], scores: np.ndarray) -> list[int]:
    """The good parts' rows, with ordinary ones repeated for the passes that came with each held one.

    Without them, the thresholds would rise at every step.
    """
    good = [row for row, part in enumerate(parts) if part.is_good]
    ordinary = sorted((row for row in good if not parts[row].about.passes), key=lambda row: scores[row])
    ordinary = ordinary[: max(1, len(ordinary) * 9 // 10)] or [min(good, key=lambda row: scores[row])]
    repeats = min(MOST_CHECKED * 4, sum(parts[row].about.passes for row in good))
    return good + [ordinary[n * len(ordinary) // repeats] for n in range(repeats)]


def _normalise(model: Model, parent: Inspector, checked: Sequence[Part], products: set[int]) -> None:
    for index in sorted(products):
        if own := [part for part in checked if part.is_good and part.about.product == index]:
            expert = model.reading.visual.experts[index]
            scores = frame_scores(expert, model.reader, parent.manifest.input, [part.frame for part in own])
            normalise(expert, scores[_as_on_the_line(own, scores)], len(own))


def _observe(parent: Inspector, extractor: Graph, parts: Sequence[Part], progress: Progress) -> list[Observation]:
    def observe(part: Part) -> Observation:
        return extract(extractor, parent.manifest.input, parent.normal, part.frame(), (1, 1))

    return list(progress(parallel_map(observe, parts), "Checking", len(parts)))


def _concepts(
    old: Sequence[Concept], seen: Sequence[Observation], good: list[int], defective: list[int], options: TrainOptions
) -> list[Concept]:
    def usual_peak(index: int) -> float:
        return exceedance(np.array([seen[row].concept_maps[index].max() for row in good], float), options.hold_rate)[0]

    visual = np.array([one.logits[-1] for one in seen])
    peaks = np.array([seen[row].anomaly_map.max() for row in good], float)
    named = [concept.model_copy(update={"usual_peak": usual_peak(index)}) for index, concept in enumerate(old[:-1])]
    return [*named, describe_other(visual[good], visual[defective], peaks, options)]
