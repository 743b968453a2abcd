"""Sorting new photos: which to learn from, which to keep for checking, and which to leave alone."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from flawlens.bundle import checksum
from flawlens.errors import DataError, ImageError
from flawlens.images import decode, expand_folders
from flawlens.inspector import Inspector
from flawlens.manifest import Thresholds
from flawlens.parallel import parallel_map
from flawlens.spreadsheet import fold
from training.data.folders import read_dataset
from training.data.labels import CONCEPTS_FILE, child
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
    only_teaches: bool = False  # a held part whose share of the line is not known, so it can set no threshold


def read_known(folder: Path) -> list[Incoming]:
    """A training folder. Its test photos, and any synthetic ones, take no part."""
    dataset = read_dataset(folder, needs_good=False)

    def incoming(sample: Sample) -> Incoming:
        if fold(sample.kind) == UNLABELLED_FOLDER:
            return Incoming(sample.path)
        return Incoming(sample.path, sample.kind, sample.group, sample.concepts, sample.doubted)

    if not dataset.train:
        raise DataError(f"{folder} must hold good/, or a folder for each defect type")
    return [incoming(sample) for sample in dataset.train if not sample.synthetic]


def _is_sorted(folder: Path) -> bool:
    return folder.is_dir() and any(child(folder, name) for name in (GOOD, "train", CONCEPTS_FILE))


def read_new_product(folder: Path) -> tuple[list[Path], list[Incoming]]:
    """Its good photos and its reference defects, from a training folder or one that holds good photos alone."""
    if _is_sorted(folder):
        known = read_known(folder)
        return [one.path for one in known if one.kind == GOOD], [one for one in known if one.kind not in (GOOD, None)]
    photos = expand_folders([folder])
    if fold(folder.resolve().name) == GOOD or any(path.parent != folder for path in photos):
        raise DataError(f"{folder} must be named for the product, and hold its good photos or a good/ folder")
    return photos, []


def read_stream(folder: Path) -> list[Incoming]:
    """Unlabelled photos in the order of their names, or a training folder, whose photos people have sorted."""
    photos = expand_folders([folder])
    if _is_sorted(folder):
        return [*read_known(folder), *(Incoming(path) for path in photos if path.parent == folder)]

    def naturally(path: Path) -> list[str]:
        return [piece.zfill(20) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", str(path))]

    return [Incoming(path) for path in sorted(photos, key=naturally) if not Sample(path, "", "").synthetic]


@dataclass(frozen=True)
class Sorted:
    learn: list[Part]
    check: list[Part]
    left_out: Counter[str]
    fingerprints: set[str]  # what the new version has to remember of these
    held: set[str] = field(default_factory=set)  # of the checked parts, those that came up because they were held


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
    usable = [(n < len(references), photos[n], *one) for n, one in enumerate(outcomes) if not isinstance(one, str)]
    line = [(part, passed) for is_reference, photo, part, passed in usable if not (is_reference or photo.only_teaches)]
    passes, used = _passes_beside_each_held(line), trained_fingerprints(inspector.bundle)
    used |= {_labelled(part) for part in known}
    has_label, carried = {p.about.digest for _, _, p, _ in usable if p.about.kind}, {p.about.digest for p in known}
    new, checked_groups = Sorted([], [], left_out, set()), {}
    turns: Counter[tuple[int, bool]] = Counter()
    for is_reference, photo, part, passed in usable:
        about = part.about
        if about.kind:
            is_repeat = about.digest in carried if is_reference else _labelled(part) in used
        else:
            is_repeat = about.digest in used or about.digest in has_label
        if is_repeat or about.digest in new.fingerprints:
            left_out["The model already knows the photo."] += 1
            continue
        # A good part that the student has learned would make the thresholds too tight.
        is_unseen = about.digest not in used or f"{about.digest}:checked" in used
        may_check = part.is_defective or (part.is_good and is_unseen and not photo.only_teaches)
        if may_check and about.group not in checked_groups:
            checked_groups[about.group] = is_reference or turns[about.product, part.is_good] % CHECKED_EVERY == 1
            turns[about.product, part.is_good] += not is_reference
        if may_check and checked_groups[about.group]:
            is_selected = part.is_good and not passed and not is_reference
            new.check.append(part.changed(passes=passes[about.product] if is_selected else 0))
            new.fingerprints.add(f"{about.digest}:checked")
            if not is_reference and not passed:
                new.held.add(about.digest)
        elif is_reference:
            left_out["The photo is no fair test: the model has learned from it, or held it."] += 1
            continue
        else:
            new.learn.append(part)
        new.fingerprints.update((about.digest, _labelled(part)) if about.kind else (about.digest,))
    return new


def _labelled(part: Part) -> str:
    """The photo with what people said of it, so that only a changed answer is learned again."""
    said = (part.is_good, sorted(name for name, present in part.about.concepts.items() if present))
    return f"{part.about.digest}:{checksum(repr(said).encode())[:8]}"


def _passes_beside_each_held(parts: Sequence[tuple[Part, bool]]) -> Counter[int]:
    """People review the held parts, so the good ones that they confirm are the line's worst, and not a fair sample."""
    passed = Counter(part.about.product for part, passes in parts if passes and not part.about.kind)
    held = Counter(part.about.product for part, passes in parts if not passes and not part.is_defective)
    return Counter({product: passed[product] // count for product, count in held.items()})
