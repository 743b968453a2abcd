"""Stored inspections: between database rows and the core's types."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, bindparam, insert, select

from app.refusals import NotFoundError
from app.registry import Registry
from app.storage.tables import evidence, findings, inspections
from flawlens.inspector import Inspection
from flawlens.manifest import OTHER, Thresholds
from flawlens.observation import Observation
from flawlens.records import Record, Review

Columns = Mapping[Any, Any]

_FIND = (
    select(inspections, evidence.c.anomaly_map, evidence.c.concept_maps)
    .join(evidence)
    .where(inspections.c.id == bindparam("id"))
)
NOT_REVIEWED = dict.fromkeys(("reviewed_at", "reviewed_by", "note", "new_defect"))
COPIED_COLUMNS = (
    "original_verdict",
    "original_score",
    "revision",
    "created_at",
    "part",
    "lot",
    "station",
    "captured_at",
)


@dataclass(frozen=True)
class Part:
    row: Columns
    inspection: Inspection

    @property
    def record(self) -> Record:
        row, result = self.row, self.inspection.result
        review = None
        if row["reviewed_at"]:
            review = Review(
                by=row["reviewed_by"], at=row["reviewed_at"], note=row["note"], new_defect=row["new_defect"]
            )
        regions = [] if row["verdict"] == "pass" else result.regions
        return Record(
            **{**dict(result), "verdict": row["verdict"], "regions": regions},
            **{name: row[name] for name in COPIED_COLUMNS},
            thresholds=self.inspection.thresholds,
            review=review,
            size=self.inspection.observation.size,
            has_image=row["image"] is not None,
        )

    @property
    def defects(self) -> list[str]:
        """What a held part shows: the confirmed concepts, or else the probable ones, or else `other`."""
        result = self.inspection.result
        kinds = {concept.name: concept.kind for concept in self.inspection.judge.concepts}
        candidates = [concept for concept in result.concepts if kinds[concept.name] == "defect"]
        confirmed = [concept.name for concept in candidates if concept.override]
        if self.row["new_defect"]:
            return list({*confirmed, self.row["new_defect"]})
        if confirmed or self.row["verdict"] == "pass" or result.reason:
            return confirmed
        probable = [c.name for c in candidates if c.override is None and c.probability > 0.5 and c.name != OTHER]
        return probable or [OTHER]


def load_part(connection: Connection, registry: Registry, inspection_id: str) -> Part:
    row = connection.execute(_FIND, {"id": inspection_id}).mappings().first()
    if row is None:
        raise NotFoundError(f"No inspection has the id '{inspection_id}'.")
    observation = Observation(
        np.array(row["logits"]),
        np.load(io.BytesIO(row["anomaly_map"])),
        np.load(io.BytesIO(row["concept_maps"])).astype(np.float32),
        row["unfamiliarity"],
        (row["width"], row["height"]),
        row["reason"],
        tuple(row["products"] or ()),
    )
    thresholds = Thresholds(review=row["review_threshold"], reject=row["reject_threshold"])
    judge = registry.judge(row["model"], row["version"])
    return Part(row, Inspection(inspection_id, observation, judge, thresholds, row["answers"]))


def model_columns(inspection: Inspection) -> dict[str, object]:
    """The columns of a new row that follow from the model."""
    result, seen = inspection.result, inspection.observation
    return {
        "id": inspection.id,
        "model": result.model.name,
        "version": result.model.version,
        "review_threshold": inspection.thresholds.review,
        "reject_threshold": inspection.thresholds.reject,
        "width": seen.size[0],
        "height": seen.size[1],
        "logits": seen.logits.tolist(),
        "unfamiliarity": seen.unfamiliarity,
        "reason": seen.reason,
        "products": list(seen.products) or None,
        "original_verdict": result.verdict,
        "original_score": result.score,
        "verdict": result.verdict,
        "score": result.score,
        "answers": {},
        "revision": 0,
        **NOT_REVIEWED,
    }


def evidence_columns(seen: Observation) -> dict[str, bytes]:
    # Concept maps are only ever drawn, so half precision is enough.
    return {
        "anomaly_map": _pack(seen.anomaly_map),
        "concept_maps": _pack(seen.concept_maps.astype(np.float16)),
    }


def _pack(array: NDArray[np.floating]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def doubt(inspection: Inspection) -> float:
    """The queue's order: parts that wait for a decision, then rejects; in each, nearest the borderline first."""
    result, thresholds = inspection.result, inspection.thresholds
    closeness = 1 - abs(result.score - (thresholds.review + thresholds.reject) / 2)
    return closeness + (result.verdict == "review")


def record_findings(connection: Connection, seq: int, part: Part) -> None:
    if rows := [{"concept": name, "inspection": seq} for name in part.defects]:
        connection.execute(insert(findings), rows)
