"""A DICOMweb client with the config's credentials and TLS rules, and its failures in words that name no patient."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import requests
from dicomweb_client import DICOMwebClient
from requests.adapters import HTTPAdapter
from requests.auth import HTTPBasicAuth

from contournode.config import DestinationTls, DicomWebKeys
from contournode.errors import ConfigError
from contournode.network import tls
from contournode.text_files import read_text

logging.getLogger("dicomweb_client").addHandler(logging.NullHandler())  # or it prints what servers say of patients


class DicomWebError(Exception):
    """The message is the cause in a few words. `response` is None if the server gave no answer."""

    def __init__(self, cause: str, remedy: str, response: requests.Response | None = None) -> None:
        super().__init__(cause)
        self.remedy = remedy
        self.response = response
        self.status = None if response is None else response.status_code


@contextmanager
def connect(settings: DicomWebKeys, timeout_seconds: float) -> Iterator[DICOMwebClient]:
    """A client that tries each request once, and follows no redirect and no proxy.

    Raises ConfigError for a file that cannot be used, and DicomWebError for a request in the block that fails.
    """
    assert settings.url
    with _UnchunkedSession() as session:
        session.trust_env, session.max_redirects = False, 0
        session.headers["Accept"] = "application/dicom+json"
        session.auth = partial(_authorise, settings)
        session.mount("https://", _TlsAdapter(settings.tls or DestinationTls()))
        client = DICOMwebClient(
            settings.url,
            session,
            callback=_drop_charset,
            permissive_uid=True,
            timeout=timeout_seconds,
        )
        client.set_http_retry_params(retry=False)
        try:
            yield client
        except requests.RequestException as error:  # its own message quotes the URL, and so the Patient ID
            raise _explained(error) from None


class _UnchunkedSession(requests.Session):
    """dicomweb-client sends a request of over 1 MB in chunks, which not every server takes."""

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        if request.headers.pop("Transfer-Encoding", None):
            request.data = b"".join(request.data)
        return super().prepare_request(request)


class _TlsAdapter(HTTPAdapter):
    def __init__(self, settings: DestinationTls) -> None:
        context = tls.client_context(settings)
        self._options: dict[str, Any] = {"ssl_context": context, "server_hostname": settings.server_name}
        super().__init__()

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        options.update(self._options)
        super().init_poolmanager(*arguments, **options)

    def cert_verify(self, *_: Any, **__: Any) -> None:
        """The context checks the certificate. requests would add its own public authorities to it."""


def _authorise(settings: DicomWebKeys, request: requests.PreparedRequest) -> requests.PreparedRequest:
    """The files are read for each request, so that a token can be renewed while a node or a cohort runs."""
    request.headers.pop("Host", None)  # dicomweb-client sets it without the port
    request.url = request.url and request.url.replace("%2A", "*")  # Orthanc 1.10 decodes nothing in a query
    if settings.token_file:
        request.headers["Authorization"] = f"Bearer {_secret(settings.token_file)}".encode()  # type: ignore[assignment]
    elif settings.username and settings.password_file:
        HTTPBasicAuth(settings.username.encode(), _secret(settings.password_file).encode())(request)
    return request


def _secret(file: Path) -> str:
    try:
        secret = read_text(file, max_bytes=65536).strip()
    except OSError as error:
        raise ConfigError(f"Cannot read {file} ({error.strerror}); correct the path or its permissions.") from None
    if not secret or not secret.isprintable():
        raise ConfigError(f"{file} must hold the token or password alone, on one line; correct it.")
    return secret


def _drop_charset(response: requests.Response, **_: Any) -> None:
    """dicomweb-client reads a STOW-RS answer only if its media type has no parameter."""
    media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if not media_type.startswith("multipart/"):
        response.headers["Content-Type"] = media_type


def _explained(error: requests.RequestException) -> DicomWebError:
    wrong_url = "check that url is the DICOMweb root, such as https://pacs/dicom-web"
    if isinstance(error, requests.JSONDecodeError):
        return DicomWebError("its answer is not DICOM JSON", wrong_url)
    if (response := error.response) is not None:
        status = response.status_code
        cause = f"HTTP {status} {next((each.phrase for each in HTTPStatus if each == status), '')}".strip()
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return DicomWebError(cause, "check token_file, or username and password_file, and their rights", response)
        is_misdirected = response.is_redirect or status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED)
        return DicomWebError(cause, wrong_url if is_misdirected else "read that system's log", response)
    first: BaseException = error
    while earlier := first.__cause__ or first.__context__:
        first = earlier
    cause = tls.describe_failure(first) if isinstance(first, OSError) else "the connection broke off"
    if isinstance(error, requests.exceptions.SSLError):
        return DicomWebError(cause, "check that the port takes TLS, and check ca and server_name under its tls section")
    return DicomWebError(cause, "check the host and port in url, and that the service is running")
