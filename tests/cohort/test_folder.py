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

from contournode.cohort.export import Export
from contournode.cohort.journal import open_journal
from contournode.cohort.outputs import write_outputs
from contournode.cohort.running import Progress
from contournode.cohort.study import Outcome, Study
from contournode.cohort.workers import LocalWorkers
from contournode.config import Config
from contournode.errors import ConfigError, ContournodeError
from tests.cli.running import run as command
from tests.cohort.stand_in import NAME, hearts, patient, problems, run, table, tries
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
    beams = patient(heap, "beams")
    for number in (1, 2):
        beams.dose(10 * number, summation="BEAM", group=1, beams=[number])
    patient(heap, "gap").slices[2].unlink()
    patient(root / "export" / NAME / "ct", "damaged")
    (root / "export" / NAME / f"RD.{NAME}.dcm").write_bytes(b"\0" * 50)
    (heap / f"{NAME}.dcm").write_bytes(b"\0" * 50)
    (heap / "notes.txt").write_text("Not DICOM")
    totals = run(Export(root / "export"), output, workers=LocalWorkers(2))
    return SimpleNamespace(output=output, made=made, totals=totals)


def test_each_dose_is_paired_with_its_ct(jumble):
    rows, made = hearts(jumble.output), jumble.made
    assert {patient_id: row["Mean[Gy]"] for patient_id, row in rows.items()} == {
        **{"007": "10.0", "7": "", "'=../x": "12.0", "flagged": "13.0", "beams": "30.0"},
        **dict.fromkeys(("by-reference", "by-frame", "mip", "more-plans", "other-phase", "copied"), "20.0"),
    }
    assert {(row["volume_ml"], row["model_version"]) for row in rows.values()} == {("0.6", "box-1")}
    assert (rows["by-reference"]["paired_by"], rows["by-frame"]["paired_by"]) == ("references", "frame of reference")
    assert rows["by-reference"]["ct_series_uid"] == made["by-reference"].second
    assert rows["by-frame"]["ct_series_uid"] == made["by-frame"].series
    assert rows["007"]["dose_uid"] == dcmread(made["007"].dose_path).SOPInstanceUID
    assert (rows["7"]["dose"], rows["flagged"]["flags"]) == ("none", "It is small.")
    assert "2 plans" in rows["more-plans"]["flags"]
    assert ("another CT series" in rows["other-phase"]["flags"], rows["by-reference"]["flags"]) == (True, "")
    artery = next(row for row in table(jumble.output / "results.csv") if row["structure"] == "A_LAD")
    assert (artery["width_mm"], artery["Mean[Gy] low"]) == ("10.0", "10.0")


def test_what_is_ambiguous_or_damaged_costs_that_patient_alone(jumble):
    causes = {
        "two-cts": "fits 2 CT series",
        "two-without-dose": "2 CT series and no dose",
        "replan": "do not refer to one plan",
        "elsewhere": "No CT is in the dose's frame",
        "relative": "RELATIVE",
        "fraction": "single fraction",
        "gap": "missing",
        "damaged": "damaged",
        "crash": "crashed",
        "bug": "crashed (KeyError)",
        "": "no one patient's: 1",
    }
    found = problems(jumble.output)
    assert found.keys() == causes.keys()
    assert [patient_id for patient_id, words in causes.items() if words not in found[patient_id]] == []
    assert (jumble.totals.measured, jumble.totals.with_dose, jumble.totals.problems) == (11, 10, 10)


def test_the_output_is_private_and_names_no_one(jumble):
    everything = [jumble.output, *jumble.output.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in everything} == {0o700, 0o600}
    for path in filter(Path.is_file, everything):
        assert not any(secret in path.read_bytes() for secret in (NAME.encode(), b"19010203")), path
    folders = {jumble.output / row["folder"] for row in hearts(jumble.output).values()}
    assert folders == set((jumble.output / "patients").iterdir())
    assert all({path.name for path in folder.iterdir()} == {"rtstruct.dcm", "contours.png"} for folder in folders)
    assert dcmread(jumble.output / "patients/007/rtstruct.dcm").PatientID == "007"
    assert 'src="patients/flagged/contours.png"' in (jumble.output / "summary.html").read_text()


def test_killed_and_started_again_it_goes_on_where_it_was(tmp_path):
    export, output = tmp_path / "export", tmp_path / "out"
    for patient_id in ("a", "slow", "z"):
        patient(export, patient_id, 10)
    code = "import sys; from tests.cohort.stand_in import *; from contournode.cohort.export import *; "
    code += "run(Export(Path(sys.argv[1])), Path(sys.argv[2]))"
    with subprocess.Popen([sys.executable, "-c", code, export, output], cwd=Path(__file__).parents[2]) as first:
        try:
            wait_for(lambda: len(tries(output)) == 2, seconds=120)
            with pytest.raises(ContournodeError, match="Another run"):
                run(Export(export), output)
        finally:
            first.kill()
    worker = Path(f"/proc/{tries(output)[1][1]}/cmdline")
    wait_for(lambda: not worker.exists() or not worker.read_bytes())
    (tmp_path / "go").touch()
    run(Export(export), output)
    assert [patient_id for patient_id, _ in tries(output)] == ["a", "slow", "slow", "z"]
    assert list(hearts(output)) == ["a", "slow", "z"]


