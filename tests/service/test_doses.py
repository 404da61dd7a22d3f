import json
import random
import time
from functools import partial
from unittest.mock import ANY

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.uid import generate_uid
from pynetdicom import build_context
from typer.testing import CliRunner

from contournode.anatomy.structures import STRUCTURES
from contournode.cli.main import app
from contournode.config import Config
from contournode.errors import ConfigError
from contournode.formats.dicom.rtstruct_writer import write_rtstruct
from contournode.formats.dicom.series import read_scan
from contournode.geometry.contours import Contour, Roi
from contournode.record.reasons import RecordNote, RecordReason
from contournode.service.doses.measuring import Doses
from contournode.service.review.corrections import Corrections
from contournode.service.rt_objects import delete_expired_doses, delete_expired_returns
from tests.ct_files import save_images
from tests.dose.files import item, write_dose, write_plan
from tests.needs import shared_data
from tests.service import peers
from tests.service.sketcher import BOXES, SketchingBench, exported, physicians_set, shifted
from tests.storage.test_releases import jobs_by_patient, unpack

LATER = time.time() + 30 * 86400


pytestmark = pytest.mark.slow


def patient(**attributes):
    return peers.series(PatientID=generate_uid()[-10:], **attributes)


def keys_of(images):
    return {"PatientID": images[0].PatientID, "FrameOfReferenceUID": images[0].FrameOfReferenceUID}


def words(reason, details=""):
    return str(RecordNote(reason, details))


def means(dose):
    return [(each["plan"], each["structures"][0]["Mean[Gy]"]) for each in dose["plans"]]


class Planned(SketchingBench):
    def __enter__(self):
        super().__enter__()
        self.helpers = [kind(self.config, self.data, self.job_log, self.stopping) for kind in (Corrections, Doses)]
        for helper in self.helpers:
            self._stack.callback(helper.close)
        return self

    def send_object(self, *datasets):
        contexts = [build_context(datasets[0].SOPClassUID, datasets[0].file_meta.TransferSyntaxUID)]
        assert set(self.send(datasets, calling="TPS", contexts=contexts)) == {0}

    def new_dose(self, images, gy, *plans, **attributes):
        attributes |= {"plans": [plan.SOPInstanceUID for plan in plans]} if plans else {}
        return dcmread(write_dose(self.folder / "d", gy, centre_mm=(0, 0, 10), **keys_of(images) | attributes))

    def new_plan(self, images, label, **attributes):
        attributes = {"SOPInstanceUID": generate_uid(), "RTPlanLabel": label, **keys_of(images), **attributes}
        return dcmread(write_plan(self.folder / "p", units={1: 100, 2: 100}, **attributes))

    def send_dose(self, images, gy, *plans, **attributes):
        self.send_object(self.new_dose(images, gy, *plans, **attributes))

    def correction(self, images, shift_mm, day, **attributes):
        file = self.job(images)["rtstruct_file"]
        return shifted(exported(file, StructureSetDate=f"2099010{day}", **attributes), shift_mm)

    def expire(self):
        self.settle()
        while delete_expired_doses(self.data, self.job_log, 14, lambda: LATER):
            pass
        delete_expired_returns(self.data, self.job_log, 14, lambda: LATER)

    def settle(self):
        for helper in self.helpers:
            assert not all(helper.step() for _ in range(200))

    def dose(self, images):
        self.settle()
        return self.job(images)["dose"]

    def heart_gy(self, images):
        return self.dose(images)["structures"][0]["Mean[Gy]"]

    def jobs_command(self, *arguments):
        arguments = ["jobs", *map(str, arguments), "--config", self.config_file]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Planned(tmp_path_factory.mktemp("doses"), '[dose]\nmetrics = ["Mean[Gy]", "V15Gy[%]"]') as node:
        yield node


