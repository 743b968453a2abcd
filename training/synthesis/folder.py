"""`flawlens synthesize`: a copy of a training folder, with synthetic defects, their labels and a contact sheet."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from flawlens.durable import new_folder
from flawlens.errors import DataError
from flawlens.images import decode, visible_files
from flawlens.spreadsheet import fold, write_csv, write_labels
from training.data.folders import MASKS_FOLDER
from training.data.labels import CONCEPTS_FILE, GROUPS_FILE, VOCABULARY_FILE, child, write_vocabulary
from training.data.origin import mark_as_model_labelled
from training.data.samples import GOOD, ConceptSpec, Dataset, Sample
from training.data.splits import by_kind
from training.progress import Progress
from training.synthesis.generator import Generator
from training.synthesis.making import Synthesis, synthesize

CONTACT_SHEET = "contact-sheet.jpg"
CELL, CAPTION, COLUMNS, MOST_ROWS = 192, 16, 10, 250


def write_folder(
    dataset: Dataset,
    out: Path,
    defects: Sequence[ConceptSpec],
    generators: Callable[[], Sequence[Generator]],
    each: int,
    seed: int,
    progress: Progress,
) -> Synthesis:
    root = dataset.root
    if out.resolve().is_relative_to(root.resolve()):
        raise DataError(f"{out} lies inside {root}, where it would be read as a defect type; choose another place")
    if not (child(root, GOOD) or child(root, "train")):
        raise DataError(f"{root} must be a plain folder or have the MVTec layout")
    if any(sample.synthetic for sample in dataset.train):
        raise DataError(f"{root} already holds synthetic photos; start from the folder of real ones")
    with new_folder(out) as staging:
        # Without the permissions, since data sets often come read-only.
        for file in visible_files(root):
            (staging / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, staging / file.relative_to(root))
        photos_folder = staging if child(staging, GOOD) else child(staging, "train") or staging
        if masks := child(staging, MASKS_FOLDER):
            masks.rename(staging / MASKS_FOLDER)
        synthesis = synthesize(dataset, generators(), photos_folder, staging, each, seed, progress)
        copies = [replace(s, path=staging / s.path.relative_to(root)) for s in (*dataset.train, *dataset.test)]
        _write_tables(staging, [*copies, *synthesis.samples], _concepts_in_use(dataset, defects, synthesis))
        if dataset.labelled_by_model:
            mark_as_model_labelled(staging / CONCEPTS_FILE, dataset.labelled_by_model)
        contact_sheet(synthesis.samples).save(staging / CONTACT_SHEET, quality=88)
    return synthesis


def _concepts_in_use(dataset: Dataset, defects: Sequence[ConceptSpec], synthesis: Synthesis) -> list[ConceptSpec]:
    known = {fold(concept.name) for concept in dataset.concepts}
    made = {sample.kind for sample in synthesis.samples}
    return [*dataset.concepts, *(c for c in defects if fold(c.name) not in known and c.name in made)]


def _write_tables(folder: Path, samples: Sequence[Sample], concepts: Sequence[ConceptSpec]) -> None:
    for name in (CONCEPTS_FILE, GROUPS_FILE, VOCABULARY_FILE):
        if copied := child(folder, name):
            copied.unlink()
    names = {sample.path: sample.path.relative_to(folder).as_posix() for sample in samples}
    write_labels(folder / CONCEPTS_FILE, [c.name for c in concepts], {names[s.path]: s.concepts for s in samples})
    write_vocabulary(folder / VOCABULARY_FILE, concepts)
    numbers: dict[str, int] = {}
    groups = ([names[s.path], numbers.setdefault(s.group, len(numbers) + 1)] for s in samples)
    write_csv(folder / GROUPS_FILE, [["image", "group"], *groups])


def contact_sheet(samples: Sequence[Sample]) -> Image.Image:
    """Each picture, with its defect boxed, beside a close-up of it."""
    ordered = [sample for members in by_kind(samples[: MOST_ROWS * COLUMNS // 2]).values() for sample in members]
    sheet = Image.new("RGB", (COLUMNS * CELL, -(-2 * len(ordered) // COLUMNS) * (CELL + CAPTION)), "white")
    for number, sample in enumerate(ordered):
        photo = decode(sample.path).convert("RGB")
        box = np.array((sample.mask and decode(sample.mask).getbbox()) or (0, 0, *photo.size))
        centre, reach = (box[:2] + box[2:]) // 2, max(box[2:] - box[:2]) * 3 // 4 + max(photo.size) // 24
        square = (*(centre - reach).tolist(), *(centre + reach).tolist())
        close_up = photo.crop(square).resize((CELL - 6, CELL))
        ImageDraw.Draw(photo).rectangle(square, outline="red", width=max(1, max(photo.size) // CELL))
        row, column = divmod(2 * number, COLUMNS)
        left, top = column * CELL, row * (CELL + CAPTION)
        sheet.paste(ImageOps.pad(photo, (CELL, CELL), color="white"), (left, top + CAPTION))
        sheet.paste(close_up, (left + CELL, top + CAPTION))
        ImageDraw.Draw(sheet).text(
            (left + 2, top + 2), f"{sample.kind}/{sample.path.stem.rpartition('-')[0]}", "black", font_size=12
        )
    return sheet
