"""Training one product's visual branch: the student, the spotter, and the scale of their maps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from flawlens.decision import Floats
from flawlens.framing import cut_tiles, tile_corners
from flawlens.images import Pixels
from flawlens.manifest import Geometry
from flawlens.parallel import parallel_map
from training.familiarity import Familiarity
from training.geometry import budget_share
from training.loop import Schedule, fast_math, fit, shuffled_batches
from training.losses import hard_feature_loss, spotting_loss
from training.marks import add_mark, shifted
from training.products.poses import lies_at_any_angle, varied
from training.progress import Progress
from training.recipes.teacher import FINE_STRIDE, Features, Reader
from training.recipes.visual_networks import VisualBranch, error_size, top_mean, visual_score

# Counted in tiles of 384x384, so that time and memory stay the same for any number and size of photos.
MOST_TILES, FEWEST_TILES, MARKED_TILES = 320, 160, 480
FEW_TILES = 30
# A longer schedule lets the student rebuild defects too, which hides them.
STUDENT = Schedule(steps=700, learning_rate=4e-3, weight_decay=0.01)
RARE_STUDENT = replace(STUDENT, steps=250)
SPOTTER = Schedule(steps=400, learning_rate=3e-3, weight_decay=0.05)
STUDENT_BATCH, SPOTTER_BATCH = 4, 8
SPOTTER_SHARE = 0.4
MARKED_CELL_SHARE = 0.03
# A place's own statistics count fully only once there are many more tiles than this.
PLACE_PRIOR_TILES = 20


def tile_budget(geometry: Geometry) -> float:
    return budget_share(geometry.tile)


def fit_expert(
    reader: Reader,
    tiles: Sequence[Pixels],
    unseen: Sequence[Pixels],
    budget: float,
    seed: int,
    device: torch.device,
    progress: Progress,
) -> tuple[VisualBranch, Features]:
    """Also gives the features that it learned from; number n is of tile n modulo their count.

    `unseen` tiles only help to tell whether the product may lie at any angle.
    """
    torch.manual_seed(seed)
    is_rare = len(tiles) < FEW_TILES * budget
    any_angle = is_rare and lies_at_any_angle([*unseen[:2], *tiles[:6]])

    def view(index: int) -> Pixels:
        """With few photos, shifted copies keep the student from learning them by heart."""
        tile, random = tiles[index % len(tiles)], np.random.default_rng([seed, index])
        return tile if index < len(tiles) else shifted(varied(tile, any_angle, random) if is_rare else tile, random)

    views = max(len(tiles), round(FEWEST_TILES * budget))
    good = Features.collect(progress(reader.read(view, range(views)), "Reading good photos", views))
    branch = VisualBranch(good.fine.shape[1], good.coarse.shape[1], (good.fine.shape[2], good.fine.shape[3]))
    branch.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    branch.familiarity = Familiarity(Familiarity.look(good.coarse)).to(device)
    _fit_student(
        branch, good, RARE_STUDENT if is_rare else STUDENT, max(2, round(STUDENT_BATCH * budget)), device, progress
    )

    masks: dict[int, Tensor] = {}

    def marked(index: int) -> Pixels:
        random = np.random.default_rng([seed, index, 1])
        tile, changed = add_mark(view(index % views), tiles[int(random.integers(len(tiles)))], random)
        blocks = changed.reshape(good.fine.shape[2], FINE_STRIDE, -1, FINE_STRIDE)
        masks[index] = torch.from_numpy(blocks.mean(axis=(1, 3)) > MARKED_CELL_SHARE)
        return tile

    count = round(MARKED_TILES * budget)
    examples = Features.collect(progress(reader.read(marked, range(count)), "Drawing practice marks", count))
    _fit_spotter(branch, examples, torch.stack([masks[index] for index in range(count)]), device, progress)
    _fit_scale(branch, good, device)
    return branch, good


def good_tiles(geometry: Geometry, frames: Sequence[Callable[[], Pixels]], seed: int) -> tuple[list[Pixels], list[int]]:
    """As many as the budget allows, and for each the number of its frame."""
    most = round(MOST_TILES * tile_budget(geometry))
    used = frames[:most]
    each = min(len(tile_corners(geometry)), math.ceil(most / len(used)))

    def some_tiles(index: int) -> list[tuple[Pixels, int]]:
        tiles = cut_tiles(geometry, used[index]())
        return [(tiles[place], index) for place in np.random.default_rng([seed, index]).permutation(len(tiles))[:each]]

    found = list(islice((pair for pairs in parallel_map(some_tiles, range(len(used))) for pair in pairs), most))
    return [tile for tile, _ in found], [owner for _, owner in found]


@torch.no_grad()
def frame_scores(
    expert: VisualBranch, reader: Reader, geometry: Geometry, frames: Sequence[Callable[[], Pixels]]
) -> Floats:
    tiles = (tile for cut in parallel_map(lambda frame: cut_tiles(geometry, frame()), frames) for tile in cut)
    features = (tuple(part.to(expert.offset) for part in pair) for pair in reader.read(lambda tile: tile, tiles))
    scores = np.array([float(visual_score(expert(*pair).anomaly)) for pair in features])
    return np.asarray(scores.reshape(len(frames), -1).max(axis=1))


@torch.no_grad()
def _apply(step: Callable[[Tensor, Tensor], Tensor], features: Features, device: torch.device) -> Tensor:
    with fast_math(device):
        return torch.cat([step(*chunk) for chunk in features.chunks(device)])


def _fit_student(
    branch: VisualBranch, good: Features, schedule: Schedule, batch: int, device: torch.device, progress: Progress
) -> None:
    branch.whiten_fine.fit(good.fine[::2].to(device))
    branch.whiten_coarse.fit(good.coarse.to(device))
    targets = _apply(lambda fine, _: branch.whiten_fine(fine), good, device)
    inputs = good.coarse.to(targets)

    def loss(indices: Tensor) -> Tensor:
        with fast_math(device):
            return hard_feature_loss(branch.student(inputs[indices]) - targets[indices])

    batches = shuffled_batches(len(good), batch)
    fit(branch.student, batches, loss, schedule, stage="Training the student", progress=progress)
    half = Features(good.fine[::2], good.coarse[::2])
    branch.whiten_residual.fit(
        _apply(lambda fine, coarse: branch.student(coarse) - branch.whiten_fine(fine), half, device)
    )


def _fit_spotter(
    branch: VisualBranch, examples: Features, masks: Tensor, device: torch.device, progress: Progress
) -> None:
    with torch.no_grad(), fast_math(device):
        compared = [branch.compare(*chunk) for chunk in examples.chunks(device)]
    fine, coarse, residual = map(torch.cat, zip(*compared, strict=True))
    del compared
    masks = masks.to(device)

    def loss(indices: Tensor) -> Tensor:
        with fast_math(device):
            logits, _ = branch.spotter(fine[indices], coarse[indices], residual[indices])
        return spotting_loss(logits, masks[indices])

    batches = shuffled_batches(len(examples), SPOTTER_BATCH)
    fit(branch.spotter, batches, loss, SPOTTER, stage="Training the spotter", progress=progress)


def _fit_scale(branch: VisualBranch, good: Features, device: torch.device) -> None:
    def both_maps(fine: Tensor, coarse: Tensor) -> Tensor:
        compared = branch.compare(fine, coarse)
        return torch.stack([error_size(compared[2]), branch.spotter(*compared)[0]], 1)

    errors, logits = _apply(both_maps, good, device).unbind(1)
    usual = torch.lerp(errors.mean(), errors.mean(0), len(errors) / (len(errors) + PLACE_PRIOR_TILES))
    weight = 1 / (errors.std(0) + errors.std())
    unusual = weight * (errors - usual)
    spotter_weight = SPOTTER_SHARE * _spread(top_mean(unusual)) / _spread(top_mean(logits))
    scores = top_mean(unusual + spotter_weight * logits)
    branch.error_weight = weight / _spread(scores)
    branch.spotter_weight = spotter_weight / _spread(scores)
    branch.offset = (-weight * usual - scores.mean()) / _spread(scores)
    branch.eval()


def _spread(values: Tensor) -> Tensor:
    return values.std() + 1e-4
