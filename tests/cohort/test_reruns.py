"""What a later run does again, and what it leaves alone."""

import shutil
import tarfile
from pathlib import Path

import pytest
from pydicom import dcmread

from contournode.cohort import measuring
from contournode.dose import dosimeter
from contournode.errors import ConfigError, SourceLostError
from tests.cohort.archives import SparingArchive
from tests.cohort.stand_in import block, contoured, hearts, means, overview, patient, problems, run, table
from tests.dose.files import item, slope

pytestmark = pytest.mark.slow


@pytest.fixture
def export(tmp_path):
    return tmp_path / "export"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".cohort" not in path.parts}


def test_only_a_changed_ct_is_contoured_again(export):
    output = export / "out"
    made = {each: patient(export, each, 10) for each in ("same", "mended", "spoilt", "replanned", "edited", "unlisted")}
    replan = made["mended"].dose(5, plans=["1.9"])
    run(export, output)
    replan.unlink()
    second_dose = made["spoilt"].dose(5, plans=["1.9"])
    made["replanned"].dose_path.unlink()
    made["replanned"].dose(66, plans=["1.9"])
    image = dcmread(path := made["edited"].slices[1])
    image.PixelData = image.PixelData[2:] + image.PixelData[:2]
    image.save_as(path)
    run(export, output, ["same", "mended", "spoilt", "replanned", "edited", "absent"])
    assert means(output) == {"same": "10.0", "mended": "10.0", "replanned": "66.0", "edited": "10.0"}
    assert list(problems(output)) == ["spoilt", "absent"]
    assert not (output / "patients/spoilt/dvh.csv").exists()
    second_dose.unlink()
    run(export, output)
    assert means(output).keys() == made.keys()
    assert contoured(output) == ["edited", "replanned", "same", "spoilt", "unlisted", "mended", "edited"]
    with pytest.raises(ConfigError, match="template"):
        run(export, output, template="cardiac")
    with pytest.raises(ConfigError, match="template"):
        run(None, output, template="cardiac")
    with pytest.raises(ConfigError, match="--sum"):
        run(None, output, add_plans=True)


def test_new_metrics_need_no_source_and_no_sampling(export, output, monkeypatch):
    patient(export, "a", 10)
    run(export, output)
    shutil.rmtree(export)
    shutil.copytree(output, moved := output.with_name("moved"), copy_function=shutil.copyfile)
    monkeypatch.delattr(dosimeter, "sample")
    monkeypatch.delattr(measuring, "read_structures")
    run(None, moved, metrics=("Max[Gy]", "V5Gy[cc]"))
    assert [hearts(moved)["a"][name] for name in ("Max[Gy]", "V5Gy[cc]")] == ["10.0", "0.6"]
    monkeypatch.undo()
    next(moved.rglob("samples.npz")).write_bytes(b"PK")
    run(None, moved, alpha_beta_gy=3, fractions=2)
    assert means(moved) == {"a": "16.0"}
    assert float(table(moved / "patients/a/dvh.csv")[-1]["Dose[Gy]"]) == pytest.approx(16, abs=0.1)
    assert contoured(output) == ["a"]


@pytest.mark.parametrize("is_missing", [False, True])
def test_a_share_that_is_not_mounted_changes_nothing(export, output, is_missing):
    patient(export, "a", 10)
    run(export, output, ["a"])
    before = files_of(output)
    export.rename(export.with_name("away"))
    if not is_missing:
        export.mkdir()
    for ids in (["a"], None):
        with pytest.raises(SourceLostError):
            run(export, output, ids)
        assert files_of(output) == before


def test_files_that_are_gone_or_damaged_remove_no_result(export, output):
    made = {each: patient(export / each, each, 10) for each in ("all", "ct", "slice", "dose", "cut", "link", "kept")}
    run(export, output)
    shutil.copytree(export, whole := export.with_name("whole"))
    shutil.rmtree(export / "all")
    for path in (*made["ct"].slices, made["slice"].slices[0], made["dose"].dose_path, made["link"].slices[0]):
        path.unlink()
    made["link"].slices[0].symlink_to("/nowhere/at/all")
    made["cut"].dose_path.write_bytes(made["cut"].dose_path.read_bytes()[:-500])
    assert run(export, output, metrics=("Mean[Gy]", "Min[Gy]")).incomplete == 6
    assert {row["Min[Gy]"] for row in hearts(output).values()} == {"10.0"}
    flags = {patient_id: row["flags"] for patient_id, row in overview(output).items()}
    assert flags == dict.fromkeys(made, "source_incomplete") | {"kept": ""}
    assert run(None, output).incomplete == 6
    shutil.rmtree(output / "patients/dose")  # which is how the user says that the dose is meant to be gone
    run(export, output)
    assert means(output)["dose"] == ""
    assert (run(whole, output).incomplete, set(means(output).values())) == (0, {"10.0"})
    assert contoured(output)[len(made) :] == ["dose"]


def test_the_users_own_and_edited_files_are_never_replaced(export, output):
    made = patient(output / "patients", "a", 10)
    shutil.copytree(output / "patients", export)
    with pytest.raises(ConfigError, match="your own files"):
        run(output, output)
    assert all(path.exists() for path in made.slices)
    shutil.rmtree(output)
    run(export, output)
    for name in ("results.csv", "patients/a/rtstruct.dcm", "patients/a/notes.txt"):
        with (output / name).open("ab") as file:
            file.write(b"mine")
    before = files_of(output)
    with pytest.raises(ConfigError, match=r"results\.csv was changed"):
        run(export, output)
    assert files_of(output) == before
    (output / "results.csv").rename(output / "mine.csv")
    run(export, output)
    assert overview(output)["a"]["flags"] == "edited_in_place"
    shutil.rmtree(export)
    patient(export, "a", 20)
    run(export, output)
    assert "rtstruct.dcm may hold your changes" in problems(output)["a"]
    assert all((output / "patients/a" / name).read_bytes().endswith(b"mine") for name in ("rtstruct.dcm", "notes.txt"))


