"""Is the adapted version no worse than its parent? Both judge the same known parts, which neither student learned."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from flawlens.decision import Floats
from flawlens.manifest import Figures, Thresholds
from training.evaluation.metrics import auroc
from training.reference import Part

# Retraining with another seed moves AUROC by more than this.
AUROC_TOLERANCE = 0.005


@dataclass(frozen=True)
class Judged:
    scores: Floats
    visual: Floats
    thresholds: Thresholds

    def figures(self, parts: Sequence[Part], rows: Sequence[int]) -> Figures:
        defective = np.array([parts[row].is_defective for row in rows], np.bool_)
        scores, visual = self.scores[list(rows)], self.visual[list(rows)]
        both = defective.any() and not defective.all()
        return Figures(
            good_held=int((scores[~defective] > self.thresholds.review).sum()),
            good_rejected=int((scores[~defective] > self.thresholds.reject).sum()),
            defects_held=int((scores[defective] > self.thresholds.review).sum()),
            auroc=auroc(defective, scores) if both else None,
            visual_auroc=auroc(defective, visual) if both else None,
        )


def compare(
    parts: Sequence[Part], before: Judged, after: Judged, changed: set[int], names: Sequence[str], hold_rate: float
) -> tuple[Literal["no worse", "worse", "unchecked"], str]:
    """Product by product, so that a gain on one cannot hide a loss on another."""
    unchecked = []
    for product, name in enumerate(names):
        rows = [row for row, part in enumerate(parts) if part.about.product == product]
        old, new, of = before.figures(parts, rows), after.figures(parts, rows), f" of {name}" if name else ""
        good = sum(parts[row].is_good for row in rows)
        if new.defects_held < old.defects_held:
            return "worse", f"It holds {new.defects_held} reference defects{of}, and its parent {old.defects_held}."
        if new.good_held > old.good_held + math.ceil(hold_rate * good):
            return "worse", f"It holds {new.good_held} known good parts{of}, and its parent {old.good_held}."
        for was, now in ((old.auroc, new.auroc), (old.visual_auroc, new.visual_auroc)):
            if was is not None and now is not None and now < was - AUROC_TOLERANCE:
                return "worse", f"AUROC on the reference parts{of} fell from {was:.3f} to {now:.3f}."
        if new.auroc is None and (product in changed or len(names) == 1):
            unchecked.append(of)
    if unchecked or not any(part.is_defective for part in parts):
        return "unchecked", f"There are no reference defects{next(iter(unchecked), '')} to check it on."
    return "no worse", "It tells reference defects from good parts as well as its parent does."
