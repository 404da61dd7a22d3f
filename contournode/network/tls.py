"""TLS for DICOM, the page and the webhook: version 1.2 or later, with certificates checked."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from contournode.config import DestinationTls, ListenerTls
from contournode.errors import ConfigError


def server_context(settings: ListenerTls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _set_rules(context)
    context.num_tickets = 0  # a ticket looks like the start of a PDU to a peer that polls its socket
    _load_identity(context, settings.certificate, settings.private_key)
    if settings.client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
        with _loading(f"the authority {settings.client_ca}"):
            context.load_verify_locations(settings.client_ca)
    return context


def client_context(settings: DestinationTls) -> ssl.SSLContext:
    with _loading(f"the authority {settings.ca}"):
        context = ssl.create_default_context(cafile=settings.ca)
    _set_rules(context)
    if settings.certificate:
        _load_identity(context, settings.certificate, settings.private_key)
    return context


def _set_rules(context: ssl.SSLContext) -> None:
    """The same on every Python: whatever authority is named is trusted, be it an intermediate or a home-made one."""
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN


def _load_identity(context: ssl.SSLContext, certificate: Path, private_key: Path | None) -> None:
    with _loading(f"the certificate {certificate} with the key in {private_key or 'the same file'}"):
        # With no password at all, OpenSSL would wait for one at the terminal.
        context.load_cert_chain(certificate, private_key, password="")


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "not PEM, encrypted or mismatched" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(f"Cannot load {what} ({cause}); give readable PEM files with no password.") from None


def describe_failure(error: OSError) -> str:
    """A connection's failure, in a few words."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {(error.reason or 'closed').lower().replace('_', ' ')}"
    return "timed out" if isinstance(error, TimeoutError) else (error.strerror or "connection failed").lower()
