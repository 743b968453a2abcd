"""Each part's product concepts, and indexes that answer the overview page without reading rows."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("inspections", sa.Column("products", sa.JSON()))
    op.drop_index("ix_inspections_model", "inspections")
    op.create_index("ix_inspections_yield", "inspections", ["model", "seq", "verdict", "station"])
    touched = sa.text("revision > 0")
    op.create_index(
        "ix_inspections_touched", "inspections", ["model", "seq"], sqlite_where=touched, postgresql_where=touched
    )
