import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import ValidationError
from pydicom import dcmread, uid

from contournode.cohort import pacs
from contournode.cohort.dimse_archive import DimseArchive
from contournode.config import Config, PacsConfig
from contournode.errors import SourceLostError
from contournode.formats.dicom.rtdose import VARIAN_PLAN_CLASS
from contournode.record.reasons import RecordReason
from tests.cohort.archives import SparingArchive, dcmqrscp
from tests.cohort.stand_in import (
    BORN,
    NAME,
    SCANNED,
    Patient,
    block,
    contoured,
    hearts,
    holding,
    means,
    overview,
    patient,
    problems,
    run,
    table,
)
from tests.dose.files import save
from tests.orthanc import Orthanc
from tests.service.peers import free_port, wait_for
from tests.service.test_tls import keys  # noqa: F401


def untidy_records(files):
    """Returns the planning CT of the patient who has three."""
    patient(files, "007", 10)
    patient(files, "0071", 11)
    patient(files, "ABC", 12)
    Patient(files, "no-dose").ct(syntax=uid.ExplicitVRBigEndian)
    Patient(files, "jpeg").ct(syntax=uid.JPEGLSLossless)
    halcyon = patient(files, "halcyon")
    halcyon.plan_on(halcyon.series, SOPInstanceUID="1.7", SOPClassUID=VARIAN_PLAN_CLASS)
    halcyon.dose(40, plans=["1.7"])
    patient(files, "two-cts", 10).ct()
    patient(files, "two-people", 10)
    Patient(files, "two-people", PatientName="Other^Person", PatientBirthDate="19600101", IssuerOfPatientID="B").ct()
    busy = patient(files, "busy", 20)
    busy.plan_on(planning := busy.ct(), {"PTV": block()}, SOPInstanceUID="1.8")
    busy.dose_path.unlink()
    busy.dose(20, plans=["1.8"])
    busy.ct(FrameOfReferenceUID="1.2.9", StudyInstanceUID="1.2.10", PatientName="Maiden^Jane")
    raw = patient(files, "raw-data", 30)
    save(files / "raw.dcm", uid.RawDataStorage, "CT", **raw.keys | {"StudyInstanceUID": "1.2.11"})
    save(files / "raw-among.dcm", uid.RawDataStorage, "CT", SeriesInstanceUID=raw.series, **raw.keys)
    return planning


@contextmanager
def orthanc_with(folder, files, move_port, **settings):
    with Orthanc(folder, move_port, dicomweb=True, **settings) as orthanc:
        for path in files.iterdir():
            orthanc.fetch("/instances", path.read_bytes())
        yield orthanc


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    root, move_port = tmp_path_factory.mktemp("archives"), free_port()
    planning = untidy_records(files := root / "files")
    (root / "password").write_text("pw\n")
    limits = {"LimitFindInstances": 4, "LimitFindResults": 4, "UnknownSopClassAccepted": True}
    with (
        orthanc_with(root / "orthanc", files, move_port, login=("study", "pw"), **limits) as orthanc,
        dcmqrscp(root / "dcmtk", sorted(files.iterdir()), move_port) as port,
    ):
        us = {"calling_ae_title": "CONTOURNODE"}
        entries = {
            "orthanc": {"ae_title": "ORTHANC", "port": orthanc.dicom_port, **us},
            "dcmtk": {"ae_title": "ARCHIVE", "port": port, **us},
        }
        entries |= {f"{name} move": entry | {"move_port": move_port} for name, entry in entries.items()}
        entries["web"] = {"url": orthanc.url, "username": "study", "password_file": root / "password"}
        yield SimpleNamespace(entries=entries, planning=planning)


@pytest.fixture
def written(monkeypatch):
    """The Patient ID and the bytes of each file that a retrieval writes."""
    found, write = [], pacs.write_object

    def watched(path, dataset, **options):
        write(path, dataset, **options)
        found.append((dataset.PatientID, path.read_bytes()))

    monkeypatch.setattr(pacs, "write_object", watched)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", ["orthanc", "orthanc move", "dcmtk", "dcmtk move", "web"])
