"""One visual branch for each product concept, weighted by a softmax over the concepts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from flawlens.decision import Floats
from training.familiarity import Familiarity
from training.recipes.visual_networks import Seen, VisualBranch

SHARPNESS = 40.0
# A branch with under this share of the strongest one's weight is not run, so time does not grow with the products.
CUT_OFF = 0.1
# A product's own spread counts fully only once it has many more held-out photos than this.
SPREAD_PRIOR_PHOTOS = 8
SPREAD_GROWTH = 0.25
NORMAL_95 = 1.645


class Router(nn.Module):
    """Nearness to each product's prototypes, with a correction that is distilled from the text model."""

    def __init__(self, features: int, products: int) -> None:
        super().__init__()
        self.correction = nn.Parameter(torch.zeros(products, features))

    def forward(self, looks: Tensor, distances: Tensor) -> Tensor:
        return functional.normalize(looks, dim=1) @ self.correction.T - SHARPNESS * distances


class Mixture(nn.Module):
    scale: Tensor  # the centre and spread of every product's unseen good parts

    def __init__(self, experts: Sequence[VisualBranch]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(experts)
        self.router = Router(experts[0].whiten_coarse.in_channels, len(experts))
        self.register_buffer("scale", torch.tensor([0.0, 1.0]))

    @property
    def experts(self) -> list[VisualBranch]:
        return [branch for branch in self.branches if isinstance(branch, VisualBranch)]

    def distances(self, coarse: Tensor) -> Tensor:
        return torch.stack([expert.familiarity(coarse) for expert in self.experts], 1)

    def route(self, coarse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The products' probabilities (n, k), the branches' weights (n, k), and the unfamiliarity (n,)."""
        with torch.autocast(coarse.device.type, enabled=False):
            distances = self.distances(coarse)
            shares = self.router(Familiarity.look(coarse), distances).softmax(1)
        weights = (shares - CUT_OFF * shares.amax(1, keepdim=True)).clamp(min=0)
        return shares, weights / weights.sum(1, keepdim=True), distances.amin(1)

    def forward(self, fine: Tensor, coarse: Tensor) -> Seen:
        if len(self.experts) == 1:
            seen: Seen = self.experts[0](fine, coarse)
            return seen
        weighted = [
            [part * weight.view(-1, *[1] * (part.ndim - 1)).to(part) for part in expert(fine, coarse)]
            for expert, weight in zip(self.experts, self.route(coarse)[1].T, strict=True)
            if weight.any()
        ]
        return Seen(*(torch.stack(parts).sum(0) for parts in zip(*weighted, strict=True)))

    def normalise(self, product: int, unseen_scores: Floats, photos: int) -> None:
        """Puts a product's scores on the shared scale, so that one pair of thresholds serves all products."""
        expert, (to_centre, to_spread) = self.experts[product], self.scale.tolist()
        centre, spread = usual_scores(expert, unseen_scores, photos)
        expert.rescale(centre - to_centre * spread / to_spread, spread / to_spread)


def usual_scores(expert: VisualBranch, unseen_scores: Floats, photos: int) -> tuple[float, float]:
    """The centre and spread. A photo or two show no spread, but it grows with their distance from the training ones."""
    centre, high = np.percentile(unseen_scores, [50, 95])
    distance = max(0, centre - float(expert.first_centre))
    # One photo may be an odd one, and a hold costs less than an escape, so with few the threshold stays near.
    expected = 1.25 * float(expert.first_spread) + SPREAD_GROWTH * distance * photos / (photos + 1)
    trust = (photos - 1) / (photos - 1 + SPREAD_PRIOR_PHOTOS)
    return float(centre), float(trust * (high - centre) / NORMAL_95 + (1 - trust) * expected)
