"""Reading a data folder: plain, or as MVTec AD, VisA and Real-IAD are distributed."""

import unicodedata
from dataclasses import replace
from pathlib import Path

from flawlens.bundle import MANIFEST
from flawlens.errors import DataError
from flawlens.images import SUFFIXES, find_images, is_hidden
from flawlens.spreadsheet import fold
from training.data.labels import child, label_dataset
from training.data.published import read_real_iad, read_visa
from training.data.samples import GOOD, Dataset, Sample

MASKS_FOLDER = "ground_truth"
NOT_DEFECTS = ("val", "valid", "validation", "mask", "masks", "ok", "normal")
RESERVED_FOLDERS = (MASKS_FOLDER, "train", "test", *NOT_DEFECTS)


def read_dataset(root: Path, needs_good: bool = True) -> Dataset:
    return label_dataset(root, *read_samples(root, needs_good))


def read_samples(root: Path, needs_good: bool = True) -> tuple[list[Sample], list[Sample]]:
    """The training and test photos, without what the tables say of them."""
    if not root.is_dir():
        raise DataError(f"{root}: no such folder")
    return read_visa(root) or read_real_iad(root) or _read_folders(root, needs_good)


def find_datasets(root: Path) -> list[Path]:
    """`root` itself if it is one product's folder, and otherwise the products inside it."""
    if not root.is_dir():
        raise DataError(f"{root}: no such folder")
    found = [root] if _is_dataset(root) else [path for path in _subfolders(root) if _is_dataset(path)]
    if not found:
        raise DataError(f"{root} holds no data set: none has a 'good' or 'train/good' folder")
    return found


def _is_dataset(folder: Path) -> bool:
    return any(child(folder, name) for name in (GOOD, "train", "test", "image_anno.csv", "OK"))


def _read_folders(root: Path, needs_good: bool) -> tuple[list[Sample], list[Sample]]:
    masks = _find_masks(root)
    train, test = child(root, "train"), child(root, "test")
    if (train or test) and not child(root, GOOD):
        return _own_masks(_read_kinds(train, masks) if train else [], _read_kinds(test, masks) if test else [])
    if needs_good and not child(root, GOOD):
        raise DataError(f"{root} has no 'good' or 'train/good' folder for the photos of good parts")
    if train:
        raise DataError(f"{root} has both 'good' and 'train'; keep one layout")
    # Beside `good`, a `test` folder is still never trained on.
    return _own_masks(_read_kinds(root, masks), _read_kinds(test, masks) if test else [])


def _own_masks(train: list[Sample], test: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Masks go by name, and where both sides have a `crack/000.png`, the mask is the test photo's."""
    taken = {sample.mask for sample in test}
    return [replace(sample, mask=None) if sample.mask in taken else sample for sample in train], test


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_hidden(path))


def _read_kinds(folder: Path, masks: dict[tuple[str, str], Path]) -> list[Sample]:
    samples = []
    for subfolder in _subfolders(folder):
        if fold(subfolder.name) not in (MASKS_FOLDER, "test") and not (subfolder / MANIFEST).is_file():
            _check_is_one_kind(subfolder)
            kind = GOOD if fold(subfolder.name) == GOOD else unicodedata.normalize("NFC", subfolder.name)
            samples += [
                Sample(path, kind, group=str(path), mask=masks.get((fold(kind), path.stem)))
                for path in find_images(subfolder)
            ]
    return samples


def _check_is_one_kind(folder: Path) -> None:
    name = fold(folder.name)
    holds_more = name != GOOD and (child(folder, GOOD) or any(folder.glob(f"*/{MANIFEST}")))
    if holds_more or name in NOT_DEFECTS:
        raise DataError(f"{folder} would be read as a defect type, but does not look like one; move it elsewhere")


def _find_masks(root: Path) -> dict[tuple[str, str], Path]:
    folder = child(root, MASKS_FOLDER)
    files = (path for path in folder.glob("*/*") if path.suffix.lower() in SUFFIXES) if folder else ()
    return {(fold(path.parent.name), path.stem.removesuffix("_mask")): path for path in files}
