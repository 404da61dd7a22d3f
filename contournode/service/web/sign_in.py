"""Signing in and out, changing one's password, and the address at which a page asks if its session still stands."""

import re
from http import HTTPStatus

import flask
from flask import Blueprint, g, redirect, render_template, request, url_for
from werkzeug import Response
from werkzeug.exceptions import NotFound

from contournode.errors import ContournodeError
from contournode.service.logins.errors import LoginError
from contournode.service.logins.identity import LoginKind, Role
from contournode.service.logins.sessions import SessionEnd
from contournode.service.web import access
from contournode.service.web.node_view import node, sessions

routes = Blueprint("sign_in", __name__)

_OWN_ADDRESS = re.compile(r"/(?![/\\])[!-~]*")


@routes.get("/sign-in")
@access.needs(None)
def form() -> Response:
    try:
        is_signed_in = sessions.resume(access.token())
    except LoginError as error:
        return _form(error)
    return _onward() if is_signed_in else _form()


@routes.post("/sign-in")
@access.needs(None)
def sign_in() -> Response:
    name, password = request.form.get("username", ""), request.form.get("password", "")
    try:
        identity = sessions.authenticator.authenticate(name, password, access.place())
    except LoginError as error:
        return _form(error)
    flask.session["token"] = sessions.begin(identity, access.place(), sessions.find(access.token())).token
    return _onward()


@routes.post("/sign-out")
@access.needs(None)  # it must work while the directory is down
def sign_out() -> Response:
    if login := sessions.find(access.token()):
        sessions.end(login, SessionEnd.SIGNED_OUT)
    flask.session.clear()
    return redirect(url_for(".form", why="out"), HTTPStatus.SEE_OTHER)


@routes.route("/password", methods=["GET", "POST"])
@access.needs(Role.VIEW)
def password() -> tuple[str, int]:
    """So that the administrator who made an account need not know its password."""
    if g.identity.kind != LoginKind.LOCAL:
        raise NotFound("Only a local account's password can be changed here; ask IT.")
    problem = None
    if request.method == "POST":
        try:
            _change_password(*(request.form.get(name, "") for name in ("old", "new", "again")))
        except ContournodeError as error:
            problem = str(error)
    page = render_template("password.html", settings=node.config.web, problem=problem)
    return page, HTTPStatus.BAD_REQUEST if problem else HTTPStatus.OK


def _change_password(old: str, new: str, again: str) -> None:
    if new != again:
        raise ContournodeError("The two new passwords differ; try again.")
    identity = sessions.authenticator.change_password(g.identity, old, new, access.place())
    if g.login:  # the account's other sessions end
        g.login.identity = identity


@routes.route("/session", methods=["GET", "POST"])
@access.needs(Role.VIEW)
def session() -> dict[str, object]:
    """A page posts to it when its user moves or types."""
    if g.login is None:
        raise NotFound("HTTP Basic has no session; give the password with each request.")
    seconds = sessions.seconds_left(g.login)
    return {"seconds_left": seconds, "can_be_extended": sessions.idle_seconds_left(g.login) < seconds + 1}


def _form(error: LoginError | None = None) -> Response:
    page = render_template(
        "sign_in.html",
        settings=node.config.web,
        node_name=node.config.listener.ae_title,
        error=error,
        advice=access.shared_password_advice(),
        onward=_next(),
    )
    return Response(page, access.refusal_of(error).code if error else HTTPStatus.OK, mimetype="text/html")


def _next() -> str:
    wanted = request.args.get("next", "")
    return wanted if _OWN_ADDRESS.fullmatch(wanted) else "/"


def _onward() -> Response:
    return redirect(_next(), HTTPStatus.SEE_OTHER)