def test_a_later_run_redoes_only_who_has_changed_and_mixes_no_settings(tmp_path):
    export, output = tmp_path / "export", tmp_path / "export" / "out"
    made = {patient_id: patient(export, patient_id, 10) for patient_id in ("same", "mended", "spoilt", "unlisted")}
    replan = made["mended"].dose(5, plans=["1.9"])
    run(Export(export), output)
    replan.unlink()
    made["spoilt"].ct()
    run(Export(export, ["same", "mended", "spoilt", "absent"]), output)
    assert [patient_id for patient_id, _ in tries(output)] == ["same", "spoilt", "unlisted", "mended"]
    assert (list(hearts(output)), list(problems(output))) == (["same", "mended"], ["spoilt", "absent"])
    assert not (output / "patients" / "spoilt").exists()
    with pytest.raises(ConfigError, match="metrics"):
        run(Export(export), output, metrics=("Max[Gy]",))


class FragileWorkers(LocalWorkers):
    """A file named fatal.dcm ends the worker that lists it."""

    def submit(self, function, task, deadline_seconds):
        if isinstance(task, list) and any(path.name == "fatal.dcm" for path, _ in task):
            return super().submit(os._exit, 1, deadline_seconds)
        return super().submit(function, task, deadline_seconds)


def test_a_file_that_ends_the_worker_which_lists_it_costs_its_patient_alone(tmp_path):
    export = Export(tmp_path)
    for patient_id in ("a", "b"):
        first, *others = patient(tmp_path / patient_id, patient_id).slices
        for path in others:
            path.unlink()
    fatal = shutil.copy(first, first.with_name("fatal.dcm"))
    with open_journal(tmp_path / "out") as journal, closing(FragileWorkers(1)) as workers:
        assert [name for name, _ in export.patients(journal, workers, tmp_path / "out", print)] == ["a", "b"]
        assert (len(export.fetch("a")), set(export.fetch("b"))) == (1, {first, fatal})


def test_a_hung_worker_is_ended_and_eqd2_takes_each_plans_fractions(tmp_path):
    export, output = tmp_path / "export", tmp_path / "out"
    patient(export, "slow")
    run(Export(export), output, config=Config(worker={"deadline_seconds": 0.5}))
    assert "deadline" in problems(output)["slow"]
    planned = patient(export, "planned", 90)
    planned.plan_on(planned.series)
    patient(export, "no-plan", 90)
    run(Export(export, ["planned", "no-plan"]), output, alpha_beta_gy=3)
    row = hearts(output)["planned"]
    assert (row["Mean[Gy]"], row["dose"]) == ("108.0", "EQD2 (30 fractions, alpha/beta 3 Gy) of a plan")
    assert "number of fractions" in problems(output)["no-plan"]


def test_the_summary_shows_the_fifty_most_doubtful(tmp_path):
    study = Study(tmp_path, ("Mean[Gy]", "Max[Gy]"))
    with open_journal(tmp_path) as journal:
        journal.database.execute("PRAGMA synchronous = OFF")
        journal.list_patients((f"<{number}>", "") for number in range(200))
        for number in range(200):
            row = {"patient_id": f"<{number}>", "structure": "Heart", "dose_uid": "1", "model_version": "m"}
            row |= {"volume_ml": 70 if number in (150, 151) else 600 + number, "Mean[Gy]": 60 if number == 160 else 2}
            row |= {"cut_off": "yes" if number in (151, 170) else "no", "Max[Gy]": 80 if number == 170 else 20}
            journal.record(row["patient_id"], Outcome([row], flags=["Noisy."] * (number < 60)))
        assert write_outputs(study, journal, 0).to_review == 63
    review = table(tmp_path / "review.csv")
    assert [row["patient_id"] for row in (review[0], *review[-2:])] == ["<150>", "<160>", "<170>"]
    page = (tmp_path / "summary.html").read_text()
    assert (page.count("<img"), "<150>" in page) == (50, False)
    assert "Heart has volume_ml 70," in page


def test_time_left_comes_from_this_runs_pace():
    said, times = [], iter([0, 60, 120])
    progress = Progress(200, 100, said.append, lambda: next(times))
    progress.add(Outcome())
    progress.add(Outcome(problem="None."))
    assert said[-1] == "102 of 200 patients, 1 with no result; about 1 h 38 min left."


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "one source"),
        (("--pacs", "archive"), "one source"),
        ((".", "--metrics", "V20"), "not a known metric"),
        ((".", "--workers", 2, "--scheduler", "tcp://127.0.0.1:1"), "not both"),
        (("nowhere",), "not a folder"),
        (("--pacs", "archive", "--patients", "ids.txt"), "[[pacs]]"),
    ],
)
def test_wrong_usage(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    Path("ids.txt").write_text("1")
    assert cause in command(capsys, "cohort", "-o", "out", *arguments, status=2).err
    assert not Path("out").exists()
