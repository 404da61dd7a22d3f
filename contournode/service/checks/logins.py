"""Whether anyone can sign in to the status page: its shared password, its accounts and the hospital's directory."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from contournode.config import Config, LdapConfig
from contournode.errors import ContournodeError
from contournode.service.checks.check import Check
from contournode.service.logins.accounts import Accounts, password_file, read_password


def check_logins(config: Config) -> Iterator[Check]:
    if config.web:
        try:
            yield _check_accounts(config)
        except ContournodeError as error:
            yield Check("failed", "accounts", str(error))
        except OSError as error:
            yield Check("failed", "accounts", f"They cannot be read ({error.strerror}); run this as the node's user.")
        if ldap := config.web.ldap:
            yield from (_check_directory(ldap.model_copy(update={"url": (url,)})) for url in ldap.url)


def _check_accounts(config: Config) -> Check:
    assert config.web
    accounts, file = Accounts(config), password_file(config)
    if accounts.takes_shared_password:
        where = f"The first start makes the shared password in {file}"
        if config.web.password_file or os.path.lexists(file):
            read_password(file)
            where = f"The shared password is in {file}"
        verdict: Literal["ok", "warning"] = "ok" if config.web.is_loopback else "warning"
        return Check(verdict, "accounts", f"{where}; `contournode accounts add` replaces it with named accounts.")
    if roles := Counter(account.role for account in accounts.all()):
        return Check("ok", "accounts", f"By role: {', '.join(f'{role} {n}' for role, n in roles.items())}.")
    if config.web.ldap:
        return Check("ok", "accounts", "There are no local accounts, so signing in always needs the directory.")
    return Check("warning", "accounts", "There are none, so nobody can sign in; run `contournode accounts add NAME`.")


def _check_directory(settings: LdapConfig) -> Check:
    try:
        from contournode.service.logins.directory import Directory

        missing = Directory(settings).missing()
    except ContournodeError as error:
        return Check("failed", "directory", str(error))
    if missing:
        cause = f"{settings.url[0]} shows the node no {' and no '.join(missing)}"
        return Check("failed", "directory", f"{cause}; check [web.ldap], and what bind_dn may read.")
    return Check("ok", "directory", f"{settings.url[0]} answers over TLS, and has its people and every group.")
