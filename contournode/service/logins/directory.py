"""The hospital's directory, by LDAP over TLS. A person's entry is found, and their password is tried by a bind."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from contournode.config import DestinationTls, LdapConfig
from contournode.errors import needing_extra
from contournode.network import tls
from contournode.service.logins.accounts import read_password
from contournode.service.logins.errors import DirectoryError
from contournode.service.logins.identity import Role

with needing_extra("ldap", "[web.ldap]"):
    import ldap
    from ldap.filter import filter_format

# The last term is Active Directory's rule for groups within groups. To other servers it matches nothing.
_HAS_MEMBER = "(|(member=%s)(uniqueMember=%s)(memberUid=%s)(member:1.2.840.113556.1.4.1941:=%s))"
_DISABLED = 0x2  # in Active Directory's userAccountControl
_ANYTHING = "(objectClass=*)"
_NO_ATTRIBUTES = ["1.1"]
# Debian's and Ubuntu's builds ignore the option for the least version, and take it in this form.
_IS_GNUTLS = ldap.get_option(ldap.OPT_X_TLS_PACKAGE) == "GnuTLS"
_GNUTLS_VERSIONS = [(ldap.OPT_X_TLS_CIPHER_SUITE, "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1")] * _IS_GNUTLS


@dataclass(frozen=True)
class DirectoryUser:
    name: str  # as the directory spells it
    dn: str
    role: Role | None


class Directory:
    """Each call opens a connection of its own, and raises DirectoryError."""

    def __init__(self, settings: LdapConfig) -> None:
        self._settings = settings
        self._tls = tls.client_context(DestinationTls(ca=settings.ca))
        self._password = read_password(settings.bind_password_file, 1) if settings.bind_password_file else ""
        self.groups = {
            Role.OPERATE: settings.operate_groups,
            Role.REVIEW: settings.review_groups,
            Role.VIEW: settings.view_groups,
        }

    def find(self, name: str) -> DirectoryUser | None:
        attribute = self._settings.user_attribute
        with self._as_the_node() as connection:
            wanted = filter_format(f"({attribute}=%s)", [name])
            found = connection.search_s(
                self._settings.base_dn, ldap.SCOPE_SUBTREE, wanted, [attribute, "userAccountControl"]
            )
            entries = [(dn, ldap.cidict.cidict(values)) for dn, values in found if dn]  # a referral has no DN
            if len(entries) > 1:
                raise DirectoryError("several people in it have that name", "narrow base_dn under [web.ldap]")
            if not entries and not _matches(connection, self._settings.base_dn, _ANYTHING):
                raise ldap.NO_SUCH_OBJECT  # some servers answer a search that they do not allow with an empty list
            if not entries or int(entries[0][1].get("userAccountControl", [0])[0]) & _DISABLED:
                return None
            [(dn, values)] = entries
            name = min(values[attribute]).decode() if attribute in values else name
            is_member = filter_format(_HAS_MEMBER, [dn, dn, name, dn])
            roles = (role for role, its in self.groups.items() for each in its if _matches(connection, each, is_member))
            return DirectoryUser(name, dn, next(roles, None))

    def accepts(self, user: DirectoryUser, password: str) -> bool:
        if not password:  # that is an anonymous bind, which many servers accept
            return False
        with self._connection() as connection, suppress(ldap.INVALID_CREDENTIALS):
            connection.simple_bind_s(user.dn, password)
            return True
        return False

    def missing(self) -> list[str]:
        """What the settings name and the node cannot see, so that people would be refused with no word of why."""
        settings = self._settings
        with self._as_the_node() as connection:
            groups = [each for its in self.groups.values() for each in its]
            missing = [f"group {each}" for each in groups if not _matches(connection, each, _ANYTHING)]
            anyone = f"({settings.user_attribute}=*)"
            with suppress(ldap.SIZELIMIT_EXCEEDED):
                found = connection.search_ext_s(
                    settings.base_dn,
                    ldap.SCOPE_SUBTREE,
                    anyone,
                    _NO_ATTRIBUTES,
                    timeout=connection.timeout,
                    sizelimit=1,
                )
                if not any(dn for dn, _ in found):
                    missing.append(f"person with the user_attribute {settings.user_attribute}")
        return missing

    @contextmanager
    def _as_the_node(self) -> Iterator[Any]:
        with self._connection() as connection:
            try:
                connection.simple_bind_s(self._settings.bind_dn or "", self._password)
                yield connection
            except (ldap.INVALID_CREDENTIALS, ldap.INAPPROPRIATE_AUTH, ldap.INSUFFICIENT_ACCESS):
                cause = "it refuses the node's own account"
                raise DirectoryError(cause, "correct bind_dn or bind_password_file under [web.ldap]") from None
            except ldap.NO_SUCH_OBJECT:
                cause = "the node's own account finds nothing at base_dn"
                raise DirectoryError(cause, "correct base_dn or bind_dn under [web.ldap]") from None

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        """To the first server that answers over TLS."""
        causes = []
        for url in self._settings.url:
            try:
                connection = self._connect(url)
                break
            except ldap.LDAPError as error:
                causes.append(f"{url}: {self._why_unreachable(url, error)}")
        else:
            raise DirectoryError("; ".join(causes), "ask IT to check the server, and url and ca under [web.ldap]")
        try:
            yield connection
        except ldap.LDAPError as error:
            raise DirectoryError(f"{url}: {_described(error)}", "ask IT to read that server's log") from None
        finally:
            with suppress(ldap.LDAPError):
                connection.unbind_s()

    def _connect(self, url: str) -> Any:
        settings, connection = self._settings, ldap.initialize(url)
        connection.timeout = settings.timeout_seconds
        for option, value in (
            (ldap.OPT_REFERRALS, 0),  # following one would take a password to another server
            (ldap.OPT_CONNECT_ASYNC, 1),  # or the next would not apply to the TLS handshake
            (ldap.OPT_NETWORK_TIMEOUT, settings.timeout_seconds),
            (ldap.OPT_TIMEOUT, settings.timeout_seconds),
            (ldap.OPT_X_TLS_REQUIRE_CERT, ldap.OPT_X_TLS_DEMAND),
            (ldap.OPT_X_TLS_PROTOCOL_MIN, ldap.OPT_X_TLS_PROTOCOL_TLS1_2),
            *_GNUTLS_VERSIONS,
            _authorities(settings.ca),
            (ldap.OPT_X_TLS_NEWCTX, 0),  # last, since it applies those before it
        ):
            connection.set_option(option, value)
        if urlsplit(url).scheme == "ldap":
            connection.start_tls_s()
        else:
            with suppress(ldap.INAPPROPRIATE_AUTH, ldap.UNWILLING_TO_PERFORM):
                connection.simple_bind_s()  # only the first request connects, and this one holds no secret
        return connection

    def _why_unreachable(self, url: str, error: Exception) -> str:
        """The library says "can't contact" for every cause, so the connection is tried again to learn which it is."""
        address = urlsplit(url)
        port = address.port or (389 if address.scheme == "ldap" else 636)
        if isinstance(error, ldap.TIMEOUT):
            return _described(error)
        try:
            with socket.create_connection((address.hostname, port), self._settings.timeout_seconds) as plain:
                if address.scheme == "ldap":
                    return "StartTLS failed, so it has none or its certificate is not trusted"
                self._tls.wrap_socket(plain, server_hostname=address.hostname).close()
        except OSError as cause:
            return tls.describe_failure(cause)
        return _described(error)


def _authorities(ca: Path | None) -> tuple[int, str]:
    system = ssl.get_default_verify_paths()
    if file := ca or system.cafile:
        return ldap.OPT_X_TLS_CACERTFILE, str(file)
    return ldap.OPT_X_TLS_CACERTDIR, system.capath or system.openssl_capath


def _matches(connection: Any, dn: str, condition: str) -> bool:
    try:
        return bool(connection.search_s(dn, ldap.SCOPE_BASE, condition, _NO_ATTRIBUTES))
    except (ldap.NO_SUCH_OBJECT, ldap.INVALID_DN_SYNTAX, ldap.REFERRAL):
        return False


def _described(error: Exception) -> str:
    details = error.args[0] if error.args else None
    return str(details["desc"]).lower() if isinstance(details, dict) else "timed out"
