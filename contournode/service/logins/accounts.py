"""The status page's local accounts, and the shared password that serves until there is one."""

import json
import re
import secrets
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError
from werkzeug.security import generate_password_hash

from contournode import durable
from contournode.config import Config
from contournode.errors import ConfigError
from contournode.service.logins.identity import Role
from contournode.storage.scores import reviewer_key
from contournode.text_files import brief, read_json, read_text

MIN_PASSWORD_LENGTH = 8
ACCOUNT_NAME = re.compile(r"\w([\w .@'-]{0,62}[\w.])?")


def password_file(config: Config) -> Path:
    """Of the shared password."""
    return (config.web and config.web.password_file) or config.data_dir / "web-password.txt"


def shared_password(config: Config) -> str:
    """Where the config names none, one is made and kept. Raises ConfigError."""
    path = password_file(config)
    if not (config.web and config.web.password_file) and not path.exists():
        durable.write(path, f"{secrets.token_urlsafe(15)}\n".encode())
    return read_password(path)


def read_password(path: Path, min_length: int = MIN_PASSWORD_LENGTH) -> str:
    """Raises ConfigError."""
    try:
        password = read_text(path).strip()
    except OSError as error:
        raise ConfigError(f"Cannot read the password in {path} ({error.strerror}); correct the path.") from None
    if len(password) < min_length or not password.isprintable():
        raise ConfigError(f"{path} holds no usable password; give it one line of {min_length}+ characters.")
    return password


class Account(BaseModel, frozen=True):
    name: str
    role: Role
    hash: str  # salted scrypt


# A mapping from names to hashes is how accounts were kept before they had roles.
_STORED: TypeAdapter[list[Account] | dict[str, str]] = TypeAdapter(list[Account] | dict[str, str])


class Accounts:
    """The file is read for each request, so a change needs no restart."""

    def __init__(self, config: Config) -> None:
        self._file = config.data_dir / "accounts.json"
        self._web = config.web

    def all(self) -> list[Account]:
        return self._read() or []

    def named(self, name: str) -> Account | None:
        return next((each for each in self.all() if reviewer_key(each.name) == reviewer_key(name)), None)

    @property
    def takes_shared_password(self) -> bool:
        """Removing the last account does not bring back a password that everyone once knew."""
        return not (self._web and self._web.ldap) and self._read() is None

    def new(self, name: str, password: str, role: Role) -> Account:
        """An account to `save`. Raises ConfigError."""
        if not ACCOUNT_NAME.fullmatch(name):
            raise ConfigError(f"{brief(name)} cannot name an account; use up to 64 letters, digits, spaces and .@'-_")
        min_length = self._web.min_password_length if self._web else MIN_PASSWORD_LENGTH
        if len(password) < min_length or not password.isprintable():
            raise ConfigError(f"That password is not usable; give one line of {min_length}+ characters.")
        return Account(name=name, role=role, hash=generate_password_hash(password))

    def save(self, account: Account) -> None:
        self._write([*self._others(account), account])

    def remove(self, account: Account) -> None:
        self._write(self._others(account))

    def _others(self, account: Account) -> list[Account]:
        return [each for each in self.all() if each.name != account.name]

    def _read(self) -> list[Account] | None:
        """None where there has never been one."""
        try:
            stored = _STORED.validate_python(read_json(self._file)) if self._file.exists() else {}
        except ValidationError:
            raise ConfigError(f"{self._file} is damaged; restore it, or delete it and add accounts anew.") from None
        if isinstance(stored, dict):
            return [Account(name=name, role=Role.OPERATE, hash=its) for name, its in stored.items()] or None
        return stored

    def _write(self, accounts: list[Account]) -> None:
        durable.make_folder(self._file.parent)
        durable.write(self._file, json.dumps([each.model_dump() for each in accounts], indent=2).encode())
