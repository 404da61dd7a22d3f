"""Checks a name and a password, limits guessing, and puts each refusal in the audit trail."""

import hmac
import secrets
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from werkzeug.security import check_password_hash, generate_password_hash

from contournode.config import Config
from contournode.service.logins.accounts import ACCOUNT_NAME, Account, Accounts, shared_password
from contournode.service.logins.errors import DirectoryError, LockedOutError, NoRoleError, WrongPasswordError
from contournode.service.logins.identity import Identity, LoginKind, Role
from contournode.storage import audit
from contournode.storage.job_log import JobLog
from contournode.storage.scores import reviewer_key
from contournode.storage.states import AuditKind

if TYPE_CHECKING:
    from contournode.service.logins.directory import Directory

# Who it was, in the audit trail. No account can have these names.
SHARED = "(shared password)"
UNKNOWN = "(unknown name)"  # what was typed is not kept, since it is often a password

_SHARED_ATTEMPTS = 10  # times an account's: the shared password takes any name, so names alone cannot limit guesses
_TURNS = 256


class Authenticator:
    def __init__(self, config: Config, job_log: JobLog, clock: Callable[[], float]) -> None:
        """Raises ConfigError."""
        assert config.web
        self.accounts = Accounts(config)
        self._settings, self._job_log, self._clock = config.web, job_log, clock
        self._shared = shared_password(config) if self.accounts.takes_shared_password else None
        self._directory: Directory | None = None
        if config.web.ldap:
            from contournode.service.logins import directory

            self._directory = directory.Directory(config.web.ldap)
        self._key = secrets.token_bytes()
        self._proven: dict[str, bytes] = {}  # by its hash, a keyed digest of each password that has been right
        self._hashing = threading.Semaphore(2)  # each hash takes 32 MB
        self._turns = [threading.Lock() for _ in range(_TURNS)]
        self._wrong: dict[object, list[float]] = {}
        self._counting = threading.Lock()

    @property
    def takes_shared_password(self) -> bool:
        return self._shared is not None and self.accounts.takes_shared_password

    def authenticate(self, name: str, password: str, place: str) -> Identity:
        """Raises WrongPasswordError, NoRoleError, LockedOutError or DirectoryError."""
        name = name.rpartition("\\")[2].strip()  # people are used to typing DOMAIN\name
        account = self.accounts.named(name)
        # With the hash in its key, the count starts again when an administrator sets a new password.
        limits: dict[object, int] = {(reviewer_key(name), account and account.hash): self._settings.lockout_attempts}
        if self.takes_shared_password:
            limits[SHARED] = _SHARED_ATTEMPTS * self._settings.lockout_attempts
        with self._turns[hash(reviewer_key(name)) % _TURNS]:  # or guesses made at once would all pass the limit
            if seconds := self._seconds_to_wait(limits):
                raise LockedOutError(seconds)
            known_as, identity = self._try(name, password, account, place)
            if identity:
                return identity
            with self._counting:
                for key in limits:
                    self._wrong.setdefault(key, []).append(self._clock())
        outcome = ", and is locked out" if self._seconds_to_wait(limits) else ""
        self._refuse(known_as, place, f"gave a wrong password{outcome}")
        raise WrongPasswordError

    def confirm(self, identity: Identity) -> Identity | None:
        """As it stands now, or None if it has been withdrawn. Raises DirectoryError."""
        match identity.kind:
            case LoginKind.SHARED:
                return identity if self.takes_shared_password else None
            case LoginKind.LOCAL:
                account = self.accounts.named(identity.name)
                return replace(identity, role=account.role) if account and account.hash == identity.proof else None
            case LoginKind.DIRECTORY:
                user = self._directory and self._directory.find(identity.name)
                return replace(identity, role=user.role) if user and user.role and user.dn == identity.proof else None

    def change_password(self, identity: Identity, old: str, new: str, place: str) -> Identity:
        """Of a local account. Raises as `authenticate` does, or ConfigError for a password that is not usable."""
        self.authenticate(identity.name, old, place)
        hashed = self.accounts.new(identity.name, new, identity.role).hash
        with self._job_log.write() as session:  # `contournode accounts` changes the file under this lock too
            account = self.accounts.named(identity.name)
            if account is None or account.hash != identity.proof:
                raise WrongPasswordError
            self.accounts.save(account.model_copy(update={"hash": hashed}))
            session.add(audit.entry(audit.Who(identity.name, place), AuditKind.ACCOUNT, "changed their own password"))
        return replace(identity, proof=hashed)

    def _try(self, name: str, password: str, account: Account | None, place: str) -> tuple[str, Identity | None]:
        """The name for the audit trail and, if the password is right, who it is."""
        if account:
            identity = Identity(account.name, account.role, LoginKind.LOCAL, account.hash)
            return account.name, identity if self._matches(account.hash, password) else None
        if self._shared and self.takes_shared_password:
            is_right = hmac.compare_digest(self._digest(password), self._digest(self._shared))
            return SHARED, Identity(SHARED, Role.OPERATE, LoginKind.SHARED) if is_right else None
        if self._directory and ACCOUNT_NAME.fullmatch(name) and password.isprintable():
            return self._try_directory(self._directory, name, password, place)
        self._matches(self._decoy, password)  # so that the time taken does not say which names have accounts
        return UNKNOWN, None

    def _try_directory(
        self, directory: "Directory", name: str, password: str, place: str
    ) -> tuple[str, Identity | None]:
        user = None
        try:
            user = directory.find(name)
            is_right = user and directory.accepts(user, password)
        except DirectoryError as error:
            self._refuse(user.name if user else UNKNOWN, place, f"met a directory that cannot be used: {error.cause}")
            raise
        if not (user and is_right):
            self._matches(self._decoy, password)
            return user.name if user else UNKNOWN, None
        if user.role is None:
            self._refuse(user.name, place, "is in no group that has a role")
            raise NoRoleError
        return user.name, Identity(user.name, user.role, LoginKind.DIRECTORY, user.dn)

    def _matches(self, hashed: str, password: str) -> bool:
        """The hash is slow, and a script gives its password with every request."""
        digest = self._digest(password)
        if hmac.compare_digest(self._proven.get(hashed, b""), digest):
            return True
        with self._hashing:
            if is_right := check_password_hash(hashed, password):
                self._proven[hashed] = digest
        return is_right

    def _digest(self, password: str) -> bytes:
        return hmac.digest(self._key, password.encode(), "sha256")

    @cached_property
    def _decoy(self) -> str:
        return generate_password_hash(secrets.token_hex())

    def _seconds_to_wait(self, limits: dict[object, int]) -> float:
        """Wrong passwords are forgotten together, when the last of them is old enough."""
        oldest = self._clock() - 60 * self._settings.lockout_minutes
        with self._counting:
            self._wrong = {key: times for key, times in self._wrong.items() if times[-1] > oldest}
            full = [self._wrong[key] for key, limit in limits.items() if len(self._wrong.get(key, ())) >= limit]
            return max((times[-1] - oldest for times in full), default=0)

    def _refuse(self, name: str, place: str, action: str) -> None:
        audit.record_event(self._job_log, audit.Who(name, place), AuditKind.REFUSAL, action)
