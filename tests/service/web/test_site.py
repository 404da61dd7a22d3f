"""The page's addresses and guards on loopback, from a client that can say what no browser would."""

import json
import os
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
from markupsafe import escape
from prometheus_client.parser import text_string_to_metric_families
from pydicom import dcmread
from pynetdicom import build_context

from contournode.service.web.app import MAX_FORM_BYTES
from contournode.service.web.server import MAX_CONNECTIONS
from contournode.storage.spool import SeriesFolder
from tests.dose.files import write_dose
from tests.service.peers import free_port, send, series, wait_for
from tests.service.rigs import destination
from tests.service.sketcher import exported, shifted
from tests.service.web.scene import CALCIUM, PIPE, scene_images
from tests.service.web.served import Served


@pytest.fixture(scope="module")
def images():
    return series()


@pytest.fixture(scope="module")
def job(served, images):
    return served.submit(images)


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:9000", "127.0.0.1:9000", "[::1]:8042"])
def test_loopback_names_are_served_on_any_port_as_through_a_tunnel(served, host):
    assert served.get("/", Host=host).status == 200


@pytest.mark.parametrize("host", ["other.example", "localhost.other.example", "127.0.0.1.example", "192.0.2.1", ""])
@pytest.mark.parametrize("path", ["/", "/healthz"])
def test_any_other_host_is_refused(served, host, path):
    assert served.get(path, Host=host).status == 403
    assert served.get(path, Host=f"{host}@localhost").status == 400


@pytest.mark.parametrize("origin", [None, "null", "http://other.example", "http://127.0.0.1:1", "https://{host}"])
def test_an_action_from_another_origin_changes_nothing(served, images, job, origin):
    headers = {"Origin": origin.format(host=f"127.0.0.1:{served.port}")} if origin else {}
    assert served.get(f"/jobs/{job['id']}/retry", {"edition": served.edition(job)}, **headers).status == 403
    assert served.job(images)["timeline"] == job["timeline"]


def test_another_site_may_link_to_the_page_but_not_load_its_parts(served):
    assert served.get("/sign-in", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document").status == 200
    assert served.get("/", Sec_Fetch_Site="same-site", Sec_Fetch_Dest="image").status == 403


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/", 200),
        ("/?page=999999", 200),
        ("/trend", 200),
        ("/jobs/{id}", 200),
        ("/jobs/{id}/axial/0?edition={edition}&window=lung", 200),
        ("/jobs/{id}/axial/0?edition={edition}&window=none", 400),
        ("/jobs/{id}/axial/99?edition={edition}&window=lung", 409),
        ("/jobs/{id}/layout?edition=0", 409),
        ("/jobs/{id}/retry", 405),
        ("/jobs/0", 404),
        ("/jobs/" + "9" * 30, 404),
        ("/?page=-1", 400),
        ("/?state=nothing", 404),
        ("/?since=yesterday", 400),
        ("/?found=stale", 410),
        ("/audit?page=99999999999999", 200),
        ("/jobs/{id}/seg.dcm", 404),
        ("/static/../app.py", 404),
        ("/static/absent.js", 404),
    ],
    ids=lambda value: str(value)[:60],
)
def test_every_answer_forbids_caching_and_outside_assets(served, job, path, status):
    answer = served.get(path.format(id=job["id"], edition=served.edition(job)), Accept="text/html")
    assert answer.status == status
    assert answer.headers["Cache-Control"] == "no-store"
    policy = answer.headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy


def test_a_request_past_a_limit_is_refused(served, job):
    assert served.press(job, "score", reviewer="x" * MAX_FORM_BYTES).status == 413
    assert served.get("/", Content_Length="999999999999").status == 400  # unread
    with pytest.raises(ConnectionError):
        served.get("/" + "x" * 70_000)


def test_a_job_keeps_its_calcium_score_and_shows_it(served, job):
    assert job["calcium"] == CALCIUM.as_json()
    page = served.get(f"/jobs/{job['id']}").text
    assert "<strong>151</strong>" in page and CALCIUM.message in page


def test_the_download_is_the_file_that_was_sent(served, job):
    answer, file = served.get(f"/jobs/{job['id']}/rtstruct.dcm"), Path(job["rtstruct_file"])
    assert answer.text.encode(errors="surrogateescape") == file.read_bytes()
    assert answer.headers["Content-Disposition"] == f"attachment; filename={file.name}"


@pytest.mark.slow
def test_a_retry_is_refused_unless_the_page_that_asked_knew_of_the_approval(served):
    images = series()
    job = served.submit(images)
    served.send_back(exported(job["rtstruct_file"], ApprovalStatus="APPROVED"))
    wait_for(lambda: served.job(images)["has_approved_set"])
    assert "An approved set has come back" in served.press(job, "retry").text
    assert served.press(job, "retry", despite_approval="on").status == 303