def test_a_list_of_ids_becomes_the_spreadsheet(tmp_path, archives, name, written):
    settings, output = PacsConfig(**archives.entries[name]), tmp_path / "out"
    ids = ["007", "7", "abc", "00*", "no-dose", "two-cts", "two-people", "busy", "raw-data", "0071", "jpeg", "halcyon"]
    run(settings, output, ids)
    found = problems(output)
    expected = {"007": "10.0", "no-dose": "", "busy": "20.0", "raw-data": "30.0", "0071": "11.0", "halcyon": "40.0"}
    flags = {patient_id: row["flags"] for patient_id, row in overview(output).items() if row["flags"]}
    # By default dcmqrscp sends neither JPEG nor a private class.
    assert means(output) == expected | ({} if "dcmtk" in name else {"jpeg": ""}), found
    assert flags == ({"halcyon": "unread_objects"} if "dcmtk" in name else {})
    assert overview(output)["halcyon"]["fractions"] == ("" if flags else "30")
    assert (hearts(output)["busy"]["ct_series_uid"], overview(output)["busy"]["fractions"]) == (archives.planning, "30")
    assert (found["two-people"], "leading zeros" in found["7"]) == (RecordReason.TWO_PEOPLE.value, True)
    assert [patient_id for patient_id, _ in written].count("busy") == 6 + 3  # one of its three CTs
    assert not any(word in content.lower() for _, content in written for word in (NAME.lower().encode(), BORN.encode()))
    assert not holding(output, NAME, BORN)
    written.clear()
    run(settings, output, [each for each in means(output) if each not in flags], metrics=("Max[Gy]",))
    assert hearts(output)["busy"]["Max[Gy]"] == "20.0"
    assert {dcmread(BytesIO(content)).Modality for _, content in written} == {"RTDOSE", "RTPLAN"}


@pytest.mark.slow
def test_with_pseudonyms_no_id_or_date_is_written_even_for_a_moment(tmp_path, archives, written):
    run(PacsConfig(**archives.entries["orthanc"]), tmp_path / "out", ["busy"], key_file=tmp_path / "key.csv")
    assert (list(means(tmp_path / "out").values()), table(tmp_path / "key.csv")[0]["date"]) == (["20.0"], "2019-05-17")
    assert not any(word.encode() in content for _, content in written for word in ("busy", SCANNED, archives.planning))
    assert not holding(tmp_path / "out", "busy", SCANNED, archives.planning)


@pytest.mark.slow
def test_a_replaced_dose_is_measured_again_without_the_ct_and_a_lost_one_stands(tmp_path):
    made, output = patient(tmp_path / "files", "a", 16), tmp_path / "out"
    with SparingArchive(tmp_path / "files") as archive:
        run(archive.settings(), output, ["a"])
        made.dose_path.unlink()
        total = made.dose(66, plans=["1.8", "1.9"], summation="MULTI_PLAN")
        archive.sent.clear()
        run(archive.settings(), output, ["a"])
        assert (means(output), archive.sent, overview(output)["a"]["flags"]) == ({"a": "66.0"}, ["RTDOSE"], "")
        recalculated = dcmread(total)
        recalculated.DoseGridScaling = f"{recalculated.DoseGridScaling / 2:.8e}"
        recalculated.save_as(total)
        run(archive.settings(), output, ["a"])
        for path in (total, *made.slices):
            path.unlink()
            assert run(archive.settings(), output, ["a"]).incomplete == 1
    assert (means(output), contoured(output)) == ({"a": "33.0"}, ["a"])


@pytest.mark.slow
def test_a_halcyon_plan_comes_by_c_get(tmp_path):
    made = patient(tmp_path / "files", "a", 60)
    made.plan_on(made.series, SOPClassUID=VARIAN_PLAN_CLASS)
    with SparingArchive(tmp_path / "files") as archive:
        run(archive.settings(), tmp_path / "out", ["a"])
    assert overview(tmp_path / "out")["a"]["fractions"] == "30"


@pytest.mark.slow
def test_a_slice_that_is_not_sent_is_noticed_although_no_list_has_it(tmp_path):
    made, output = patient(tmp_path / "files", "a", 16), tmp_path / "out"
    with SparingArchive(tmp_path / "files") as archive:
        archive.withheld = {dcmread(max(made.slices)).SOPInstanceUID}
        run(archive.settings(), output, ["a"])
    assert "did not send" in problems(output)["a"]


@pytest.mark.slow
def test_a_planning_ct_that_a_short_list_leaves_out_is_found_by_its_reference(tmp_path):
    made = Patient(tmp_path / "files", "a")
    first_files = {made.ct(): min(made.slices) for _ in range(3)}
    made.plan_on(last_listed := max(first_files, key=first_files.get))
    made.dose(10)
    with SparingArchive(tmp_path / "files", most_matches=2) as archive:
        for _ in range(2):
            assert run(archive.settings(), tmp_path / "out", ["a"]).incomplete == 0
    assert hearts(tmp_path / "out")["a"]["ct_series_uid"] == last_listed


