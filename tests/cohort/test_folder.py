import os
import shutil
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydicom import dcmread

from contournode.cohort.export_folder import ExportFolder
from contournode.cohort.flags import PatientFlag
from contournode.cohort.journal import ListedPatient, PatientMeasurement, PatientOutcome, open_journal
from contournode.cohort.kept import KeptContours, KeptCt, KeptPatient, KeptTreatment
from contournode.cohort.layout import CohortFolder
from contournode.cohort.outputs import LooseEnds, write_outputs
from contournode.cohort.pseudonyms import Aliases
from contournode.cohort.running import CohortProgress
from contournode.cohort.sources import WantedPatient
from contournode.cohort.workers import LocalWorkers
from contournode.config import Config
from contournode.dose.request import DoseRequest
from contournode.errors import ContournodeError
from contournode.record.reasons import RecordNote, RecordReason
from tests.cli.running import run as command
from tests.cohort.stand_in import (
    BORN,
    NAME,
    Patient,
    contoured,
    hearts,
    holding,
    overview,
    patient,
    problems,
    run,
    table,
    tries,
)
from tests.service.peers import wait_for


@pytest.fixture(scope="module")
def jumble(tmp_path_factory):
    root = tmp_path_factory.mktemp("jumble")
    heap, output, made = root / "export" / "heap", root / "out", {}
    for patient_id, gy in {"007": 10, "7": None, "=../x": 12, "flagged": 13, "crash": 1, "bug": 1}.items():
        made[patient_id] = patient(heap, patient_id, gy)
    for patient_id in ("by-reference", "by-frame", "two-cts", "replan", "mip", "more-plans", "other-phase"):
        made[patient_id] = patient(heap, patient_id, 20)
    made["by-reference"].second = made["by-reference"].ct()
    made["by-reference"].plan_on(made["by-reference"].second)
    made["by-frame"].ct(FrameOfReferenceUID="1.2.9")
    made["two-cts"].ct()
    made["replan"].dose(5, plans=["1.9"])
    made["mip"].ct(SeriesDescription="MIP")
    for plan_uid in ("1.7", "1.8"):
        made["more-plans"].plan_on("1.6", SOPInstanceUID=plan_uid)
    made["other-phase"].plan_on("1.6")
    copied = patient(heap, "copied", 20)
    for path in (copied.dose_path, *copied.slices[:2]):
        shutil.copy(path, heap / f"copy of {path.name}")
    patient(heap, "two-without-dose").ct()
    patient(heap, "elsewhere").dose(5, FrameOfReferenceUID="1.2.9")
    patient(heap, "relative").dose(5, DoseUnits="RELATIVE")
    patient(heap, "fraction").dose(2, summation="FRACTION_SESSION", group=1)
    for patient_id, numbers, has_plan in (
        ("beams", (1, 2), True),
        ("one-beam", (1,), True),
        ("no-plan", (1, 2), False),
    ):
        beams = patient(heap, patient_id)
        for number in numbers:
            beams.dose(10 * number, summation="BEAM", group=1, beams=[number])
        if has_plan:
            beams.plan_on(beams.series)
    patient(heap, "two-people", 10)
    Patient(heap, "two-people", PatientName="Other^Person", PatientBirthDate="19600101", IssuerOfPatientID="B").ct()
    patient(heap, "Flagged", 14)
    patient(heap, "gap").slices[2].unlink()
    patient(root / "export" / NAME / "ct", "damaged")
    (root / "export" / NAME / f"RD.{NAME}.dcm").write_bytes(b"\0" * 50)
    (heap / f"{NAME}.dcm").write_bytes(b"\0" * 50)
    (heap / "notes.txt").write_text("Not DICOM")
    totals = run(root / "export", output, workers=LocalWorkers(2))
    return SimpleNamespace(output=output, made=made, totals=totals)


