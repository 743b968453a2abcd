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
from flawlens.manifest import ADAPTED_FORMAT_VERSION, Adaptation, Thresholds
from flawlens.runtime import Graph
from training.adaptation.admission import admit_products, no_reference_parts
from training.adaptation.check import Comparison, Judged
from training.adaptation.intake import Incoming, sort_parts
from training.adaptation.learning import Teaching
from training.adaptation.model import Model
from training.adaptation.online import Settings
from training.adaptation.recalibration import (
    as_on_the_line,
    describe_concepts,
    normalise_products,
    observe_parts,
    set_thresholds,
)
from training.calibration import strengthen_answers
from training.fingerprints import fingerprints_file, trained_fingerprints
from training.loop import start_run
from training.options import TrainOptions
from training.progress import Progress, silent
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
    if not (new.learn or admitted.parts or (new.check and not known)):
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
        normalise_products(model, parent, checked, {part.about.product for part in new.learn})
    teaching.learn_answers(new.learn, known)

    graph, predictor = model.graph(), Graph(parent.bundle.read(PREDICTOR))
    old, seen = (observe_parts(parent, extractor, checked, progress) for extractor in (parent.extractor, Graph(graph)))
    old_logits, logits = (np.stack([one.logits for one in some]) for some in (old, seen))
    scores = predict_scores(predictor, logits)
    good = as_on_the_line(checked, scores)
    thresholds, calibration = set_thresholds(checked, scores, good, len(admitted.products), options)
    defective = [row for row, part in enumerate(checked) if part.is_defective]
    concepts = describe_concepts(parent.manifest.concepts, seen, good, defective, options)

    before = Judged(predict_scores(predictor, old_logits), old_logits[:, -1], served_at)
    after, everything = Judged(scores, logits[:, -1], thresholds), range(len(checked))
    names = [product.name for product in admitted.products] or [""]
    earlier = parent.manifest.adaptation
    comparison = Comparison(checked, before, after, options.hold_rate, good, new.held)
    finding = comparison.find(names, changed, earlier.auroc_lost if earlier else ())
    is_coarser = calibration.hold_rate > COARSER * max(parent.manifest.calibration.hold_rate, options.hold_rate)
    if finding.word == "no worse" and is_coarser:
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
    manifest = parent.manifest.model_copy(
        update={
            "format_version": ADAPTED_FORMAT_VERSION,
            "concepts": tuple(strengthen_answers(concepts, predictor, thresholds.reject)),
            "thresholds": thresholds,
            "calibration": calibration,
            "frame": admitted.frame,
            "products": admitted.products,
            "adaptation": adaptation,
        }
    )
    digests = trained_fingerprints(parent.bundle) | new.fingerprints | {part.about.digest for part in admitted.parts}
    files = {name: parent.bundle.read(name) for name in parent.manifest.checksums} | admitted.files
    files |= {EXTRACTOR: graph, WEIGHTS: model.weights(), REFERENCE: pack(reference)}
    files[FINGERPRINTS] = fingerprints_file(digests)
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
