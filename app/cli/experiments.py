"""Measuring models: evaluate one, sweep the scenarios, or tune."""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from app.cli import options
from app.cli.display import print_table, show_progress
from app.cli.train import train_options

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from flawlens.parallel import Spread
    from training.scenarios import Run


def evaluate(
    bundle: options.BundleFolder,
    data: Annotated[Path, Argument(help="Labelled photos. Of the MVTec layout, test/ is used.")],
    out: Annotated[Path, Option(help="The folder for evaluation.json and report.html.")] = Path("evaluation"),
) -> None:
    """Measure a bundle on labelled photos, and write a report to pass on."""
    from training.data.folders import read_dataset
    from training.evaluation import evaluate as scoring
    from training.evaluation.report import headline, render_report

    evaluation, scored = scoring.evaluate(bundle, read_dataset(data), show_progress)
    out.mkdir(parents=True, exist_ok=True)
    (out / "evaluation.json").write_text(evaluation.model_dump_json(indent=1), encoding="utf-8")
    (out / "report.html").write_text(render_report(evaluation, scored), encoding="utf-8")
    print(f"{evaluation.good} good and {evaluation.defective} defective photos.")
    if evaluation.concepts_labelled_by_model:
        print(f"Their concepts are model-labelled, by {evaluation.concepts_labelled_by_model}.")
    if evaluation.left_out_as_trained_on:
        print(f"{evaluation.left_out_as_trained_on} more were left out, because the model was made from them.")
    print_table(("Figure", "Value (95% interval)"), [row[:2] for row in headline(evaluation)])
    print(f"Wrote {out / 'report.html'} and {out / 'evaluation.json'}")


def scenarios(
    data: Annotated[list[Path], Argument(help="Products' folders, or a folder of them.")],
    out: Annotated[Path, Option(help="Keeps each run's bundle and figures. Run again to resume.")],
    scenario: Annotated[
        list[str] | None,
        Option(help="good-only, weakly, weakly3 and fully by default; also unseen-type, sag, weakly+sag, weakly3+sag."),
    ] = None,
    seeds: Annotated[int, Option(min=1, help="How many seeds, counted from 0.")] = 3,
    recipe: options.Recipe = None,
    paradigm: options.Paradigm = None,
    epochs: options.Epochs = None,
    backbone: options.Backbone = None,
    large: options.Large = False,
    config: options.Config = None,
    ray: options.Ray = None,
) -> None:
    """Train and evaluate with no, one, three or most of the defects, over products and seeds."""
    from training.data.folders import find_datasets, read_dataset

    chosen = train_options(config, large, recipe=recipe, paradigm=paradigm, epochs=epochs, backbone=backbone)
    datasets = [read_dataset(root.absolute()) for folder in data for root in find_datasets(folder)]

    from training.scenarios import SCENARIOS, sweep

    names, runs = scenario or list(SCENARIOS)[:4], []
    printed = sys.stdout
    with _training_jobs(ray) as spread:
        for run in sweep(
            datasets, names, range(seeds), chosen.anchored() if ray else chosen, out.absolute(), show_progress, spread
        ):
            print(f"Finished {run.product}, {run.scenario}, seed {run.seed}", file=printed, flush=True)
            runs.append(run)
    print("\nImage AUROC / concept AUROC, as means over the seeds\n")
    by_product: defaultdict[str, list[Run]] = defaultdict(list)
    for run in runs:
        by_product[run.product].append(run)
    rows = [
        (product, *(_cell([run for run in its_runs if run.scenario == name]) for name in names))
        for product, its_runs in {**by_product, "mean": runs}.items()
    ]
    print_table(("Product", *names), rows)


def _training_jobs(ray: str | None) -> "AbstractContextManager[Spread]":
    """Each gets as many cores as this machine has, since sums over another number of threads round otherwise."""
    from app.cli.cluster import on_ray
    from flawlens.parallel import in_turn
    from flawlens.runtime import available_cpus

    return on_ray(ray, available_cpus(), in_turn)


def _cell(runs: "list[Run]") -> str:
    image = [run.image_auroc for run in runs if run.image_auroc is not None]
    concepts = [c.auroc.value for run in runs if (c := run.evaluation.concept_mean) and c.auroc]
    return " / ".join(f"{mean(values):.3f}" for values in (image, concepts) if values) or "n/a"


def tune(
    data: options.Data,
    out: Annotated[Path, Option(help="Keeps the study and best.json. Run again to resume.")],
    trials: Annotated[int, Option(min=1, help="How many trials the study should have in all.")] = 20,
    recipe: options.Recipe = None,
    seed: options.Seed = None,
    paradigm: options.Paradigm = None,
    epochs: options.Epochs = None,
    backbone: options.Backbone = None,
    config: options.Config = None,
    ray: options.Ray = None,
) -> None:
    """Search the learning settings with Optuna, on validation photos split from the training ones."""
    from training.data.folders import read_dataset

    chosen = train_options(config, False, recipe=recipe, seed=seed, paradigm=paradigm, epochs=epochs, backbone=backbone)
    dataset = read_dataset(data.absolute())

    from training.tuning import BEST_FILE, search

    with _training_jobs(ray) as spread:
        finished = search(dataset, chosen.anchored() if ray else chosen, trials, out, show_progress, spread)
    print_table(
        ("Trial", "Validation AUROC", "Settings"),
        [(t.number, f"{t.value:.4f}", ", ".join(f"{k}={v}" for k, v in t.params.items())) for t in finished],
    )
    print(f"\nTrain with the best: flawlens train {data} --config {out / BEST_FILE} --out BUNDLE")
