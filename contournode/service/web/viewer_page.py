"""The addresses from which the viewer gets a job's slices, with the node's contours and a received set's."""

from functools import partial
from pathlib import Path

from flask import Blueprint, request
from sqlalchemy.orm import Session
from werkzeug import Response
from werkzeug.exceptions import BadRequest, NotFound

from contournode.errors import ContournodeError
from contournode.render.slices import PLANES, WINDOWS
from contournode.service.web import query, viewer_process
from contournode.service.web.job_access import check_edition, looking
from contournode.service.web.node_view import node
from contournode.storage.received_sets import sets_on
from contournode.storage.spool import SeriesFolder, digest_of
from contournode.storage.states import JobState
from contournode.storage.tables import Job

routes = Blueprint("viewer", __name__, url_prefix="/jobs/<int:job_id>")


class NoPicturesError(ContournodeError):
    pass


@routes.get("/layout")
def layout(job_id: int) -> Response:
    images, rtstructs = _files(job_id)
    return Response(
        node.viewers.ask(images, partial(viewer_process.layout, rtstructs[-1])), mimetype="application/json"
    )


@routes.get(f"/<any({', '.join(PLANES)}):plane>/<int:index>")
def picture(job_id: int, plane: str, index: int) -> Response:
    window = WINDOWS.get(request.args.get("window", ""))
    if window is None:
        raise BadRequest(f"The window is unknown; choose from {', '.join(WINDOWS)}.")
    images, rtstructs = _files(job_id)
    wanted = partial(viewer_process.picture, rtstructs, plane, index, window)
    return Response(node.viewers.ask(images, wanted), mimetype="application/json")


def images_of(job: Job) -> tuple[Path, ...]:
    """Raises NoPicturesError."""
    if job.state == JobState.RECEIVING:
        raise NoPicturesError("The images are shown once the whole series has come.")
    folder = SeriesFolder(node.data, job)
    images = folder.images()
    if not images and folder.files():
        raise NoPicturesError("The series holds no axial CT image, so there is nothing to show.")
    if not images or (job.result and job.result.images_digest != digest_of(images)):
        kept = "; the RTSTRUCT and its figures are kept" if job.result else ""
        raise NoPicturesError(f"The images were deleted after the retention time{kept}.")
    return tuple(images)


def _files(job_id: int) -> tuple[tuple[Path, ...], tuple[Path | None, ...]]:
    """The images; and the node's structure set, followed by the received one if the address names one."""
    set_id = query.number("set")
    with looking(job_id) as (session, job):
        check_edition(job)
        ours = node.data.rtstructs / job.result.file_name if job.result else None
        files = images_of(job), (ours,) if set_id is None else (ours, _received(session, job, set_id))
    return files


def _received(session: Session, job: Job, set_id: int) -> Path:
    found = next((each for each in sets_on(session, job) if each.id == set_id), None)
    if found is None:
        raise NotFound(f"That structure set is not drawn on the CT of job {job.id}; reload the page.")
    if not found.file_kept:
        raise NotFound("That structure set was deleted after the retention time; send it again.")
    return node.data.returned / found.file_name