def test_a_corrected_set_replaces_the_automatic_one_of_its_ct(export, output):
    a, b = patient(export, "a", 10), patient(export, "b", 10)
    a.plan_on(a.series, {"PTV": block(1), "GTV": block(1)})
    run(export, output)
    first = a.structures(a.series, {"heart": block(4), "GTV_new": block(2)}, output / "corrected/any name.dcm")
    shutil.copy(first, first.with_name("copy.dcm"))
    other_phase = b.structures("1.2.9", {"Heart": block(4)}, output / "corrected/b.dcm")
    assert run(None, output).loose_ends.unused_corrections == [other_phase]
    row, untouched = overview(output).values()
    assert [row[name] for name in ("contours", "Heart volume_ml", "A_LAD volume_ml")] == ["corrected", "0.384", ""]
    assert (row["GTV roi"], row["PTV roi"], "GTV_2 roi" in row) == ("GTV_new", "PTV", False)
    assert (untouched["contours"], untouched["Heart volume_ml"]) == ("automatic", "0.6")
    a.structures(a.series, {"Heart": block(3)}, first)
    run(None, output)
    assert "2 sets" in problems(output)["a"]
    shutil.rmtree(output / "corrected")
    run(None, output)
    assert (hearts(output)["a"]["volume_ml"], contoured(output)) == ("0.6", ["a", "b"])


def test_only_the_structures_that_were_corrected_are_sampled_again(export, output, monkeypatch):
    patient(export, "a", slope)
    run(export, output)
    before, sampled, sample = overview(output)["a"], [], dosimeter.sample
    edited = dcmread(output / "patients/a/rtstruct.dcm")
    del edited.ROIContourSequence[0].ContourSequence[0]
    edited.save_as(output / "corrected/a.dcm")
    monkeypatch.setattr(dosimeter, "sample", lambda own, dose: sampled.append(own.name) or sample(own, dose))
    run(None, output)
    after = overview(output)["a"]
    assert (sampled, after["A_LAD Mean[Gy]"]) == (["Heart"], before["A_LAD Mean[Gy]"])
    assert float(after["Heart Mean[Gy]"]) == pytest.approx(slope(0, 0, 6), abs=0.02)


@pytest.fixture
def old_study(tmp_path):
    """Version 0.2.0 wrote it from the export beside it, with this stand-in in place of the models."""
    with tarfile.open(Path(__file__).with_name("study_0_2_0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "study"


def test_a_study_of_the_last_release_goes_on_from_a_pacs_with_one_image_of_the_ct(old_study, export):
    with SparingArchive(export) as archive:
        run(archive.settings(), old_study, ["007"], metrics=("Max[Gy]",))
    assert (hearts(old_study)["007"]["Max[Gy]"], archive.sent.count("CT"), contoured(old_study)) == ("60.0", 1, [])


def test_a_study_of_the_last_release_opens_and_goes_on(old_study, export):
    output = old_study
    before, rows = files_of(output), table(output / "results.csv")
    run(None, output)
    assert [{key: row[key] for key in rows[0]} for row in table(output / "results.csv")] == rows
    assert list(problems(output)) == ["two-cts"]
    run(None, output, metrics=("Max[Gy]",))
    assert "0.2.0 kept no dose" in problems(output)["007"]
    patient(export, "new", 30)
    run(export, output, metrics=("Mean[Gy]", "Max[Gy]"))
    assert means(output) == {"007": "60.0", "flagged": "20.0", "new": "30.0", "no-dose": ""}
    found = overview(output)
    assert [found["007"][name] for name in ("Heart Max[Gy]", "fractions", "flags")] == ["60.0", "30", "other_models"]
    assert [row["patient_id"] for row in table(output / "review.csv")] == ["flagged"]
    assert contoured(output) == ["new"]
    for path, content in before.items():
        assert (output / "from-0.2.0" / path.name if path.parent == output else path).read_bytes() == content


def test_a_dose_does_not_stand_once_the_source_shows_that_it_is_out_of_date(export, output):
    made = {each: patient(export / each, each) for each in ("rejected", "replanned", "boosted", "wrong-id")}
    for each in made.values():
        each.plan_path = each.plan_on(each.series, SOPInstanceUID="1.7")
        each.dose_path = each.dose(50, plans=["1.7"])
    run(export, output)
    rejected, replanned, boosted, _ = made.values()
    for path in (rejected.dose_path, replanned.dose_path, replanned.plan_path):
        path.unlink()
    replanned.plan_on(replanned.series, SOPInstanceUID="1.8")
    prior = item(ReferencedSOPInstanceUID="1.7", RTPlanRelationship="PRIOR")
    boosted.plan_on(boosted.series, SOPInstanceUID="1.8", RTPlanLabel="Boost", ReferencedRTPlanSequence=[prior])
    edits = {path: {"PatientID": "right-id"} for path in (export / "wrong-id").iterdir()}
    for path, values in (edits | {rejected.plan_path: {"ApprovalStatus": "REJECTED"}}).items():
        (dataset := dcmread(path)).update(values)
        dataset.save_as(path)
    run(export, output)
    assert means(output) == {"rejected": "", "replanned": "", "right-id": "50.0", "wrong-id": "50.0"}
    assert [overview(output)[each]["flags"] for each in ("right-id", "wrong-id")] == ["", "source_incomplete;same_ct"]
    assert "Boost" in problems(output)["boosted"]
