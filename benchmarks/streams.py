"""LTOAD's eight streams: no adaptation, naive fine-tuning and ours, measured on photos outside the stream.

python -m benchmarks.streams DATA OUT      (it resumes, and writes OUT/report.html)
"""

import base64
import random
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import typer
from matplotlib.figure import Figure

from benchmarks.pools import Stock, long_tailed, measure, pooled, read_products, remembered
from flawlens import Inspector
from training.adaptation.intake import Incoming
from training.adaptation.online import NAIVE, Settings
from training.adaptation.step import Request, adapt
from training.data.samples import Sample
from training.options import TrainOptions
from training.pipeline import train

STREAMS = ("B", "B-HF", "B-TF", "D2-HF", "D2-TF", "D5-HF", "D5-TF", "D5-M")
METHODS = {"naive": NAIVE, "ours": Settings()}
STEPS, GOOD_EACH, DEFECTS_EACH = 5, 60, 6
BLUR = 0.4  # of the stream's length: how far a part strays from its product's turn

Step = dict[str, Any]


def arrange(stream: str, parts: Sequence[Sequence[Sample]]) -> list[Sample]:
    """`parts` are by product, head first. B is blurry, and Dn is n disjoint sessions; M alternates head and tail."""
    count, chance = len(parts), random.Random(0)
    shape, _, order = stream.partition("-")
    turns = {
        "": [0] * count,
        "HF": range(count),
        "TF": range(count, 0, -1),
        "M": [2 * n % count for n in range(count)],
    }[order]
    if shape == "D2":
        turns = [(n >= count // 2) == (order == "HF") for n in range(count)]

    def moment(turn: int) -> float:
        return turn / count + chance.gauss(0, BLUR) if shape == "B" else turn + chance.random()

    timed = [(moment(turn), sample) for turn, own in zip(turns, parts, strict=True) for sample in own]
    return [sample for _, sample in sorted(timed, key=lambda entry: entry[0])]


def figures(bundle: Path, stocks: Mapping[str, Stock]) -> Step:
    inspector = Inspector(bundle, threads=1)
    return {name: asdict(measure(inspector, stock.tests)) for name, stock in stocks.items()}


def follow(
    base: Path, parts: Sequence[Sample], settings: Settings, stocks: Mapping[str, Stock], work: Path
) -> list[Step]:
    """Every version is taken up, whatever its check says, so that the learning itself is what is measured."""
    steps, bundle = [], base
    for step, batch in enumerate(np.array_split(np.array(parts), STEPS)):
        request = Request([Incoming(sample.path) for sample in batch], seed=step, settings=settings)
        bundle = adapt(bundle, work / str(step), request).bundle.folder
        steps.append(figures(bundle, stocks))
    shutil.rmtree(work)
    return steps


def average(step: Step, figure: str) -> float:
    return mean(own[figure] for own in step.values() if own[figure] is not None)


def forgetting(steps: Sequence[Step]) -> float:
    """The mean fall in image AUROC from each product's best at any earlier step, the start included."""
    return mean(max(step[name]["image"] for step in steps) - steps[-1][name]["image"] for name in steps[0])


def write_report(out: Path, runs: Mapping[str, Mapping[str, list[Step]]], table: str) -> None:
    chart = Figure(figsize=(13, 4.4), layout="constrained")
    axes = chart.subplots(2, len(runs), sharex=True, sharey="row", squeeze=False)
    for column, (stream, methods) in enumerate(runs.items()):
        for row, figure in enumerate(("image", "pixel")):
            for method, steps in methods.items():
                axes[row, column].plot([average(step, figure) for step in steps], marker=".", label=method)
            axes[row, column].axhline(average(methods["ours"][0], figure), color="grey", linestyle=":", label="none")
            axes[row, 0].set_ylabel(f"{figure.capitalize()} AUROC")
        axes[0, column].set_title(stream)
    axes[0, 0].legend()
    chart.supxlabel(f"Steps of {GOOD_EACH + DEFECTS_EACH} unlabelled parts")
    chart.savefig(out / "streams.png", dpi=90)
    picture = base64.b64encode((out / "streams.png").read_bytes()).decode()
    page = f'<!doctype html><title>Streams</title><img alt="AUROC by step" src="data:image/png;base64,{picture}">'
    (out / "report.html").write_text(f"{page}<pre>{table}</pre>", encoding="utf-8")


def main(data: Path, out: Path, stream: list[str] | None = None) -> None:
    products = read_products(data)
    stocks = {name: Stock.of(dataset) for name, dataset in products.items()}
    halves = {name: replace(dataset, train=stocks[name].first_good) for name, dataset in products.items()}
    if not (out / "base").exists():
        train(pooled(long_tailed(halves, "exp100")), out / "base", TrainOptions())
    start = remembered(out / "start.json", partial(figures, out / "base", stocks))
    parts = [[*stock.later_good[:GOOD_EACH], *stock.defects[:DEFECTS_EACH]] for stock in stocks.values()]
    runs: dict[str, dict[str, list[Step]]] = {}
    lines = [f"{'none':12} image {average(start, 'image'):.3f}  pixel {average(start, 'pixel'):.3f}"]
    for name in stream or STREAMS:
        for method, settings in METHODS.items():
            run = partial(follow, out / "base", arrange(name, parts), settings, stocks, out / f"{name}-{method}")
            steps = runs.setdefault(name, {})[method] = [start, *remembered(out / f"{name}-{method}.json", run)]
            last = "  ".join(
                f"{figure} {average(steps[-1], figure):.3f}"
                for figure in ("image", "pixel", "good_held", "defects_held")
            )
            lines.append(f"{name:6}{method:6} {last}  forgetting {forgetting(steps):.3f}")
            print(lines[-1], flush=True)
    write_report(out, runs, "\n".join(lines))


if __name__ == "__main__":
    typer.run(main)
