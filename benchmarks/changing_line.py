"""What adaptation must cope with: a new product, a change of lighting, and a defect that keeps coming.

python -m benchmarks.changing_line DATA OUT [--trial new|lighting|recurring ...] [--product NAME ...]      (it resumes)
"""

import json
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer
from PIL import Image

from benchmarks.pools import Stock, measure, read_products, remembered
from flawlens import Inspector
from flawlens.images import decode
from flawlens.parallel import parallel_map
from training.adaptation.intake import Incoming
from training.adaptation.online import NAIVE, Settings
from training.adaptation.step import Request, adapt
from training.data.samples import GOOD, Dataset, Sample
from training.options import TrainOptions
from training.pipeline import train

ADMITTED, MOST_PARTS, RECURRING_SHARE, REFERENCE_DEFECTS = 4, 200, 0.3, 10


def relit(samples: Sequence[Sample], folder: Path) -> list[Sample]:
    """A lamp replaced and moved: warmer, harsher, and a third brighter on one side. Simulated, on real photos."""
    folder.mkdir(parents=True, exist_ok=True)

    def relight(sample: Sample) -> Sample:
        pixels = np.asarray(decode(sample.path).convert("RGB")) / 255
        light = np.linspace(0.75, 1.1, pixels.shape[1])[:, None] * (1.05, 1, 0.88)
        path = folder / f"{sample.kind}-{sample.path.stem}.png"
        Image.fromarray((255 * pixels**1.25 * light).clip(0, 255).astype(np.uint8)).save(path, compress_level=1)
        return replace(sample, path=path)

    return list(parallel_map(relight, samples))


def new_product(base: Path, name: str, stock: Stock, work: Path) -> dict[str, Any]:
    """The base is another product's model. A person admits four photos, and the rest come unlabelled."""
    stream = [*stock.later_good, *stock.defects[: len(stock.later_good) // 10]]
    random.Random(0).shuffle(stream)
    admit = Request([], new_products={name: [sample.path for sample in stock.first_good[:ADMITTED]]})
    admitted = adapt(base, work / "admitted", admit).bundle
    adapted = adapt(admitted.folder, work / "adapted", Request([Incoming(s.path) for s in stream])).bundle
    stages = {"before": base, "admitted": admitted, "adapted": adapted}
    return {stage: asdict(measure(Inspector(bundle, threads=1), stock.tests)) for stage, bundle in stages.items()}


def lighting(base: Path, stock: Stock, work: Path) -> dict[str, Any]:
    """One step after at most 200 parts, of which a person has reviewed each that was held."""
    inspector = Inspector(base, threads=1)
    references = [Incoming(s.path, s.kind, s.group) for s in stock.defects[-REFERENCE_DEFECTS:]]
    parts = [*stock.later_good, *stock.defects[: len(stock.later_good) // 20]][-MOST_PARTS:]
    stream, tests = relit(parts, work / "stream"), relit(stock.tests, work / "tests")
    held = parallel_map(lambda sample: inspector.inspect(sample.path).result.verdict != "pass", stream)
    incoming = [Incoming(s.path, s.kind if is_held else None, s.group) for s, is_held in zip(stream, held, strict=True)]
    adapted = adapt(base, work / "adapted", Request(incoming, references))
    after = Inspector(adapted.bundle, threads=1)
    return {
        "parts": len(stream),
        "stated": [one.manifest.calibration.false_reject_rate for one in (inspector, after)],
        "check": f"{adapted.adaptation.finding}: {adapted.adaptation.because}",
        "old_light": asdict(measure(inspector, stock.tests)),
        "before": asdict(measure(inspector, tests)),
        "after": asdict(measure(after, tests)),
        "old_light_after": asdict(measure(after, stock.tests)),
    }


def recurring(base: Path, dataset: Dataset, stock: Stock, work: Path) -> dict[str, Any]:
    """The commonest defect type fills 30% of the stream. Its recall is measured on the photos of other parts."""
    ((kind, _),) = Counter(sample.kind for sample in dataset.test if sample.defective).most_common(1)
    same = [sample for sample in stock.defects if sample.kind == kind]
    groups = {sample.group for sample in same}
    tests = [s for s in dataset.test if s.kind in (GOOD, kind) and s.group not in groups]
    wanted = round(len(stock.later_good) * RECURRING_SHARE / (1 - RECURRING_SHARE))
    (work / "stream").mkdir(parents=True, exist_ok=True)
    paths = [sample.path for sample in stock.later_good]
    for number in range(wanted):  # the sets have too few, so each comes again, a pixel or two along
        photo = decode(same[number % len(same)].path)
        paths.append(work / f"stream/{number}.png")
        photo.crop((number // len(same), 0, *photo.size)).save(paths[-1], compress_level=1)
    random.Random(0).shuffle(paths)
    figures = {"defect": kind, "tested": sum(s.defective for s in tests)}
    figures["none"] = asdict(measure(Inspector(base, threads=1), tests))
    for method, settings in {"naive": NAIVE, "ours": Settings()}.items():
        adapted = adapt(base, work / method, Request([Incoming(path) for path in paths], settings=settings))
        figures[method] = asdict(measure(Inspector(adapted.bundle, threads=1), tests))
    return figures


def main(data: Path, out: Path, trial: list[str] | None = None, product: list[str] | None = None) -> None:
    products = read_products(data)
    stocks, names = {name: Stock.of(dataset) for name, dataset in products.items()}, list(products)

    def base(name: str) -> Path:
        if not (out / name / "base").exists():
            train(replace(products[name], train=stocks[name].first_good), out / name / "base", TrainOptions())
        return out / name / "base"

    for name in product or names:
        stock, work = stocks[name], out / name
        for kind in trial or ("new", "lighting", "recurring"):
            run = {
                "new": lambda n=name, s=stock, w=work: new_product(base(names[names.index(n) - 1]), n, s, w / "new"),
                "lighting": partial(lighting, base(name), stock, work / "lighting"),
                "recurring": partial(recurring, base(name), products[name], stock, work / "recurring"),
            }[kind]
            figures = remembered(work / f"{kind}.json", run)
            print(
                name, kind, json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3)), flush=True
            )


if __name__ == "__main__":
    typer.run(main)
