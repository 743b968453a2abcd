"""The schema. A change here needs a migration; a test compares the two."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    TypeDecorator,
    text,
)


def now() -> datetime:
    return datetime.now(UTC)


class UtcTime(TypeDecorator[datetime]):
    """SQLite drops time zones, so times are stored in UTC and get their zone back when read."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


def required(name: str, *arguments: Any, **options: Any) -> Column[Any]:
    return Column(name, *arguments, nullable=False, **options)


def sequence() -> Column[int]:
    return Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)


metadata = MetaData()

keys = Table(
    "keys",
    metadata,
    Column("name", String, primary_key=True),
    required("role", String),
    required("digest", String, unique=True),
    required("created_at", UtcTime),
    Column("revoked_at", UtcTime),
)

sessions = Table(
    "sessions",
    metadata,
    Column("digest", String, primary_key=True),
    required("key_digest", String),
    required("expires_at", UtcTime),
)

versions = Table(
    "versions",
    metadata,
    Column("model", String, primary_key=True),
    Column("version", String, primary_key=True),
    required("added_at", UtcTime),
    required("seen_in_folder_at", UtcTime),
)

# A model's newest change is its current state.
model_changes = Table(
    "model_changes",
    metadata,
    sequence(),
    required("model", String, index=True),
    required("at", UtcTime),
    required("actor", String),
    required("action", String),
    required("version", String),
    required("review_threshold", Double),
    required("reject_threshold", Double),
)

inspections = Table(
    "inspections",
    metadata,
    sequence(),
    required("id", String, unique=True),
    required("created_at", UtcTime, index=True),
    required("created_by", String),
    required("model", String),
    required("version", String),
    required("review_threshold", Double),
    required("reject_threshold", Double),
    Column("part", String),
    Column("lot", String),
    Column("station", String),
    Column("captured_at", UtcTime),
    Column("idempotency_key", String),
    Column("fingerprint", String),
    Column("image", String),
    required("image_bytes", Integer),
    required("width", Integer),
    required("height", Integer),
    required("logits", JSON),
    required("unfamiliarity", Double),
    Column("reason", String),
    required("original_verdict", String),
    required("original_score", Double),
    required("verdict", String, index=True),
    required("score", Double),
    required("answers", JSON),
    required("revision", Integer),
    required("audit", Boolean),
    Column("doubt", Double),  # set only while the part waits in the review queue
    Column("reviewed_at", UtcTime),
    Column("reviewed_by", String),
    Column("note", String),
    Column("new_defect", String),
    Column("products", JSON(none_as_null=True)),
    Index("ix_inspections_yield", "model", "seq", "verdict", "station"),
)


def _sparse_index(name: str, *columns: str, where: str, unique: bool = False) -> None:
    """Rows outside `where` cost neither space nor a page write."""
    Index(
        name,
        *(inspections.c[column] for column in columns),
        unique=unique,
        sqlite_where=text(where),
        postgresql_where=text(where),
    )


for _column in ("part", "lot", "station", "captured_at", "reviewed_at"):
    _sparse_index(f"ix_inspections_{_column}", _column, where=f"{_column} IS NOT NULL")
_sparse_index(
    "ix_inspections_idempotency", "model", "idempotency_key", where="idempotency_key IS NOT NULL", unique=True
)
_sparse_index("ix_inspections_queue", "audit", "doubt", where="doubt IS NOT NULL")
_sparse_index("ix_inspections_model_queue", "model", "audit", "doubt", where="doubt IS NOT NULL")

_sparse_index("ix_inspections_touched", "model", "seq", where="revision > 0")

# Apart from `inspections`, so that scans of that table stay short.
evidence = Table(
    "evidence",
    metadata,
    Column("inspection", ForeignKey("inspections.seq"), primary_key=True),
    required("anomaly_map", LargeBinary),
    required("concept_maps", LargeBinary),
)

# The defect concepts that each held part shows as it now stands, for search and the Pareto chart.
findings = Table(
    "findings",
    metadata,
    Column("concept", String, primary_key=True),
    Column("inspection", ForeignKey("inspections.seq"), primary_key=True, index=True),
)

log = Table(
    "log",
    metadata,
    sequence(),
    required("inspection", ForeignKey("inspections.seq"), index=True),
    required("at", UtcTime),
    required("actor", String),
    required("action", String),
    required("concepts", JSON),
    required("score_before", Double),
    required("score_after", Double),
    required("verdict_before", String),
    required("verdict_after", String),
    required("model_version", String),
    required("revision", Integer),
    Column("note", String),
    Column("new_defect", String),
)

outbox = Table(
    "outbox",
    metadata,
    sequence(),
    required("channel", String, index=True),
    required("event_id", String),
    required("topic", String),
    required("payload", String),
)

removals = Table(
    "removals",
    metadata,
    sequence(),
    required("at", UtcTime),
    required("rule", String),
    required("images", Integer),
    required("bytes", BigInteger().with_variant(Integer, "sqlite")),
    required("first_inspection", String),
    required("last_inspection", String),
)
