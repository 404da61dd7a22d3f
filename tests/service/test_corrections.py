import json
import os
import signal
from copy import deepcopy
from functools import partial

import pytest
from pydicom import Dataset, dcmread
from typer.testing import CliRunner

from contournode.cli.main import app
from contournode.datasets.index import read_index
from contournode.errors import ContournodeError
from contournode.service.retention import delete_expired_images
from contournode.service.review.corrections import MAX_STARTS, Corrections
from contournode.service.rt_objects import delete_expired_returns
from contournode.storage import reports
from contournode.storage.tables import ReturnedSet
from tests.service import peers
from tests.service.sketcher import SketchingBench, exported, shifted

pytestmark = pytest.mark.slow

SETTINGS = """
[corrections]
keep_cases = true

[templates.dutch]
structures = [{ name = "Hart", source = "Heart" }, { name = "Myelum", source = "SpinalCord" }]

[[rules]]
called_ae_title = "DUTCH"
template = "dutch"
[[rules]]
called_ae_title = "TREND_A"
template = "dutch"
thoracic_model = "a"
[[rules]]
called_ae_title = "TREND_B"
thoracic_model = "b"
"""


class Reviewed(SketchingBench):
    def __enter__(self):
        super().__enter__()
        self.corrections = Corrections(self.config, self.data, self.job_log, self.stopping)
        self._stack.callback(self.corrections.close)
        return self

    def export(self, images, **attributes):
        return exported(self.job(images)["rtstruct_file"], **attributes)

    def examine(self):
        assert not all(self.corrections.step() for _ in range(20))
        with self.job_log.read() as session:
            return reports.list_returned(session, limit=1)[0]

    def review(self, rtstruct):
        with self.job_log.read() as session:
            jobs = reports.count_in_every_state(session)
        assert self.send_back(rtstruct) == [0]
        returned = self.examine()
        self.finish()
        with self.job_log.read() as session:
            assert reports.count_in_every_state(session) == jobs
        return returned

    def run(self, *arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--config", self.config_file], catch_exceptions=False)
        return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Reviewed(tmp_path_factory.mktemp("corrections"), SETTINGS) as node:
        yield node


def figures(edits):
    return {edit["structure"]: (edit["change"], edit["dice"], edit["added_path_mm"]) for edit in edits}


def predecessor(uid):
    item = Dataset()
    item.ReferencedSOPInstanceUID = uid
    return [item]


def test_an_edit_is_measured_through_a_templates_names(node):
    images = node.contoured(called="DUTCH")
    before = node.job(images)
    returned = node.review(shifted(node.export(images), 4))
    job = node.job(images)
    assert (returned["state"], returned["job"], job["timeline"]) == ("measured", job["id"], before["timeline"])
    # An 8 mm box moved by 4 mm. On each of 8 slices, over 2 mm from the old outline lie the new far side (8 mm),
    # the last 2 mm of the top and the bottom (4 mm), and the middle of the new near side (4 mm).
    assert figures(job["edits"]) == {"Heart": ("edited", 0.5, 8 * 16), "SpinalCord": ("unchanged", 1, 0)}
    assert [edit["roi_name"] for edit in job["edits"]] == ["Hart", "Myelum"]
    assert 0.5 < job["edits"][0]["surface_dice"] < 0.9


def test_an_echo_is_no_correction_even_if_rounded_and_an_approval_counts(node):
    images = node.contoured()
    assert node.review(dcmread(node.job(images)["rtstruct_file"]))["state"] == "unedited"
    assert node.review(shifted(node.export(images), 0.35))["state"] == "unedited"
    assert node.job(images)["edits"] == [] and not list(node.data.corrected.glob(f"{node.job(images)['id']:06d}*"))
    assert node.review(node.export(images, ApprovalStatus="APPROVED"))["reason"] == "2 unchanged."


def test_an_edit_under_our_own_uid_counts_once_and_a_later_echo_does_not_undo_it(node):
    images = node.contoured()
    ours = dcmread(node.job(images)["rtstruct_file"])
    for rtstruct in (edited := shifted(deepcopy(ours), 1, roi=1), edited, ours):
        node.review(rtstruct)
    job = node.job(images)
    assert [each["state"] for each in job["returned"]] == ["measured", "unedited"]
    assert job["edits"][1]["dice"] == pytest.approx(0.5)


def test_renamed_deleted_and_foreign_rois(node):
    images = node.contoured(called="DUTCH")
    rtstruct = shifted(shifted(node.export(images), 2), 0, roi=1, z_mm=1.5)
    heart, other = rtstruct.StructureSetROISequence
    heart.ROIName, other.ROIName, other.ReferencedFrameOfReferenceUID = "HEART", "GTV on MR", "1.2.3"
    edits = node.review(rtstruct)["edits"]
    assert [(edit["change"], edit["dice"]) for edit in edits] == [("edited", pytest.approx(0.75)), ("removed", None)]


def test_the_frame_of_reference_serves_where_no_series_is_named_unless_it_is_shared(node):
    images = node.contoured()
    rtstruct = shifted(node.export(images, ReferencedFrameOfReferenceSequence=[]), 2)
    assert node.review(rtstruct)["job"] == node.job(images)["id"]
    node.contoured(peers.series(FrameOfReferenceUID=images[0].FrameOfReferenceUID))
    assert "several jobs" in node.review(shifted(rtstruct, 1))["reason"]


def test_what_corrects_nothing_is_listed_with_the_cause(node):
    images = node.contoured()
    stranger = node.export(images)
    stranger.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0].RTReferencedSeriesSequence[
        0
    ].SeriesInstanceUID = "1.2.3"
    markers = node.export(images)
    for number, roi in enumerate(markers.StructureSetROISequence):
        roi.ROIName = f"Marker {number}"
    hollow = node.export(images)
    del hollow.StructureSetROISequence
    for rtstruct, state, words in (
        (stranger, "unmatched", "no series that this node has contoured"),
        (shifted(node.export(images, PatientID="OTHER"), 2), "unmatched", "another Patient ID"),
        (markers, "unmatched", "none of the node's structures"),
        (
            shifted(node.export(images), 2, z_mm=1.5),
            "failed",
            "The structure set has contours of Heart that lie between",
        ),
        (hollow, "failed", "no usable Structure Set ROI Sequence"),
    ):
        returned = node.review(rtstruct)
        assert returned["state"] == state and words in returned["reason"]
    assert node.job(images)["edits"] == [] and "another Patient ID" in node.run("corrections")


