"""Finding stored parts: search with paging, and the review queue."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, false, func, literal, select, tuple_

from app.schemas import Filters, Queue, Search
from app.storage.database import Database
from app.storage.tables import findings, inspections
from flawlens.records import Page, Summary

AUDIT_EVERY = 10
COUNT_LIMIT = 1000

columns = inspections.c
_SUMMARY = select(columns.seq, *(columns[name] for name in Summary.model_fields))


@dataclass(frozen=True)
class History:
    database: Database

    def search(self, search: Search) -> Page:
        with self.database.read() as connection:
            query, seq = matching(connection, _SUMMARY, search)
            order = [columns.captured_at, seq] if _leading_filter(search) == "captured_at" else [seq]
            if search.before is not None:
                last = inspections.alias()
                its_time = select(last.c.captured_at).where(last.c.seq == search.before).scalar_subquery()
                query = query.where(tuple_(*order) < tuple_(*(its_time, literal(search.before))[-len(order) :]))
            newest_first = query.order_by(*(column.desc() for column in order))
            rows = connection.execute(newest_first.limit(search.limit + 1)).mappings().all()
        shown = rows[: search.limit]
        return Page(
            items=[Summary.model_validate(row) for row in shown],
            next=shown[-1]["seq"] if len(rows) > search.limit else None,
        )

    def queue(self, model: str | None, limit: int) -> Queue:
        """The most doubtful parts first, with a pass for audit at every tenth place."""
        waiting = [columns.doubt.is_not(None), *([columns.model == model] if model else [])]
        with self.database.read() as connection:
            held, audits = (
                connection.execute(
                    _SUMMARY.where(*waiting, columns.audit == audit)
                    .order_by(columns.doubt.desc(), columns.seq.desc())
                    .limit(limit)
                )
                .mappings()
                .all()
                for audit in (False, True)
            )
            some = select(columns.doubt).where(*waiting).limit(COUNT_LIMIT).subquery()
            count = connection.scalar(select(func.count()).select_from(some)) or 0
        items = [Summary.model_validate(row) for row in held]
        for position, row in enumerate(audits, start=1):
            items.insert(position * AUDIT_EVERY - 1, Summary.model_validate(row))
        return Queue(items=items[:limit], waiting=count)


def matching(
    connection: Connection, query: Select[*tuple[Any, ...]], filters: Filters
) -> tuple[Select[*tuple[Any, ...]], ColumnElement[int]]:
    """The filtered query, and the column that walks it in order without a sort."""
    seq = columns.seq
    if filters.concept:
        query = query.join(findings).where(findings.c.concept == filters.concept)
        seq = findings.c.inspection
    return query.where(*_conditions(connection, filters, seq)), seq


def _leading_filter(filters: Filters) -> str | None:
    """The filter that usually leaves the fewest rows. SQLite's own guess can scan a million for one lot."""
    narrowest_first = {
        "part": filters.part,
        "lot": filters.lot,
        "concept": filters.concept,
        "captured_at": filters.captured_since or filters.captured_until,
        "verdict": filters.verdict != "pass" and filters.verdict,
        "station": filters.station,
        "model": filters.model,
    }
    return next((name for name, wanted in narrowest_first.items() if wanted), "verdict")


def _conditions(connection: Connection, filters: Filters, seq: ColumnElement[int]) -> Iterator[ColumnElement[bool]]:
    for name in ("model", "verdict", "part", "lot", "station"):
        if (wanted := getattr(filters, name)) is not None:
            # An expression cannot use an index, which leaves SQLite only the leading filter's.
            may_lead = name == _leading_filter(filters) or connection.dialect.name != "sqlite"
            yield (columns[name] if may_lead else columns[name].concat("")) == wanted
    if filters.concept and filters.verdict == "pass":  # a pass shows no defect, which a scan would be slow to find
        yield false()
    if filters.reviewed is not None:
        yield columns.reviewed_at.is_not(None) if filters.reviewed else columns.reviewed_at.is_(None)
    if filters.since:
        yield seq >= first_seq_from(connection, filters.since)
    if filters.until:
        yield seq < first_seq_from(connection, filters.until)
    if filters.captured_since:
        yield columns.captured_at >= filters.captured_since
    if filters.captured_until:
        yield columns.captured_at < filters.captured_until


def first_seq_from(connection: Connection, moment: datetime) -> int:
    """Rows are numbered in order of time, so a span of time is a span of numbers, which every index has."""
    first = select(columns.seq).where(columns.created_at >= moment).order_by(columns.created_at, columns.seq)
    return connection.scalar(first.limit(1)) or (connection.scalar(select(func.max(columns.seq))) or 0) + 1
