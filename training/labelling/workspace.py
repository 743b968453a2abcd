"""The files that `flawlens concepts` reads and writes. What a person wrote is never written over."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flawlens.errors import DataError
from flawlens.spreadsheet import fold, write_labels
from training.data.folders import read_dataset, read_samples
from training.data.labels import (
    CONCEPTS_FILE,
    VOCABULARY_FILE,
    child,
    read_labels,
    read_vocabulary,
    write_vocabulary,
)
from training.data.origin import labelled_by_model, mark_as_model_labelled, sole_author
from training.data.samples import ConceptSpec, Sample
from training.labelling.annotation import Answers, annotate
from training.labelling.chat import Chat, EndpointError
from training.labelling.discovery import choose_sample, discover
from training.progress import Progress

BESIDE_A_PERSONS = "concepts.model-labelled.csv"


@dataclass(frozen=True)
class Labelled:
    file: Path
    answers: Answers  # as the model gave them
    labels: Answers  # as written, where a photo's folder has the last word


class Workspace:
    def __init__(self, root: Path, vocabulary: Path | None, truth: Path | None, product: str | None) -> None:
        self._root, self._product = root, product or root.resolve().name.replace("_", " ")
        self._train, self._test = read_samples(root)
        self.samples = [sample for sample in (*self._train, *self._test) if not sample.synthetic]
        self.notes: list[str] = []
        if not self.samples:
            raise DataError(f"{root} holds no photos")
        table = child(root, CONCEPTS_FILE)
        self._persons_table = table if table and not labelled_by_model(table) else None
        self._named_vocabulary = vocabulary
        truth = truth or self._persons_table
        self.truth = read_labels(truth, root, self.samples) if truth else {}

    def vocabulary(self, chat: Chat, text_model: str | None, progress: Progress) -> tuple[list[ConceptSpec], Path]:
        if self._persons_table and not self._named_vocabulary:
            if concepts := list(read_dataset(self._root).concepts):
                return concepts, self._persons_table
            raise DataError(f"{self._persons_table} has no concepts; give --vocabulary a new file to discover some")
        file = self._named_vocabulary or child(self._root, VOCABULARY_FILE) or self._root / VOCABULARY_FILE
        if not file.exists():
            sample = choose_sample(self._train, self._test)
            if borrowed := sorted({one.kind for one in set(sample) & set(self._test)}):
                self.notes.append(f"Only test/ has {', '.join(borrowed)}, so some test photos shaped the vocabulary.")
            write_vocabulary(file, discover(chat, sample, self._product, text_model, progress))
        return read_vocabulary(file), file

    def annotate(self, chat: Chat, concepts: Sequence[ConceptSpec], progress: Progress) -> Labelled:
        answers = annotate(chat, self.samples, concepts, self._product, progress)
        if not answers:
            raise EndpointError(f"'{chat.model}' labelled no photo: {chat.last_failure}")
        labels = {sample: answers.get(sample, {}) | _from_folder(sample, concepts) for sample in self.samples}
        file, notes = child(self._root, CONCEPTS_FILE) or self._root / CONCEPTS_FILE, self.notes
        described = child(self._root, VOCABULARY_FILE)
        if file.exists() and not sole_author(file):
            notes.append(f"{file} holds a person's labels, so it is unchanged, and training still reads it.")
            file = self._root / BESIDE_A_PERSONS
        elif described and read_vocabulary(described) != list(concepts):
            notes.append(f"{described} lists other concepts, so training does not read these labels.")
            file = self._root / BESIDE_A_PERSONS
        elif not described:
            write_vocabulary(self._root / VOCABULARY_FILE, concepts)
        while file.exists() and not sole_author(file):
            file = file.with_suffix(".new.csv")
        rows = {sample.path.relative_to(self._root).as_posix(): row for sample, row in labels.items()}
        write_labels(file, [concept.name for concept in concepts], rows)
        mark_as_model_labelled(file, chat.model)
        if failed := len(self.samples) - len(answers):
            notes.append(f"{failed} photos are left unlabelled; run again to retry. Last cause: {chat.last_failure}")
        if overruled := sum(labels[sample] != row for sample, row in answers.items()):
            notes.append(f"On {overruled} photos the model contradicted the folder, and the folder was followed.")
        return Labelled(file, answers, labels)


def _from_folder(sample: Sample, concepts: Sequence[ConceptSpec]) -> dict[str, bool]:
    """Filing a photo is a person's label too. A good part has no defect, and one in `crack/` has a crack."""
    defects = [concept.name for concept in concepts if concept.kind == "defect"]
    if sample.defective:
        return {name: True for name in defects if fold(name) == fold(sample.kind)}
    return dict.fromkeys(defects, False)