@pytest.mark.slow
def test_each_dose_is_paired_with_its_ct(jumble):
    rows, made = hearts(jumble.output), jumble.made
    assert {patient_id: row["Mean[Gy]"] for patient_id, row in rows.items()} == {
        **{"007": "10.0", "7": "", "'=../x": "12.0", "flagged": "13.0", "Flagged": "14.0", "beams": "30.0"},
        **dict.fromkeys(("by-reference", "by-frame", "mip", "more-plans", "other-phase", "copied"), "20.0"),
    }
    assert {(row["volume_ml"], row["model_version"]) for row in rows.values()} == {("0.6", "box-1")}
    assert (rows["by-reference"]["paired_by"], rows["by-frame"]["paired_by"]) == ("references", "frame of reference")
    assert rows["by-reference"]["ct_series_uid"] == made["by-reference"].second
    assert rows["by-frame"]["ct_series_uid"] == made["by-frame"].series
    assert rows["007"]["dose_uid"] == dcmread(made["007"].dose_path).SOPInstanceUID
    assert (rows["7"]["dose"], rows["flagged"]["flags"]) == ("none", "It is small.")
    codes = {patient_id: row["flags"] for patient_id, row in overview(jumble.output).items() if row["flags"]}
    assert codes == {
        "flagged": "volume:Heart",
        "more-plans": "plans_without_dose",
        "other-phase": "ct_assumed",
    }
    artery = next(row for row in table(jumble.output / "results.csv") if row["structure"] == "A_LAD")
    assert (artery["width_mm"], artery["Mean[Gy] low"]) == ("10.0", "10.0")


@pytest.mark.slow
def test_what_is_ambiguous_or_damaged_costs_that_patient_alone(jumble):
    causes = {
        "two-cts": RecordNote(RecordReason.SEVERAL_CTS, "2"),
        "two-without-dose": RecordNote(RecordReason.NO_DOSE_TO_CHOOSE_BY, "2"),
        "replan": RecordNote(RecordReason.SEVERAL_PLANS, "2 plans"),
        "elsewhere": RecordNote(RecordReason.NO_CT_IN_FRAME),
        "two-people": RecordNote(RecordReason.TWO_PEOPLE),
        "one-beam": RecordNote(RecordReason.MISSING_BEAMS, "beam 2"),
        "no-plan": RecordNote(RecordReason.UNKNOWN_BEAMS, "beam"),
        "relative": "RELATIVE",
        "fraction": "single fraction",
        "gap": "missing",
        "damaged": "damaged",
        "crash": "crashed",
        "bug": "crashed (KeyError",
        "": "no one patient's: 1",
    }
    found = problems(jumble.output)
    assert found.keys() == causes.keys()
    assert [patient_id for patient_id, words in causes.items() if str(words) not in found[patient_id]] == []
    assert (jumble.totals.measured, jumble.totals.with_dose, jumble.totals.problems) == (12, 11, 13)
    assert overview(jumble.output).keys() == {*hearts(jumble.output), *found} - {""}


@pytest.mark.slow
def test_the_output_is_private_and_names_no_one(jumble):
    everything = [jumble.output, *jumble.output.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in everything} == {0o700, 0o600}
    assert not holding(jumble.output, NAME, BORN)
    folders = {jumble.output / row["folder"] for row in hearts(jumble.output).values()}
    assert folders == set((jumble.output / "patients").iterdir())
    assert len({str(folder).lower() for folder in folders}) == len(folders)
    assert all(
        {path.name for path in folder.iterdir()} - {"dvh.csv"} == {"rtstruct.dcm", "contours.png"} for folder in folders
    )
    assert dcmread(jumble.output / "patients/007/rtstruct.dcm").PatientID == "007"
    assert (
        f'src="{hearts(jumble.output)["flagged"]["folder"]}/contours.png"'
        in (jumble.output / "summary.html").read_text()
    )


@pytest.mark.slow
def test_killed_and_started_again_it_goes_on_where_it_was(tmp_path):
    export, output = tmp_path / "export", tmp_path / "out"
    for patient_id in ("a", "slow", "z"):
        patient(export, patient_id, 10)
    code = "import sys; from tests.cohort.stand_in import *; from contournode.cohort.workers import *; "
    code += "run(Path(sys.argv[1]), Path(sys.argv[2]), workers=LocalWorkers(1))"
    with subprocess.Popen([sys.executable, "-c", code, export, output], cwd=Path(__file__).parents[2]) as first:
        try:
            wait_for(lambda: len(tries(output)) == 2, seconds=120)
            with pytest.raises(ContournodeError, match="Another run"):
                run(export, output)
        finally:
            first.kill()
    worker = Path(f"/proc/{tries(output)[1][1]}/cmdline")
    wait_for(lambda: not worker.exists() or not worker.read_bytes())
    (tmp_path / "go").touch()
    run(export, output)
    assert contoured(output) == ["a", "slow", "slow", "z"]
    assert list(hearts(output)) == ["a", "slow", "z"]


