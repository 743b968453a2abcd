"""Figures over many parts: yield, defects, drift, overruled concepts and threshold previews."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, Connection, case, func, select, text

from app.history import first_seq_from
from app.registry import Registry
from app.storage.database import Database
from app.storage.tables import findings, inspections, now
from flawlens.decision import calibrate, decide
from flawlens.manifest import Thresholds
from flawlens.records import TRIAL_STATION
from flawlens.result import Verdict

PERIODS = 24
RECENT_PARTS = 2000
DRIFT_WINDOW = 200
MIN_DRIFT_WINDOW = 20
# Half of good parts score below the calibration median. Past these shares the line has changed.
STEADY_SHARES = (0.15, 0.85)
MAX_STATIONS = 100

columns = inspections.c


class Period(BaseModel):
    start: datetime
    parts: int
    passed: int


class Drift(BaseModel):
    model: str
    station: str | None
    parts: int
    median_score: float
    share_above_usual: float = Field(description="Of recent parts, above the median good part at calibration.")
    drifting: bool | None = Field(description="Null until there are enough parts to tell.")


class Overruled(BaseModel):
    concept: str
    answers: int
    overruled: int


class Overview(BaseModel):
    periods: list[Period]
    defects: list[tuple[str, int]] = Field(description="Concept and number of parts, most frequent first.")
    drift: list[Drift]
    overruled: list[Overruled]


class Preview(BaseModel):
    """What thresholds would have done to the live version's recent parts, before any answer."""

    parts: int
    current: dict[Verdict, int]
    proposed: dict[Verdict, int]
    rejected_by_inspectors: int
    of_those_would_pass: int


@dataclass(frozen=True)
class Trends:
    database: Database
    registry: Registry

    def overview(self, model: str, hours: int) -> Overview:
        drift = self.drift(model)
        step = timedelta(hours=hours) / PERIODS
        end = now()
        starts = [end - step * (PERIODS - index) for index in range(PERIODS)]
        with self.database.read() as connection:
            edges = [first_seq_from(connection, moment) for moment in (*starts, end)]
            periods = [
                _period(connection, model, start, first, last)
                for start, first, last in zip(starts, edges, edges[1:], strict=False)
            ]
            defects = connection.execute(
                select(findings.c.concept, func.count())
                .join(inspections)
                .where(findings.c.inspection >= edges[0], *_from_line(model))
                .group_by(findings.c.concept)
                .order_by(func.count().desc(), findings.c.concept)
            )
            return Overview(
                periods=periods,
                defects=[(concept, parts) for concept, parts in defects],
                drift=drift,
                overruled=self._overruled(connection, model, edges[0]),
            )

    def drift(self, model: str) -> list[Drift]:
        bundle = self.registry.live(model).inspector.bundle
        usable = select(columns.station, columns.original_score, columns.version, columns.reason)
        recent = usable.where(*_from_line(model)).order_by(columns.seq.desc()).limit(5 * RECENT_PARTS)
        by_station: dict[str | None, list[float]] = {}
        with self.database.read() as connection:
            for station, score, version, reason in connection.execute(recent):
                if version == bundle.version and reason is None:
                    by_station.setdefault(station, []).append(score)
        drifts = []
        for station, scores in list(by_station.items())[:MAX_STATIONS]:
            window = np.array(scores[:DRIFT_WINDOW])
            share = float((window > bundle.manifest.calibration.median_score).mean())
            drifts.append(
                Drift(
                    model=model,
                    station=station,
                    parts=len(window),
                    median_score=float(np.median(window)),
                    share_above_usual=share,
                    drifting=not STEADY_SHARES[0] <= share <= STEADY_SHARES[1]
                    if len(window) >= MIN_DRIFT_WINDOW
                    else None,
                )
            )
        return sorted(drifts, key=lambda drift: drift.station or "")

    def preview(self, model: str, proposed: Thresholds) -> Preview:
        live = self.registry.live(model)
        recent = select(columns.version, columns.original_score, columns.reason, columns.verdict, columns.reviewed_at)
        with self.database.read() as connection:
            found = connection.execute(
                recent.where(*_from_line(model)).order_by(columns.seq.desc()).limit(RECENT_PARTS)
            )
            rows = [row for row in found if row.version == live.inspector.bundle.version]
        concepts = live.inspector.manifest.concepts
        before, after = (
            [decide(concepts, row.original_score, {}, thresholds, row.reason) for row in rows]
            for thresholds in (live.thresholds, proposed)
        )
        bad = [new for row, new in zip(rows, after, strict=True) if row.reviewed_at and row.verdict == "reject"]
        return Preview(
            parts=len(rows),
            current=_tally(before),
            proposed=_tally(after),
            rejected_by_inspectors=len(bad),
            of_those_would_pass=bad.count("pass"),
        )

    def _overruled(self, connection: Connection, model: str, first: int) -> list[Overruled]:
        answered = select(columns.version, columns.logits, columns.answers).where(
            columns.seq >= first, *_from_line(model), text("revision > 0")
        )
        answers: Counter[str] = Counter()
        overruled: Counter[str] = Counter()
        for row in connection.execute(answered):
            concepts = self.registry.bundle(row.version).manifest.concepts
            for concept, logit in zip(concepts, calibrate(concepts, np.array(row.logits)), strict=True):
                if concept.name in row.answers:
                    answers[concept.name] += 1
                    overruled[concept.name] += row.answers[concept.name] != bool(logit > 0)
        return [Overruled(concept=name, answers=answers[name], overruled=n) for name, n in overruled.most_common()]


def _from_line(model: str) -> tuple[ColumnElement[bool], ...]:
    return columns.model == model, columns.station.is_distinct_from(TRIAL_STATION)


def _period(connection: Connection, model: str, start: datetime, first: int, last: int) -> Period:
    counts = select(func.count(), func.count(case((columns.verdict == "pass", 1))))
    parts, passed = connection.execute(counts.where(columns.seq >= first, columns.seq < last, *_from_line(model))).one()
    return Period(start=start, parts=parts, passed=passed)


def _tally(verdicts: list[Verdict]) -> dict[Verdict, int]:
    return {
        "pass": verdicts.count("pass"),
        "review": verdicts.count("review"),
        "reject": verdicts.count("reject"),
    }
