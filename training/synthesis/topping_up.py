"""Training on a data set and on synthetic defects that last only for the run."""

import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from flawlens.bundle import check_destination
from flawlens.errors import FlawlensError
from training.data.samples import Dataset
from training.data.splits import by_kind
from training.options import TrainOptions
from training.photos import prepare_photos
from training.pipeline import Outcome, VisualCache, train
from training.progress import Progress
from training.synthesis.making import EACH, NothingMadeError, offline_generators, synthesize
from training.synthesis.painters import with_standard_defects

# With more real photos of a usual defect type than this, synthesis adds little.
FEW_EXAMPLES = 2
MOST_MADE = 400


def would_help(dataset: Dataset, options: TrainOptions, progress: Progress) -> bool:
    counts = [len(samples) for samples in by_kind(sample for sample in dataset.train if sample.defective).values()]
    has_its_own = any(sample.synthetic for sample in dataset.train)
    return (
        options.recipe == "default"
        and bool(counts and dataset.concepts)
        and median(counts) <= FEW_EXAMPLES
        and not has_its_own
        and len(prepare_photos(dataset, options, progress).products) == 1  # a graft could land on another product
    )


def train_topped_up(
    dataset: Dataset, out: Path, options: TrainOptions, progress: Progress, cache: VisualCache | None = None
) -> Outcome:
    """With real defects, only their own concepts are made. With none, the six standard kinds are too."""
    check_destination(out)
    cache = cache or VisualCache()
    shown = {name for sample in dataset.train for name, present in sample.concepts.items() if present}
    defects = [concept for concept in dataset.concepts if concept.kind == "defect" and concept.name in shown]
    if not any(sample.defective for sample in dataset.train):
        defects = with_standard_defects(dataset.concepts)
        added = [concept for concept in defects if concept not in dataset.concepts]
        sound = {concept.name: False for concept in added}
        labelled = tuple(replace(s, concepts={**({} if s.defective else sound), **s.concepts}) for s in dataset.train)
        dataset = replace(dataset, train=labelled, concepts=(*dataset.concepts, *added))
    generators = offline_generators(dataset, defects, options, progress, cache)
    each = max(1, min(EACH, MOST_MADE // max(1, sum(len(generator.kinds) for generator in generators))))
    with tempfile.TemporaryDirectory() as folder:
        try:
            made = synthesize(dataset, generators, Path(folder), Path(folder), each, options.seed, progress)
        except NothingMadeError:
            return train(dataset, out, options, progress, cache)
        if made.stopped_by:
            raise FlawlensError(made.stopped_by)
        return train(replace(dataset, train=(*dataset.train, *made.samples)), out, options, progress, cache)