@pytest.mark.slow
def test_a_received_set_is_drawn_as_far_as_it_fits_and_only_on_its_own_job(served, job):
    images = scene_images()
    mine = served.submit(images)
    served.send_back(shifted(exported(mine["rtstruct_file"]), 0, roi=1, z_mm=1.4))
    [returned] = wait_for(lambda: served.job(images)["returned"])

    def ask(of, path):
        return served.get(f"/jobs/{of['id']}/{path}edition={served.edition(of)}&set={returned['id']}")

    layout = json.loads(ask(mine, "layout?").text)
    assert ([each["name"] for each in layout["structures"]], layout["not_drawn"]) == (["Heart", "GTV"], [PIPE.name])
    ours, theirs = json.loads(ask(mine, "axial/17?window=soft&").text)["paths"]
    assert ours[0] and theirs[0] == ours[0]
    assert ask(job, "layout?").status == 404


@pytest.mark.slow
def test_the_page_says_that_a_dose_in_another_frame_came_and_why_it_is_not_used(served, tmp_path):
    images = series(PatientID="other frame")
    job = served.submit(images)
    dose = dcmread(write_dose(tmp_path / "dose.dcm", 10, PatientID="other frame", FrameOfReferenceUID="1.2.9"))
    assert send(served.node.report.port, [dose], contexts=[build_context(dose.SOPClassUID)]) == [0]
    why = wait_for(lambda: served.job(images)["dose"])["problem"]
    assert why and escape(why) in served.get(f"/jobs/{job['id']}").text


def test_stalled_clients_block_no_one(served):
    with ExitStack() as stack:
        address = ("127.0.0.1", served.port)
        stalled = [stack.enter_context(socket.create_connection(address, 10)) for _ in range(MAX_CONNECTIONS)]
        for connection in stalled[1:]:
            connection.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
        assert served.get("/").status == 200
        assert stalled[0].recv(1) == b""


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"reviewer": "AB"}, "No structure"),
        ({"score:Heart": "4", "reviewer": " "}, "need a reviewer"),
        ({"score:Heart": "6", "reviewer": "AB"}, "from 1 to 5"),
        ({"score:Heart": "4.5", "reviewer": "AB"}, "whole number"),
        ({"score:Heart": "4", "reviewer": "AB", "edition": "0.0.0"}, "has changed"),
    ],
)
def test_a_wrong_score_is_explained_and_not_kept(served, images, job, fields, words):
    answer = served.press(job, "score", **fields)
    assert answer.status in (400, 409) and words in answer.text
    assert served.job(images)["scores"] == []


@pytest.mark.slow
def test_a_damaged_image_gives_a_message_and_the_node_goes_on(served):
    images = series()
    images[3].PixelData = images[3].PixelData[:100]
    job = served.submit(images, "failed")
    answer = served.get(f"/jobs/{job['id']}/layout?edition={served.edition(job)}")
    assert (answer.status, answer.text) == (409, job["reason"])
    assert served.get("/healthz").status == 200


@pytest.mark.slow
def test_contours_are_never_drawn_on_part_of_their_scan(served):
    images = series()
    job = served.submit(images)
    with served.row(images) as (_, row):
        SeriesFolder(served.data, row).images()[0].unlink()
    assert "were deleted" in served.get(f"/jobs/{job['id']}/layout?edition={served.edition(job)}").text


@pytest.mark.slow
def test_health_and_metrics_follow_the_node_and_name_no_patient(tmp_path, monkeypatch):
    def health():
        answer = served.get("/healthz")
        return answer.status, json.loads(answer.text)

    def metrics():
        families = text_string_to_metric_families(served.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {(each.name.removeprefix("contournode_"), *each.labels.values()): each.value for each in samples}

    secret = {"PatientID": "SECRET", "PatientName": "Secret", "SeriesDescription": "secret"}
    with Served(tmp_path, destination(free_port(), 'the \\"tps\\"')) as served:
        job = served.submit(series(**secret), "sending")
        served.submit([image for image in series(12, **secret) if image.InstanceNumber != 5], "failed")
        assert health() == (200, {"healthy": True, "problems": [], "worker": "ready", "listening": True})
        expected = {
            ("jobs", "sending"): 1,
            ("jobs", "failed"): 1,
            ("jobs", "done"): 0,
            ("deliveries_waiting", 'the "tps"'): 1,
            ("results_total",): 1,
            ("flagged_results_total",): 1,
            ("failures_total",): 1,
            ("worker_ready",): 1,
        }
        assert expected.items() <= metrics().items()
        assert metrics()["contouring_seconds_total",] == pytest.approx(sum(job["stage_seconds"].values()))
        text = served.get("/metrics").text
        assert "secret" not in text.lower() and job["series_uid"] not in text
        wait_for(lambda: "not delivering" in served.get("/").text)

        (tmp_path / "bad-model").touch()
        os.kill(served.worker_pid, signal.SIGKILL)
        wait_for(lambda: health()[0] == 503)
        assert health()[1]["worker"] == "restarting"
        wait_for(lambda: health()[1]["problems"] == ["the worker cannot load the models"])
        served.node._listener.shutdown()
        wait_for(lambda: "the listener is not running" in health()[1]["problems"])
        assert {("worker_ready",): 0, ("listener_up",): 0, ("healthy",): 0}.items() <= metrics().items()
        monkeypatch.setattr(served.node.job_log, "write", None)
        wait_for(lambda: "the task 'delete old images' is failing" in health()[1]["problems"])
