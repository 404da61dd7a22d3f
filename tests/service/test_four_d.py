"""A 4DCT's many series, and the clinic's own set."""

from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
from pydicom import dcmread
from pydicom.uid import generate_uid

from contournode.formats.dicom.rtstruct_reader import read_rois
from contournode.formats.dicom.series import read_scan
from contournode.record.reasons import RecordNote, RecordReason
from contournode.service.retention import delete_expired_images
from contournode.service.review.corrections import Corrections
from contournode.storage import reports
from tests.service.peers import series
from tests.service.rigs import LONG, QUIET
from tests.service.sketcher import SketchingBench, exported, physicians_set

pytestmark = pytest.mark.slow

RULES = """
[[rules]]
called_ae_title = "ONE"
phase = ["average", "50%"]
[[rules]]
called_ae_title = "ENVELOPE"
phase = "average"
envelopes = "SpinalCord"
[[rules]]
called_ae_title = "LATE"
phase = ["average", "50%"]
envelopes = "SpinalCord"
[[rules]]
called_ae_title = "WITH"
with_clinic_set = true
[[rules]]
called_ae_title = "WAIT"
phase = "average"
with_clinic_set = true
clinic_set_wait_seconds = 3600
"""


class Node(SketchingBench):
    def __enter__(self):
        super().__enter__()
        self.corrections = Corrections(self.config, self.data, self.job_log, self.stopping)
        self._stack.callback(self.corrections.close)
        return self

    def settle(self, seconds=QUIET):
        assert not all(self.corrections.step() for _ in range(20))
        self.pass_time(seconds)
        self.finish(0)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("4d"), RULES) as node:
        yield node


def four_d(percents=(0, 25, 50, 75)):
    """The sketcher moves its boxes by a pixel for each 25%."""
    scan = {"PatientID": generate_uid()[-8:], "StudyInstanceUID": generate_uid(), "FrameOfReferenceUID": generate_uid()}
    words = {**{percent: f"T={percent}%,PR=44% -> 54%" for percent in percents}, "average": "Ave-IP(4)"}
    return {key: series(3, SeriesDescription=description, **scan) for key, description in words.items()}


def flat(*lots):
    return [image for lot in lots for image in lot]


def states(node, scan):
    return {key: job["state"] for key, images in scan.items() if (job := node.job(images))}


def rois(node, images):
    scan = read_scan(node.spooled(images))
    return {roi.structure.name: roi for roi in read_rois(Path(node.job(images)["rtstruct_file"]), scan)}


def rows_of(roi):
    rows = [row for contour in roi.contours for row in contour.points[:, 0]]
    return pytest.approx((min(rows), max(rows)), abs=0.05)


def test_patients_are_served_in_turn(node):
    scan, next_patient = four_d(), series(3)
    node.send(flat(*scan.values(), next_patient))
    node.contour()
    node.pass_time(QUIET)
    for _ in range(2):
        node.dispatcher.step()
    assert (node.state(next_patient), list(states(node, scan).values()).count("queued")) == ("sending", 4)
    node.finish()
    assert set(states(node, scan).values()) == {"done"}


def test_the_average_stands_for_its_4dct_although_it_comes_last(node):
    scan = four_d()
    node.send(flat(*list(scan.values())[:-1]), called="ONE")
    node.settle(LONG - 1)
    assert states(node, scan) == {0: "skipped", 25: "skipped", 50: "waiting_for_phases", 75: "skipped"}
    node.send(scan["average"], called="ONE")
    node.settle()
    assert [key for key, state in states(node, scan).items() if state != "skipped"] == ["average"]
    assert node.why(scan[50], "job") == ("skipped", "outranked", node.job(scan["average"])["id"])
    node.retry(scan[0])
    node.settle()
    assert (node.state(scan["average"]), node.state(scan[0])) == ("done", "done")


def test_each_skipped_phase_names_the_series_that_is_taken(node):
    scan = four_d()
    node.send(flat(*scan.values()), called="ONE")
    node.settle()
    node.settle()
    assert all(node.why(scan[percent], "phase") == ("skipped", "outranked", "average") for percent in (0, 25, 50, 75))


def test_a_broken_phase_that_no_one_wants_does_not_fail_while_the_others_are_coming(node):
    scan = four_d()
    node.send(scan[0][:2], called="ONE", end="abort")
    node.pass_time(LONG - 1)
    node.send(scan["average"], called="ONE")
    node.settle(1)
    node.settle()
    node.settle()
    assert states(node, scan) == {0: "skipped", "average": "done"}


