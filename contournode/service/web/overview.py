"""The pages about the whole node: its jobs, and the trend of their edits."""

from collections import defaultdict
from dataclasses import dataclass, replace
from http import HTTPStatus
from itertools import groupby
from math import ceil

from cryptography.fernet import Fernet, InvalidToken
from flask import Blueprint, redirect, render_template, request, url_for
from werkzeug import Response
from werkzeug.exceptions import Gone

from contournode.service.logins.identity import Role
from contournode.service.web import query
from contournode.service.web.access import needs
from contournode.service.web.node_view import node
from contournode.storage import reports
from contournode.storage.reasons import BUTTONS
from contournode.storage.search import Search
from contournode.storage.states import JobState
from contournode.storage.trend import trend

routes = Blueprint("overview", __name__)

JOBS_ON_A_PAGE = 50
RETURNED_SETS_SHOWN = 20
MAX_SEARCH_LENGTH = 200

_SEAL = Fernet(Fernet.generate_key())  # browsers keep addresses in their history, so none may name a patient


@routes.get("/")
def front() -> str:
    search = _search()
    with node.job_log.read() as session:
        counts = reports.count_in_every_state(session, replace(search, state=None))
        pages = max(1, ceil((counts[search.state] if search.state else sum(counts.values())) / JOBS_ON_A_PAGE))
        page = min(query.number("page") or 1, pages)
        offset = (page - 1) * JOBS_ON_A_PAGE
        jobs = reports.list_jobs(session, node.data, search, limit=JOBS_ON_A_PAGE, offset=offset, words=BUTTONS)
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
@needs(Role.VIEW)
def begin_search() -> Response:
    patient = request.form.get("patient", "").strip()[:MAX_SEARCH_LENGTH]
    state, since, until = (request.form.get(key) or None for key in ("state", "since", "until"))
    found = _SEAL.encrypt(patient.encode()).decode() if patient else None
    return redirect(url_for(".front", state=state, since=since, until=until, found=found), HTTPStatus.SEE_OTHER)


def _search() -> Search:
    found = request.args.get("found")
    try:
        patient = _SEAL.decrypt(found.encode()).decode() if found else ""
    except InvalidToken:
        raise Gone("The node was restarted after this search; search again.") from None
    return Search(query.choice("state", JobState), patient, query.day("since"), query.day("until"))


@dataclass(frozen=True)
class _Month:
    name: str
    place: float  # from 0 at the first month of any structure to 1 at the last
    surface_dice: float
    cases: int


@routes.get("/trend")
def trend_page() -> str:
    with node.job_log.read() as session:
        rows, monthly = trend(session, node.config.corrections), trend(session, monthly=True)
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
        versions=list(dict.fromkeys(row["model_version"] for row in rows)),
        months=months,
        month_names=names,
        returned=returned[::-1],
    )


def _months_between(first: str, last: str) -> int:
    return 12 * (int(last[:4]) - int(first[:4])) + int(last[5:]) - int(first[5:])
