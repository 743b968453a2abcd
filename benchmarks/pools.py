"""Several products in one training set, whole or with a long tail, and figures for each of them."""

import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from flawlens import Inspector
from flawlens.parallel import parallel_map
from training.data.folders import find_datasets, read_dataset
from training.data.samples import Dataset, Sample
from training.data.splits import by_kind, hold_out, shuffled_groups
from training.evaluation.localisation import pixel_auroc_of
from training.evaluation.metrics import auroc

SPLITS = ("exp100", "exp200", "step100", "step200")
FEWEST, TESTS_EACH = 2, 50


def read_products(data: Path, names: Sequence[str] | None = None) -> dict[str, Dataset]:
    """The largest first."""
    found = [read_dataset(root) for root in find_datasets(data) if not names or root.name in names]
    return {dataset.name: dataset for dataset in sorted(found, key=lambda dataset: -len(dataset.train))}


def tail_sizes(split: str, head: int, products: int) -> list[int]:
    """`exp` falls geometrically to the head's size over the ratio; `step` puts half of the products there."""
    shape, ratio = split[:-3], int(split[-3:])
    depths = [n / (products - 1) if shape == "exp" else n >= products // 2 for n in range(products)]
    return [max(FEWEST, int(head / ratio**depth)) for depth in depths]


def long_tailed(products: Mapping[str, Dataset], split: str) -> dict[str, Dataset]:
    """The first product is the head. A smaller split's photos are among a larger one's."""
    sizes = tail_sizes(split, len(next(iter(products.values())).train), len(products))
    return {
        name: replace(dataset, train=tuple(random.Random(0).sample(dataset.train, len(dataset.train))[:size]))
        for (name, dataset), size in zip(products.items(), sizes, strict=True)
    }


def pooled(products: Mapping[str, Dataset]) -> Dataset:
    """Good photos only, with nothing that says which product each shows."""
    good = [replace(s, concepts={}) for dataset in products.values() for s in dataset.train if not s.defective]
    return Dataset(next(iter(products.values())).root.parent, (), tuple(good))


@dataclass(frozen=True)
class Figures:
    image: float
    pixel: float | None
    good_held: float
    good_rejected: float
    defects_held: float
    frames_held: float


def measure(inspector: Inspector, samples: Sequence[Sample]) -> Figures:
    seen = list(parallel_map(lambda sample: inspector.inspect(sample.path), samples))
    defective, verdicts = np.array([s.defective for s in samples]), np.array([one.result.verdict for one in seen])
    return Figures(
        auroc(defective, np.array([one.result.score for one in seen])),
        pixel_auroc_of(samples, [one.observation.anomaly_map for one in seen], inspector.manifest.input),
        float(np.mean(verdicts[~defective] != "pass")),
        float(np.mean(verdicts[~defective] == "reject")),
        float(np.mean(verdicts[defective] != "pass")),
        float(np.mean([one.result.reason is not None for one in seen])),
    )


def some_tests(dataset: Dataset, defects: int | None) -> list[Sample]:
    defective = [sample for sample in dataset.test if sample.defective]
    random.Random(0).shuffle(defective)
    return [*(sample for sample in dataset.test if not sample.defective), *defective[:defects]]


@dataclass(frozen=True)
class Stock:
    """A product's photos, dealt so that training, the stream and the tests share no group."""

    first_good: tuple[Sample, ...]
    later_good: list[Sample]
    defects: list[Sample]
    tests: list[Sample]

    @classmethod
    def of(cls, dataset: Dataset) -> "Stock":
        first, later = hold_out(dataset.train, len(dataset.train) // 2, seed=1)
        halves = [shuffled_groups(samples, 1) for samples in by_kind(s for s in dataset.test if s.defective).values()]
        defects, tested = ([s for groups in halves for group in groups[side::2] for s in group] for side in (0, 1))
        streamed = {sample.group for sample in (*later, *defects)}
        good = [sample for sample in dataset.test if not sample.defective]
        for samples in (later, defects, tested, good):
            random.Random(0).shuffle(samples)
        tests = [[s for s in samples if s.group not in streamed][:TESTS_EACH] for samples in (good, tested)]
        return cls(tuple(first), later, defects, [*tests[0], *tests[1]])


def remembered(file: Path, work: Callable[[], Any]) -> Any:
    if not file.is_file():
        figures = work()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(figures))
    return json.loads(file.read_text())
