import torch
from torch import Tensor, nn
from torch.nn import functional

PROTOTYPES = 32


def spread_out(looks: Tensor, count: int) -> Tensor:
    """Farthest-point sampling of unit vectors, so that a rare look is chosen too."""
    looks = functional.normalize(looks.float(), dim=1)
    chosen, nearness = [0], looks @ looks[0]
    while len(chosen) < min(count, len(looks)):
        chosen.append(int(nearness.argmin()))
        nearness = torch.maximum(nearness, looks @ looks[chosen[-1]])
    return looks[chosen]


class Familiarity(nn.Module):
    """How far a picture's overall look is from the nearest of a few training pictures'."""

    prototypes: Tensor

    def __init__(self, looks: Tensor) -> None:
        super().__init__()
        self.register_buffer("prototypes", spread_out(looks, PROTOTYPES))

    @staticmethod
    def look(features: Tensor) -> Tensor:
        """(n, c, h, w) -> (n, c)"""
        return features.mean((2, 3), dtype=torch.float32)

    def forward(self, features: Tensor) -> Tensor:
        return 1 - (functional.normalize(self.look(features), dim=1) @ self.prototypes.T).amax(1)
