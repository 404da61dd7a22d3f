"""Entries of the audit trail that are about no job: sign-ins, refusals and changes to accounts."""

from alembic import op
from sqlalchemy import Column, String

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    with op.batch_alter_table("audit_entries") as entries:
        entries.alter_column("job_id", nullable=True)
        entries.add_column(Column("kind", String, nullable=False, server_default="job"))
        entries.create_index("ix_audit_entries_at", ["at"])
