"""The pages about the whole node: its jobs, the trend of their edits, and the audit trail."""

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import date
from http import HTTPStatus
from itertools import groupby
from math import ceil

from cryptography.fernet import Fernet, InvalidToken
from flask import Blueprint, redirect, render_template, request, url_for
from werkzeug import Response
from werkzeug.exceptions import BadRequest, Gone, NotFound

from contournode.service.web.node_view import node
from contournode.storage import audit, reports
from contournode.storage.reasons import BUTTONS
from contournode.storage.search import Search
from contournode.storage.states import JobState
from contournode.storage.trend import trend

routes = Blueprint("overview", __name__)

JOBS_ON_A_PAGE = 50
AUDIT_ENTRIES_ON_A_PAGE = 100
RETURNED_SETS_SHOWN = 20
MAX_SEARCH_LENGTH = 200

_SEAL = Fernet(Fernet.generate_key())  # browsers keep addresses in their history, so none may name a patient


@routes.get("/")
def front() -> str:
    search = _search()
    with node.job_log.read() as session:
        counts = reports.count_in_every_state(session, replace(search, state=None))
        pages = max(1, ceil((counts[search.state] if search.state else sum(counts.values())) / JOBS_ON_A_PAGE))
        page = min(_number("page") or 1, pages)
        jobs = reports.list_jobs(
            session, node.data, search, limit=JOBS_ON_A_PAGE, offset=(page - 1) * JOBS_ON_A_PAGE, words=BUTTONS
        )
        destinations = reports.destinations(session, node.config)
    return render_template(
        "front.html",
        settings=node.config,
        free_mb=node.data.free_mb(),
        jobs=jobs[::-1],
        counts=counts,
        search=search,
        terms={key: request.args.get(key) or None for key in ("found", "since", "until")},
        page=page,
        pages=pages,
        destinations=destinations,
        max_search_length=MAX_SEARCH_LENGTH,
    )


@routes.post("/search")
def begin_search() -> Response:
    patient = request.form.get("patient", "").strip()[:MAX_SEARCH_LENGTH]
    state, since, until = (request.form.get(key) or None for key in ("state", "since", "until"))
    found = _SEAL.encrypt(patient.encode()).decode() if patient else None
    return redirect(url_for(".front", state=state, since=since, until=until, found=found), HTTPStatus.SEE_OTHER)


def _search() -> Search:
    state, found = request.args.get("state"), request.args.get("found")
    if state and state not in list(JobState):
        raise NotFound("No job has that state; choose one on the front page.")
    try:
        since, until = (
            date.fromisoformat(day) if (day := request.args.get(key)) else None for key in ("since", "until")
        )
        patient = _SEAL.decrypt(found.encode()).decode() if found else ""
    except ValueError:
        raise BadRequest("A date is not valid; write it as in 2026-03-21.") from None
    except InvalidToken:
        raise Gone("The node was restarted after this search; search again.") from None
    return Search(JobState(state) if state else None, patient, since, until)


def _number(name: str) -> int | None:
    text = request.args.get(name)
    if text and not (text.isascii() and text.isdigit() and len(text) < 15):
        raise BadRequest(f"The {name} is not a whole number; use the page's controls.")
    return int(text) if text else None


@routes.get("/audit")
def audit_page() -> str:
    job_id, page, size = _number("job"), _number("page") or 1, AUDIT_ENTRIES_ON_A_PAGE
    with node.job_log.read() as session:
        entries = audit.list_entries(session, audit.AuditFilter(job_id), limit=size + 1, offset=(page - 1) * size)[::-1]
    return render_template("audit.html", entries=entries[:size], job_id=job_id, page=page, has_more=len(entries) > size)


@dataclass(frozen=True)
class _Month:
    name: str
    place: float  # from 0 at the first month of any structure to 1 at the last
    surface_dice: float
    cases: int


@routes.get("/trend")
def trend_page() -> str:
    with node.job_log.read() as session:
        rows, monthly = trend(session), trend(session, monthly=True)
        returned = reports.list_returned(session, limit=RETURNED_SETS_SHOWN)
    monthly = [row for row in monthly if row["surface_dice"] is not None]
    names = sorted({row["month"] for row in monthly})
    months = defaultdict(list)
    for row in monthly:
        span = _months_between(names[0], names[-1])
        place = _months_between(names[0], row["month"]) / span if span else 0.5
        month = _Month(row["month"], place, row["surface_dice"], row["cases"])
        months[row["structure"], row["model_version"]].append(month)
    return render_template(
        "trend.html",
        structures=[list(group) for _, group in groupby(rows, lambda row: row["structure"])],
        months=months,
        month_names=names,
        returned=returned[::-1],
    )


def _months_between(first: str, last: str) -> int:
    return 12 * (int(last[:4]) - int(first[:4])) + int(last[5:]) - int(first[5:])
