"""The status page's section of the config file, with the hospital's directory."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from contournode.config.values import Count, Host, LocalPath, OneOrMore, Port, Section, Timeout, is_loopback


def _ldap_url(url: str) -> str:
    parts = re.fullmatch(r"(ldaps?://(?:[a-z0-9][a-z0-9.-]*|\[[0-9a-f:]+\])(?::(\d{1,5}))?)/?", url.strip().lower())
    if not parts or not 0 < int(parts[2] or 1) < 2**16:
        raise ValueError("give an address such as ldaps://directory.example.org, with nothing after its port")
    return parts[1]


def _dn(name: str) -> str:
    if "=" not in name or not name.isprintable():
        raise ValueError("give a whole distinguished name, such as CN=Physics,OU=Groups,DC=example,DC=org")
    return name.strip()


_Dn = Annotated[str, AfterValidator(_dn)]
_Groups = Annotated[tuple[_Dn, ...], OneOrMore]


class LdapConfig(Section):
    """With this section people sign in with their accounts in the hospital's directory, and the shared password no
    longer works. It needs the extra `ldap`."""

    url: Annotated[tuple[Annotated[str, AfterValidator(_ldap_url)], ...], OneOrMore, Field(min_length=1)]
    """An `ldaps://` address, or an `ldap://` one, which must then take StartTLS. Of several, the first that answers
    is used."""
    ca: LocalPath | None = None
    """The authority above the server's certificate, as PEM. Without it, the system's authorities."""
    bind_dn: Annotated[str, Field(min_length=1)] | None = None
    """The node's own account, which needs only to read people and groups. Without it, the node reads anonymously."""
    bind_password_file: LocalPath | None = None
    """Holds that account's password."""
    base_dn: _Dn
    """Where people are looked for, at any depth."""
    user_attribute: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9-]*$")] = "sAMAccountName"
    """The attribute that holds the name that people type. OpenLDAP usually has it in `uid`."""
    view_groups: _Groups = ()
    """The distinguished names of the groups whose members have the role `view`."""
    review_groups: _Groups = ()
    """The same for `review`."""
    operate_groups: _Groups = ()
    """The same for `operate`. A person has the highest role of their groups, and with none is not let in."""
    timeout_seconds: Timeout = 5
    """For connecting, and for each answer."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if bool(self.bind_dn) != bool(self.bind_password_file):
            raise ValueError("bind_dn and bind_password_file go together, so give both")
        if not (self.view_groups or self.review_groups or self.operate_groups):
            raise ValueError("nobody would have a role, so add view_groups, review_groups or operate_groups")
        return self


class WebConfig(Section):
    """With this section the node serves the status page, `/healthz` and `/metrics`."""

    host: Host = "127.0.0.1"
    """Any address but loopback needs `certificate`."""
    port: Port = 8042
    """Orthanc uses 8042 too, so change it if that runs on the same machine."""
    password_file: LocalPath | None = None
    """The shared password, which works until an account or a directory is added: one line of 8 or more characters.
    Without it the node makes `web-password.txt` in the data folder; for a new one, delete that and restart."""
    certificate: LocalPath | None = None
    """With it the page is served over TLS only. PEM, followed by its chain."""
    private_key: LocalPath | None = None
    """Its key, with no password. Without it, the key is in the certificate's file."""
    idle_minutes: Timeout = 15
    """A person who does not move or type in any tab for this long is signed out."""
    session_hours: Timeout = 12
    """A session ends after this long, however busy it is."""
    lockout_attempts: Annotated[Count, Field(ge=1)] = 10
    """After this many wrong passwords, that account alone must wait."""
    lockout_minutes: Timeout = 5
    """How long it waits. Wrong passwords are forgotten this long after the last of them."""
    min_password_length: Annotated[Count, Field(ge=8, le=128)] = 8
    """For a local account's new password; at least 8."""
    notice: str = ""
    """Text for the sign-in page, such as the hospital's terms of use or whom to call."""
    ldap: LdapConfig | None = None

    @model_validator(mode="after")
    def _patients_stay_private(self) -> Self:
        if self.private_key and not self.certificate:
            raise ValueError("private_key needs its certificate")
        if not self.certificate and not self.is_loopback:
            raise ValueError(f"serving on {self.host} needs TLS, so add certificate")
        return self

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)
