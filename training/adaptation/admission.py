"""Adding a product that a person has admitted, from photos of its good parts."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from flawlens.decision import Floats
from flawlens.errors import DataError
from flawlens.frame_check import measure_frame
from flawlens.images import decode
from flawlens.inspector import Inspector
from flawlens.manifest import FrameLimits, Product
from flawlens.runtime import Graph
from flawlens.spreadsheet import fold
from training.adaptation.intake import Incoming, as_part
from training.adaptation.learning import Teaching
from training.calibration import limits_around
from training.data.samples import GOOD
from training.examples import product_photo
from training.options import TrainOptions
from training.photos import held_out_count
from training.products.discovery import MOST_PRODUCTS
from training.recipes.expert import MOST_TILES, frame_scores
from training.recipes.mixture import usual_scores
from training.reference import Part
from training.survey import refuse_blank, spread_of


@dataclass(frozen=True)
class Admitted:
    products: tuple[Product, ...]
    parts: list[Part]
    frame: FrameLimits
    files: dict[str, bytes]
    inspector: Inspector  # the parent, knowing the new products too


def admit_products(
    parent: Inspector,
    teaching: Teaching,
    known: Sequence[Part],
    new: Mapping[str, Sequence[Path]],
    options: TrainOptions,
) -> Admitted:
    manifest, model = parent.manifest, teaching.model
    if not new:
        return Admitted(manifest.products, [], manifest.frame, {}, parent)
    visual = model.reading.visual

    def scores_of(product: int, parts: Sequence[Part]) -> Floats:
        return frame_scores(visual.experts[product], model.reader, manifest.input, [part.frame for part in parts])

    if not manifest.products:  # the concept heads and the predictor are used to the first product's scale
        if not (unseen := [part for part in known if part.is_good and not (part.about.rehearsed or part.about.passes)]):
            raise no_reference_parts(parent)
        visual.scale = torch.tensor(usual_scores(visual.experts[0], scores_of(0, unseen), len(unseen)))
    first = Product(
        name=parent.judge.model.name,
        good_photos=manifest.training.good_photos,
        held_out=manifest.calibration.good_parts,
        reference=next(iter(manifest.references), None),
    )
    products, parts, limits, files = list(manifest.products or [first]), [], manifest.frame, {}
    for name, paths in new.items():
        if fold(name) in (fold(product.name) for product in products) or len(products) >= MOST_PRODUCTS:
            raise DataError(f"The model already has a product named '{name}', or {MOST_PRODUCTS} products")
        spread = paths[:: len(paths) // MOST_TILES + 1]
        copies = (as_part(parent, Incoming(path, GOOD), len(products)).changed(original=True) for path in spread)
        own = list({part.about.digest: part for part in copies}.values())
        if len(own) < 2:
            raise DataError(f"The new product '{name}' needs at least two different photos of good parts")
        frames, spreads = [], {}
        for path in spread:
            photo = decode(path)
            frames.append(measure_frame(parent.framer.frame(photo), photo))
            spreads[path] = spread_of(photo)
        refuse_blank(spreads)
        count = held_out_count(len(own), options)
        held_out = own[:: len(own) // count][:count]
        good = [part.changed(rehearsed=True) for part in own if part not in held_out]
        teaching.admit(good, held_out)
        visual.normalise(len(products), scores_of(len(products), held_out), count)
        limits = _wider(limits, limits_around(frames, [f.aspect for f in frames], limits.max_unfamiliarity))
        file, files[file] = product_photo(len(products), decode(paths[0]))
        products.append(Product(name=name, good_photos=len(good), held_out=count, reference=file))
        parts += [*held_out, *good]
    knowing = copy.copy(parent)
    knowing.manifest = manifest.model_copy(update={"frame": limits, "products": tuple(products)})
    knowing.extractor, knowing.judge = Graph(model.graph()), copy.copy(parent.judge)
    knowing.judge.manifest = knowing.manifest
    return Admitted(tuple(products), parts, limits, files, knowing)


def no_reference_parts(parent: Inspector) -> DataError:
    return DataError(
        f"{parent.bundle.folder} carries no reference parts, and thresholds need parts that are known to be good. "
        "Train it again, or first adapt it with --reference, a folder with good/ photos that it was not trained on"
    )


def _wider(old: FrameLimits, new: FrameLimits) -> FrameLimits:
    return FrameLimits.model_validate(
        {
            name: (min if name.startswith("min_") else max)(
                (v for v in (value, getattr(new, name)) if v is not None), default=None
            )
            for name, value in old
        }
    )
