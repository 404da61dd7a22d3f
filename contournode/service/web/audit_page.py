"""The audit trail, as a page and as a table to download."""

from io import BytesIO

from flask import Blueprint, render_template, request, send_file
from werkzeug import Response

from contournode.service.logins.identity import Role
from contournode.service.web import query
from contournode.service.web.access import needs
from contournode.service.web.node_view import node
from contournode.spreadsheets import csv_bytes
from contournode.storage import audit
from contournode.storage.states import AuditKind

routes = Blueprint("audit", __name__)

ENTRIES_ON_A_PAGE = 100
_COLUMNS = "at", "kind", "job", "action", "who", "from"


@routes.get("/audit")
@needs(Role.OPERATE)
def show() -> str:
    wanted, page, size = _wanted(), query.number("page") or 1, ENTRIES_ON_A_PAGE
    with node.job_log.read() as session:
        entries = audit.list_entries(session, wanted, limit=size + 1, offset=(page - 1) * size)[::-1]
    return render_template(
        "audit.html",
        entries=entries[:size],
        wanted=wanted,
        kinds=AuditKind,
        terms={key: request.args.get(key) or None for key in ("job", "who", "kind", "since", "until")},
        page=page,
        has_more=len(entries) > size,
    )


@routes.get("/audit.csv")
@needs(Role.OPERATE)
def download() -> Response:
    with node.job_log.read() as session:
        entries = audit.list_entries(session, _wanted(), limit=None)
    return send_file(BytesIO(csv_bytes(entries, _COLUMNS)), "text/csv", as_attachment=True, download_name="audit.csv")


def _wanted() -> audit.AuditFilter:
    kind, who = query.choice("kind", AuditKind), request.args.get("who", "")
    return audit.AuditFilter(query.number("job"), who, kind, query.day("since"), query.day("until"))