def test_a_dose_meets_its_job_whichever_comes_first(node, tmp_path):
    early, late = patient(), node.contoured(patient())
    node.send_dose(early, 10)
    assert node.dose(late) is None
    assert "none;" in node.jobs_command("doses")
    node.send_dose(late, 20)
    node.contoured(early)
    assert (node.heart_gy(early), node.heart_gy(late)) == (10, 20)
    jobs = [node.job(images)["id"] for images in (early, late)]
    assert [each["jobs"] for each in json.loads(node.jobs_command("doses", "--json"))[-2:]] == [[job] for job in jobs]
    assert {job["state"] for job in json.loads(node.jobs_command("--json"))} == {"done"}
    shown = " ".join(node.jobs_command("show", jobs[1], "--dose-files", tmp_path).split())
    assert "On the automatic contours. Structure Volume ml Mean[Gy] V15Gy[%] Heart 1.54 20.00 100.00" in shown
    assert "DVH, % with 2 Gy 4 Gy" in shown
    assert b"Heart,1.536,20.0,100.0" in (tmp_path / "dose.csv").read_bytes()
    assert (tmp_path / "dvh.svg").read_text().count("<polyline") == 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"PatientID": "another"}, RecordReason.OTHER_PATIENT),
        ({"PatientName": "Roe^Richard", "PatientBirthDate": "19600202"}, RecordReason.OTHER_PATIENT),
        ({"FrameOfReferenceUID": "1.2.9"}, RecordReason.OTHER_FRAME),
        ({"heights_mm": [0]}, RecordReason.SINGLE_PLANE),
        ({"DoseType": "ERROR"}, RecordReason.DIFFERENCE),
    ],
)
def test_the_job_says_that_a_dose_came_and_why_it_is_not_used(node, change, reason):
    images = node.contoured(patient(PatientName="Doe^Jane", PatientBirthDate="19500101"))
    node.send_dose(images, 99, **change)
    assert (node.dose(images)["problem"], node.dose(images)["structures"]) == (words(reason), [])
    assert node.state(images) == "done"
    node.send_dose(images, 10)
    node.send_dose(images, 98, **change)
    assert node.heart_gy(images) == 10
    assert [each["problem"] for each in node.dose(images)["not_used"]] == [words(reason)]


def test_a_dose_goes_to_the_ct_that_its_plan_and_set_refer_to(node):
    free = node.contoured(patient())
    held = peers.series(StudyInstanceUID=free[0].StudyInstanceUID, **keys_of(free))
    drawn = physicians_set(node.folder, held)
    plan = node.new_plan(held, "DIBH", structure_set=drawn.SOPInstanceUID)
    node.send_dose(held, 40, plan)
    node.contoured(held)
    assert node.dose(free)["problem"] == node.dose(held)["problem"] == words(RecordReason.SEVERAL_CTS, 2)
    node.send_object(plan)
    node.send_object(drawn)
    assert means(node.dose(held)) == [("plan DIBH", 40)]
    assert node.dose(free)["problem"] == words(RecordReason.OTHER_CT, held[0].SeriesInstanceUID)


def test_two_plans_are_both_shown_and_neither_passes_for_the_course_until_their_sum_comes(node):
    images = node.contoured(patient())
    first, boost = node.new_plan(images, "FIRST"), node.new_plan(images, "BOOST")
    for each in (first, node.new_dose(images, 50, first), boost, node.new_dose(images, 16, boost)):
        node.send_object(each)
    assert means(dose := node.dose(images)) == [("plan FIRST", 50), ("plan BOOST", 16)]
    assert all(each["standing"] in each["structures"][0]["notes"] for each in dose["plans"])
    node.expire()
    node.send_dose(images, 66, first, boost)
    assert means(node.dose(images)) == [("the sum of BOOST + FIRST", 66), ("plan FIRST", 50), ("plan BOOST", 16)]
    assert node.dose(images)["standing"] is None


def test_a_rule_can_have_the_plans_added(tmp_path):
    with Planned(tmp_path, "[[rules]]\nadd_plans = true") as node:
        images = node.contoured(patient())
        for label, gy, status in (("BOOST", 16, "APPROVED"), ("TRY", 20, "UNAPPROVED"), ("FIRST", 50, "APPROVED")):
            node.send_object(plan := node.new_plan(images, label, ApprovalStatus=status))
            node.send_dose(images, gy, plan)
        (course, *plans) = means(dose := node.dose(images))
        assert course == ("the sum of FIRST + BOOST", 66) and dose["standing"] is None
        assert sorted(plans) == [("plan BOOST", 16), ("plan FIRST", 50), ("plan TRY", 20)]


