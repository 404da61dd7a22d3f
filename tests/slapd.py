"""Debian's OpenLDAP server on loopback, with a few people and groups."""

import socket
import subprocess
from contextlib import suppress

from tests.certificates import write_certificate
from tests.needs import debian_tool
from tests.service.peers import free_port, wait_for

BASE = "dc=example,dc=org"
NODE_DN, NODE_PASSWORD = f"cn=node,{BASE}", "the node's own"
PEOPLE = {"ann": "Physicist^(Ann)", "bo": "Bo", "Zoë": "Zoë", "visitor": "Visitor"}  # by their uid, their cn


def password_of(name):
    return f"größer als {name.lower()}"


def _dn(name):
    return f"cn={PEOPLE[name]},{BASE}"


def _person(cn, uid):
    return f"dn: cn={cn},{BASE}\nobjectClass: inetOrgPerson\nsn: x\nuid: {uid}\nuserPassword: {password_of(uid)}"


_ENTRIES = [
    f"dn: {BASE}\nobjectClass: dcObject\nobjectClass: organization\no: example",
    f"dn: {NODE_DN}\nobjectClass: person\nsn: x\nuserPassword: {NODE_PASSWORD}",
    *(_person(cn, uid) for uid, cn in PEOPLE.items()),
    *(_person(cn, "twin") for cn in ("One", "Other")),
    f"dn: cn=physics,{BASE}\nobjectClass: groupOfNames\nmember: {_dn('ann')}\nmember: cn=One,{BASE}",
    f"dn: cn=doctors,{BASE}\nobjectClass: groupOfUniqueNames\nuniqueMember: {_dn('ann')}\nuniqueMember: {_dn('Zoë')}",
    f"dn: cn=students,{BASE}\nobjectClass: posixGroup\ngidNumber: 1\nmemberUid: bo",
]


class Slapd:
    def __init__(self, folder, *, tls=True, address="127.0.0.1", settings=""):
        self.port, self.plain_port = free_port(), free_port()
        self.url, self.plain_url = f"ldaps://127.0.0.1:{self.port}", f"ldap://127.0.0.1:{self.plain_port}"
        self._program, self._settings = debian_tool("/usr/sbin/slapd"), folder / "slapd.conf"
        self._urls = f"{self.url} {self.plain_url}" if tls else self.plain_url
        self.certificate = write_certificate(folder / "directory.pem", address=address)
        self.password_file = folder / "ldap-password.txt"
        self.password_file.write_text(NODE_PASSWORD)
        (folder / "entries").mkdir()
        lines = [
            *(f"include /etc/ldap/schema/{name}.schema" for name in ("core", "cosine", "inetorgperson", "nis")),
            *(f"TLSCertificate{what} {self.certificate}" for what in ("File", "KeyFile") if tls),
            settings,
            "allow bind_anon_dn",  # as Active Directory does, it takes an empty password for anyone
            "database ldif",
            f'suffix "{BASE}"',
            f"directory {folder / 'entries'}",
            f'rootdn "{NODE_DN}"',
            "access to * by anonymous auth",
        ]
        self._settings.write_text("\n".join(lines))
        entries = "\n\n".join(_ENTRIES).encode()
        subprocess.run([self._program, "-T", "add", "-f", self._settings], input=entries, check=True)

    def __enter__(self):
        self.process = subprocess.Popen([self._program, "-d", "0", "-f", self._settings, "-h", self._urls])
        wait_for(lambda: self.process.poll() is not None or self._answers())
        assert self.process.poll() is None
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.plain_port)):
            return True

    def toml(self, **changes):
        keys = {
            "url": self.url,
            "ca": str(self.certificate),
            "bind_dn": NODE_DN,
            "bind_password_file": str(self.password_file),
            "base_dn": BASE,
            "user_attribute": "uid",
            "operate_groups": f"cn=physics,{BASE}",
            "review_groups": [f"CN=Doctors, {BASE}"],
            "view_groups": [f"cn=students,{BASE}"],
            **changes,
        }
        return "[web.ldap]\n" + "".join(f"{key} = {value!r}\n" for key, value in keys.items() if value is not None)
