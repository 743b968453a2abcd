"""The first tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


BIG = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _only(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def upgrade() -> None:
    op.create_table(
        "inspections",
        sa.Column("seq", BIG, nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("created_by", sa.String(), nullable=False),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("version", sa.String(), nullable=False),
        sa.Column("review_threshold", sa.Double(), nullable=False),
        sa.Column("reject_threshold", sa.Double(), nullable=False),
        sa.Column("part", sa.String()),
        sa.Column("lot", sa.String()),
        sa.Column("station", sa.String()),
        sa.Column("captured_at", sa.DateTime()),
        sa.Column("idempotency_key", sa.String()),
        sa.Column("fingerprint", sa.String()),
        sa.Column("image", sa.String()),
        sa.Column("image_bytes", sa.Integer(), nullable=False),
        sa.Column("width", sa.Integer(), nullable=False),
        sa.Column("height", sa.Integer(), nullable=False),
        sa.Column("logits", sa.JSON(), nullable=False),
        sa.Column("unfamiliarity", sa.Double(), nullable=False),
        sa.Column("reason", sa.String()),
        sa.Column("original_verdict", sa.String(), nullable=False),
        sa.Column("original_score", sa.Double(), nullable=False),
        sa.Column("verdict", sa.String(), nullable=False),
        sa.Column("score", sa.Double(), nullable=False),
        sa.Column("answers", sa.JSON(), nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("audit", sa.Boolean(), nullable=False),
        sa.Column("doubt", sa.Double()),
        sa.Column("reviewed_at", sa.DateTime()),
        sa.Column("reviewed_by", sa.String()),
        sa.Column("note", sa.String()),
        sa.Column("new_defect", sa.String()),
        sa.PrimaryKeyConstraint("seq"),
        sa.UniqueConstraint("id"),
    )
    op.create_index(
        "ix_inspections_captured_at",
        "inspections",
        ["captured_at"],
        **_only("captured_at IS NOT NULL"),
    )
    op.create_index(op.f("ix_inspections_created_at"), "inspections", ["created_at"])
    op.create_index(
        "ix_inspections_idempotency",
        "inspections",
        ["model", "idempotency_key"],
        unique=True,
        **_only("idempotency_key IS NOT NULL"),
    )
    op.create_index("ix_inspections_lot", "inspections", ["lot"], **_only("lot IS NOT NULL"))
    op.create_index(op.f("ix_inspections_model"), "inspections", ["model"])
    op.create_index(
        "ix_inspections_model_queue",
        "inspections",
        ["model", "audit", "doubt"],
        **_only("doubt IS NOT NULL"),
    )
    op.create_index("ix_inspections_part", "inspections", ["part"], **_only("part IS NOT NULL"))
    op.create_index("ix_inspections_queue", "inspections", ["audit", "doubt"], **_only("doubt IS NOT NULL"))
    op.create_index(
        "ix_inspections_reviewed_at",
        "inspections",
        ["reviewed_at"],
        **_only("reviewed_at IS NOT NULL"),
    )
    op.create_index("ix_inspections_station", "inspections", ["station"], **_only("station IS NOT NULL"))
    op.create_index(op.f("ix_inspections_verdict"), "inspections", ["verdict"])
    op.create_table(
        "keys",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("role", sa.String(), nullable=False),
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("revoked_at", sa.DateTime()),
        sa.PrimaryKeyConstraint("name"),
        sa.UniqueConstraint("digest"),
    )
    op.create_table(
        "model_changes",
        sa.Column("seq", BIG, nullable=False),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("actor", sa.String(), nullable=False),
        sa.Column("action", sa.String(), nullable=False),
        sa.Column("version", sa.String(), nullable=False),
        sa.Column("review_threshold", sa.Double(), nullable=False),
        sa.Column("reject_threshold", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("seq"),
    )
    op.create_index(op.f("ix_model_changes_model"), "model_changes", ["model"])
    op.create_table(
        "outbox",
        sa.Column("seq", BIG, nullable=False),
        sa.Column("channel", sa.String(), nullable=False),
        sa.Column("event_id", sa.String(), nullable=False),
        sa.Column("topic", sa.String(), nullable=False),
        sa.Column("payload", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("seq"),
    )
    op.create_index(op.f("ix_outbox_channel"), "outbox", ["channel"])
    op.create_table(
        "removals",
        sa.Column("seq", BIG, nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("rule", sa.String(), nullable=False),
        sa.Column("images", sa.Integer(), nullable=False),
        sa.Column("bytes", BIG, nullable=False),
        sa.Column("first_inspection", sa.String(), nullable=False),
        sa.Column("last_inspection", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("seq"),
    )
    op.create_table(
        "sessions",
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("key_digest", sa.String(), nullable=False),
        sa.Column("expires_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("digest"),
    )
    op.create_table(
        "versions",
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("version", sa.String(), nullable=False),
        sa.Column("added_at", sa.DateTime(), nullable=False),
        sa.Column("seen_in_folder_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("model", "version"),
    )
    op.create_table(
        "evidence",
        sa.Column("inspection", BIG, nullable=False),
        sa.Column("anomaly_map", sa.LargeBinary(), nullable=False),
        sa.Column("concept_maps", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["inspection"],
            ["inspections.seq"],
        ),
        sa.PrimaryKeyConstraint("inspection"),
    )
    op.create_table(
        "findings",
        sa.Column("concept", sa.String(), nullable=False),
        sa.Column("inspection", BIG, nullable=False),
        sa.ForeignKeyConstraint(
            ["inspection"],
            ["inspections.seq"],
        ),
        sa.PrimaryKeyConstraint("concept", "inspection"),
    )
    op.create_index(op.f("ix_findings_inspection"), "findings", ["inspection"])
    op.create_table(
        "log",
        sa.Column("seq", BIG, nullable=False),
        sa.Column("inspection", BIG, nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("actor", sa.String(), nullable=False),
        sa.Column("action", sa.String(), nullable=False),
        sa.Column("concepts", sa.JSON(), nullable=False),
        sa.Column("score_before", sa.Double(), nullable=False),
        sa.Column("score_after", sa.Double(), nullable=False),
        sa.Column("verdict_before", sa.String(), nullable=False),
        sa.Column("verdict_after", sa.String(), nullable=False),
        sa.Column("model_version", sa.String(), nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("note", sa.String()),
        sa.Column("new_defect", sa.String()),
        sa.ForeignKeyConstraint(
            ["inspection"],
            ["inspections.seq"],
        ),
        sa.PrimaryKeyConstraint("seq"),
    )
    op.create_index(op.f("ix_log_inspection"), "log", ["inspection"])
    refuse = "BEGIN SELECT RAISE(ABORT, 'this log only grows'); END"
    if op.get_bind().dialect.name == "postgresql":
        op.execute(
            "CREATE FUNCTION only_grows() RETURNS trigger LANGUAGE plpgsql AS "
            "$$BEGIN RAISE integrity_constraint_violation USING MESSAGE = 'this log only grows'; END$$"
        )
        refuse = "EXECUTE FUNCTION only_grows()"
    for table in ("log", "model_changes", "removals"):
        for change in ("UPDATE", "DELETE"):
            op.execute(f"CREATE TRIGGER {table}_no_{change.lower()} BEFORE {change} ON {table} {refuse}")