@pytest.mark.slow
def test_a_silent_move_goes_on_while_its_images_come(tmp_path):
    made = patient(tmp_path / "files", "b")
    with SparingArchive(tmp_path / "files", seconds_per_image=0.6) as archive:
        run(archive.settings(move=True, timeout_seconds=3), tmp_path / "out", ["b"], sleep=pytest.fail)
    assert hearts(tmp_path / "out")["b"]["ct_series_uid"] == made.series


@pytest.mark.slow
def test_a_pacs_that_breaks_off_is_tried_again_and_one_that_stays_away_blames_no_patient(tmp_path):
    for patient_id in "abcd":
        patient(tmp_path / "files", patient_id, 10)
    output, waits = tmp_path / "out", []
    with SparingArchive(tmp_path / "files") as archive:
        archive.hang_ups = 3
        run(archive.settings(), output, ["a", "b"], sleep=waits.append)
        assert (list(means(output)), "broke off twice" in problems(output)["a"], waits) == (["b"], True, [5, 5])
        archive.hang_ups = 1
        with pytest.raises(SourceLostError, match="cannot be reached"):
            run(
                archive.settings(),
                output,
                ["b", "c"],
                metrics=("Max[Gy]",),
                sleep=lambda s: (waits.append(s), archive.__exit__()),
            )
    assert (sum(waits) > 400, hearts(output)["b"]["Max[Gy]"]) == (True, "10.0")
    assert "stopped before this patient" in problems(output)["c"]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_stopped_leaves_no_name(tmp_path, stop):
    patient(tmp_path / "files", "a", 10)
    (tmp_path / "ids").write_text("a")
    with SparingArchive(tmp_path / "files", seconds_per_image=0.5) as archive:
        (tmp_path / "config.toml").write_text(f'[[pacs]]\nae_title = "ARCHIVE"\nport = {archive.port}')
        command = [sys.executable, "-c", "from contournode.cli.main import main; main()", "cohort", "--pacs", "ARCHIVE"]
        command += ["-c", tmp_path / "config.toml", "--patients", tmp_path / "ids", "-o", output := tmp_path / "out"]
        with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
            wait_for(lambda: len(list(output.rglob("*.dcm"))) > 2)
            os.kill(process.pid, stop)
    assert not holding(output, NAME, BORN)
    if stop == signal.SIGTERM:
        assert (list(output.rglob("*.dcm")), list(problems(output))) == ([], ["a"])


@pytest.mark.slow
def test_no_answer_is_lost_when_pynetdicoms_own_thread_is_late_to_pause(archives):
    archive = DimseArchive(PacsConfig(**archives.entries["orthanc"], timeout_seconds=20))
    with archive.connected():
        archive._association._reactor_checkpoint.wait = lambda: time.sleep(0.001)
        assert [len(archive.find("STUDY", {"PatientID": "busy"})) for _ in range(20)] == [2] * 20


@pytest.mark.slow
@pytest.mark.parametrize("retrieval", ["get", "move"])
def test_queries_and_images_go_by_tls(tmp_path, keys, retrieval):  # noqa: F811
    patient(tmp_path / "files", "007", 10)
    move_port, own = free_port(), {"certificate": keys / "node.crt", "private_key": keys / "node.key"}
    secure = {
        "DicomTlsEnabled": True,
        "DicomTlsCertificate": f"{keys}/peer.crt",
        "DicomTlsPrivateKey": f"{keys}/peer.key",
        "DicomTlsTrustedCertificates": f"{keys}/node.crt",
        "DicomModalities": {
            "us": {"AET": "CONTOURCOHORT", "Host": "127.0.0.1", "Port": move_port, "UseDicomTls": True}
        },
    }
    with orthanc_with(tmp_path / "orthanc", tmp_path / "files", move_port, **secure) as orthanc:
        entry = {"ae_title": "ORTHANC", "port": orthanc.dicom_port, "tls": {"ca": keys / "peer.crt", **own}}
        entry |= {"move_port": move_port, "move_tls": own} if retrieval == "move" else {}
        run(PacsConfig(**entry), tmp_path / "out", ["007"])
    assert means(tmp_path / "out") == {"007": "10.0"}


def test_past_patients_are_never_moved_into_the_nodes_queue_or_in_the_clear():
    entry = {"ae_title": "PACS", "move_port": 11113}
    with pytest.raises(ValidationError, match="the node itself"):
        Config(pacs=[entry | {"calling_ae_title": "CONTOURNODE"}])
    with pytest.raises(ValidationError, match="move_tls"):
        Config(pacs=[entry | {"tls": {}}])
    assert Config(destinations=[{"ae_title": "PACS", "port": 5}]).pacs_named("PACS").port == 5
