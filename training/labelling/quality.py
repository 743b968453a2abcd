"""How much model-made labels are worth."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import accuracy_score, precision_score, recall_score

from flawlens.decision import Floats
from flawlens.spreadsheet import fold
from training.data.samples import ConceptSpec, Sample
from training.labelling.annotation import Answers

FEWEST_PHOTOS, LARGEST_SHARE, SAME_CORRELATION = 10, 0.95, 0.95


def _correlation(first: Floats, second: Floats) -> float:
    both = ~np.isnan(first + second)
    if both.sum() < 2 or not (first[both].std() and second[both].std()):
        return 0
    return abs(float(np.corrcoef(first[both], second[both])[0, 1]))


def weak_concepts(concepts: Sequence[ConceptSpec], samples: Sequence[Sample], labels: Answers) -> list[tuple[str, str]]:
    defective = np.array([sample.defective for sample in samples], float)
    columns = {c.name: np.array([labels.get(s, {}).get(c.name, np.nan) for s in samples], float) for c in concepts}
    findings = []
    for position, (name, column) in enumerate(columns.items()):
        shown, known = int(np.nansum(column)), int((~np.isnan(column)).sum())
        earlier = list(columns)[:position]
        twin = next((other for other in earlier if _correlation(column, columns[other]) >= SAME_CORRELATION), None)
        checks = (
            (shown < FEWEST_PHOTOS, f"too rare: on {shown} photos"),
            (shown > LARGEST_SHARE * known, "on nearly every photo"),
            (_correlation(column, defective) >= SAME_CORRELATION, "only copies the label"),
            (twin is not None, f"repeats {twin}"),
        )
        if reasons := [reason for applies, reason in checks if applies]:
            findings.append((name, "; ".join(reasons)))
    return findings


def agreement(
    concepts: Sequence[ConceptSpec], answers: Answers, truth: Mapping[Path, Mapping[str, bool]]
) -> list[tuple[str, ...]]:
    """A row for each concept that has true labels, then the mean and deviation over them, as in CONVAD's table VI."""
    folded = {path: {fold(name): value for name, value in row.items()} for path, row in truth.items()}
    figures = {}
    for concept in concepts:
        name = fold(concept.name)
        # As in training, a good part has no defect, whether or not the table lists it.
        if_good = False if concept.kind == "defect" and any(name in row for row in folded.values()) else None
        pairs = [
            (folded.get(s.path, {}).get(name, None if s.defective else if_good), row[concept.name])
            for s, row in answers.items()
        ]
        if known := [pair for pair in pairs if pair[0] is not None]:
            true, said = np.array(known, bool).T
            shares = (score(true, said, zero_division=np.nan) for score in (precision_score, recall_score))
            figures[concept] = [accuracy_score(true, said), *shares]
    rows = [(c.name, *("n/a" if np.isnan(v) else f"{v:.2f}" for v in values)) for c, values in figures.items()]
    for title, kinds in (("All", ("defect", "normal")), ("Defect", ("defect",)), ("Normal", ("normal",))):
        if chosen := [values for concept, values in figures.items() if concept.kind in kinds]:
            rows.append((f"{title} concepts", *map(_summary, np.array(chosen).T)))
    return rows


def _summary(values: Floats) -> str:
    known = values[~np.isnan(values)]
    return f"{known.mean():.2f} +/- {known.std():.2f}" if len(known) else "n/a"