@pytest.mark.parametrize(("percents", "taken"), [((0, 50, 75), 50), ((0, 60, 80), 60)], ids=["named", "nearest"])
def test_without_an_average_a_phase_is_taken_and_other_scans_are_not_touched(node, percents, taken):
    scan = four_d(percents)
    scan["free"] = scan.pop("average")
    for image in scan["free"]:
        image.SeriesDescription = "Chest ASIR 40%"
    node.send(flat(*scan.values()), called="ONE")
    node.settle(LONG)
    assert states(node, scan) == dict.fromkeys(percents, "skipped") | {taken: "done", "free": "done"}


def test_an_envelope_is_the_union_over_the_phases_and_holds_up_no_other_patient(node):
    scan, next_patient = four_d(), series(3)
    node.send(scan["average"], called="ENVELOPE")
    node.settle()
    assert node.why(scan["average"]) == ("waiting_for_phases", "awaits_phases")
    node.send(flat(*list(scan.values())[:-1]), called="ENVELOPE")
    node.send(next_patient)
    node.pass_time(QUIET)
    for _ in range(2):
        node.dispatcher.step()
    assert (node.state(next_patient), node.state(scan["average"])) == ("sending", "contouring")
    while delete_expired_images(node.data, node.job_log, node.intake, 0):
        pass
    node.settle()
    job = node.job(scan["average"])
    assert [event["state"] for event in job["timeline"]] == [
        "receiving",
        "waiting_for_phases",
        "queued",
        "contouring",
        "sending",
        "done",
    ]
    drawn = rois(node, scan["average"])
    assert (rows_of(drawn["SpinalCord"]), rows_of(drawn["SpinalCord_4D"])) == ((11.5, 13.5), (8.5, 13.5))
    assert not job["partial"] and "phases 0%, 25%, 50%, 75%" in drawn["SpinalCord_4D"].description


@pytest.mark.parametrize("fault", ["absent", "cut off"])
def test_an_envelope_that_lacks_a_phase_is_partial_until_that_comes(node, fault):
    scan = four_d()
    node.send(flat(scan[0], scan[25], scan[50], scan["average"]), called="ENVELOPE")
    if fault == "cut off":
        node.send(scan[75][:2], called="ENVELOPE", end="abort")
    node.settle(LONG)
    first = node.job(scan["average"])
    assert first["partial"] and rows_of(rois(node, scan["average"])["SpinalCord_4D"]) == (9.5, 13.5)
    node.send(scan[75], called="ENVELOPE")
    node.settle()
    node.settle()
    second = node.job(scan["average"])
    assert (second["state"], second["partial"], second["replaces_uid"]) == ("done", False, first["rtstruct_uid"])


def test_an_average_that_comes_alone_is_delivered_and_says_what_it_lacks(node):
    images = four_d()["average"]
    node.send(images, called="ENVELOPE")
    node.settle(LONG)
    job = node.job(images)
    assert job["partial"] and job["notes"][0].startswith("SpinalCord_4D was left out")


def names(job):
    return {roi.ROIName for roi in dcmread(job["rtstruct_file"]).StructureSetROISequence}


@pytest.mark.parametrize("set_is_first", [True, False])
def test_a_rule_that_waits_gives_one_set_with_the_clinics_whichever_comes_first(node, set_is_first):
    images = series(3)
    steps = [lambda: node.send_back(physicians_set(node.folder, images)), lambda: node.send(images, called="WAIT")]
    for step in steps if set_is_first else reversed(steps):
        step()
        node.settle(LONG)
    job = node.job(images)
    assert (job["state"], job["earlier_rtstruct_uids"], names(job)) == ("done", [], {"GTV", "Heart", "SpinalCord"})


def test_a_set_that_never_comes_is_waited_for_no_longer_than_the_rule_says(node):
    images, other = series(3), series(3)
    node.send_back(physicians_set(node.folder, other))
    node.send(images, called="WAIT")
    node.settle(3599)
    assert node.why(images) == ("waiting_for_physician", "awaits_clinic_set")
    node.settle(1)
    assert names(node.job(images)) == {"Heart", "SpinalCord"}