def test_a_rejected_plan_is_kept_but_is_not_the_jobs_dose(node):
    images = node.contoured(patient())
    node.send_object(plan := node.new_plan(images, "TRY", ApprovalStatus="REJECTED"))
    node.send_dose(images, 70, plan)
    assert (node.dose(images)["problem"], means(node.dose(images))) == (
        words(RecordReason.REJECTED),
        [("plan TRY", 70)],
    )


def test_the_table_is_on_the_approved_contours_whatever_came_last_or_was_deleted(node):
    images = node.contoured(patient())
    node.send_object(dose := node.new_dose(images, lambda x, y, z: 30 + x, ContentDate="20260101"))
    automatic_gy = node.heart_gy(images)
    node.send_back(approved := node.correction(images, 4, 1, ApprovalStatus="APPROVED", StructureSetLabel="MD"))
    node.send_back(node.correction(images, 2, 2))
    expected = pytest.approx(automatic_gy + 4, abs=0.01)
    assert node.heart_gy(images) == expected and 'the approved set "MD"' in node.dose(images)["basis"]
    node.expire()
    assert not list(node.data.doses.iterdir())
    node.send_object(dose)
    assert node.heart_gy(images) == expected
    node.send_dose(images, lambda x, y, z: 40 + x, ContentDate="20990101")
    node.send_object(dose)
    later = node.dose(images)["plans"][0]
    assert (later["corrected"], words(RecordReason.CONTOURS_DELETED) in later["cautions"]) == (False, True)
    node.send_back(approved)
    assert node.heart_gy(images) == pytest.approx(automatic_gy + 14, abs=0.01)
    assert node.dose(images)["structure_set_uid"] == approved.SOPInstanceUID
    assert not delete_expired_doses(node.data, node.job_log, 0)


def test_the_only_correction_is_used_again_as_soon_as_its_deleted_file_is_sent_again(node):
    images = node.contoured(patient())
    node.send_back(approved := node.correction(images, 4, 1, ApprovalStatus="APPROVED"))
    node.expire()
    node.send_dose(images, 30)
    assert not node.dose(images)["corrected"]
    node.send_back(approved)
    assert node.dose(images)["corrected"]


