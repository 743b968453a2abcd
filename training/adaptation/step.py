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
from flawlens.manifest import ADAPTED_FORMAT_VERSION, Adaptation, Concept, Thresholds
from flawlens.observation import Observation, extract
from flawlens.parallel import parallel_map
from flawlens.runtime import Graph
from training.adaptation.admission import admit_products, no_reference_parts
from training.adaptation.check import Comparison, Judged
from training.adaptation.intake import Incoming, sort_parts
from training.adaptation.learning import Teaching
from training.adaptation.model import Model
from training.adaptation.online import Settings
from training.calibration import FEW_PARTS, choose_thresholds, describe_other, strengthen_answers, usual_peak
from training.fingerprints import trained_fingerprints
from training.loop import start_run
from training.options import TrainOptions
from training.progress import Progress, silent
from training.recipes.expert import frame_scores
from training.reference import Part, choose, in_turns, pack, unpack

FEWEST_KNOWN_GOOD, MOST_CHECKED = 3, 1000
COARSER = 1.5  # times the stated hold rate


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

    admitted = admit_products(parent, teaching, known, request.new_products, options)
    served_at = served_at or parent.manifest.thresholds
    new = sort_parts(
        admitted.inspector, served_at, request.stream, request.references, [*known, *admitted.parts], progress
    )
    fresh = {part.about.digest for part in (*new.learn, *new.check)}  # a person's newer word replaces an older one
    known = [*admitted.parts, *(part for part in known if part.about.digest not in fresh)]
    if not (new.learn or admitted.parts):
        causes = " ".join(f"{count}: {cause}" for cause, count in new.left_out.items())
        raise NothingToLearnError(f"There is nothing to learn from. {causes} A new product needs --new-product.")
    learned = [part.changed(rehearsed=True) for part in reversed(new.learn) if part.about.kind]
    offered = _alternating([*reversed(new.check), *learned, *known])
    reference = choose(offered, parent.manifest.input, max(1, len(admitted.products)))
    checked = _checked(reference, offered)
    if sum(part.is_good for part in checked) < min(FEWEST_KNOWN_GOOD, parent.manifest.calibration.good_parts):
        raise no_reference_parts(parent)

    teaching.learn_stream(new.learn, known, request.settings)
    changed = {part.about.product for part in (*new.learn, *admitted.parts)}
    if admitted.products:
        _normalise(model, parent, checked, {part.about.product for part in new.learn})
    teaching.learn_answers(new.learn, known)

    graph, predictor = model.graph(), Graph(parent.bundle.read(PREDICTOR))
    old, seen = (_observe(parent, extractor, checked, progress) for extractor in (parent.extractor, Graph(graph)))
    old_logits, logits = (np.stack([one.logits for one in some]) for some in (old, seen))
    scores = predict_scores(predictor, logits)
    good = as_on_the_line(checked, scores)
    groups = [part.about.group for part in checked if part.is_good]
    groups += [f"passed {n}" for n in range(len(good) - len(groups))]
    by_product = [
        {p.about.group for p in checked if p.is_good and p.about.product == n} for n in range(len(admitted.products))
    ]
    thresholds, calibration = choose_thresholds(
        scores[good], groups, options, has_rare_product=any(len(parts) < FEW_PARTS for parts in by_product)
    )
    defective = [row for row, part in enumerate(checked) if part.is_defective]
    concepts = _concepts(parent.manifest.concepts, seen, good, defective, options)

    before = Judged(predict_scores(predictor, old_logits), old_logits[:, -1], served_at)
    after, everything = Judged(scores, logits[:, -1], thresholds), range(len(checked))
    names = [product.name for product in admitted.products] or [""]
    earlier = parent.manifest.adaptation
    comparison = Comparison(checked, before, after, options.hold_rate, good, new.held)
    finding = comparison.find(names, changed, earlier.auroc_lost if earlier else ())
    if finding.word == "no worse" and calibration.hold_rate > COARSER * max(
        parent.manifest.calibration.hold_rate, options.hold_rate
    ):
        finding = replace(finding, word="unchecked", because="Its thresholds rest on fewer parts than its parent's.")
    adaptation = Adaptation(
        parent=parent.bundle.version,
        unlabelled_parts=sum(not part.about.kind for part in new.learn),
        confirmed_good=sum(part.is_good for part in new.learn),
        confirmed_defective=sum(part.is_defective for part in new.learn),
        admitted=tuple(request.new_products),
        checked_good=len(checked) - len(defective),
        checked_defects=len(defective),
        before=before.figures(checked, everything),
        after=after.figures(checked, everything),
        finding=finding.word,
        because=finding.because,
        auroc_lost=finding.auroc_lost,
        allowed_live=request.allow_live,
    )
    parts = len({part.about.group for part in checked if part.is_good})
    manifest = parent.manifest.model_copy(
        update={
            "format_version": ADAPTED_FORMAT_VERSION,
            "concepts": tuple(strengthen_answers(concepts, predictor, thresholds.reject)),
            "thresholds": thresholds,
            "calibration": calibration.model_copy(update={"good_parts": parts}),
            "frame": admitted.frame,
            "products": admitted.products,
            "adaptation": adaptation,
        }
    )
    digests = trained_fingerprints(parent.bundle) | new.fingerprints | {part.about.digest for part in admitted.parts}
    files = {name: parent.bundle.read(name) for name in parent.manifest.checksums} | admitted.files
    files |= {EXTRACTOR: graph, WEIGHTS: model.weights(), REFERENCE: pack(reference)}
    files[FINGERPRINTS] = "\n".join(sorted(digests)).encode()
    return Adapted(write_bundle(out, manifest, files), adaptation, new.left_out)


def _alternating(parts: Sequence[Part]) -> list[Part]:
    """So that however many steps there are, the first training's parts keep half of the places."""
    roles: dict[object, list[Part]] = {}
    for part in parts:
        about = part.about
        roles.setdefault((about.original, about.product, about.kind, about.rehearsed), []).append(part)
    return in_turns(roles.values())


def _checked(kept: Sequence[Part], offered: Sequence[Part]) -> list[Part]:
    """Also those that the bundle has no room to keep."""
    first = {part.about.digest for part in kept}
    ordered = [*kept, *(part for part in offered if part.about.digest not in first)]
    sides = ([p for p in ordered if not p.about.rehearsed and p.is_good == good] for good in (True, False))
    return [part for side in sides for part in side[:MOST_CHECKED]]


def as_on_the_line(parts: Sequence[Part], scores: np.ndarray) -> list[int]:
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
            model.reading.visual.normalise(
                index, scores[as_on_the_line(own, scores)], len({part.about.group for part in own})
            )


def _observe(parent: Inspector, extractor: Graph, parts: Sequence[Part], progress: Progress) -> list[Observation]:
    def observe(part: Part) -> Observation:
        return extract(extractor, parent.manifest.input, parent.normal, part.frame(), (1, 1))

    return list(progress(parallel_map(observe, parts), "Checking", len(parts)))


def _concepts(
    old: Sequence[Concept], seen: Sequence[Observation], good: list[int], defective: list[int], options: TrainOptions
) -> list[Concept]:
    visual = np.array([one.logits[-1] for one in seen])
    peaks = np.array([seen[row].anomaly_map.max() for row in good], float)
    named = [
        concept.model_copy(update={"usual_peak": usual_peak((seen[row].concept_maps[index] for row in good), options)})
        for index, concept in enumerate(old[:-1])
    ]
    return [*named, describe_other(visual[good], visual[defective], peaks, options)]
