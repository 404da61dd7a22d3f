"""The headers that the patient's record is made from, which correction is current, and a dose table for each plan."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Integer, LargeBinary, String

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    # The node reads the headers of the files that it still holds when it next starts.
    for table, column in (
        ("returned_sets", Column("header", JSON, nullable=False, server_default="{}")),
        ("returned_sets", Column("is_current", Boolean, nullable=False, server_default="0")),
        ("returned_sets", Column("newest_result_id", Integer, nullable=False, server_default="0")),
        ("returned_sets", Column("change_number", Integer, nullable=False, server_default="0")),
        ("dose_files", Column("header", JSON, nullable=False, server_default="{}")),
        ("dose_files", Column("file_kept", Boolean, nullable=False, server_default="1")),
        ("dose_files", Column("is_read", Boolean, nullable=False, server_default="0")),
    ):
        op.add_column(table, column)
    for table, names in (
        ("returned_sets", ("frame_of_reference_uid", "change_number")),
        ("dose_files", ("frame_of_reference_uid", "file_kept", "is_read")),
    ):
        for name in names:
            op.create_index(f"ix_{table}_{name}", table, [name])
    op.execute(
        """UPDATE returned_sets SET change_number = NOT file_kept,
            newest_result_id = (SELECT coalesce(max(id), 0) FROM results),
            is_current = id IS (SELECT id FROM returned_sets AS rival WHERE result_id = returned_sets.result_id
                AND state = 'measured' ORDER BY is_approved DESC, id DESC LIMIT 1)"""
    )
    op.rename_table("measured_doses", "earlier_doses")
    op.create_table(
        "measured_doses",
        Column("id", Integer, primary_key=True),
        Column("result_id", Integer, ForeignKey("results.id"), nullable=False, index=True),
        Column("position", Integer, nullable=False),
        Column("measured_at", Double, nullable=False),
        *(Column(name, String, nullable=False) for name in ("name", "standing", "dose_digest", "inputs_digest")),
        Column("correction_id", Integer),
        Column("problem", String, nullable=False),
        Column("figures", JSON, nullable=False),
        Column("csv", LargeBinary, nullable=False),
        Column("svg", String, nullable=False),
    )
    op.execute(
        """INSERT INTO measured_doses SELECT result_id, result_id, 0, measured_at, 'a plan', '', '', '',
            CASE WHEN is_corrected THEN latest_correction_id END, problem, figures, csv, svg FROM earlier_doses"""
    )
    op.drop_table("earlier_doses")
