"""Keeps other sites from reading the page or acting on it through a browser that is signed in."""

import ipaddress
import re
from pathlib import Path

from cryptography import x509
from flask import Response, request
from werkzeug.exceptions import Forbidden

from contournode.config import WebConfig
from contournode.errors import ConfigError

_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d{1,5})?", re.ASCII)
_ON_EVERY_RESPONSE = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # under no-referrer, browsers would send a form's Origin as "null"
    "Server": "contournode",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class SiteGuard:
    def __init__(self, settings: WebConfig) -> None:
        self._scheme = "https" if settings.certificate else "http"
        self._names = {"localhost", settings.host.lower()}
        if settings.certificate:
            self._names |= _names_in(settings.certificate)

    def check(self) -> None:
        self._check_host()
        self._check_origin()

    def add_headers(self, response: Response) -> Response:
        response.headers.update(_ON_EVERY_RESPONSE)
        # A browser applies this to every port of the name, which through a tunnel would be the user's own machine.
        if self._scheme == "https" and not request.headers.get("Host", "").lower().startswith("localhost"):
            response.headers["Strict-Transport-Security"] = "max-age=31536000"
        return response

    def _check_host(self) -> None:
        """Another site can point its own name at this address, and would then be allowed to read the page."""
        parts = _HOST_HEADER.fullmatch(request.headers.get("Host", "").lower())
        if not parts or not self._is_ours(parts["ipv6"] or parts["name"]):
            raise Forbidden("The node does not go by that name; use its address, or a name in its certificate.")

    def _check_origin(self) -> None:
        """Another site may link to the page, but neither load parts of it nor act on it."""
        headers = request.headers
        if request.method == "POST":
            is_allowed = headers.get("Origin", "").lower() == f"{self._scheme}://{headers['Host'].lower()}"
        else:
            is_own = headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
            is_allowed = is_own or headers.get("Sec-Fetch-Dest") == "document"
        if not is_allowed:
            raise Forbidden("The request came from another site; use the node's own page.")

    def _is_ours(self, host: str) -> bool:
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host in self._names or f"*.{host.partition('.')[2]}" in self._names
        # Behind a forwarded port the node cannot know its own address, and no other site can take an address over.
        return address.is_loopback or self._scheme == "https"


def _names_in(certificate: Path) -> set[str]:
    try:
        extensions = x509.load_pem_x509_certificate(certificate.read_bytes()).extensions
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return set()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "not PEM"
        raise ConfigError(f"Cannot load the certificate {certificate} ({cause}); give a readable PEM file.") from None
    return {name.lower() for name in names.get_values_for_type(x509.DNSName)}
