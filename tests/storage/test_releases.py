"""Data folders and configs that versions 0.1.0 and 0.2.0 wrote, with what `jobs show --json` said of each job."""

import json
import tarfile
from pathlib import Path

import pytest
from pydicom import dcmread
from sqlalchemy import select

from contournode.config import load_config
from contournode.storage import activity, reports
from contournode.storage.tables import Job
from tests.service.rigs import LONG
from tests.service.sketcher import SketchingBench


def unpack(name, folder):
    with tarfile.open(Path(__file__).with_name(f"{name}_release.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def images_by_patient(folder):
    images = {}
    for image in map(dcmread, folder.glob("contournode-data/spool/*/*.dcm")):
        images.setdefault(image.PatientID, []).append(image)
    return images


def jobs_by_patient(node):
    with node.job_log.read() as session:
        jobs = [reports.describe(session, job, node.data) for job in session.scalars(select(Job)).all()]
    return {job["patient_id"]: job for job in jobs}


def assert_as_recorded(node):
    jobs = jobs_by_patient(node)
    for before in json.loads((node.folder / "jobs.json").read_text()):
        now = jobs[before["patient_id"]]
        now["rtstruct_file"] = now["rtstruct_file"] and Path(now["rtstruct_file"]).name
        now["returned"] = [each for each in now["returned"] if not each["clinics_own"]]  # listed only since
        if before.get("dose"):
            before["dose"] = {"structures": before["dose"]["structures"]}
        assert as_far_as_in(now, before) == as_far_as_in(before, before)


def as_far_as_in(now, before):
    """Without the keys that have been added since, and without times, which are local."""
    if isinstance(before, dict):
        return {
            key: as_far_as_in(now[key], value)
            for key, value in before.items()
            if key != "at" and not key.endswith("_at")
        }
    if isinstance(before, list):
        return [as_far_as_in(*pair) for pair in zip(now, before, strict=True)]
    return now


@pytest.mark.parametrize("release", ["first", "second"])
def test_the_config_that_init_wrote_loads(tmp_path, release):
    folder = unpack(release, tmp_path)
    config = load_config(folder / "starter.toml")
    assert (config.data_dir, config.listener.port, config.web.port) == (folder / "contournode-data", 11112, 8042)


@pytest.mark.slow
def test_the_first_releases_data_folder_opens_whole_and_every_job_goes_on(tmp_path):
    images = images_by_patient(folder := unpack("first", tmp_path))
    with SketchingBench(folder, (folder / "rest.toml").read_text()) as node:
        assert_as_recorded(node)
        done = node.job(images["done"])
        assert done["edits"] and done["scores"]
        node.send(images["done"], called="DUTCH")
        node.send(list(map(dcmread, folder.glob("last-slice/*"))))
        node.finish(LONG)
        assert node.job(images["done"]) == done
        states = {patient: (node.state(series), node.job(series)["images"]) for patient, series in images.items()}
        assert states == dict.fromkeys(("done", "aborted", "sending", "queued"), ("done", 4)) | {"MIP": ("skipped", 4)}
        node.retry(images["done"])
        node.finish()
        assert node.job(images["done"])["replaces_uid"] == done["rtstruct_uid"]
    assert len(list(folder.glob("tps/*.dcm"))) == 5


@pytest.mark.slow
def test_the_second_releases_data_folder_opens_whole_and_every_job_goes_on(tmp_path):
    images = images_by_patient(folder := unpack("second", tmp_path))
    with SketchingBench(folder, (folder / "rest.toml").read_text()) as node:
        assert_as_recorded(node)
        with node.job_log.read() as session:
            assert (activity.totals(session).results, activity.totals(session).failures) == (9, 5)
            assert activity.jobs_by_state(session)["done"] == 4
        assert {patient: node.possible(images[patient]) for patient in ("gaps", "partial", "MR", "wrong")} == {
            "gaps": {"retry_with_gaps", "cancel"},
            "partial": {"retry_with_gaps", "resend"},
            "MR": set(),
            "wrong": {"confirm_patient", "cancel"},
        }
        node.cancel(images["resent"])
        assert node.state(images["resent"]) == "done"

        node.finish()
        assert [node.state(images[each]) for each in ("phases", "physician")] == [
            "waiting_for_phases",
            "waiting_for_physician",
        ]
        node.finish(3600)
        jobs = jobs_by_patient(node)
        not_done = {patient: job["state"] for patient, job in jobs.items() if job["state"] != "done"}
        assert not_done == {"gaps": "failed", "MR": "skipped", "wrong": "failed", "dismissed": "cancelled"}
        assert {dcmread(file).PatientID for file in folder.glob("viewer/*.dcm")} == {"undelivered", "sending"}

        node.retry(images["merged"])
        node.finish()
        again = node.job(images["merged"])
        assert again["replaces_uid"] == jobs["merged"]["rtstruct_uid"]
        assert "GTV" in [roi.ROIName for roi in dcmread(again["rtstruct_file"]).StructureSetROISequence]
