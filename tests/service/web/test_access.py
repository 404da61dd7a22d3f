"""Logins, TLS and the audit trail."""

import logging
import socket
import ssl
from http.client import HTTPSConnection

import pytest
from flask import Flask

from contournode.errors import ConfigError
from contournode.service.logins import SHARED, Accounts, read_password
from contournode.service.web.access import LOCKOUT_SECONDS, MAX_WRONG_PASSWORDS, Access
from contournode.storage import audit
from tests.service.web.scene import scene_images
from tests.service.web.served import PASSWORD, Served, ask, basic


def get(secure, path, form=None, **headers):
    context = ssl.create_default_context(cafile=secure.config.web.certificate)
    return ask(HTTPSConnection("127.0.0.1", secure.port, timeout=10, context=context), path, form, **headers)


def guarded(config, **options):
    """The guards alone, for addresses that a test cannot have."""
    app = Flask(__name__)
    app.before_request(Access(config, **options).admit)
    app.add_url_rule("/<path>", view_func=lambda path: path)
    return app.test_client()


@pytest.mark.parametrize("path", ["/", "/trend", "/audit", "/jobs/1", "/jobs/1/layout", "/jobs/1/rtstruct.dcm"])
def test_with_no_password_set_the_page_needs_the_one_that_the_node_made(served, path):
    file = served.data.root / "web-password.txt"
    answer = served.get(path, Authorization=None, Accept="text/html")
    assert answer.status == 401 and answer.headers["WWW-Authenticate"].startswith("Basic")
    assert str(file) in answer.text and file.stat().st_mode & 0o777 == 0o600
    assert served.get(path, Authorization=basic(file.read_text().strip())).status in (200, 404, 409)


def test_the_password_is_the_nodes_own_outlasts_a_restart_and_is_never_logged(served, tmp_path, caplog):
    with caplog.at_level(logging.INFO), Served(tmp_path) as node:
        first = node.password
    assert "web-password.txt" in caplog.text and first not in caplog.text
    assert first != served.password and len(first) >= 20
    with node:
        assert node.get("/", Authorization=basic(first)).status == 200


def test_monitors_need_no_password_on_loopback_and_elsewhere_only_for_the_metrics(served, secure):
    assert [served.get(path, Authorization=None).status for path in ("/healthz", "/metrics")] == [200, 200]
    everywhere = secure.config.web.model_copy(update={"host": "0.0.0.0"})
    client = guarded(secure.config.model_copy(update={"web": everywhere}))
    assert [client.get(path).status_code for path in ("/healthz", "/metrics")] == [200, 401]
    assert str(secure.folder) not in client.get("/metrics").text


def test_a_password_of_the_configs_works_over_tls(secure):
    assert [get(secure, "/", Authorization=each).status for each in (None, basic(PASSWORD))] == [401, 200]
    assert not (secure.data.root / "web-password.txt").exists()


def test_scores_and_actions_carry_the_account_and_nobody_else_can_use_its_name(served, caplog):
    accounts, images, ann = Accounts(served.config), scene_images(PatientID="SECRET"), basic("her password", "dr. ann")
    job = served.submit(images)
    accounts.set_password("Dr Ann", "her password")
    assert served.get("/", Authorization=basic(served.password, "Dr Ann")).status == 401
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            assert served.get(f"/jobs/{job['id']}", Authorization=ann).status == 200
        assert served.press(job, "score", ann, reviewer="Someone else", **{"score:Heart": 4}).status == 303
        assert "has an account" in served.press(job, "score", reviewer="DR ANN", **{"score:Heart": 1}).text
        assert served.get(f"/jobs/{job['id']}/rtstruct.dcm", Authorization=ann).status == 200
        assert served.press(job, "cancel", ann).status == 409
        assert served.press(job, "resend").status == 303
    assert [(each["reviewer"], each["account"], each["score"]) for each in served.job(images)["scores"]] == [
        ("Dr Ann", "Dr Ann", 4)
    ]
    with served.node.job_log.read() as session:
        trail = audit.list_entries(session, audit.AuditFilter(job["id"]), limit=None)
    assert [(each["who"], each["action"]) for each in trail] == [
        ("Dr Ann", "opened"),
        (SHARED, "opened"),
        ("Dr Ann", "scored"),
        ("Dr Ann", "downloaded as RTSTRUCT"),
        (SHARED, "resent"),
    ]
    assert f"Job {job['id']} was resent by {SHARED} (127.0.0.1)." in caplog.text and "SECRET" not in caplog.text
    assert "downloaded as RTSTRUCT" in served.get(f"/audit?job={job['id']}").text
    accounts.set_password("Dr Ann", "a new password")
    assert served.get("/", Authorization=ann).status == 401
    accounts.remove("Dr Ann")
    assert served.get("/", Authorization=basic("a new password", "Dr Ann")).status == 401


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


def test_guessing_locks_out_that_address_alone_and_for_a_minute(secure):
    now = 0
    client = guarded(secure.config, clock=lambda: now)

    def status(password, address="192.0.2.1"):
        return client.get("/trend", auth=("", password), environ_base={"REMOTE_ADDR": address}).status_code

    assert {status("a guess") for _ in range(MAX_WRONG_PASSWORDS)} == {401}
    assert (status(PASSWORD), status(PASSWORD, "192.0.2.2")) == (429, 200)
    now += LOCKOUT_SECONDS + 1
    assert status(PASSWORD) == 200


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
