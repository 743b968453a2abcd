"""Sorting new photos: which to learn from, which to keep for checking, and which to leave alone."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from flawlens.errors import DataError, ImageError
from flawlens.images import decode, expand_folders
from flawlens.inspector import Inspector
from flawlens.manifest import Thresholds
from flawlens.parallel import parallel_map
from flawlens.spreadsheet import fold
from training.data.folders import read_dataset
from training.data.labels import child
from training.data.samples import GOOD, Sample
from training.fingerprints import fingerprint, trained_fingerprints
from training.progress import Progress
from training.reference import About, Part

UNLABELLED_FOLDER = "unlabelled"
CHECKED_EVERY = 3


@dataclass(frozen=True)
class Incoming:
    path: Path
    kind: str | None = None  # GOOD, a defect type, or None while nobody has said
    group: str | None = None
    concepts: Mapping[str, bool] = field(default_factory=dict)


def read_known(folder: Path) -> list[Incoming]:
    """A training folder. Its test photos, and any synthetic ones, take no part."""
    dataset = read_dataset(folder)

    def incoming(sample: Sample) -> Incoming:
        if fold(sample.kind) == UNLABELLED_FOLDER:
            return Incoming(sample.path)
        return Incoming(sample.path, sample.kind, sample.group, {} if dataset.labelled_by_model else sample.concepts)

    return [incoming(sample) for sample in dataset.train if not sample.synthetic]


def read_stream(folder: Path) -> list[Incoming]:
    """Unlabelled photos in the order of their names, or a training folder, whose photos people have sorted."""
    photos = expand_folders([folder])
    if folder.is_dir() and (child(folder, GOOD) or child(folder, "train")):
        return [*read_known(folder), *(Incoming(path) for path in photos if path.parent == folder)]

    def naturally(path: Path) -> list[str]:
        return [piece.zfill(20) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", str(path))]

    return [Incoming(path) for path in sorted(photos, key=naturally) if not Sample(path, "", "").synthetic]


@dataclass(frozen=True)
class Sorted:
    learn: list[Part]
    check: list[Part]
    left_out: Counter[str]


def as_part(inspector: Inspector, photo: Incoming, product: int) -> Part:
    spellings = {fold(concept.name): concept.name for concept in inspector.manifest.concepts[:-1]}
    digest = fingerprint(photo.path)
    about = About(
        digest=digest,
        kind=photo.kind,
        group=photo.group or digest,
        concepts={spellings[fold(name)]: on for name, on in photo.concepts.items() if fold(name) in spellings},
        product=product,
    )
    return Part(about, lambda: inspector.framer.frame(decode(photo.path)))


def sort_parts(
    inspector: Inspector,
    thresholds: Thresholds,
    stream: Sequence[Incoming],
    references: Sequence[Incoming],
    known: Sequence[Part],
    progress: Progress,
) -> Sorted:
    """`references` are only ever checked on. Of the stream's confirmed parts, every third is."""

    def look(photo: Incoming) -> tuple[Part, bool] | str:
        try:
            inspection = inspector.inspect(photo.path, thresholds)
        except ImageError as error:
            if photo.kind:
                raise DataError(str(error)) from error
            return "The file cannot be read."
        part = as_part(inspector, photo, inspection.observation.product)
        return inspection.result.reason or (part, inspection.result.verdict == "pass")

    photos = [*references, *stream]
    outcomes = list(progress(parallel_map(look, photos), "Sorting photos", len(photos)))
    left_out = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
    usable = [(n < len(references), *outcome) for n, outcome in enumerate(outcomes) if not isinstance(outcome, str)]
    passes = _passes_beside_each_held([(part, passed) for is_reference, part, passed in usable if not is_reference])
    learned, kept = trained_fingerprints(inspector.bundle), {part.about.digest: part.about.kind for part in known}
    labelled = {part.about.digest for _, part, _ in usable if part.about.kind}
    learn, check, checked_groups = [], [], {}
    turns: Counter[tuple[int, bool]] = Counter()
    for is_reference, part, passed in usable:
        about = part.about
        is_repeat = about.digest in kept and (kept[about.digest] == GOOD) == part.is_good
        if is_repeat or (not about.kind and (about.digest in learned or about.digest in labelled)):
            left_out["The model already knows the photo."] += 1
            continue
        kept[about.digest] = about.kind
        # A good part that the student has learned would make the thresholds too tight.
        may_check = part.is_defective or (part.is_good and about.digest not in learned)
        if may_check and about.group not in checked_groups:
            checked_groups[about.group] = is_reference or turns[about.product, part.is_good] % CHECKED_EVERY == 1
            turns[about.product, part.is_good] += not is_reference
        if may_check and checked_groups[about.group]:
            is_selected = part.is_good and not passed and not is_reference
            check.append(part.changed(passes=passes[about.product] if is_selected else 0))
        elif is_reference:
            left_out["The model has learned from the photo, so it cannot be checked on it."] += 1
        else:
            learn.append(part)
    return Sorted(learn, check, left_out)


def _passes_beside_each_held(parts: Sequence[tuple[Part, bool]]) -> Counter[int]:
    """People review the held parts, so the good ones that they confirm are the line's worst, and not a fair sample."""
    passed = Counter(part.about.product for part, passes in parts if passes and not part.about.kind)
    held = Counter(part.about.product for part, passes in parts if not passes and not part.is_defective)
    return Counter({product: passed[product] // count for product, count in held.items()})
