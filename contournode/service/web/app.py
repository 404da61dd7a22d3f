"""The page as a Flask application: its parts, its guards, and its answers when something fails."""

import logging

from flask import Flask, Response, g, render_template, request
from jinja2 import StrictUndefined
from werkzeug import exceptions, wrappers

from contournode import __version__
from contournode.errors import ContournodeError, explain
from contournode.service.web import job_page, monitoring, overview, wording
from contournode.service.web.access import Access
from contournode.service.web.node_view import NodeView
from contournode.service.web.viewers import ViewerBusyError
from contournode.storage.job_log import JobLogError

log = logging.getLogger(__name__)

MAX_FORM_BYTES = 64 * 1024

_ON_EVERY_RESPONSE = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # under no-referrer, browsers would send a form's Origin as "null"
    "Server": "contournode",
    "X-Content-Type-Options": "nosniff",
}


def create_app(node: NodeView) -> Flask:
    """Raises ConfigError for a password or a certificate that cannot be used."""
    app = Flask(__name__)
    app.config.update(NODE=node, MAX_CONTENT_LENGTH=MAX_FORM_BYTES)
    app.jinja_options = {
        "undefined": StrictUndefined,
        "finalize": lambda value: "" if value is None else value,
        "trim_blocks": True,
        "lstrip_blocks": True,
    }
    app.jinja_env.filters.update(wording.FILTERS)
    app.context_processor(lambda: {"version": __version__, "health": node.health()})
    app.before_request(Access(node.config).admit)
    app.after_request(_with_our_headers)
    app.register_error_handler(Exception, _failure)
    for part in (overview, job_page, monitoring):
        app.register_blueprint(part.routes)
    return app


def _with_our_headers(response: Response) -> Response:
    response.headers.update(_ON_EVERY_RESPONSE)
    return response


def _failure(error: Exception) -> wrappers.Response:
    """A page for a person who has signed in, and otherwise a bare sentence."""
    match error:
        case exceptions.HTTPException():
            refusal = error
        case JobLogError() | ViewerBusyError():
            refusal = exceptions.ServiceUnavailable(str(error))
        case ContournodeError():
            refusal = exceptions.Conflict(str(error))
        case _:
            log.error("A request to the status page failed: %s", explain(error))
            refusal = exceptions.InternalServerError("The page failed; the node's log has the cause.")
    message = wording.for_the_page(refusal.description or "")
    response = Response(message, refusal.code, refusal.get_headers(), mimetype="text/plain")
    if "who" in g and "text/html" in request.headers.get("Accept", ""):
        job_id = None if request.endpoint == "job.show" else (request.view_args or {}).get("job_id")
        response.set_data(render_template("refusal.html", message=message, job_id=job_id))
        response.mimetype = "text/html"
    return response