def dated(rtstruct, day):
    rtstruct.StructureSetDate = f"2099010{day}"
    return rtstruct


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_a_later_set_with_only_a_couch_never_removes_the_gtv(node, order):
    images = series(3)
    couch = dated(physicians_set(node.folder, images, "Couch"), 2)
    couch.RTROIObservationsSequence[0].RTROIInterpretedType = "SUPPORT"
    steps = [partial(node.send_back, each) for each in (physicians_set(node.folder, images), couch)]
    steps.append(partial(node.send, images, called="WITH"))
    for index in order:
        steps[index]()
        node.settle()
    node.settle()
    assert names(node.job(images)) == {"GTV", "Heart", "SpinalCord"}
    assert sorted(each["in_result"] for each in node.job(images)["returned"]) == [False, True]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_job_says_which_target_of_the_clinics_is_not_in_its_result(node, order):
    images = node.contoured(series(3), called="WITH")
    sets = [dated(physicians_set(node.folder, images, name), day) for day, name in enumerate(("GTVp", "GTVn"), 1)]
    for index in order:
        node.send_back(sets[index])
        node.settle()
    job = node.job(images)
    assert names(job) == {"GTVn", "Heart", "SpinalCord"}
    assert job["notes"][0] == str(RecordNote(RecordReason.TARGETS_LEFT_OUT, "GTVp"))


def test_a_late_or_changed_set_gives_a_new_result_but_no_echo_or_review_does(node):
    images = node.contoured(series(3), called="WITH")
    first_set = physicians_set(node.folder, images)
    for rtstruct, name in ((first_set, "GTV"), (dated(physicians_set(node.folder, images, "GTVp"), 1), "GTVp")):
        before = node.job(images)
        node.send_back(rtstruct)
        node.settle()
        job = node.job(images)
        assert (job["replaces_uid"], names(job)) == (before["rtstruct_uid"], {name, "Heart", "SpinalCord"})
    first_set.SOPInstanceUID = generate_uid()
    review = exported(job["rtstruct_file"], ApprovalStatus="APPROVED")
    for rtstruct in (first_set, dcmread(job["rtstruct_file"]), review, dated(physicians_set(node.folder, images), 2)):
        node.send_back(rtstruct)
        node.settle()
        assert node.job(images)["timeline"] == job["timeline"]
    assert [edit["roi_name"] for edit in node.job(images)["edits"]] == ["Heart", "SpinalCord"]


def test_a_set_on_a_phase_is_not_taken_for_the_average_but_that_phase_can_be_chosen(node):
    scan = four_d((50,))
    node.send(flat(*scan.values()), called="WAIT")
    node.send_back(physicians_set(node.folder, scan[50]))
    node.settle()
    node.settle()
    assert node.why(scan["average"]) == ("waiting_for_physician", "clinic_set_on_other_series")
    with node.job_log.read() as session:
        assert f"series of job {node.job(scan[50])['id']}." in reports.list_returned(session, limit=1)[0]["reason"]
    node.retry(scan[50])
    node.settle()
    node.send_back(dated(physicians_set(node.folder, scan[50], "GTVp"), 1))
    node.settle()
    assert node.state(scan[50]) == "done" and "GTVp" in names(node.job(scan[50]))


def test_a_job_that_failed_for_a_faulty_set_goes_on_when_a_sound_one_comes(node):
    images = series(3)
    faulty = physicians_set(node.folder, images)
    faulty.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = generate_uid()
    node.send_back(faulty)
    node.send(images, called="WAIT")
    node.settle()
    assert node.state(images) == "failed"
    node.send_back(dated(physicians_set(node.folder, images, "GTVp"), 1))
    node.settle()
    assert node.state(images) == "done" and "GTVp" in names(node.job(images))


@pytest.mark.parametrize("is_delivered", [True, False])
def test_a_late_average_names_the_set_on_the_phase_that_it_replaces(node, is_delivered):
    scan = four_d()
    node.send(flat(scan[0], scan[25], scan[50]), called="LATE")
    for _ in range(2):
        node.pass_time(LONG)
    node.contour()
    if is_delivered:
        node.deliver()
    on_phase = node.job(scan[50])["rtstruct_uid"]
    node.send(scan["average"], called="LATE")
    node.pass_time(LONG)
    node.finish(LONG)
    written = dcmread(node.job(scan["average"])["rtstruct_file"])
    assert written.PredecessorStructureSetSequence[0].ReferencedSOPInstanceUID == on_phase
    node.send(scan[75], called="LATE")
    for _ in range(3):
        node.settle()
    phase, average = node.job(scan[50]), node.job(scan["average"])
    assert (phase["state"], phase["cause"]) == ("done" if is_delivered else "skipped", "replaced")
    assert (phase["earlier_rtstruct_uids"], average["replaces_uid"]) == ([], written.SOPInstanceUID)


def test_a_phase_that_a_person_chose_is_not_replaced(node):
    scan = four_d((50,))
    node.send(flat(*scan.values()), called="WAIT")
    node.settle()
    node.settle()
    assert states(node, scan) == {50: "skipped", "average": "waiting_for_physician"}
    node.retry(scan[50])
    node.settle()
    node.settle(3600)
    assert (node.job(scan[50])["cause"], node.job(scan["average"])["replaces_uid"]) == ("none", None)
