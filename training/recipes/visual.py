"""The default recipe's teacher and visual branches. They need good photos alone, so scenarios share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from flawlens.framing import cut_tiles
from flawlens.images import Pixels
from training.backbones import load_backbone
from training.data.samples import Sample
from training.familiarity import Familiarity
from training.loop import Schedule, fit, start_run
from training.options import TrainOptions
from training.photos import Photos
from training.progress import Progress
from training.recipes.expert import MOST_TILES, fit_expert, frame_scores, good_tiles, tile_budget
from training.recipes.mixture import Mixture, usual_scores
from training.recipes.teacher import CHUNK, FeatureReader, Features, Teacher

QUANTISER_TILES, QUANTISER_TILES_EACH = 12, 4
KEPT_TILES_EACH = 48
DISTILLING = Schedule(steps=100, learning_rate=0.05, weight_decay=0.01)


@dataclass(frozen=True)
class Visual:
    reader: FeatureReader
    branch: Mixture
    good: Features
    good_samples: list[Sample]  # for each tile in `good`
    tiles: list[list[Pixels]]  # a few of each product, as pixels
    photos_learned: int


def fit_visual(photos: Photos, options: TrainOptions, int8: bool, progress: Progress) -> Visual:
    device, geometry, count = start_run(options), photos.framer.geometry, len(photos.products)

    def frames(samples: Sequence[Sample]) -> list[Callable[[], Pixels]]:
        return [partial(photos.frame, sample) for sample in samples]

    tiles, owners = good_tiles(geometry, frames(photos.good), options.seed)
    brightness = float(np.mean([tile[::4, ::4].mean() for tile in tiles]))
    teacher = Teacher(load_backbone(options.backbone), brightness, geometry.tile)
    calibrating = tiles[: max(QUANTISER_TILES, QUANTISER_TILES_EACH * count)]
    reader = FeatureReader(teacher, calibrating, int8 and teacher.quantises_well, device)

    experts, kept, samples, shown, learned = [], [], [], [], 0
    for product in photos.products:
        if count > 1:
            tiles, owners = good_tiles(geometry, frames(product.good), options.seed)
        unseen = good_tiles(geometry, frames(product.held_out[:2]), options.seed)[0]
        stage = progress if count == 1 else _named(progress, product.name)
        expert, good = fit_expert(reader, tiles, unseen, tile_budget(geometry), options.seed, device, stage)
        if count > 1:
            scores = frame_scores(expert, reader, geometry, frames(product.held_out))
            expert.rescale(*usual_scores(expert, scores, product.parts_held_out))
        most = min(len(good), max(KEPT_TILES_EACH, MOST_TILES // count))
        experts.append(expert)
        kept.append((good.fine[:most].clone(), good.coarse[:most].clone()))
        samples += [product.good[owners[index % len(tiles)]] for index in range(most)]
        shown.append(tiles[:CHUNK])
        learned += len(set(owners))
        del good
    mixture = Mixture(experts).to(device).eval()
    if photos.product_shares:
        _distil(mixture, reader, photos, device)
    return Visual(reader, mixture, Features.collect(kept), samples, shown, learned)


def _named(progress: Progress, product: str) -> Progress:
    return lambda items, stage, total: progress(items, f"{stage}: {product}", total)


def _distil(mixture: Mixture, reader: FeatureReader, photos: Photos, device: torch.device) -> None:
    """The router learns the text model's softmax, so that the server needs no text model."""
    held_out = set(photos.held_out)
    voters = [sample for sample in photos.product_shares if sample not in held_out]

    def middle_tile(sample: Sample) -> Pixels:
        tiles = cut_tiles(photos.framer.geometry, photos.frame(sample))
        return tiles[len(tiles) // 2]

    coarse = Features.collect(reader.read(middle_tile, voters)).coarse.to(device, torch.float32)
    looks, distances = Familiarity.look(coarse), mixture.distances(coarse)
    shares = torch.stack([photos.product_shares[sample] for sample in voters]).to(device)

    def loss(targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(mixture.router(looks, distances), targets)

    fit(mixture.router, iter(lambda: shares, None), loss, DISTILLING)