def test_a_review_that_comes_before_its_ct_counts_as_if_it_had_come_after(node):
    model, images = node.contoured(), peers.series()
    rtstruct = shifted(node.export(model), 2)
    study = rtstruct.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
    study.RTReferencedSeriesSequence[0].SeriesInstanceUID = images[0].SeriesInstanceUID
    for roi in rtstruct.StructureSetROISequence:
        roi.ReferencedFrameOfReferenceUID = images[0].FrameOfReferenceUID
    assert node.review(rtstruct)["state"] == "unmatched"
    node.contoured(images)
    assert (node.examine()["state"], node.job(images)["edits"][0]["dice"]) == ("measured", pytest.approx(0.75))


def drawn_by_the_clinic(node, images, **attributes):
    """The same organs on the same CT, with no trace of the node."""
    rtstruct = shifted(
        shifted(node.export(images, Manufacturer="TPS", StructureSetDescription="", **attributes), 2), 2, roi=1
    )
    for roi in rtstruct.StructureSetROISequence:
        del roi.ROIGenerationDescription
    return rtstruct


@pytest.mark.parametrize(
    "attributes",
    [{}, {"StructureSetDate": ""}, {"StructureSetDate": "20190304", "ApprovalStatus": "APPROVED"}],
    ids=["of today", "undated", "old and approved"],
)
def test_the_clinics_own_set_is_no_correction_and_is_not_kept_for_training(node, attributes):
    images = node.contoured()
    returned, job = node.review(drawn_by_the_clinic(node, images, **attributes)), node.job(images)
    assert (returned["state"], returned["edits"], returned["case_kept"]) == ("unmatched", [], False)
    assert "clinic's own" in returned["reason"] and (job["edits"], job["has_approved_set"]) == ([], False)
    assert [each["comparison"][0]["dice"] for each in job["returned"]] == pytest.approx([0.75])


def test_a_review_counts_although_the_planning_system_left_no_word_of_the_node(node):
    images = node.contoured()
    assert node.review(drawn_by_the_clinic(node, images, ApprovalStatus="APPROVED"))["reason"] == "2 edited."
    one_untouched = shifted(drawn_by_the_clinic(node, images, StructureSetDate="20190304"), -2, roi=1)
    assert node.review(one_untouched)["reason"] == "1 unchanged, 1 edited."


def test_of_two_results_the_one_that_was_edited_is_measured(node):
    images = node.contoured()
    first = node.job(images)
    of_first = shifted(node.export(images, PredecessorStructureSetSequence=predecessor(first["rtstruct_uid"])), 2)
    node.retry(images)
    node.finish()
    assert node.review(of_first)["corrects_uid"] == first["rtstruct_uid"]
    assert node.review(shifted(node.export(images), 2))["corrects_uid"] == node.job(images)["rtstruct_uid"]


def test_a_set_survives_a_killed_process_and_one_that_kills_the_node_is_given_up(node):
    images = node.contoured()
    node.review(shifted(node.export(images), 1))
    node.send_back(shifted(node.export(images), 2))
    os.kill(node.corrections._child._child._process.pid, signal.SIGKILL)
    assert node.examine()["edits"][0]["dice"] == pytest.approx(0.75)

    poison = shifted(node.export(images), 3)
    node.send_back(poison)
    with node.job_log.write() as session:
        session.get_one(ReturnedSet, reports.list_returned(session, limit=1)[0]["id"]).starts = MAX_STARTS
    assert Corrections(node.config, node.data, node.job_log, node.stopping).step()
    assert "never finished" in node.examine()["reason"]
    assert node.review(poison)["state"] == "measured"


