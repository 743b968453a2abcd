"""One model for several products: on all their photos, and with long tails, beside one pooled PatchCore.

python -m benchmarks.long_tail DATA OUT [--part whole|mvtec|five|patchcore|latency ...]      (it resumes)
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import typer

from benchmarks.pools import SPLITS, long_tailed, measure, pooled, read_products, remembered, some_tests
from benchmarks.speed import interleaved_ms
from flawlens import Inspector
from flawlens.images import decode
from training.data.samples import Dataset
from training.evaluation.localisation import pixel_auroc_of
from training.evaluation.metrics import auroc
from training.options import TrainOptions
from training.pipeline import train

MVTEC = ("bottle", "screw", "metal_nut")
Products = Mapping[str, Dataset]


def splits(products: Products) -> Iterator[tuple[str, Products]]:
    """With the largest product as the head, and with the smallest."""
    for ordered in (products, dict(reversed(products.items()))):
        for split in SPLITS:
            yield f"{split}-{next(iter(ordered))}", long_tailed(ordered, split)


def ours(products: Products, bundle: Path, defects: int | None = None) -> dict[str, Any]:
    inspector = Inspector(train(pooled(products), bundle, TrainOptions()).bundle, threads=1)
    return {
        name: {"photos": len(d.train), "found": len(inspector.manifest.products)}
        | asdict(measure(inspector, some_tests(d, defects)))
        for name, d in products.items()
    }


def patchcore(products: Products, defects: int) -> dict[str, Any]:
    from benchmarks.peer_models import fit_peer, score_peer

    model, figures = fit_peer("PatchCore", pooled(products).train, 0, remember_features=True), {}
    for name, dataset in products.items():
        tests = some_tests(dataset, defects)
        scores, maps = score_peer(model, tests)
        figures[name] = {
            "image": auroc(np.array([s.defective for s in tests]), scores),
            "pixel": pixel_auroc_of(tests, maps),
        }
    return figures


def latency(products: Products, together: Path, alone: Path) -> dict[str, float]:
    name, dataset = next(iter(products.items()))
    inspectors = {"together": Inspector(together), name: Inspector(alone)}
    photo = decode(dataset.test[0].path)
    return interleaved_ms({key: partial(inspector.inspect_photo, photo) for key, inspector in inspectors.items()})


def show(title: str, figures: dict[str, Any]) -> None:
    image, pixel = (mean(f[key] for f in figures.values() if f[key] is not None) for key in ("image", "pixel"))
    each = ", ".join(f"{name} {f['image']:.3f}" for name, f in figures.items())
    print(f"{title:28} image {image:.3f}  pixel {pixel:.3f}  ({each})", flush=True)


def main(data: Path, out: Path, part: list[str] | None = None, defects: int = 50) -> None:
    """Beside PatchCore, whose search is slow, both are tested on every good photo and `defects` defects a product."""
    five, parts = read_products(data), part or ["whole", "mvtec", "five", "patchcore", "latency"]
    if "whole" in parts:
        show("together", remembered(out / "together.json", partial(ours, five, out / "together")))
    for name, split in splits(read_products(data, MVTEC)) if "mvtec" in parts else ():
        show(f"mvtec {name}", remembered(out / f"mvtec-{name}.json", partial(ours, split, out / f"mvtec-{name}")))
    for name, split in splits(five) if "five" in parts else ():
        show(f"five {name}", remembered(out / f"five-{name}.json", partial(ours, split, out / f"five-{name}", defects)))
    if "patchcore" in parts:
        from benchmarks.peer_models import use_quick_coreset

        use_quick_coreset()
        for name, split in splits(five):
            show(f"PatchCore {name}", remembered(out / f"patchcore-{name}.json", partial(patchcore, split, defects)))
    if "latency" in parts:
        train(next(iter(five.values())), out / "alone", TrainOptions())
        print(latency(five, out / "together", out / "alone"))


if __name__ == "__main__":
    typer.run(main)
