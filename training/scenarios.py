"""The paper's scenarios, over products and seeds. Each finished run is a file, so a sweep resumes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from flawlens.errors import DataError
from flawlens.parallel import Spread, in_turn
from training.data.samples import Dataset, Sample
from training.data.splits import by_kind, shuffled_groups
from training.evaluation.evaluate import Evaluation, evaluate
from training.fingerprints import run_stamp
from training.options import TrainOptions
from training.pipeline import VisualCache, train
from training.progress import Progress
from training.synthesis.topping_up import train_topped_up

FULLY_SHARE = 0.8

Groups = list[list[Sample]]
Scenario = Callable[[Dataset, int], Dataset]


def _with_defects(choose: Callable[[Groups], list[Sample]], leave_one_out: bool = False) -> Scenario:
    """Moves some of each defect type to training. Good photos stay where the data set has them."""

    def split(dataset: Dataset, seed: int) -> Dataset:
        kinds = by_kind(
            sample for sample in (*dataset.train, *dataset.test) if sample.defective and not sample.synthetic
        )
        left_out = list(kinds)[seed % len(kinds)] if leave_one_out and kinds else None
        # One group of each type is always kept for testing.
        chosen = [
            sample
            for kind, samples in kinds.items()
            if kind != left_out
            for sample in choose(shuffled_groups(samples, seed)[:-1])
        ]
        trained = (*(sample for sample in dataset.train if not sample.defective), *chosen)
        used = {sample.group for sample in trained}
        rest = (*dataset.test, *(sample for sample in dataset.train if sample.defective))
        return replace(dataset, train=trained, test=tuple(sample for sample in rest if sample.group not in used))

    return split


def _one_photo_each(count: int) -> Callable[[Groups], list[Sample]]:
    return lambda groups: [group[len(group) // 2] for group in groups[:count]]


def _most(groups: Groups) -> list[Sample]:
    return [sample for group in groups[: round(FULLY_SHARE * (len(groups) + 1))] for sample in group]


WITH_SYNTHESIS = {"sag": "good-only", "weakly+sag": "weakly", "weakly3+sag": "weakly3"}
SCENARIOS: dict[str, Scenario] = {
    "good-only": _with_defects(lambda _: []),
    "weakly": _with_defects(_one_photo_each(1)),
    "weakly3": _with_defects(_one_photo_each(3)),
    "fully": _with_defects(_most),
    "unseen-type": _with_defects(_most, leave_one_out=True),
}


@dataclass(frozen=True)
class Run:
    product: str
    scenario: str
    seed: int
    evaluation: Evaluation

    @property
    def image_auroc(self) -> float | None:
        """For `unseen-type`, that of the type that was left out."""
        estimate = self.evaluation.image.auroc
        if self.scenario == "unseen-type":
            estimate = next((kind.auroc for kind in self.evaluation.types.values() if not kind.in_training), None)
        return estimate.value if estimate else None


def sweep(
    datasets: Sequence[Dataset],
    scenarios: Sequence[str],
    seeds: Sequence[int],
    options: TrainOptions,
    out: Path,
    progress: Progress,
    spread: Spread = in_turn,
) -> Iterator[Run]:
    known = [*SCENARIOS, *WITH_SYNTHESIS]
    if unknown := next((name for name in scenarios if name not in known), None):
        raise DataError(f"There is no scenario '{unknown}'. There are: {', '.join(known)}")
    if lacking := next((d for d in datasets if all(sample.defective for sample in d.test)), None):
        raise DataError(f"{lacking.root} has no good test photos; scenarios need 'train/good' and 'test/good'")

    def one_product(job: tuple[Dataset, int]) -> list[Run]:
        """Its scenarios stay together, since they share the visual branch."""
        (dataset, seed), cache, runs = job, VisualCache(), []
        seeded = options.model_copy(update={"seed": seed})
        stamp = run_stamp(dataset, seeded)
        for name in scenarios:
            result = out / dataset.name / f"{options.recipe}-{name}-seed{seed}-{stamp}.json"
            if not result.is_file():
                _run(dataset, name, seeded, result, cache, progress)
            runs.append(Run(dataset.name, name, seed, Evaluation.model_validate_json(result.read_bytes())))
        return runs

    for runs in spread(one_product, [(dataset, seed) for seed in seeds for dataset in datasets]):
        yield from runs


def _run(
    dataset: Dataset, name: str, options: TrainOptions, result: Path, cache: VisualCache, progress: Progress
) -> None:
    bundle, unfinished = result.with_suffix(""), result.with_suffix(".part")
    dataset = SCENARIOS[WITH_SYNTHESIS.get(name, name)](dataset, options.seed)
    if name in WITH_SYNTHESIS:  # a factory has no masks of its few defects
        unmasked = tuple(replace(sample, mask=None) for sample in dataset.train)
        train_topped_up(replace(dataset, train=unmasked), bundle, options, progress, cache)
    else:
        train(dataset, bundle, options, progress, cache)
    unfinished.write_text(evaluate(bundle, dataset, progress)[0].model_dump_json(indent=1), encoding="utf-8")
    unfinished.replace(result)
