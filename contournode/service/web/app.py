"""The page as a Flask application: its parts, its guards, and its answers when something fails."""

import logging
import time
from collections.abc import Callable

from flask import Flask, Response, g, render_template, request
from jinja2 import StrictUndefined
from werkzeug import exceptions, wrappers

from contournode import __version__
from contournode.errors import ContournodeError, explain
from contournode.service.logins.errors import LoginError
from contournode.service.logins.sessions import Sessions
from contournode.service.web import (
    access,
    audit_page,
    dose_page,
    job_page,
    monitoring,
    overview,
    sign_in,
    viewer_page,
    wording,
)
from contournode.service.web.guards import SiteGuard
from contournode.service.web.node_view import NodeView
from contournode.service.web.viewers import ViewerBusyError
from contournode.storage.job_log import JobLogError

log = logging.getLogger(__name__)

MAX_FORM_BYTES = 64 * 1024


def create_app(node: NodeView, clock: Callable[[], float] = time.time) -> Flask:
    """Raises ConfigError for a password, a directory's settings or a certificate that cannot be used."""
    assert node.config.web
    app = Flask(__name__)
    app.config.update(NODE=node, SESSIONS=Sessions(node.config, node.job_log, clock), MAX_CONTENT_LENGTH=MAX_FORM_BYTES)
    app.jinja_options = {
        "undefined": StrictUndefined,
        "finalize": lambda value: "" if value is None else value,
        "trim_blocks": True,
        "lstrip_blocks": True,
    }
    app.jinja_env.filters.update(wording.FILTERS)
    app.add_template_test(wording.is_serious, "serious")
    app.context_processor(lambda: {"version": __version__, "health": node.health()})
    guard = SiteGuard(node.config.web)
    app.before_request(guard.check)
    app.after_request(guard.add_headers)
    access.protect(app, node.config.web)
    app.register_error_handler(Exception, _failure)
    for part in (sign_in, overview, audit_page, job_page, viewer_page, dose_page, monitoring):
        app.register_blueprint(part.routes)
    return app


def _failure(error: Exception) -> wrappers.Response:
    """A page for a person who has signed in, and otherwise a bare sentence."""
    match error:
        case exceptions.HTTPException():
            refusal = error
        case LoginError():
            refusal = access.refusal_of(error)
        case JobLogError() | ViewerBusyError():
            refusal = exceptions.ServiceUnavailable(str(error))
        case ContournodeError():
            refusal = exceptions.Conflict(str(error))
        case _:
            log.error("A request to the status page failed: %s", explain(error))
            refusal = exceptions.InternalServerError("The page failed; the node's log has the cause.")
    message = refusal.description or ""
    response = Response(message, refusal.code, refusal.get_headers(), mimetype="text/plain")
    if "who" in g and "text/html" in request.headers.get("Accept", ""):
        job_id = None if request.endpoint == "job.show" else (request.view_args or {}).get("job_id")
        response.set_data(render_template("refusal.html", message=message, job_id=job_id))
        response.mimetype = "text/html"
    return response
