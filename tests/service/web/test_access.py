"""Logins, TLS and the audit trail."""

import logging
import socket
import ssl
from http.client import HTTPSConnection

import pytest

from contournode.errors import ConfigError
from contournode.service.logins.accounts import read_password
from contournode.service.logins.authenticator import SHARED
from contournode.storage import audit
from tests.service.web.scene import scene_images
from tests.service.web.served import PASSWORD, Served, ask, basic
from tests.service.web.site import Site, add_account


def get(secure, path, form=None, **headers):
    context = ssl.create_default_context(cafile=secure.config.web.certificate)
    return ask(HTTPSConnection("127.0.0.1", secure.port, timeout=10, context=context), path, form, **headers)


@pytest.mark.parametrize("path", ["/", "/trend", "/audit", "/jobs/1", "/jobs/1/layout", "/jobs/1/rtstruct.dcm"])
def test_with_no_password_set_the_page_needs_the_one_that_the_node_made(served, path):
    file = served.data.root / "web-password.txt"
    answer = served.get(path, Authorization=None)
    assert answer.status == 401 and answer.headers["WWW-Authenticate"].startswith("Basic")
    assert str(file) in answer.text and file.stat().st_mode & 0o777 == 0o600
    assert served.get(path, Authorization=basic(file.read_text().strip())).status in (200, 404, 409)


@pytest.mark.slow
def test_the_password_is_the_nodes_own_outlasts_a_restart_and_is_never_logged(served, tmp_path, caplog):
    with caplog.at_level(logging.INFO), Served(tmp_path) as node:
        first = node.password
    assert "web-password.txt" in caplog.text and first not in caplog.text
    assert first != served.password and len(first) >= 20
    with node:
        assert node.get("/", Authorization=basic(first)).status == 200


@pytest.mark.slow
def test_monitors_need_no_password_on_loopback_and_elsewhere_only_for_the_metrics(served, secure, tmp_path):
    assert [served.get(path, Authorization=None).status for path in ("/healthz", "/metrics")] == [200, 200]
    client = Site(tmp_path, f'host = "0.0.0.0"\ncertificate = "{secure.config.web.certificate}"').app.test_client()
    assert [client.get(path).status_code for path in ("/healthz", "/metrics")] == [200, 401]
    assert str(tmp_path) not in client.get("/metrics").text


def test_over_tls_the_cookie_is_for_tls_alone(secure):
    answer = get(secure, "/sign-in", {"password": PASSWORD}, Origin=f"https://127.0.0.1:{secure.port}")
    cookie, *attributes = answer.headers["Set-Cookie"].split("; ")
    assert cookie.startswith(f"__Host-contournode-{secure.port}=") and "Strict-Transport-Security" in answer.headers
    assert set(attributes) == {"Secure", "HttpOnly", "Path=/", "SameSite=Lax"}
    assert get(secure, "/", Cookie=cookie).status == 200


def test_a_password_of_the_configs_works_over_tls(secure):
    assert [get(secure, "/", Authorization=each).status for each in (None, basic(PASSWORD))] == [401, 200]
    assert not (secure.data.root / "web-password.txt").exists()


@pytest.mark.slow
def test_scores_and_actions_carry_the_account(tmp_path, caplog):
    images, ann = scene_images(PatientID="SECRET"), basic("her password", "dr. ann")
    with Served(tmp_path) as served, caplog.at_level(logging.INFO):
        job = served.submit(images)
        assert served.press(job, "resend").status == 303
        add_account(served.config, "Dr Ann", "her password")
        served.login = ann
        assert served.press(job, "score", reviewer="Someone else", **{"score:Heart": 4}).status == 303
        assert served.get(f"/jobs/{job['id']}/rtstruct.dcm").status == 200
        assert "downloaded as RTSTRUCT" in served.get(f"/audit?job={job['id']}").text
        with served.node.job_log.read() as session:
            trail = audit.list_entries(session, audit.AuditFilter(job["id"]), limit=None)
    [score] = served.job(images)["scores"]
    assert (score["reviewer"], score["account"], score["score"]) == ("Dr Ann", "Dr Ann", 4)
    assert [(each["who"], each["action"]) for each in trail] == [
        (SHARED, "opened"),
        (SHARED, "resent"),
        ("Dr Ann", "opened"),
        ("Dr Ann", "scored"),
        ("Dr Ann", "downloaded as RTSTRUCT"),
    ]
    assert f"Job {job['id']} was resent by {SHARED} (127.0.0.1)." in caplog.text and "SECRET" not in caplog.text


@pytest.mark.parametrize("offer", [basic(PASSWORD[:-1]), basic(""), "Basic \xe9", "Basic /w==", "Bearer x"])
def test_a_wrong_or_garbled_password_is_refused(secure, offer):
    assert get(secure, "/", Authorization=offer).status == 401


def test_an_action_needs_both_the_password_and_the_origin(secure):
    origin, password = {"Origin": f"https://127.0.0.1:{secure.port}"}, {"Authorization": basic(PASSWORD)}
    statuses = [get(secure, "/jobs/999/retry", {}, **each).status for each in (origin, password, origin | password)]
    assert statuses == [401, 403, 404]


@pytest.mark.parametrize(
    ("host", "status"),
    [("node.test:8042", 200), ("a.rt.test", 200), ("192.0.2.1", 200), ("other.test", 403), ("a.b.rt.test", 403)],
)
def test_the_node_goes_by_addresses_and_by_the_names_in_its_certificate(secure, host, status):
    assert get(secure, "/healthz", Host=host).status == status


def test_a_stalled_handshake_blocks_no_one_and_plain_http_gets_nothing(secure):
    with socket.create_connection(("127.0.0.1", secure.port)) as stalled:
        stalled.sendall(b"\x16\x03\x01")
        with pytest.raises(ConnectionError):
            secure.get("/healthz")
        assert get(secure, "/healthz").status == 200


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_password_file_works_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "password").write_bytes(f"{PASSWORD}\r\n".encode(encoding))
    assert read_password(tmp_path / "password") == PASSWORD


@pytest.mark.parametrize("content", [None, b"", b"short\n", b"one line\nand another", PASSWORD.encode("cp1252")])
def test_a_useless_password_file_stops_the_start(tmp_path, content):
    if content is not None:
        (tmp_path / "password").write_bytes(content)
    with pytest.raises(ConfigError, match="password"), Served(tmp_path, 'password_file = "password"'):
        pass
