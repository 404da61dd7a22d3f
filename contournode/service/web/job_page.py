"""A job's page, with its buttons and downloads."""

from http import HTTPStatus
from operator import itemgetter

from flask import Blueprint, g, redirect, render_template, request, send_file, url_for
from werkzeug import Response
from werkzeug.exceptions import BadRequest, Conflict, NotFound

from contournode.render.slices import PLANES, WINDOWS
from contournode.service.logins.identity import Role
from contournode.service.web.access import needs
from contournode.service.web.job_access import changing, edition_of, looking
from contournode.service.web.node_view import node
from contournode.service.web.viewer_page import NoPicturesError, images_of
from contournode.storage import actions, reports, scores
from contournode.storage.reasons import BUTTONS
from contournode.storage.states import SCORES, Action

routes = Blueprint("job", __name__, url_prefix="/jobs/<int:job_id>")

MAX_REVIEWER_LENGTH = 64
_SCORE_FIELD = "score:"  # followed by the ROI's name
_SCORE_CHOICES = {"none": None} | {str(value): value for value in SCORES}


@routes.get("")
def show(job_id: int) -> str:
    with looking(job_id) as (session, job):
        report, edition = reports.describe(session, job, node.data, BUTTONS), edition_of(job)
        possible = actions.possible(job, node.config)
        try:
            images_of(job)
            why_no_pictures = None
        except NoPicturesError as error:
            why_no_pictures = str(error)
    return render_template(
        "job.html",
        job=report,
        edition=edition,
        possible=possible,
        received=sorted(report["returned"], key=itemgetter("current", "approved", "id"), reverse=True),
        why_no_pictures=why_no_pictures,
        planes=PLANES,
        windows=WINDOWS,
        scale=SCORES,
        max_reviewer_length=MAX_REVIEWER_LENGTH,
    )


@routes.get("/<any(rtstruct, seg):kind>.dcm")
def download(job_id: int, kind: str) -> Response:
    with looking(job_id, f"downloaded as {kind.upper()}") as (_, job):
        name = job.result and (job.result.file_name if kind == "rtstruct" else job.result.seg_file_name)
        if not name or not (file := node.data.rtstructs / name).is_file():
            raise NotFound(f"Job {job_id} has no {kind.upper()}; its page says why.")
    return send_file(file, "application/dicom", as_attachment=True, conditional=False)


@routes.post("/retry")
def retry(job_id: int) -> Response:
    action = Action.RETRY_WITH_GAPS if "allow_gaps" in request.form else Action.RETRY
    return _perform(job_id, Action.CONFIRM_PATIENT if "right_patient" in request.form else action)


@routes.post("/<any(resend, cancel):name>")
def resend_or_cancel(job_id: int, name: str) -> Response:
    return _perform(job_id, Action(name))


def _perform(job_id: int, action: Action) -> Response:
    with changing(job_id, actions.IN_THE_AUDIT_TRAIL[action]) as job:
        is_retry = action not in (Action.RESEND, Action.CANCEL)
        if is_retry and job.has_approved_set and "despite_approval" not in request.form:
            raise Conflict(f"An approved set has come back for job {job_id}; open it again, and confirm the retry.")
        actions.perform(job, action, node.config, BUTTONS)
    return _back_to(job_id)


@routes.post("/score")
@needs(Role.REVIEW)
def score(job_id: int) -> Response:
    reviewer = g.account or " ".join(request.form.get("reviewer", "").split())
    if not (scores.reviewer_key(reviewer) and len(reviewer) <= MAX_REVIEWER_LENGTH and reviewer.isprintable()):
        raise BadRequest(f"Scores need a reviewer; give a name of up to {MAX_REVIEWER_LENGTH} characters.")
    chosen = {
        key.removeprefix(_SCORE_FIELD): text for key, text in request.form.items() if key.startswith(_SCORE_FIELD)
    }
    if not chosen:
        raise BadRequest("No structure was scored; choose a score for at least one.")
    if not set(chosen.values()) <= _SCORE_CHOICES.keys():
        raise BadRequest("That is not a score; give a whole number from 1 to 5.")
    given = {name: _SCORE_CHOICES[text] for name, text in chosen.items()}
    with changing(job_id, "scored") as job:
        scores.record(job, given, reviewer=reviewer, account=g.account)
    return _back_to(job_id)


def _back_to(job_id: int) -> Response:
    return redirect(url_for(".show", job_id=job_id), HTTPStatus.SEE_OTHER)
