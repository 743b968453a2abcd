"""Concepts and groups, from folder names and the optional tables beside the photos."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flawlens.errors import DataError
from flawlens.manifest import OTHER, RESERVED_NAMES, ConceptKind
from flawlens.spreadsheet import fold, write_csv
from training.data.origin import labelled_by_model
from training.data.samples import SYNTHETIC_PREFIX, ConceptSpec, Dataset, Sample
from training.data.tables import Row, read_table

CONCEPTS_FILE = "concepts.csv"
GROUPS_FILE = "groups.csv"
VOCABULARY_FILE = "vocabulary.csv"
HELD_FILE = "held.csv"
LABELLING_CACHE = ".concepts-cache"

Labels = dict[Path, dict[str, bool]]


def child(folder: Path, name: str) -> Path | None:
    """The entry with this name, in any letter case."""
    return next((entry for entry in sorted(folder.iterdir()) if fold(entry.name) == fold(name)), None)


def label_dataset(root: Path, train: Sequence[Sample], test: Sequence[Sample]) -> Dataset:
    spellings: dict[str, str] = {}  # train/Crack and test/crack are one type
    train, test = (
        [replace(sample, kind=spellings.setdefault(fold(sample.kind), sample.kind)) for sample in side]
        for side in (train, test)
    )
    samples = [*train, *test]
    photos = _PhotoIndex(root, samples)
    table = child(root, CONCEPTS_FILE)
    names, labels = _from_table(table, photos) if table else _from_folders(samples)
    concepts = _describe(root, names, labels, train or test)
    groups = _read_groups(root, photos)
    held = child(root, HELD_FILE)
    doubted = {photos.find(row, must_exist=False) for row in read_table(held, "image")[1]} if held else set()
    # A good part has no defect, whether or not anyone said so.
    sound = {concept.name: False for concept in concepts if concept.kind == "defect"}

    def labelled(sample: Sample) -> Sample:
        own = labels.get(sample.path, {})
        if not sample.defective and (name := next((name for name in sound if own.get(name)), None)):
            raise DataError(
                f"{table} marks {sample.path} with the defect '{name}', but it is among the good photos. "
                f"Move the photo, or give the concept the kind 'normal' in {VOCABULARY_FILE}"
            )
        return replace(
            sample,
            concepts=own if sample.defective else sound | own,
            group=groups.get(sample.path, sample.group),
            doubted=sample.path in doubted,
        )

    model = labelled_by_model(table) if table else None
    return Dataset(root, concepts, tuple(map(labelled, train)), tuple(map(labelled, test)), model)


class _PhotoIndex:
    def __init__(self, root: Path, samples: Sequence[Sample]) -> None:
        self._root = root
        self._exact = {sample.path for sample in samples}
        self._folded: dict[str, list[Path]] = {}
        for sample in samples:
            self._folded.setdefault(fold(sample.path.as_posix()), []).append(sample.path)

    def find(self, row: Row, must_exist: bool = True) -> Path | None:
        """None for a photo that is not part of the data set, or a synthetic one that someone has weeded out."""
        path = self._root / row.key.replace("\\", "/")
        matches = [path] if path in self._exact else self._folded.get(fold(path.as_posix()), [])
        if len(matches) > 1:
            raise row.error(f"'{row.key}' could be {matches[0]} or {matches[1]}")
        if must_exist and not matches and not path.is_file() and not path.name.startswith(SYNTHETIC_PREFIX):
            raise row.error(f"there is no photo '{row.key}'; paths are relative to {self._root}")
        return matches[0] if matches else None


def _from_folders(samples: Sequence[Sample]) -> tuple[list[str], Labels]:
    """A folder named `other` holds defects that have no concept."""
    if any(sample.concepts for sample in samples):  # the data set has labels of its own
        return list(samples[0].concepts), {sample.path: dict(sample.concepts) for sample in samples}
    names = sorted({sample.kind for sample in samples if sample.defective and fold(sample.kind) != OTHER})
    return names, {sample.path: {name: sample.kind == name for name in names} for sample in samples}


def _from_table(file: Path, photos: _PhotoIndex) -> tuple[list[str], Labels]:
    names, rows = read_table(file, "image")
    if OTHER in map(fold, names):
        raise DataError(f"{file}: the concept name '{OTHER}' is reserved for 'something else looks wrong'")
    labels: Labels = {}
    for row in rows:
        if path := photos.find(row):
            known = labels.setdefault(path, {})
            for name in names:
                answer = row.yes_or_no(name)
                if answer is not None and known.setdefault(name, answer) != answer:
                    raise row.error(f"an earlier row gives '{row.key}' another value for '{name}'")
    return names, labels


def _read_groups(root: Path, photos: _PhotoIndex) -> dict[Path, str]:
    file = child(root, GROUPS_FILE)
    groups: dict[Path, str] = {}
    for row in read_table(file, "image", needs=("group",))[1] if file else []:
        path, group = photos.find(row), fold(row.get("group"))
        if path and group and groups.setdefault(path, group) != group:
            raise row.error(f"an earlier row puts '{row.key}' in another group")
    return groups


def _describe(root: Path, names: list[str], labels: Labels, train: Sequence[Sample]) -> tuple[ConceptSpec, ...]:
    file = child(root, VOCABULARY_FILE)
    labelling_has_begun = (root / LABELLING_CACHE).is_dir() and not child(root, CONCEPTS_FILE)
    entries: dict[str, Row] = {}
    for row in read_table(file, "concept")[1] if file else []:
        if fold(row.key) not in map(fold, names) and not labelling_has_begun:
            raise row.error(f"'{row.key}' is not a concept; the concepts are: {', '.join(names) or 'none'}")
        entries[fold(row.key)] = row

    def describe(name: str) -> ConceptSpec:
        entry = entries.get(fold(name))
        stated = entry and stated_kind(entry)
        on_good = [labels[s.path][name] for s in train if not s.defective and name in labels.get(s.path, {})]
        kind = stated or ("normal" if 2 * sum(on_good) > len(on_good) else "defect")
        description = entry.get("description") if entry else ""
        return ConceptSpec(name, description or spoken(name), kind)

    return tuple(map(describe, names))


def spoken(name: str) -> str:
    return name.replace("_", " ").capitalize()


def stated_kind(entry: Row) -> ConceptKind | None:
    kinds: dict[str, ConceptKind | None] = {"defect": "defect", "normal": "normal", "": None}
    if fold(entry.get("kind")) not in kinds:
        raise entry.error(f"the kind '{entry.get('kind')}' must be 'defect' or 'normal'")
    return kinds[fold(entry.get("kind"))]


def read_labels(file: Path, root: Path, samples: Sequence[Sample]) -> Labels:
    return _from_table(file, _PhotoIndex(root, samples))[1]


def read_vocabulary(file: Path) -> list[ConceptSpec]:
    """For labelling, where no labels exist yet to tell a concept's kind: one without a kind is a defect."""
    concepts: dict[str, ConceptSpec] = {}
    for row in read_table(file, "concept")[1]:
        if fold(row.key) in (*RESERVED_NAMES, *concepts):
            raise row.error(f"the name '{row.key}' is reserved, or an earlier row has it")
        if not any(letter.isalnum() for letter in row.key):
            raise row.error(f"'{row.key}' is not a name; remove the line")
        concepts[fold(row.key)] = ConceptSpec(
            row.key, row.get("description") or spoken(row.key), stated_kind(row) or "defect"
        )
    if not concepts:
        raise DataError(f"{file} lists no concept; delete it to have them discovered")
    return list(concepts.values())


def write_vocabulary(file: Path, concepts: Sequence[ConceptSpec]) -> None:
    write_csv(file, [("concept", "description", "kind"), *((c.name, c.description, c.kind) for c in concepts)])
