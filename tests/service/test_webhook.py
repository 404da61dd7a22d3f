"""The webhook, against a receiver on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from contournode.service.deliver.webhook import GIVE_UP_SECONDS, LONGEST_PAUSE_SECONDS, Webhook, body_for
from contournode.storage import lifecycle
from contournode.storage.lifecycle import Event
from tests.service.peers import free_port, series, wait_for
from tests.service.web.served import Served


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.authorization = self.headers["Authorization"]
        self.server.answering.wait(60)
        self.send_response(self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.messages, server.status, server.answering = [], 204, threading.Event()
        server.answering.set()
        server.url = f"http://127.0.0.1:{server.server_port}/token"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.answering.set()
        server.shutdown()


@pytest.fixture
def start(bench, receiver):
    """Starts a webhook, as a node does, on the bench's clock."""
    yield lambda url=receiver.url: Webhook(url, "NODE", bench.data, bench.job_log, lambda: bench.now)
    (bench.data.root / "webhook.json").unlink()


@pytest.fixture
def fail(bench, monkeypatch):
    def fail():
        images = series(2)
        bench.send(images)
        with bench.row(images) as (_, job), monkeypatch.context() as patch:
            patch.setattr("time.time", lambda: bench.now)
            lifecycle.apply(job, Event.FAILED)
        return job.id

    return fail


def test_each_new_failure_is_reported_once_even_across_a_restart(receiver, start, fail):
    fail()
    webhook = start()
    assert not webhook.step()
    first, second = fail(), fail()
    assert webhook.step()
    webhook = start()
    assert webhook.step() and not webhook.step()
    assert [message["job_id"] for message in receiver.messages] == [first, second]


@pytest.mark.parametrize("status", [500, 302])
def test_a_refusal_is_tried_again_after_a_growing_pause(bench, receiver, start, fail, status):
    webhook, receiver.status = start(), status
    fail()
    for _ in range(8):
        assert not webhook.step()
        bench.now += 1
    assert len(receiver.messages) == 3  # at 0, 2 and 6 s
    receiver.status = 200
    bench.now += LONGEST_PAUSE_SECONDS
    assert webhook.step() and receiver.messages == receiver.messages[:1] * 4


def test_a_user_and_password_in_the_url_become_basic_authentication(receiver, start, fail):
    webhook = start(receiver.url.replace("//", "//node:p%40ss@"))
    fail()
    assert webhook.step() and receiver.authorization == "Basic bm9kZTpwQHNz"


def test_after_a_day_it_gives_up_and_never_logs_the_url(bench, start, fail, caplog):
    webhook = start(f"http://127.0.0.1:{free_port()}/token")
    job_id = fail()
    assert not webhook.step()
    bench.now += GIVE_UP_SECONDS + 1
    assert webhook.step() and not webhook.step()
    assert f"Gave up telling the webhook of job {job_id} (connection refused)" in caplog.text
    assert "token" not in caplog.text


@pytest.mark.slow
def test_a_node_names_no_patient_and_works_on_while_the_receiver_hangs(tmp_path, receiver):
    receiver.answering.clear()
    images = series(12, PatientID="SECRET", PatientName="Secret", SeriesDescription="secret")
    with Served(tmp_path, f'[webhook]\nurl = "{receiver.url}"') as served:
        job = served.submit(images[:4] + images[5:], "failed")
        [message] = wait_for(lambda: receiver.messages)
        served.submit(series())
        receiver.answering.set()
    assert (message["event"], message["job_id"], message["node"]) == ("job_failed", job["id"], "CONTOURNODE")
    assert "secret" not in str(message).lower() and job["series_uid"] not in str(message)


def test_each_chat_service_gets_the_body_that_it_shows():
    message = {"text": "Job 1 failed.", "job_id": 1}
    assert body_for("hooks.slack.com", message) == body_for("alerts.example.org", message) == message
    assert body_for("chat.googleapis.com", message) == {"text": "Job 1 failed."}
    assert body_for("discord.com", message) == {"content": "Job 1 failed."}
    for host in ("prod-1.westeurope.logic.azure.com", "a.b.environment.api.powerplatform.com"):
        body = body_for(host, message)
        [attachment] = body["attachments"]
        assert (body["type"], attachment["contentType"]) == ("message", "application/vnd.microsoft.card.adaptive")
        assert attachment["content"]["body"] == [{"type": "TextBlock", "text": "Job 1 failed.", "wrap": True}]
