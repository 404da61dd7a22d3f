"""Typed reasons, the waiting states, what decides an operator's actions, owed deliveries, and running totals."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, Integer, String

revision = "0006"
down_revision = "0005"

# Earlier releases kept these facts in their reasons' words alone. Each is of the job's images as they last came.
_SINCE_RECEIVING = """FROM job_events WHERE job_id = jobs.id
    AND id > (SELECT max(id) FROM job_events WHERE job_id = jobs.id AND state = 'receiving')"""
_LAST_DONE = "(SELECT coalesce(max(id), 0) FROM job_events WHERE job_id = jobs.id AND state = 'done')"
_FACTS = (
    f"""UPDATE jobs SET has_gaps = 1 WHERE images_kept AND EXISTS (SELECT 1 {_SINCE_RECEIVING}
        AND (reason LIKE 'Slices are missing%' OR reason LIKE 'The series mixes patients%'))""",
    "UPDATE jobs SET refused_under = 'any' WHERE reason LIKE 'The series has no axial CT image%'",
    f"""UPDATE jobs SET superseded_by = (SELECT max(id) FROM jobs AS later WHERE series_uid = jobs.series_uid)
        WHERE state IN ('failed', 'cancelled') AND EXISTS (SELECT 1 {_SINCE_RECEIVING} AND id > {_LAST_DONE}
        AND reason LIKE 'The series came again under another Patient ID%')""",
    f"""UPDATE jobs SET standing_result_id = (SELECT max(results.id) FROM results WHERE job_id = jobs.id
        AND created_at <= (SELECT at FROM job_events WHERE id = {_LAST_DONE}))
        WHERE state IN ('queued', 'contouring', 'sending', 'failed') AND superseded_by IS NULL
        AND EXISTS (SELECT 1 {_SINCE_RECEIVING} AND state = 'done')""",
    "UPDATE deliveries SET is_overdue = 1 WHERE state = 'failed'",
    """UPDATE deliveries SET due_at = NULL WHERE state != 'pending' AND NOT (state = 'failed' AND EXISTS (
        SELECT 1 FROM results JOIN jobs ON jobs.id = job_id WHERE results.id = result_id
        AND results.revision = jobs.revision AND jobs.state IN ('sending', 'failed')))""",
)


def upgrade() -> None:
    with op.batch_alter_table("jobs", table_kwargs={"sqlite_autoincrement": True}) as jobs:
        jobs.alter_column("state", type_=String(32))
        jobs.alter_column("companions", new_column_name="input_digests")
        jobs.add_column(Column("served_at", Double, nullable=False, server_default="0"))
        jobs.add_column(Column("has_gaps", Boolean, nullable=False, server_default="0"))
        jobs.add_column(Column("refused_under", String))
        jobs.add_column(Column("superseded_by", Integer))
        jobs.add_column(Column("standing_result_id", Integer))
        jobs.create_index("jobs_by_patient", ["patient_id", "served_at"])
    with op.batch_alter_table("job_events") as events:
        events.alter_column("state", type_=String(32))
    with op.batch_alter_table("deliveries") as deliveries:
        deliveries.alter_column("due_at", nullable=True)
        deliveries.add_column(Column("is_overdue", Boolean, nullable=False, server_default="0"))
        deliveries.drop_index("deliveries_by_destination")
        deliveries.create_index("deliveries_owed", ["destination", "due_at"])
        deliveries.create_index("deliveries_made", ["destination", "delivered_at"])
    for statement in _FACTS:
        op.execute(statement)
    for table in ("jobs", "job_events"):
        recorded = "json_object('cause', 'recorded', 'text', reason)"
        op.execute(f"UPDATE {table} SET reason = CASE reason WHEN '' THEN '{{}}' ELSE {recorded} END")
    op.create_table("tallies", Column("name", String, primary_key=True), Column("value", Double, nullable=False))
