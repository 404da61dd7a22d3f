"""The dose part of a job's page: each plan's table, plot and chart report."""

from io import BytesIO

from flask import Blueprint, Response, request, send_file
from sqlalchemy.orm import Session
from werkzeug.exceptions import NotFound

from contournode.dose.chart import PLOT_SCRIPT, patient_line, report_html, report_pdf
from contournode.service.web.job_access import looking
from contournode.storage.doses import chart_report, measured_dose
from contournode.storage.tables import Job, MeasuredDose

routes = Blueprint("dose", __name__)


@routes.get("/dvh-plot.js")
def plot_script() -> Response:
    """The one that the chart report holds too."""
    return send_file(PLOT_SCRIPT, "text/javascript")


@routes.get("/jobs/<int:job_id>/dose.csv")
def table(job_id: int) -> Response:
    with looking(job_id, "downloaded as dose table") as (session, job):
        content = _dose(session, job).csv
    return send_file(BytesIO(content), "text/csv", as_attachment=True, download_name=f"job-{job_id}-dose.csv")


@routes.get("/jobs/<int:job_id>/dvh.svg")
def plot(job_id: int) -> Response:
    with looking(job_id) as (session, job):
        content = _dose(session, job).svg
    return Response(content, mimetype="image/svg+xml")


@routes.get("/jobs/<int:job_id>/report.<any(html, pdf):kind>")
def report(job_id: int, kind: str) -> Response:
    with looking(job_id, "downloaded as chart report") as (session, job):
        content = chart_report(session, job, _dose(session, job))
        patient = patient_line(job.patient_name or "", job.patient_id)
    if content is None:
        raise NotFound(f"The table of job {job_id} is from an earlier release; send its RTDOSE to the node again.")
    file = report_pdf(content, patient) if kind == "pdf" else report_html(content, patient).encode()
    return send_file(BytesIO(file), as_attachment=True, download_name=f"job-{job_id}-report.{kind}")


def _dose(session: Session, job: Job) -> MeasuredDose:
    measured = measured_dose(session, job, request.args.get("plan", 0, type=int))
    if measured is None or measured.problem:
        raise NotFound(f"Job {job.id} has no such dose table; send its RTDOSE to the node.")
    return measured
