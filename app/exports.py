"""The log as CSV, and reviewed parts as a training folder."""

import json
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from sqlalchemy import Select, select

from app.history import matching
from app.schemas import Filters
from app.storage.database import Database
from app.storage.stores import PhotoStore
from app.storage.tables import inspections, log
from flawlens.durable import new_folder
from flawlens.errors import FlawlensError
from flawlens.manifest import RESERVED_NAMES
from flawlens.records import LogEntry, Summary
from flawlens.spreadsheet import csv_line, fold, write_csv, write_labels

ROWS_PER_READ = 2000
BYTE_ORDER_MARK = "\ufeff"  # Excel needs it to read UTF-8

columns = inspections.c


def inspections_csv(database: Database, filters: Filters) -> Iterator[str]:
    names = (*Summary.model_fields, "original_score", "answers", "reviewed_at", "note", "new_defect")
    return _stream(database, select(columns.seq, *(columns[name] for name in names)), filters)


def log_csv(database: Database, filters: Filters) -> Iterator[str]:
    about_part = (columns[name] for name in ("id", "model", "part", "lot", "station"))
    query = select(log.c.seq, *about_part, *(log.c[name] for name in LogEntry.model_fields))
    return _stream(database, query.select_from(inspections.join(log)), filters)


def _stream(database: Database, query: Select[*tuple[Any, ...]], filters: Filters) -> Iterator[str]:
    """In short reads, since one long one would stop SQLite from recycling its write-ahead log."""
    seq, *shown = query.selected_columns
    yield BYTE_ORDER_MARK + csv_line(column.name for column in shown)
    last = 0
    while True:
        with database.read() as connection:
            filtered, _ = matching(connection, query, filters)
            rows = connection.execute(filtered.where(seq > last).order_by(seq).limit(ROWS_PER_READ)).all()
        if not rows:
            return
        yield "".join(csv_line(map(_cell, row[1:])) for row in rows)
        last = rows[-1][0]


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


def export_training_folder(database: Database, photos: PhotoStore, model: str, out: Path) -> Counter[str]:
    """Returns how many photos went into each folder. Only what people said becomes a label."""
    wanted = select(*columns["id", "image", "verdict", "original_verdict", "answers", "new_defect", "part"])
    closed = (columns.reviewed_at.is_not(None), columns.image.is_not(None), columns.reason.is_(None))
    with database.read() as connection:
        parts = connection.execute(wanted.where(columns.model == model, *closed).order_by(columns.seq)).all()
    if not parts:
        raise FlawlensError(f"{database.name} has no reviewed parts of a model named '{model}'")

    labels: dict[str, dict[str, bool]] = {}
    groups: dict[str, str] = {}
    held: list[list[str]] = []
    spellings: dict[str, str] = {}  # inspectors type new defects freely: "Bent pin" is "bent_pin"
    with new_folder(out) as staging:
        for part in parts:
            image = f"{'good' if part.verdict == 'pass' else 'defective'}/{part.id}{Path(part.image).suffix}"
            (staging / image).parent.mkdir(exist_ok=True)
            (staging / image).write_bytes(photos.get(part.image))
            answers = {**part.answers, **({part.new_defect: True} if part.new_defect else {})}
            labels[image] = {
                spellings.setdefault(fold(name), name): answer
                for name, answer in answers.items()
                if fold(name) not in RESERVED_NAMES
            }
            groups[image] = part.part or part.id
            held += [[image]] * (part.verdict == "pass" != part.original_verdict)
        write_labels(staging / "concepts.csv", sorted(spellings.values()), labels)
        write_csv(staging / "groups.csv", [["image", "group"], *map(list, groups.items())])
        write_csv(staging / "held.csv", [["image"], *held])
    return Counter(image.partition("/")[0] for image in labels)
