"""Whose a request is, and whether their role allows it. People have sessions, and scripts use HTTP Basic."""

import secrets
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

import flask
from flask import Flask, current_app, g, redirect, request, url_for
from flask.sessions import SecureCookieSessionInterface
from werkzeug import Response, exceptions
from werkzeug.datastructures import WWWAuthenticate

from contournode.config import WebConfig
from contournode.service.logins.accounts import password_file
from contournode.service.logins.errors import LockedOutError, LoginError, NoRoleError, WrongPasswordError
from contournode.service.logins.identity import Identity, Role
from contournode.service.web.node_view import node, sessions
from contournode.storage import audit
from contournode.storage.states import AuditKind

TAG_HEADER = "Contournode-Session"  # on each request that a page's scripts make

_View = TypeVar("_View", bound=Callable[..., object])
_CHALLENGE = WWWAuthenticate("basic", {"realm": "contournode", "charset": "UTF-8"})
_ROLES: dict[object, Role | None] = {}


def needs(role: Role | None) -> Callable[[_View], _View]:
    """None opens an address to everyone. Without this, a GET needs the role view and a POST the role operate."""

    def note(view: _View) -> _View:
        _ROLES[view] = role
        return view

    return note


class _CookieOfThePort(SecureCookieSessionInterface):
    """Browsers share cookies between a host's ports, so tunnels to two nodes would sign each other out."""

    def get_cookie_name(self, app: Flask) -> str:
        port = request.headers.get("Host", "").rpartition(":")[2]
        prefix = "__Host-" if self.get_cookie_secure(app) else ""
        return f"{prefix}contournode-{port if port.isascii() and port.isdigit() else ''}"


def protect(app: Flask, settings: WebConfig) -> None:
    app.secret_key = secrets.token_bytes()
    app.session_interface = _CookieOfThePort()
    app.config.update(SESSION_COOKIE_SAMESITE="Lax", SESSION_COOKIE_SECURE=bool(settings.certificate))
    app.before_request(_admit)
    app.add_template_global(lambda role: g.identity.role.includes(Role(role)), "may")
    app.add_template_global(lambda login: sessions.seconds_left(login), "seconds_left")


def token() -> str:
    return str(flask.session.get("token", ""))


def place() -> str:
    return request.remote_addr or ""


def shared_password_advice() -> str | None:
    if not sessions.authenticator.takes_shared_password:
        return None
    where = f" in {password_file(node.config)}" if node.config.web and node.config.web.is_loopback else ""
    return f"This node has no accounts yet, so use any name and the shared password{where}."


def refusal_of(error: LoginError) -> exceptions.HTTPException:
    match error:
        case WrongPasswordError():
            return _unauthorized(str(error))
        case NoRoleError():
            return exceptions.Forbidden(str(error))
        case LockedOutError():
            return exceptions.TooManyRequests(str(error), retry_after=error.seconds)
    return exceptions.ServiceUnavailable(str(error))


def _admit() -> Response | None:
    """Refuse the request, or note whose it is in `g.identity`, `g.who`, `g.account` and `g.login`."""
    if (role := _role_needed()) is None:
        return None
    identity = _of_script() or _of_session()
    if identity is None:
        if "text/html" in request.headers.get("Accept", "") and TAG_HEADER not in request.headers:
            wanted = request.full_path.rstrip("?") if request.method == "GET" else "/"
            return redirect(url_for("sign_in.form", next=None if wanted == "/" else wanted), HTTPStatus.SEE_OTHER)
        raise _unauthorized(shared_password_advice() or "Sign in, or give an account and its password by HTTP Basic.")
    g.identity, g.account, g.who = identity, identity.account, audit.Who(identity.name, place())
    if not identity.role.includes(role):
        action = f"was refused {request.path}, which needs the role {role}"
        audit.record_event(node.job_log, g.who, AuditKind.REFUSAL, action, once_a_visit=True)
        raise exceptions.Forbidden(f"That needs the role {role}, and yours is {identity.role}; ask a colleague or IT.")
    return None


def _role_needed() -> Role | None:
    is_local = node.config.web and node.config.web.is_loopback
    if request.endpoint == "static" or (request.endpoint == "monitoring.metrics" and is_local):
        return None
    if request.endpoint is None:
        return Role.VIEW  # to be told that there is no such page
    usual = Role.OPERATE if request.method == "POST" else Role.VIEW
    return _ROLES.get(current_app.view_functions[request.endpoint], usual)


def _is_browser() -> bool:
    """A browser keeps a Basic password until it is closed, which would defeat signing out and the idle time."""
    return "Sec-Fetch-Dest" in request.headers or TAG_HEADER in request.headers


def _unauthorized(words: str) -> exceptions.Unauthorized:
    return exceptions.Unauthorized(words, www_authenticate=None if _is_browser() else _CHALLENGE)


def _of_script() -> Identity | None:
    # Werkzeug raises for a header that is not ASCII.
    offer = request.authorization if request.headers.get("Authorization", "").isascii() else None
    if _is_browser() or not (offer and offer.type == "basic" and offer.password):
        return None
    identity = sessions.authenticator.authenticate(offer.username or "", offer.password, place())
    who, action = audit.Who(identity.name, place()), f"signed in by HTTP Basic with the role {identity.role}"
    audit.record_event(node.job_log, who, AuditKind.SIGN_IN, action, once_a_visit=True)
    g.login = None
    return identity


def _of_session() -> Identity | None:
    login = sessions.resume(token())
    tag = request.headers.get(TAG_HEADER) or request.form.get("session")
    if login is None or (tag and tag != login.tag):  # that page was opened by someone who has since gone
        return None
    # Neither a page's polling nor its reloading of itself shows that a person is there.
    if request.method == "POST" or "Sec-Fetch-User" in request.headers or not _is_browser():
        sessions.note_activity(login)
    g.login = login
    return login.identity