class FragileWorkers(LocalWorkers):
    """A file named fatal.dcm ends the worker that lists it."""

    def submit(self, function, task, deadline_seconds):
        if isinstance(task, list) and any(path.name == "fatal.dcm" for path, _ in task):
            return super().submit(os._exit, 1, deadline_seconds)
        return super().submit(function, task, deadline_seconds)


@pytest.mark.slow
def test_a_file_that_ends_the_worker_which_lists_it_costs_its_patient_alone(tmp_path):
    export = ExportFolder(tmp_path, folder := CohortFolder(tmp_path / "out"))
    for patient_id in ("a", "b"):
        first, *others = patient(tmp_path / patient_id, patient_id).slices
        for path in others:
            path.unlink()
    fatal = shutil.copy(first, first.with_name("fatal.dcm"))
    with open_journal(folder, None) as journal, closing(FragileWorkers(1)) as workers:
        assert export.list_patient_ids(journal, workers, Aliases(), print) == ["a", "b"]
        a, b = (export.fetch(WantedPatient(Aliases().of(each))).exported for each in "ab")
        assert (len(a), set(b)) == (1, {first, fatal})


@pytest.mark.slow
def test_a_hung_worker_is_ended(tmp_path):
    patient(tmp_path / "export", "slow")
    run(tmp_path / "export", tmp_path / "out", workers=LocalWorkers(1), config=Config(worker={"deadline_seconds": 0.5}))
    assert "deadline" in problems(tmp_path / "out")["slow"]


def test_the_summary_shows_the_fifty_most_doubtful(tmp_path):
    kept = KeptPatient("patients/a", KeptCt("1"), KeptContours("", "m", "m", {}, [], []), KeptTreatment("", "", {}, {}))
    with open_journal(CohortFolder(tmp_path), None) as journal:
        journal.database.execute("PRAGMA synchronous = OFF")
        journal.list_patients((ListedPatient(f"<{number}>"), False) for number in range(200))
        for number in range(200):
            row = {"structure": "Heart", "contours": "automatic"}
            row |= {"volume_ml": 70 if number in (150, 151) else 600 + number, "Mean[Gy]": 60 if number == 160 else 2}
            row |= {"cut_off": "yes" if number in (151, 170) else "no", "Max[Gy]": 80 if number == 170 else 20}
            flags = [PatientFlag("noise", "Noisy.", is_serious=number < 60)]
            measurement = PatientMeasurement({"Heart": row}, flags, {"contours": "automatic"})
            journal.record(f"<{number}>", PatientOutcome("1", kept, measurement=measurement))
        assert write_outputs(DoseRequest(("Mean[Gy]", "Max[Gy]")), journal, {}, {}, LooseEnds()).to_review == 63
    assert overview(tmp_path)["<160>"]["flags"] == "noise;outlier"
    review = table(tmp_path / "review.csv")
    assert [row["patient_id"] for row in (review[0], *review[-2:])] == ["<150>", "<160>", "<170>"]
    page = (tmp_path / "summary.html").read_text()
    assert (page.count("<img"), "<150>" in page) == (50, False)
    assert "Heart has volume_ml 70," in page


def test_time_left_comes_from_this_runs_pace():
    said, times = [], iter([0, 60, 120])
    progress = CohortProgress(200, 100, said.append, lambda: next(times))
    progress.add(has_problem=False)
    progress.add(has_problem=True)
    assert said[-1] == "102 of 200 patients, 1 with no result; about 1 h 38 min left."


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "one source"),
        (("--pacs", "archive"), "one source"),
        ((".", "--metrics", "V20"), "not a known metric"),
        ((".", "--workers", 2, "--scheduler", "tcp://127.0.0.1:1"), "not both"),
        (("nowhere",), "not a folder"),
        (("out/patients",), "would write into the export"),
        ((".", "--pseudonyms", "out/key.csv"), "outside"),
        (("--pacs", "archive", "--patients", "ids.txt"), "[[pacs]]"),
    ],
)
def test_wrong_usage(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    Path("ids.txt").write_text("1")
    assert cause in command(capsys, "cohort", "-o", "out", *arguments, status=2).err
    assert not Path("out").exists()
