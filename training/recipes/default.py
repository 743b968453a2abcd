"""The default recipe: concept heads and a label predictor on top of the visual branch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from flawlens.framing import cut_tiles
from flawlens.images import Pixels
from training.bottleneck import Bottleneck, Examples
from training.data.samples import Sample
from training.data.splits import assign_folds
from training.export import chain
from training.loop import Schedule, fast_math, fit, shuffled_batches, start_run
from training.losses import positive_weights, weighted_bce
from training.marks import shifted
from training.options import Paradigm, TrainOptions
from training.photos import Photos, concept_targets
from training.progress import Progress, silent
from training.recipes.concept_networks import CellHead, DefaultExtractor, Reading, RisingPredictor, read_cells
from training.recipes.graphs import export_reading
from training.recipes.teacher import Features
from training.recipes.trained import Trained
from training.recipes.visual import Visual
from training.recipes.visual_networks import visual_score

PARADIGM: Paradigm = "sequential"
LEARNING_RATE, BATCH_SIZE = 2e-3, 24
HEAD_STEPS, HEAD_DECAY = 250, 0.1
MOST_POSITIVE_WEIGHT = 10
FOLDS = 3
# Heads that learned from synthetic defects fire on odd but good parts too, which a few real defects do not reveal.
EVIDENCE_BESIDE_SYNTHETIC = 40
DEFECT_VIEWS, MOST_VIEWS_EACH = 320, 16
# A mirrored part still counts as good if that raises the visual score by under this many deviations.
SYMMETRY_TOLERANCE = 1.0

Turn = Callable[[Pixels], Pixels]
TURNS: tuple[Turn, ...] = (
    lambda tile: tile[:, ::-1],
    lambda tile: tile[::-1],
    lambda tile: tile[::-1, ::-1],
    lambda tile: tile.transpose(1, 0, 2),
    lambda tile: np.rot90(tile),
    lambda tile: np.rot90(tile, 3),
    lambda tile: np.rot90(tile, 2).transpose(1, 0, 2),
)


@dataclass(frozen=True)
class Views:
    """Tiles as the heads see them. A photo has several views, and the first is the photo as it is."""

    cells: Tensor
    visual_scores: Tensor
    samples: list[Sample]

    @property
    def synthetic(self) -> Tensor:
        return torch.tensor([sample.synthetic for sample in self.samples], device=self.cells.device)

    def first_views(self) -> dict[Sample, int]:
        return {sample: index for index, sample in reversed(list(enumerate(self.samples)))}


class DefaultRun:
    def __init__(self, photos: Photos, visual: Visual, options: TrainOptions, progress: Progress) -> None:
        self.photos, self.visual, self.options, self.progress = photos, visual, options, progress
        self.device = start_run(options)
        self.paradigm = options.paradigm or PARADIGM
        self.schedule = Schedule(
            HEAD_STEPS,
            options.learning_rate or LEARNING_RATE,
            weight_decay=HEAD_DECAY,
            optimizer=options.optimizer,
        )
        visual.branch.to(self.device)

    def run(self) -> Trained:
        reader, good = self.visual.reader, self.visual.good
        predictor = RisingPredictor(self.photos.concepts).to(self.device)
        reading = Reading(self.visual.branch, None, None)
        unseen: dict[Sample, np.ndarray] = {}
        if self.photos.concepts:
            views = self._views()
            labels = Examples(
                torch.arange(len(views.samples), device=self.device),
                torch.from_numpy(concept_targets(self.photos.concepts, views.samples)).to(self.device),
                torch.tensor([[float(sample.defective)] for sample in views.samples], device=self.device),
            )
            crossed = self._cross_validate(views, labels)
            bottleneck = self._fit_head(views, labels, labels.inputs, predictor, self.progress)
            self._fit_predictor(bottleneck, predictor, views, labels, crossed)
            assert isinstance(bottleneck.extractor, CellHead)
            reading.concepts, reading.baseline = bottleneck.extractor, self._fit_baseline(views, labels)
            unseen = {s: crossed[index].cpu().numpy() for s, index in views.first_views().items() if s.defective}
        rest = export_reading(reading, good.fine, good.coarse)
        return Trained(
            DefaultExtractor(reader.teacher.cpu(), reading).eval(),
            predictor.cpu().eval(),
            chain(reader.float_graph, rest),
            reader.int8_graph and chain(reader.int8_graph, rest),
            self.visual.photos_learned,
            unseen,
        )

    @torch.no_grad()
    def _look(self, features: Features) -> tuple[Tensor, Tensor]:
        with fast_math(self.device):
            seen = (self.visual.branch(*chunk) for chunk in features.chunks(self.device))
            cells, scores = zip(*((read_cells(one)[0], visual_score(one.anomaly)) for one in seen), strict=True)
        return torch.cat(cells), torch.cat(scores)

    def _scores(self, tiles: Sequence[Pixels], turn: Turn = lambda tile: tile) -> Tensor:
        features = self.visual.reader.read(lambda tile: np.ascontiguousarray(turn(tile)), tiles)
        return self._look(Features.collect(features))[1]

    def _symmetries(self) -> list[Turn]:
        """Mirroring multiplies a few defect photos, but only if every product looks good when mirrored."""
        turns = [turn for turn in TURNS if turn(self.visual.tiles[0][0]).shape == self.visual.tiles[0][0].shape]
        for tiles in self.visual.tiles:
            usual = self._scores(tiles).median()
            turns = [turn for turn in turns if self._scores(tiles, turn).median() - usual < SYMMETRY_TOLERANCE]
        return turns

    def _views(self) -> Views:
        photos, geometry = self.photos, self.photos.framer.geometry
        each = min(MOST_VIEWS_EACH, max(1, DEFECT_VIEWS // max(1, len(photos.defects))))
        turns: list[Turn] = [lambda tile: tile, *(self._symmetries() if each > 1 and photos.defects else ())]
        # A label belongs to the whole photo, so the heads learn it from the photo's most anomalous tile.
        wanted = [(sample, variant) for sample in photos.defects for variant in range(each)]
        wanted += [(sample, 0) for sample in photos.synthetic]
        worst = {sample: 0 for sample, _ in wanted}
        if geometry.tile != geometry.frame:
            worst = {s: int(self._scores(cut_tiles(geometry, photos.frame(s))).argmax()) for s in worst}
        frame = lru_cache(4)(photos.frame)

        def view(index: int) -> Pixels:
            sample, variant = wanted[index]
            tile = turns[variant % len(turns)](cut_tiles(geometry, frame(sample))[worst[sample]])
            return shifted(tile, np.random.default_rng([self.options.seed, index])) if variant else tile

        count = len(wanted)
        features = self.progress(self.visual.reader.read(view, range(count)), "Reading defect photos", count)
        cells, scores = map(
            torch.cat, zip(self._look(self.visual.good), self._look(Features.collect(features)), strict=True)
        )
        return Views(cells, scores, self.visual.good_samples + [sample for sample, _ in wanted])

    def _balanced(self, views: Views, labels: Examples, rows: Tensor) -> Iterator[Examples]:
        """Half good and half defective, however rare defects are. Synthetic ones take at most half of their half."""
        half = (self.options.batch_size or BATCH_SIZE) // 2
        defective, synthetic = labels.labels[rows, 0] == 1, views.synthetic[rows]
        sources = [side for side in (rows[defective & ~synthetic], rows[defective & synthetic]) if len(side)]
        sides, sizes = [rows[~defective], *sources], [half, *[max(1, half // len(sources))] * len(sources)]
        for draws in zip(*map(shuffled_batches, map(len, sides), sizes), strict=True):
            chosen = torch.cat([side[draw] for side, draw in zip(sides, draws, strict=True)])
            yield Examples(chosen, labels.concepts[chosen], labels.labels[chosen])

    def _fit_head(
        self, views: Views, labels: Examples, rows: Tensor, predictor: RisingPredictor, progress: Progress
    ) -> Bottleneck:
        signs = [1.0 if concept.kind == "defect" else -1.0 for concept in self.photos.concepts]
        head = CellHead(views.cells.shape[2], signs).to(self.device)
        batches = self._balanced(views, labels, rows)
        drawn = torch.cat([batch.concepts for batch in islice(batches, 50)])

        def logits(indices: Tensor) -> Tensor:
            return torch.cat([head(views.cells[indices]), views.visual_scores[indices, None]], 1)

        weights = positive_weights(drawn, MOST_POSITIVE_WEIGHT)
        bottleneck = Bottleneck(head, logits, predictor, weights, torch.ones(1, device=self.device))
        bottleneck.fit_extractor(self.paradigm, self.options.concept_weight, batches, self.schedule, progress=progress)
        return bottleneck

    def _cross_validate(self, views: Views, labels: Examples) -> Tensor:
        """Each view's concept logits from a head that never saw its group, or NaN if no head could learn them."""
        folds = torch.tensor(assign_folds(views.samples, FOLDS, self.options.seed), device=self.device)
        crossed = torch.full_like(labels.concepts, torch.nan)
        for fold in self.progress(range(FOLDS), "Cross-validating", FOLDS):
            rows, held = labels.inputs[folds != fold], labels.inputs[folds == fold]
            if len(labels.labels[rows].unique()) == 2 and len(held):
                predictor = RisingPredictor(self.photos.concepts).to(self.device)
                bottleneck = self._fit_head(views, labels, rows, predictor, silent)
                learned = (labels.concepts[rows] == 1).any(0) & (labels.concepts[rows] == 0).any(0)
                with torch.no_grad():
                    crossed[held] = torch.where(learned, bottleneck.logits(held)[:, :-1], torch.nan)
        return crossed

    def _fit_predictor(
        self,
        bottleneck: Bottleneck,
        predictor: RisingPredictor,
        views: Views,
        labels: Examples,
        crossed: Tensor,
    ) -> None:
        """On cross-validated logits, since the head's own make the concepts look surer than they are."""
        with torch.no_grad():
            own = bottleneck.logits(labels.inputs)
        good = labels.labels[:, 0] == 0
        logits = torch.cat([torch.where(crossed.isnan(), own[:, :-1], crossed), own[:, -1:]], 1)
        if self.paradigm != "joint":
            predictor.standardise_on(logits[good])
        fair = good | ~(views.synthetic | (crossed.isnan() & (labels.concepts == 1)).any(1))
        evidence = len(
            {sample.group for sample, counts in zip(views.samples, (fair & ~good).tolist(), strict=True) if counts}
        )
        if evidence >= (EVIDENCE_BESIDE_SYNTHETIC if self.photos.synthetic else 1):
            predicted = Examples(logits[fair], labels.concepts[fair], labels.labels[fair])
            weighted = replace(bottleneck, label_weight=positive_weights(predicted.labels))
            weighted.fit_predictor(self.paradigm, predicted, lambda: predictor.penalty() / evidence)
        elif self.paradigm != "joint":
            predictor.lean_on_visual()

    def _fit_baseline(self, views: Views, labels: Examples) -> CellHead:
        head = CellHead(views.cells.shape[2], [1.0]).to(self.device)

        def loss(batch: Examples) -> Tensor:
            return weighted_bce(head(views.cells[batch.inputs]), batch.labels, torch.ones(1, device=self.device))[0]

        fit(head, self._balanced(views, labels, labels.inputs), loss, self.schedule)
        return head
