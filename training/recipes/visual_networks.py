"""The default recipe's visual branch.

A student rebuilds the teacher's fine features from its coarse ones. It has seen only good parts, so it fails
where a part is unusual. A spotter, trained on artificial marks, adds the faint defects that it rebuilds too well.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from training.familiarity import Familiarity

SPOTTER_WIDTH = 64
TOP_CELLS = 12
SPECK_CELLS, SPECK_MARGIN = 2, 15.0


class Whitening(nn.Conv2d):
    """Makes the channels of good parts uncorrelated and of unit variance."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 1)
        self.requires_grad_(False)

    def fit(self, features: Tensor) -> None:
        cells = features.permute(0, 2, 3, 1).flatten(0, 2).float()
        variances, directions = torch.linalg.eigh(torch.cov(cells.T).double().cpu())
        matrix = (directions / (variances.clamp(min=0) + 1e-3 * variances.mean() + 1e-9).sqrt()).T.to(cells)
        assert self.bias is not None
        self.weight.copy_(matrix[..., None, None])
        self.bias.copy_(-matrix @ cells.mean(0))


def _block(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.block = _block(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.block(x)
        return x + change


def _student(coarse: int, fine: int) -> nn.Sequential:
    return nn.Sequential(
        _block(coarse, 128, kernel=1),
        _Residual(128),
        nn.Upsample(scale_factor=2),
        _block(128, 96),
        _Residual(96),
        nn.Conv2d(96, fine, 1),
    )


class Spotter(nn.Module):
    def __init__(self, fine: int, coarse: int) -> None:
        super().__init__()
        width = SPOTTER_WIDTH
        self.from_fine = nn.Conv2d(2 * fine, width, 1)
        self.from_coarse = nn.Conv2d(coarse, width, 1)
        self.from_error = nn.Parameter(0.2 * torch.randn(1, width, 1, 1))
        self.hidden = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1, groups=width),
            nn.Conv2d(width, width, 1),
            nn.ReLU(),
        )
        self.logit = nn.Conv2d(width, 1, 1)

    def forward(self, fine: Tensor, coarse: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The logit of each cell (n, h, w), and the features behind it."""
        mixed = self.from_fine(torch.cat([fine, residual.abs()], 1))
        mixed = mixed + functional.interpolate(self.from_coarse(coarse), scale_factor=2)
        hidden = self.hidden(mixed + (self.from_error * (error_size(residual)[:, None] - 1)).to(mixed.dtype))
        return self.logit(hidden)[:, 0].float(), hidden


def error_size(residual: Tensor) -> Tensor:
    """(n, c, h, w) -> (n, h, w), about 1 on good parts."""
    return (residual * residual).mean(1).float().sqrt()


def top_mean(anomaly: Tensor) -> Tensor:
    """(n, h, w) -> (n,). A fixed count of cells, so that a larger tile does not dilute a small defect."""
    return anomaly.flatten(1).topk(TOP_CELLS).values.mean(1)


def visual_score(anomaly: Tensor) -> Tensor:
    """A speck fills only a cell or two, and would drown in the mean. If it stands far out, it counts alone."""
    return torch.maximum(top_mean(anomaly), anomaly.flatten(1).topk(SPECK_CELLS).values.mean(1) - SPECK_MARGIN)


class Seen(NamedTuple):
    anomaly: Tensor  # (n, h, w), scaled so that good parts' image scores have mean 0 and deviation 1
    fine: Tensor
    coarse: Tensor
    residual: Tensor
    spotted: Tensor


class VisualBranch(nn.Module):
    error_weight: Tensor
    spotter_weight: Tensor
    offset: Tensor
    first_centre: Tensor
    first_spread: Tensor
    familiarity: Familiarity

    def __init__(self, fine: int, coarse: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.whiten_fine, self.whiten_coarse, self.whiten_residual = map(Whitening, (fine, coarse, fine))
        self.student = _student(coarse, fine)
        self.spotter = Spotter(fine, coarse)
        # The error's weight and the offset differ by place, since edges and corners are always harder.
        self.register_buffer("error_weight", torch.ones(grid))
        self.register_buffer("offset", torch.zeros(grid))
        self.register_buffer("spotter_weight", torch.tensor(0.0))
        # Where the training photos' scores lie, after any rescaling.
        self.register_buffer("first_centre", torch.tensor(0.0))
        self.register_buffer("first_spread", torch.tensor(1.0))

    def rescale(self, centre: float, spread: float) -> None:
        self.error_weight, self.spotter_weight = self.error_weight / spread, self.spotter_weight / spread
        self.offset = (self.offset - centre) / spread
        self.first_centre, self.first_spread = (self.first_centre - centre) / spread, self.first_spread / spread

    def compare(self, fine: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Whitened fine features, coarse features and residual."""
        target = self.whiten_fine(fine)
        return target, self.whiten_coarse(coarse), self.whiten_residual(self.student(coarse) - target)

    def forward(self, fine: Tensor, coarse: Tensor) -> Seen:
        fine, coarse, residual = self.compare(fine, coarse)
        logits, spotted = self.spotter(fine, coarse, residual)
        anomaly = self.error_weight * error_size(residual) + self.spotter_weight * logits + self.offset
        return Seen(anomaly, fine, coarse, residual, spotted)
