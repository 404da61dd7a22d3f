"""Who is signed in. Sessions live in the node's memory, so one that has ended cannot be used again from a copy."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from contournode.config import Config
from contournode.service.logins.authenticator import Authenticator
from contournode.service.logins.identity import Identity, LoginKind
from contournode.storage import audit
from contournode.storage.job_log import JobLog
from contournode.storage.states import AuditKind

DIRECTORY_RECHECK_SECONDS = 300


class SessionEnd(StrEnum):
    """As the audit trail has it."""

    SIGNED_OUT = "signed out"
    IDLE = "was signed out after the idle time"
    TOO_OLD = "was signed out after the longest time that a session may last"
    WITHDRAWN = "was signed out, since the account has changed"
    REPLACED = "was signed out by another sign-in in the same browser"


@dataclass
class LoginSession:
    identity: Identity
    place: str
    began_at: float
    active_at: float
    confirmed_at: float
    token: str = field(default_factory=secrets.token_urlsafe, repr=False)  # in the cookie
    tag: str = field(default_factory=secrets.token_urlsafe)  # in each page, which so knows when it is another's


class Sessions:
    def __init__(self, config: Config, job_log: JobLog, clock: Callable[[], float]) -> None:
        """Raises ConfigError for a password or a directory's settings that cannot be used."""
        assert config.web
        self.authenticator = Authenticator(config, job_log, clock)
        self._settings, self._job_log, self._clock = config.web, job_log, clock
        self._open: dict[str, LoginSession] = {}
        self._lock = threading.Lock()

    def begin(self, identity: Identity, place: str, earlier: LoginSession | None) -> LoginSession:
        """`earlier` is the session that the same browser has. The same person's other tabs go on working."""
        now = self._clock()
        session = LoginSession(identity, place, now, now, now)
        if earlier:
            self.end(earlier, SessionEnd.REPLACED)
            if earlier.identity == identity:
                session.tag = earlier.tag
        with self._lock:
            self._open[session.token] = session
        self._record(session, f"signed in with the role {identity.role}")
        return session

    def find(self, token: str) -> LoginSession | None:
        """Only to end it: its account may have been withdrawn."""
        self._end_expired()
        return self._open.get(token)

    def resume(self, token: str) -> LoginSession | None:
        """Raises DirectoryError, and then the session waits for the directory until it is idle."""
        if (session := self.find(token)) is None:
            return None
        now = self._clock()
        if session.identity.kind != LoginKind.DIRECTORY or now - session.confirmed_at > DIRECTORY_RECHECK_SECONDS:
            if (identity := self.authenticator.confirm(session.identity)) is None:
                self.end(session, SessionEnd.WITHDRAWN)
                return None
            session.identity, session.confirmed_at = identity, now
        return session

    def note_activity(self, session: LoginSession) -> None:
        session.active_at = self._clock()

    def idle_seconds_left(self, session: LoginSession) -> float:
        return session.active_at + 60 * self._settings.idle_minutes - self._clock()

    def seconds_left(self, session: LoginSession) -> float:
        age_left = session.began_at + 3600 * self._settings.session_hours - self._clock()
        return min(self.idle_seconds_left(session), age_left)

    def _end_expired(self) -> None:
        with self._lock:
            expired = [each for each in self._open.values() if self.seconds_left(each) <= 0]
        for session in expired:
            self.end(session, SessionEnd.IDLE if self.idle_seconds_left(session) <= 0 else SessionEnd.TOO_OLD)

    def end(self, session: LoginSession, why: SessionEnd) -> None:
        with self._lock:
            was_open = self._open.pop(session.token, None)
        if was_open:
            self._record(session, why)

    def _record(self, session: LoginSession, action: str) -> None:
        audit.record_event(self._job_log, audit.Who(session.identity.name, session.place), AuditKind.SIGN_IN, action)
