"""LTOAD's anomaly-adaptive learning, for one product's visual branch."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from training.loop import fast_math
from training.losses import hard_feature_loss
from training.recipes.teacher import Features
from training.recipes.visual_networks import VisualBranch, error_size, visual_score

UNLABELLED, GOOD, DEFECTIVE = 0, 1, 2
CPU = torch.device("cpu")
SHARE_OF_PEAK = 0.3
DRAWN, REHEARSED = 4, 2


@dataclass(frozen=True)
class Settings:
    """The paper gives no values, so these are ours."""

    batch: int = 16  # the paper's delta
    suspect_weight: float = 2.0  # beta; tau is the level at which `other` becomes likely
    memory: float = 0.5  # gamma
    steps: int = 12  # for each batch
    learning_rate: float = 3e-4
    masks: bool = True
    rehearse: bool = True


NAIVE = Settings(suspect_weight=1, memory=0, masks=False, rehearse=False)


@dataclass(frozen=True)
class Levels:
    score: float  # above this visual score a part is suspected
    cell: float  # above this, a cell is masked even on a part that is not


class Learner:
    """Steps go to a fast copy of the student. `expert` keeps their moving average, and draws the pseudo masks."""

    def __init__(self, expert: VisualBranch, rehearsal: Features | None, levels: Levels, settings: Settings) -> None:
        self._expert, self._levels, self._settings = expert, levels, settings
        self._rehearsal = rehearsal if settings.rehearse else None
        # In eval mode, batch norm keeps the statistics of training, which a few defective photos could not spoil.
        self._student = copy.deepcopy(expert.student).eval()
        self._first = copy.deepcopy(expert.student).eval().requires_grad_(False)
        self._optimizer = torch.optim.Adam(self._student.parameters(), settings.learning_rate, fused=True)

    def learn(self, features: Features, labels: Tensor) -> None:
        settings, expert = self._settings, self._expert
        fine, coarse = features.fine.float(), features.coarse.float()
        with torch.no_grad(), fast_math(CPU):
            seen = expert(fine, coarse)
            masks, suspected = self._pseudo_masks(seen.anomaly, labels)
            first_error = error_size(expert.whiten_residual(self._first(coarse) - seen.fine))
        weights = torch.where(suspected, settings.suspect_weight, 1.0)[:, None, None]
        for _ in range(max(1, round(settings.steps * len(features) / settings.batch))):
            drawn = torch.randperm(len(features))[:DRAWN]
            with fast_math(CPU):
                residual = self._student(coarse[drawn]) - seen.fine[drawn]
                # Outside the mask the student learns the part. Inside, it may not get better than it was.
                kept = (first_error[drawn] - error_size(expert.whiten_residual(residual))).relu() * masks[drawn]
                loss = hard_feature_loss(residual * ~masks[drawn, None])
                loss = (
                    loss + (weights[drawn] * kept / masks[drawn].sum((1, 2), keepdim=True).clamp(min=1)).sum() / DRAWN
                )
                loss = loss + self._rehearse()
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(expert.student.parameters(), self._student.parameters(), strict=True):
                slow.lerp_(fast, 1 - settings.memory)

    def _pseudo_masks(self, anomaly: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A person's verdict replaces the model's suspicion, either way."""
        suspected = torch.where(labels == UNLABELLED, visual_score(anomaly) > self._levels.score, labels == DEFECTIVE)
        usual, peak = anomaly.flatten(1).median(1).values, anomaly.amax((1, 2))
        near_peak = (usual + SHARE_OF_PEAK * (peak - usual)).clamp(max=self._levels.cell)
        hot = anomaly > torch.where(suspected, near_peak, self._levels.cell)[:, None, None]
        masks = functional.max_pool2d(hot.float(), 3, 1, 1) > 0
        return masks & (labels != GOOD)[:, None, None] & self._settings.masks, suspected

    def _rehearse(self) -> Tensor | int:
        if self._rehearsal is None:
            return 0
        drawn = torch.randperm(len(self._rehearsal))[:REHEARSED]
        fine, coarse = self._rehearsal.fine[drawn].float(), self._rehearsal.coarse[drawn].float()
        return hard_feature_loss(self._student(coarse) - self._expert.whiten_fine(fine)) * REHEARSED / DRAWN
