"""Adding a product that a person has admitted, from photos of its good parts."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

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
from training.photos import BLANK_LEVELS, held_out_count
from training.products.discovery import MOST_PRODUCTS
from training.recipes.expert import MOST_TILES, frame_scores
from training.recipes.mixture import normalise
from training.reference import Part


@dataclass(frozen=True)
class Admitted:
    products: tuple[Product, ...]
    parts: list[Part]
    frame: FrameLimits
    files: dict[str, bytes]
    inspector: Inspector  # the parent, knowing the new products too


def admit_products(
    parent: Inspector, teaching: Teaching, new: Mapping[str, Sequence[Path]], options: TrainOptions
) -> Admitted:
    manifest, model = parent.manifest, teaching.model
    if not new:
        return Admitted(manifest.products, [], manifest.frame, {}, parent)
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
        spread = paths[:: -(-len(paths) // MOST_TILES)]
        copies = (as_part(parent, Incoming(path, GOOD), len(products)) for path in spread)
        own = list({part.about.digest: part for part in copies}.values())
        if len(own) < 2:
            raise DataError(f"The new product '{name}' needs at least two different photos of good parts")
        frames = [measure_frame(parent.framer.frame(photo), photo) for photo in map(decode, spread)]
        if blank := [path for path, f in zip(spread, frames, strict=True) if f.contrast * f.brightness < BLANK_LEVELS]:
            raise DataError(f"{blank[0]} is blank, so it would teach the model to pass blank photos; remove it")
        count = held_out_count(len(own), options)
        held_out = own[:: len(own) // count][:count]
        good = [part.changed(rehearsed=True) for part in own if part not in held_out]
        teaching.admit(good, held_out)
        expert = model.reading.visual.experts[-1]
        normalise(expert, frame_scores(expert, model.reader, manifest.input, [p.frame for p in held_out]), count)
        limits = _wider(limits, limits_around(frames, [f.aspect for f in frames], limits.max_unfamiliarity))
        file, files[file] = product_photo(len(products), decode(paths[0]))
        products.append(Product(name=name, good_photos=len(good), held_out=count, reference=file))
        parts += [*held_out, *good]
    knowing = copy.copy(parent)
    knowing.manifest = manifest.model_copy(update={"frame": limits, "products": tuple(products)})
    knowing.extractor, knowing.judge = Graph(model.graph()), copy.copy(parent.judge)
    knowing.judge.manifest = knowing.manifest
    return Admitted(tuple(products), parts, limits, files, knowing)


def _wider(old: FrameLimits, new: FrameLimits) -> FrameLimits:
    return FrameLimits.model_validate(
        {
            name: (min if name.startswith("min_") else max)(
                (v for v in (value, getattr(new, name)) if v is not None), default=None
            )
            for name, value in old
        }
    )
