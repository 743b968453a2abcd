"""Searching the learning settings with Optuna's TPE. Test photos take no part."""

import tempfile
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from statistics import mean

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from flawlens.errors import DataError
from flawlens.parallel import Spread, in_turn
from training.data.samples import Dataset, Sample
from training.data.splits import by_kind, hold_out
from training.evaluation.evaluate import evaluate
from training.fingerprints import fingerprint, run_stamp
from training.loop import DivergedError
from training.options import TrainOptions
from training.pipeline import VisualCache, train
from training.progress import Progress
from training.recipes import default, paper

BEST_FILE, STUDY_FILE = "best.json", "study.log"
VALIDATION_SHARE = 0.3
# Trials are drawn in rounds, on one machine too, so that a cluster searches exactly as it does.
ROUND = 4


def validation_split(dataset: Dataset, seed: int) -> Dataset:
    held: list[Sample] = []
    for samples in by_kind(sample for sample in dataset.train if not sample.synthetic).values():
        held += hold_out(samples, max(1, round(VALIDATION_SHARE * len(samples))), seed)[1]
    groups = {sample.group for sample in held}
    if not any(sample.defective for sample in held):
        raise DataError(f"Tuning needs two or more training photos of a defect type, and {dataset.root} has none")
    sources = {fingerprint(sample.path) for sample in held}
    return replace(
        dataset,
        train=tuple(s for s in dataset.train if s.group not in groups and s.made_from not in sources),
        test=tuple(sample for sample in dataset.train if sample.group in groups),
    )


@lru_cache(1)
def _cache_of(_study: str) -> VisualCache:
    """One in each process that runs trials."""
    return VisualCache()


def search(
    dataset: Dataset, options: TrainOptions, trials: int, out: Path, progress: Progress, spread: Spread = in_turn
) -> list[FrozenTrial]:
    """Maximises the mean of image and concept AUROC. Returns the finished trials."""
    split = validation_split(dataset, options.seed)
    recipe = paper if options.recipe == "paper" else default
    out.mkdir(parents=True, exist_ok=True)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = JournalStorage(JournalFileBackend(str(out / STUDY_FILE)))
    name = run_stamp(split, options)  # other data or options start a study of their own
    study = optuna.create_study(storage=storage, study_name=name, direction="maximize", load_if_exists=True)

    def suggest(trial: optuna.Trial) -> dict[str, object]:
        settings: dict[str, object] = {
            "learning_rate": trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
            "batch_size": trial.suggest_categorical("batch_size", [8, 16, 24, 32]),
            "optimizer": trial.suggest_categorical("optimizer", ["adam", "sgd"]),
        }
        if (options.paradigm or recipe.PARADIGM) == "joint":
            settings["concept_weight"] = trial.suggest_float("concept_weight", 0, 1)
        return settings

    def objective(settings: dict[str, object]) -> float:
        with tempfile.TemporaryDirectory() as folder:
            bundle = Path(folder, "trial")
            try:
                train(split, bundle, options.model_copy(update=settings), progress, _cache_of(name))
            except DivergedError:
                return 0.0
            figures = evaluate(bundle, split, progress)[0]
        estimates = (figures.image.auroc, figures.concept_mean and figures.concept_mean.auroc)
        return mean(estimate.value for estimate in estimates if estimate)

    def finished() -> list[FrozenTrial]:
        return study.get_trials(states=[TrialState.COMPLETE])

    while len(finished()) < trials:
        if not finished():  # the recipe's own settings go first, so the best is never worse than they are
            own = {
                "learning_rate": recipe.LEARNING_RATE,
                "batch_size": recipe.BATCH_SIZE,
                "optimizer": "adam",
            }
            study.enqueue_trial(own | {"concept_weight": options.concept_weight})
        # Seeded by the trial's place, so that a resumed search does not draw its first trials again.
        study.sampler = optuna.samplers.TPESampler(seed=(options.seed + len(finished())) % 2**32)
        asked = [study.ask() for _ in range(min(ROUND, trials - len(finished())))]
        for trial, value in zip(asked, spread(objective, [suggest(trial) for trial in asked]), strict=True):
            study.tell(trial, value)
    best = options.model_copy(update=study.best_params)
    (out / BEST_FILE).write_text(best.model_dump_json(indent=2, exclude_defaults=True), encoding="utf-8")
    return finished()
