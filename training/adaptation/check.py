"""Is the adapted version no worse than its parent? Both judge the same known parts, which neither student learned."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from flawlens.decision import Floats
from flawlens.manifest import Figures, Thresholds
from training.evaluation.metrics import auroc
from training.reference import Part

# Retraining with another seed moves AUROC by more than this.
AUROC_TOLERANCE = 0.005
ADRIFT = 3  # times the stated hold rate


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


@dataclass(frozen=True)
class Finding:
    word: Literal["no worse", "worse", "unchecked"]
    because: str
    auroc_lost: tuple[float, ...]


@dataclass(frozen=True)
class Comparison:
    parts: Sequence[Part]
    before: Judged
    after: Judged
    hold_rate: float
    on_the_line: Sequence[int] = ()  # the good parts' rows, each as often as the line makes such a part
    held: Collection[str] = ()  # the parts that are here only because the parent held them

    def find(self, names: Sequence[str], changed: Collection[int], lost_so_far: Sequence[float] = ()) -> Finding:
        """Product by product, so that a gain on one cannot hide a loss on another. Small losses add up over steps."""
        lost, objections = [], []
        for product, name in enumerate(names):
            rows = [row for row, part in enumerate(self.parts) if part.about.product == product]
            old, new = (judged.figures(self.parts, rows) for judged in (self.before, self.after))
            falls = [a - b for a, b in ((old.auroc, new.auroc), (old.visual_auroc, new.visual_auroc)) if a and b]
            lost.append(max(0, max(falls, default=0) + sum(lost_so_far[product : product + 1])))
            if objection := self._objection(rows, f" of {name}" if name else "", lost[-1], product in changed):
                objections.append(objection)
        fine = ("no worse", "It holds the reference defects as its parent does, and about as few good parts.")
        word, because = max(objections, key=lambda objection: objection[0] == "worse", default=fine)
        return Finding(word, because, tuple(lost))  # type: ignore[arg-type]

    def _objection(self, rows: list[int], of: str, auroc_lost: float, is_changed: bool) -> tuple[str, str] | None:
        # A parent that holds most good parts, as after a change of lighting, holds every defect too.
        line = [row for row in self.on_the_line if row in rows] or rows
        is_adrift = self.before.figures(self.parts, line).good_held > 1 + ADRIFT * self.hold_rate * len(line)
        fair = [
            r
            for r in rows
            if not (is_adrift and self.parts[r].is_defective and self.parts[r].about.digest in self.held)
        ]
        old, new = (judged.figures(self.parts, fair) for judged in (self.before, self.after))
        slack = math.ceil(self.hold_rate * sum(self.parts[row].is_good for row in rows))
        if new.good_held > old.good_held + slack or new.good_rejected > old.good_rejected + slack:
            return "worse", f"It holds or rejects more known good parts{of} than its parent."
        if auroc_lost > AUROC_TOLERANCE:
            return "worse", f"AUROC on the reference parts{of} has fallen by {auroc_lost:.3f}."
        if new.defects_held < old.defects_held:
            fewer = f"It holds {new.defects_held} reference defects{of}, and its parent {old.defects_held}"
            if is_adrift:
                return "unchecked", f"{fewer}; but that holds many good parts too, so a person must weigh the two."
            return "worse", f"{fewer}."
        if is_changed and not old.defects_held:
            return "unchecked", f"There are no reference defects{of} to check it on, or none that its parent holds."
        return None
