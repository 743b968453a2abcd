"""The default recipe's concepts, read from the cells where the visual branch sees most, and its predictor."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from training.data.samples import ConceptSpec
from training.recipes.mixture import Mixture
from training.recipes.visual_networks import Seen, visual_score

READ_CELLS = 32
VOTING_CELLS = 4
# How anomalous the cells at these ranks are tells a head how large the defect is.
EXTENT_RANKS = (0, 2, 5, 11, 23, 47, 95, 191)
HIDDEN = 64
MAP_FLOOR = -8.0
EXP_LIMIT = 80.0  # exp overflows float32 soon after
UNPROVEN_WEIGHTS = (0.85, 0.1)
VISUAL_FLOOR = 0.6
PRIOR_LOG_WEIGHT = -0.7


def _asinh(x: Tensor) -> Tensor:
    """Spelt out, because the ONNX exporter lacks it."""
    return x.sign() * (x.abs() + (x * x + 1).sqrt()).log()


def _compress(anomaly: Tensor) -> Tensor:
    """The shift puts a good part's quiet cells near 0."""
    return _asinh(0.6 * anomaly + 2.5)


def read_cells(seen: Seen) -> tuple[Tensor, Tensor]:
    """(n, READ_CELLS, d) descriptions, whose last value is the cell's anomaly, and (n, READ_CELLS) places."""
    rows, columns = (int(length) for length in seen.anomaly.shape[1:])
    ranks = [min(rank, rows * columns - 1) for rank in EXTENT_RANKS]
    ordered, places = seen.anomaly.flatten(1).topk(ranks[-1] + 1)
    ordered, places = _compress(ordered), places[:, :READ_CELLS]
    cell = torch.arange(rows * columns, device=places.device)
    coarse_places = (cell // columns // 2 * (columns // 2) + cell % columns // 2)[places]

    def pick(features: Tensor, where: Tensor) -> Tensor:
        if len(features) == 1:  # exports as a plain Gather, which is far quicker than GatherElements
            return features.flatten(2).index_select(2, where[0]).transpose(1, 2).float()
        return features.flatten(2).gather(2, where[:, None].expand(-1, features.shape[1], -1)).transpose(1, 2).float()

    context = functional.max_pool2d(seen.spotted, 2)
    looks = torch.cat(
        [
            pick(seen.fine, places),
            pick(seen.residual, places),
            pick(seen.coarse, coarse_places),
            pick(context, coarse_places),
        ],
        2,
    )
    looks = looks / (looks * looks).mean(2, keepdim=True).sqrt()
    extent = ordered[:, None, ranks].expand(-1, READ_CELLS, -1)
    return torch.cat([looks, extent, 2 * ordered[:, :READ_CELLS, None]], 2), places


class CellHead(nn.Module):
    """Each cell votes, and a logit is the mean of its strongest votes. So it needs no masks, yet has a place.

    A normal concept is read as the absence of evidence against it.
    """

    signs: Tensor

    def __init__(self, features: int, signs: Sequence[float]) -> None:
        super().__init__()
        last = nn.Linear(HIDDEN, len(signs))
        nn.init.constant_(last.bias, -4.0)
        self.layers = nn.Sequential(nn.Dropout(0.2), nn.Linear(features, HIDDEN), nn.ReLU(), last)
        self.register_buffer("signs", torch.tensor(signs))

    def votes(self, cells: Tensor) -> Tensor:
        """(n, cells, d) -> (n, k, cells). Before any training, a vote follows its cell's anomaly."""
        votes: Tensor = self.layers(cells) + cells[..., -1:]
        return votes.transpose(1, 2)

    def tally(self, votes: Tensor) -> Tensor:
        return self.signs * votes.topk(VOTING_CELLS).values.mean(2)

    def forward(self, cells: Tensor) -> Tensor:
        return self.tally(self.votes(cells))


class RisingPredictor(nn.Module):
    """The visual score plus the strongest defect concepts. Its weights are positive by construction,
    so confirming a defect cannot lower the score."""

    centre: Tensor
    spread: Tensor

    def __init__(self, concepts: Sequence[ConceptSpec]) -> None:
        super().__init__()
        self.defects = [index for index, concept in enumerate(concepts) if concept.kind == "defect"]
        self.log_weights = nn.Parameter(torch.full((2,), PRIOR_LOG_WEIGHT))
        self.bias = nn.Parameter(torch.tensor(-2.5))
        self.register_buffer("centre", torch.tensor(-3.0))
        self.register_buffer("spread", torch.tensor(1.5))

    def strongest(self, logits: Tensor) -> Tensor:
        # Log-sum-exp, without the usual shift by the maximum, whose rounding could break the order.
        defects = logits[:, self.defects]
        beyond = (defects.amax(1) - EXP_LIMIT).clamp(min=0)
        return defects.clamp(-EXP_LIMIT, EXP_LIMIT).exp().sum(1).log() + beyond

    def standardise_on(self, good_logits: Tensor) -> None:
        if self.defects:
            strongest = self.strongest(good_logits)
            self.centre, self.spread = strongest.mean(), strongest.std().clamp(min=0.5)

    def lean_on_visual(self) -> None:
        """For concepts that no unseen example has vouched for. At full weight they make the ranking worse."""
        self.log_weights.data = torch.tensor(UNPROVEN_WEIGHTS).log().to(self.bias)

    def penalty(self) -> Tensor:
        return (self.log_weights - PRIOR_LOG_WEIGHT).square().sum()

    def forward(self, logits: Tensor) -> Tensor:
        if not self.defects:
            return logits[:, -1] + self.bias
        named = (self.strongest(logits) - self.centre) / self.spread
        # Uncompressed, an odd but good part's visual score would drown the concepts. The floor keeps
        # "nothing else is wrong" from also clearing a defect that has a name.
        visual = torch.maximum(2 * _asinh(logits[:, -1] / 2), VISUAL_FLOOR * named)
        weights = self.log_weights.exp()
        return weights[0] * visual + weights[1] * named + self.bias


class Reading(nn.Module):
    """Everything after the teacher: its features -> the bundle's outputs."""

    def __init__(self, visual: Mixture, concepts: CellHead | None, baseline: CellHead | None) -> None:
        super().__init__()
        self.visual, self.concepts, self.baseline = visual, concepts, baseline

    def forward(self, fine: Tensor, coarse: Tensor) -> tuple[Tensor, ...]:
        return self.read(self.visual(fine, coarse), self.visual.distances(coarse).amin(1))

    def read(self, seen: Seen, unfamiliarity: Tensor) -> tuple[Tensor, ...]:
        other = visual_score(seen.anomaly)
        if self.concepts is None or self.baseline is None:
            return other[:, None], seen.anomaly, seen.anomaly[:, None][:, :0], unfamiliarity, other + 0
        cells, places = read_cells(seen)
        votes = self.concepts.votes(cells)
        count, (rows, columns) = len(self.concepts.signs), seen.anomaly.shape[1:]
        maps = votes.new_full((1, count, rows * columns), MAP_FLOOR)
        maps = maps.scatter(2, places[:, None].expand(-1, count, -1), votes.clamp(min=MAP_FLOOR))
        logits = torch.cat([self.concepts.tally(votes), other[:, None]], 1)
        baseline = self.baseline(cells)[:, 0] + other
        return logits, seen.anomaly, maps.view(1, count, rows, columns), unfamiliarity, baseline


class DefaultExtractor(nn.Module):
    def __init__(self, teacher: nn.Module, reading: Reading) -> None:
        super().__init__()
        self.teacher, self.reading = teacher, reading

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = self.reading(*self.teacher(image))
        return outputs