def test_the_trend_counts_each_result_once_by_structure_and_model_version(node):
    for called, shifts_mm in (("TREND_A", (1, 4)), ("TREND_A", (2,)), ("TREND_B", (1,))):
        images = node.contoured(called=called)
        for day, shift_mm in reversed(list(enumerate(shifts_mm, 1))):
            node.review(shifted(node.export(images, StructureSetDate=f"2099010{day}"), shift_mm))
        score = partial(node.run, "jobs", "score", node.job(images)["id"])
        score("heart=1", "--reviewer", "A")
        score(f"Heart={shifts_mm[-1] + 1}", "--reviewer", "A")
    assert "acceptable with minor changes" in score("Heart=4", "SpinalCord=5", "--reviewer", "B")
    rows = {(row["structure"], row["model_version"]): row for row in node.run("trend", "--json")}
    keys = ("cases", "edited", "dice", "scores", "mean_score")
    assert [rows["Heart", "a"][key] for key in keys] == pytest.approx([2, 2, 0.625, 2, 4])
    assert [rows["Heart", "b"][key] for key in keys] == pytest.approx([1, 1, 0.875, 2, 3])
    assert [rows["SpinalCord", "a"][key] for key in keys] == [2, 0, 1, 0, None]
    assert "0.625" in node.run("trend", "--monthly")
    shown = node.run("jobs", "show", node.job(images)["id"])
    assert all(words in shown for words in ("rule 3", "Heart is unusually small.", "0.875", "clinically acceptable"))
    assert "Heart" in node.run("jobs", "--limit", 1)

    for wrong, words in (("Haert=3", "the nearest is Heart"), ("Heart=6", "from 1 to 5"), ("4", "as in Heart=4")):
        with pytest.raises(ContournodeError, match=words):
            score("SpinalCord=1", wrong, "--reviewer", "C")
    assert {each["reviewer"] for each in node.job(images)["scores"]} == {"A", "B"}


def test_a_kept_case_outlives_the_images_and_is_read_as_a_data_set_and_edits_are_still_measured(node, tmp_path):
    kept, late = (node.contoured(peers.series(PatientID=name), called="DUTCH") for name in ("KEPT", "LATE"))
    assert node.review(shifted(node.export(kept), 1))["case_kept"]
    node.pass_time(60)
    while delete_expired_images(node.data, node.job_log, node.intake, 0):
        pass
    assert node.spooled(kept) == node.spooled(late) == []
    assert node.review(latest := shifted(node.export(kept, StructureSetDate="20990101"), 2))["case_kept"]
    returned = node.review(shifted(node.export(late), 4))
    assert returned["edits"][0]["dice"] == 0.5 and "raise keep_images_days" in returned["reason"]
    assert delete_expired_returns(node.data, node.job_log, 0) and not list(node.data.returned.iterdir())

    (case,) = node.data.corrected.glob(f"{node.job(kept)['id']:06d}*")
    CliRunner().invoke(app, ["dataset", str(case), "-o", str(tmp_path)], catch_exceptions=False)
    (patient,) = read_index(tmp_path).patients
    assert (patient.name, len(patient.ct), set(patient.structures)) == ("KEPT", 8, {"Heart", "SpinalCord"})
    assert dcmread(patient.folder / patient.contours).ROIContourSequence == latest.ROIContourSequence


def test_a_kept_case_is_replaced_only_by_the_current_correction_and_never_once_it_is_edited(node):
    images = node.contoured()
    assert node.review(shifted(node.export(images, ApprovalStatus="APPROVED"), 1))["case_kept"]
    (kept,) = node.data.corrected.glob(f"{node.job(images)['id']:06d}*/rtstruct.dcm")
    approved = kept.read_bytes()
    node.review(shifted(node.export(images, StructureSetDate="20990101"), 2))
    assert kept.read_bytes() == approved
    shifted(dcmread(kept), 1).save_as(kept)
    edited = kept.read_bytes()
    latest = shifted(node.export(images, ApprovalStatus="APPROVED", StructureSetDate="20990102"), 3)
    returned = node.review(latest)
    assert (returned["current"], returned["case_kept"], kept.read_bytes()) == (True, True, edited)
    assert dcmread(kept.with_name("rtstruct-2.dcm")).ROIContourSequence == latest.ROIContourSequence


def test_no_case_is_kept_unless_the_clinic_asks(node):
    images = node.contoured()
    node.configure()
    try:
        node.corrections._config = node.config
        returned = node.review(shifted(node.export(images), 2))
    finally:
        node.configure(SETTINGS)
        node.corrections._config = node.config
    assert (returned["state"], returned["case_kept"]) == ("measured", False)
    assert not list(node.data.corrected.glob(f"{returned['job']:06d}*"))
