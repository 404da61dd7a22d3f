"""The retention time for names and results."""

import json
import subprocess
import time

import pytest
from pydicom.uid import generate_uid

from contournode.service.retention import Erasure, delete_expired_images
from contournode.storage.reasons import Cause
from contournode.storage.tables import Base, ReturnedSet
from contournode.storage.trend import trend
from tests.cli.running import run
from tests.service.peers import send, series, wait_for
from tests.service.rigs import LONG, QUIET, NodeProcess
from tests.service.test_doses import Planned
from tests.service.web.site import Site, add_account


def patient(name):
    uids = {keyword: generate_uid() for keyword in ("StudyInstanceUID", "FrameOfReferenceUID")}
    return series(PatientID=f"{name}-ID", PatientName=f"{name}^Ann", SeriesDescription=f"{name} chest", **uids)


def traces(root, images):
    """The files whose bytes or names say who it was."""
    first = images[0]
    marks = first.PatientName.family_name, first.StudyInstanceUID, first.SeriesInstanceUID, first.FrameOfReferenceUID
    found = []
    for file in root.rglob("*"):
        # In another process, since closing the job log's file in this one would drop SQLite's locks on it.
        if file.is_file() and subprocess.run(["grep", "-qaF", *(f"-e{each}" for each in marks), file]).returncode == 0:
            found.append(file.relative_to(root).parts[0])
    return set(found)


def erase(node, days_on):
    node.pass_time(QUIET)
    clock = lambda: time.time() + days_on * 86400  # noqa: E731
    while delete_expired_images(node.data, node.job_log, node.intake, 14, clock):
        pass
    erasure = Erasure(node.data, node.job_log, node.intake, 30, clock)
    assert not all(erasure.step() for _ in range(10))


@pytest.mark.slow
def test_nothing_named_is_left_and_the_trend_the_page_and_a_later_scan_still_work(tmp_path, capsys):
    gone, failed, orphan = patient("Zyxwood"), patient("Quillfeather"), patient("Jabberwock")
    with Planned(tmp_path) as node:
        node.contoured(gone)
        correction, plan = node.correction(gone, 2, 1), node.new_plan(gone, "Zyxwood")
        for each in (correction, plan, node.new_dose(gone, 20, plan), node.new_plan(orphan, "Jabberwock")):
            node.send_object(each)
        correction.update({"PatientID": "Jabberwock-ID", "PatientName": "Jabberwock", "SOPInstanceUID": "1.2.3"})
        node.send_object(correction)
        node.send(failed, end="abort")
        node.finish(LONG)
        assert node.heart_gy(gone) == 20
        with node.job_log.read() as session:
            rows_before = trend(session)
        erase(node, 29)
        assert traces(node.data.root, gone) >= {"rtstructs", "results", "returned", "doses"}

        erase(node, 31)
        assert traces(node.data.root, gone) == traces(node.data.root, orphan) == set()
        assert node.state(failed) == "failed" and len(node.spooled(failed)) == 8
        with node.job_log.read() as session:
            assert trend(session) == rows_before and rows_before[0]["edited"] == 1
        node.settle()
        shown = json.loads(run(capsys, "jobs", "show", 1, "--json", "-c", node.config_file).out)
        assert (shown["state"], shown["cause"], shown["rtstruct_file"]) == ("done", Cause.ERASED, None)
        for command in (["jobs"], ["jobs", "show", 1], ["corrections"], ["trend"], ["status"]):
            run(capsys, *command, "-c", node.config_file)
        for action in ("retry", "resend"):
            run(capsys, "jobs", action, 1, "-c", node.config_file, status=1)
        assert node.job(node.contoured(gone))["id"] == 3

    site = Site(tmp_path)
    add_account(site.config, "ann", "sesame-sesame")
    assert [site.script("ann", "sesame-sesame", path).status_code for path in ("/", "/jobs/1", "/trend")] == [200] * 3
    assert "earlier result" not in site.script("ann", "sesame-sesame", "/jobs/1").text


@pytest.mark.slow
def test_a_late_correction_puts_the_erasure_off_and_an_edited_result_is_the_users(tmp_path):
    images = patient("Zyxwood")
    with Planned(tmp_path) as node:
        node.send_object(node.correction(node.contoured(images), 2, 1))
        node.settle()
        with node.job_log.write() as session:
            session.get_one(ReturnedSet, 1).received_at += 10 * 86400
        [edited] = node.data.results.glob("*.dcm")
        edited.write_bytes(b"edited")
        erase(node, 35)
        assert node.job(images)["edits"]
        erase(node, 45)
        assert not traces(node.data.root, images) and edited.read_bytes() == b"edited"


@pytest.mark.slow
def test_a_running_node_erases_only_when_asked_and_goes_on(tmp_path):
    first, second = patient("Zyxwood"), patient("Quillfeather")
    with NodeProcess(tmp_path, "[storage]\nkeep_images_days = 0", "quiet_seconds = 0.2") as node:
        send(node.port, first)
        wait_for(lambda: (job := node.job(first)) and not job["images_kept"])
        assert node.job(first)["patient_id"] == "Zyxwood-ID"
        node.kill()
        node.configure("[storage]\nkeep_records_days = 0.00001", "quiet_seconds = 0.2")
        assert set(send(node.start().port, second)) == {0}
        wait_for(lambda: node.log.count("Erased 1") == 2 or "Erased 2" in node.log)
        wait_for(lambda: not traces(node.data.root, first) | traces(node.data.root, second))
        assert "ERROR" not in node.log and set(send(node.port, first)) == {0}


def test_no_table_is_forgotten():
    erased = {"jobs", "job_events", "results", "returned_sets", "dose_files", "measured_doses"}
    naming_nobody = {"deliveries", "edits", "scores", "audit_entries", "taken_files", "tallies"}
    assert set(Base.metadata.tables) == erased | naming_nobody, "see whether storage/erasure.py must erase the new one"
