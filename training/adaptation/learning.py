"""Teaching a model from a stream of parts, from people's answers, and a product that a person admits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from flawlens.framing import cut_tiles
from flawlens.images import Pixels
from flawlens.manifest import Manifest
from training.adaptation import online
from training.adaptation.model import Model
from training.adaptation.online import CPU, Learner, Levels, Settings
from training.familiarity import Familiarity
from training.loop import Schedule, fit, shuffled_batches
from training.losses import weighted_bce
from training.marks import shifted
from training.progress import Progress
from training.recipes.concept_networks import read_cells
from training.recipes.expert import fit_expert, good_tiles, tile_budget
from training.recipes.teacher import Features
from training.recipes.visual_networks import visual_score
from training.reference import Part

TILES_EACH = 2  # of a tiled frame
CONFIRMED_VIEWS, MOST_ROUNDS = 480, 8
REHEARSED_VIEWS = 64
HEADS = Schedule(steps=100, learning_rate=5e-4, weight_decay=0.01)
HEAD_BATCH, MOST_ANSWERED, ANSWERED_VIEWS = 12, 200, 4


@dataclass(frozen=True)
class Teaching:
    model: Model
    manifest: Manifest
    seed: int
    progress: Progress

    def learn_stream(self, parts: Sequence[Part], known: Sequence[Part], settings: Settings) -> None:
        """Each product's parts in their order. Confirmed good ones go first, so they shape the others' masks."""
        other = self.manifest.concepts[-1]
        levels = Levels(-other.bias / other.slope, other.usual_peak)
        for index in sorted({part.about.product for part in parts}):
            expert = self.model.reading.visual.experts[index]
            own = [part for part in parts if part.about.product == index]
            rehearsed = [p for p in known if p.about.product == index and p.is_good and p.about.rehearsed]
            rehearsal = (
                self._features(self._views(rehearsed, -(-REHEARSED_VIEWS // len(rehearsed)))) if rehearsed else None
            )
            learner = Learner(expert, rehearsal, levels, settings)
            good = [part for part in own if part.is_good]
            rounds = min(MOST_ROUNDS, -(-CONFIRMED_VIEWS // max(1, len(good))))
            views = [*self._views(good, rounds), *self._views([part for part in own if not part.is_good], 1)]
            starts, looks = range(0, len(views), settings.batch), [expert.familiarity.prototypes]
            for start in self.progress(starts, "Adapting", len(starts)):
                batch = views[start : start + settings.batch]
                features, labels = self._features(batch), torch.tensor([_label(part) for part, _, _ in batch])
                learner.learn(features, labels)
                looks.append(Familiarity.look(features.coarse)[labels == online.GOOD])
            if good:  # only what a person has passed may widen what counts as this product
                expert.familiarity = Familiarity(torch.cat(looks))

    def learn_answers(self, parts: Sequence[Part], known: Sequence[Part]) -> None:
        """Where nobody has answered, the head keeps to what it said before, so no concept is forgotten."""
        head, concepts = self.model.reading.concepts, self.manifest.concepts[:-1]
        if head is None:
            return
        names = {concept.name for concept in concepts}
        answered = [p for p in parts if p.is_defective and names & p.about.concepts.keys()][-MOST_ANSWERED:]
        cleared = [part for part in parts if part.is_good][-MOST_ANSWERED:]
        anchors = [part for part in known if part.about.rehearsed or (part.is_defective and part.about.original)]
        if not (answered or cleared) or not any(part.is_defective for part in (*anchors, *answered)):
            return
        sound = {concept.name: False for concept in concepts if concept.kind == "defect"}
        groups = [(answered, ANSWERED_VIEWS), (cleared, 1)]
        groups += [
            ([p if p.about.rehearsed else p.changed(concepts={}) for p in anchors if p.is_good == side], 1)
            for side in (True, False)
        ]
        examples = []
        for members, views in (group for group in groups if group[0]):
            cells = torch.cat([self._cells(part, views) for part in members])
            said = [(sound if part.is_good else {}) | part.about.concepts for part in members for _ in range(views)]
            targets = torch.tensor([[float(row.get(c.name, np.nan)) for c in concepts] for row in said])
            with torch.no_grad():
                examples.append((cells, torch.where(targets.isnan(), head(cells).sigmoid(), targets)))

        def loss(draws: tuple[Tensor, ...]) -> Tensor:
            cells, targets = (torch.cat([e[n][draw] for e, draw in zip(examples, draws, strict=True)]) for n in (0, 1))
            return weighted_bce(head(cells), targets, torch.ones(len(concepts))).mean()

        batches = zip(*(shuffled_batches(len(cells), HEAD_BATCH) for cells, _ in examples), strict=True)
        fit(head, batches, loss, HEADS, stage="Learning the answers", progress=self.progress)

    def admit(self, good: Sequence[Part], held_out: Sequence[Part]) -> None:
        geometry, visual = self.manifest.input, self.model.reading.visual
        tiles, unseen = (good_tiles(geometry, [p.frame for p in some], self.seed)[0] for some in (good, held_out[:2]))
        expert, _ = fit_expert(self.model.reader, tiles, unseen, tile_budget(geometry), self.seed, CPU, self.progress)
        visual.branches.append(expert)
        correction = visual.router.correction.detach()
        visual.router.correction = nn.Parameter(torch.cat([correction, torch.zeros_like(correction[:1])]))

    def _views(self, parts: Sequence[Part], rounds: int) -> list[tuple[Part, int, bool]]:
        """A part, a seed for the view, and whether it is shifted."""
        geometry = self.manifest.input
        tiles = 1 if geometry.tile == geometry.frame else TILES_EACH
        wanted = [(part, turn > 0) for turn in range(rounds) for part in parts for _ in range(tiles)]
        return [(part, number, shift) for number, (part, shift) in enumerate(wanted)]

    def _features(self, views: Sequence[tuple[Part, int, bool]]) -> Features:
        def tile(view: tuple[Part, int, bool]) -> Pixels:
            part, number, shift = view
            tiles, random = cut_tiles(self.manifest.input, part.frame()), np.random.default_rng([self.seed, number])
            chosen = tiles[random.integers(len(tiles))]
            return shifted(chosen, random) if shift else chosen

        return Features.collect(self.model.reader.read(tile, views))

    @torch.no_grad()
    def _cells(self, part: Part, views: int) -> Tensor:
        """From the part's most anomalous tile, as in training."""
        tiles, random = cut_tiles(self.manifest.input, part.frame()), np.random.default_rng(self.seed)

        def look(some: Sequence[Pixels]) -> Iterator[tuple[float, Tensor]]:
            for fine, coarse in self.model.reader.read(lambda tile: tile, some):
                seen = self.model.reading.visual(fine.float(), coarse.float())
                yield float(visual_score(seen.anomaly)), read_cells(seen)[0]

        (_, cells), worst = max(zip(look(tiles), tiles, strict=True), key=lambda pair: pair[0][0])
        return torch.cat([cells, *(more for _, more in look([shifted(worst, random) for _ in range(views - 1)]))])


def _label(part: Part) -> int:
    return online.GOOD if part.is_good else online.DEFECTIVE if part.is_defective else online.UNLABELLED
