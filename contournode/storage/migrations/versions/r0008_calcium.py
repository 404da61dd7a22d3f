"""A result's coronary calcium score."""

from alembic import op
from sqlalchemy import JSON, Column

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("results", Column("calcium", JSON))