def test_contours_that_come_after_the_dose_is_deleted_are_measured_when_it_is_sent_again(node):
    images = node.contoured(patient())
    node.send_dose(images, lambda x, y, z: 30 + x)
    automatic_gy = node.heart_gy(images)
    node.expire()
    node.send_back(node.correction(images, 4, 1))
    assert node.heart_gy(images) == automatic_gy and "not the current contours" in node.dose(images)["basis"]
    node.send_dose(images, lambda x, y, z: 30 + x)
    assert node.heart_gy(images) == pytest.approx(automatic_gy + 4, abs=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_neither_order_nor_repetition_nor_retention_changes_the_tables(node, seed):
    chance, images = random.Random(seed), patient()
    # The reviews are of what another node drew on this CT, so they can come before it.
    drawn = node.folder / "drawn.dcm"
    scan = read_scan(save_images(node.folder / generate_uid(), images))
    low, high = BOXES["Heart"]
    box = np.array([(low, low), (low, high), (high, high), (high, low)])
    heart = Roi(STRUCTURES["Heart"], [Contour(index, box) for index in range(len(images))])
    write_rtstruct(drawn, scan, [heart], model_version="")
    first, boost, check = (node.new_plan(images, label) for label in ("FIRST", "BOOST", "QA"))
    boost.ReferencedRTPlanSequence = [item(ReferencedSOPInstanceUID=first.SOPInstanceUID, RTPlanRelationship="PRIOR")]
    check.PlanIntent = "VERIFICATION"
    objects = [
        *(first, boost, check, physicians_set(node.folder, images)),
        shifted(exported(drawn, ApprovalStatus="APPROVED"), 4),
        shifted(exported(drawn, StructureSetDate="20990101"), 2),
        *(node.new_dose(images, 25, first, summation="BEAM", group=1, beams=[beam]) for beam in (1, 2, 2)),
        node.new_dose(images, 55, first, DoseType="EFFECTIVE", summation="BEAM", group=1, beams=[1]),
        node.new_dose(images, 9, first, heights_mm=[0]),
        node.new_dose(images, 15, boost, ContentDate="20260301"),
        node.new_dose(images, lambda x, y, z: 16 + x / 2, boost, ContentDate="20260302"),
        node.new_dose(images, 2, check),
    ]
    steps = [partial(node.send_object, each) for each in objects] + [partial(node.contoured, images)]
    for step in chance.sample([*steps, *chance.choices(steps, k=3)], len(steps) + 3):
        step()
        if chance.random() < 0.5:
            node.settle()
    dose = node.dose(images)
    boost_gy = 16 + (images[0].ImagePositionPatient[0] + 5.7 + 4) / 2  # at the middle of the approved heart
    assert means(dose) == [
        ("the sum of FIRST + BOOST", pytest.approx(50 + boost_gy, abs=0.01)),
        ("plan FIRST", 50),
        ("plan BOOST", pytest.approx(boost_gy, abs=0.01)),
        ("plan QA", 2),
    ]
    reasons = (RecordReason.SINGLE_PLANE, RecordReason.INCLUDED, RecordReason.OUTDATED)
    assert [each["problem"] for each in dose["not_used"]] == list(map(words, reasons))
    assert [each["comparison"] for each in node.job(images)["returned"] if each["clinics_own"]] == [[]]
    node.expire()
    for step in chance.sample(steps, 6):
        step()
        assert node.dose(images) == dose


def test_a_real_ct_set_plan_and_dose_give_the_same_result_in_any_order(tmp_path):
    ct = sorted(map(dcmread, shared_data("contoured/LUNG1-002/ct").iterdir()), key=lambda image: image.SliceLocation)
    structures, plan, dose = (
        [dcmread(shared_data(f"dose/LUNG1-002/rt{kind}.dcm"))] for kind in ("struct", "plan", "dose")
    )
    outcomes = []
    for number, order in enumerate(([ct, dose, plan, structures], [dose, structures, dose, ct, plan, structures])):
        (folder := tmp_path / str(number)).mkdir()
        with Planned(folder, "[[rules]]\nwith_clinic_set = true") as node:
            for objects in order:
                node.send_object(*objects)
                node.settle()
                node.finish()
            table, written = node.dose(ct), dcmread(node.job(ct)["rtstruct_file"])
            compared = [each["comparison"] for each in node.job(ct)["returned"]]
        names = [roi.ROIName for roi in written.StructureSetROISequence]
        outcomes.append(
            (names, written.get_item("ROIContourSequence").value, table["plan"], table["structures"], compared)
        )
    assert outcomes[0] == outcomes[1]
    assert table["plan"] == "plan 1deel1"
    assert 65 < next(row for row in table["structures"] if row["structure"].startswith("GTV"))["Mean[Gy]"] < 75


def test_the_tables_of_the_second_release_are_carried_on(tmp_path):
    unpack("second", tmp_path)
    with Planned(tmp_path, (tmp_path / "rest.toml").read_text()) as node:
        before = {patient_id: job for patient_id, job in jobs_by_patient(node).items() if job["dose"]}
        node.settle()
        after = jobs_by_patient(node)
    assert before
    for patient_id, job in before.items():
        assert means(after[patient_id]["dose"]) == [(ANY, job["dose"]["structures"][0]["Mean[Gy]"])]
        assert (after[patient_id]["dose"]["corrected"], after[patient_id]["edits"]) == (
            job["dose"]["corrected"],
            job["edits"],
        )


def test_an_unknown_metric_stops_the_node_at_its_start(node):
    with pytest.raises(ConfigError, match="V20"):
        Doses(Config(dose={"metrics": ["V20"]}), node.data, node.job_log, node.stopping)


def test_a_protocol_is_checked_with_the_targets_of_the_clinics_own_set_whenever_that_comes(tmp_path):
    (tmp_path / "ours.csv").write_text("structure,metric,aim,limit\nHeart-GTV,Max[Gy],,<=30")
    with Planned(tmp_path, '[dose]\nprotocol = "ours.csv"') as node:
        node.send_dose(images := node.contoured(patient()), 20)
        assert node.dose(images)["checks"][0]["reason"] == "missing"
        node.send_object(physicians_set(tmp_path, images))
        [found] = node.dose(images)["checks"]
        assert (found["rois"], found["value"], found["verdict"]) == ("Heart - GTV", 20, "met")
        assert "Heart-GTV Max[Gy] 20.00 <=30 met" in " ".join(node.jobs_command("show", 1).split())
