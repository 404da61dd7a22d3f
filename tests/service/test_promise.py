"""The service's promise, under any mix of sends, a full disk, restarts, outages and operators' actions.

- Every acknowledged image is in a job that a person can find.
- A result is made from one version of one patient's scan, with nothing that the node knows to be missing.
- Each job ends delivered, or failed with its true cause. Only another kind of scan is skipped.

Images enter at the intake, as the listener hands them over. All else is the product, with a light contourer.
"""

import os
from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from pydicom import dcmread

from contournode.errors import ContournodeError
from contournode.service.receive.transfers import Transfer, TransferSource
from contournode.storage import actions
from contournode.storage.reasons import Cause
from contournode.storage.spool import SeriesFolder
from contournode.storage.states import Action
from contournode.storage.tables import Job
from tests.ct_files import make_images, make_stack, noise_hu
from tests.service.peers import as_rle
from tests.service.rigs import LONG, QUIET, Bench
from tests.service.stand_in import checksum

pytestmark = pytest.mark.slow

SLICES = 4
STACK = make_stack(range(0, 3 * SLICES, 3))
ORIGINALS = make_images(STACK, SliceThickness=3)
PATIENTS, VERSIONS = ("A", "B"), (0, 1)
FULL_DISK, ABORT = "The node refused an image (the disk is full)", "The transfer was aborted"
# What a failed job may give as its cause, after each kind of mishap.
CAUSES = {
    "refusal": {Cause.LACKS_REFUSED},
    "abort": {Cause.CUT_OFF},
    "kill": {Cause.CUT_OFF},
    "change": {Cause.LACKS_CHANGED},
    "loss": {Cause.LACKS_LOST, Cause.LACKS_ALL},
    "part": {Cause.GAPS},
}


def voxels(patient, version):
    return noise_hu(STACK, seed=2 * PATIENTS.index(patient) + version)


@cache
def encoded(patient, version, is_rle):
    """Every patient's and version's images have the same UIDs."""
    images = deepcopy(ORIGINALS)
    for image, other in zip(images, make_images(STACK, voxels(patient, version)), strict=True):
        image.PatientID, image.PixelData = patient, other.PixelData
    return as_rle(images) if is_rle else images


@dataclass
class Truth:
    """What the node has been told of one patient's scan."""

    acknowledged: set[int] = field(default_factory=set)
    refused: set[int] = field(default_factory=set)
    versions: dict[int, int] = field(default_factory=dict)  # of each slice, as last acknowledged
    broke_off_at: int | None = None
    stopped_at: tuple[int, int] | None = None  # the version that the sender was at, and its next slice
    causes: set[str] = field(default_factory=set)
    is_forced: bool = False
    was_cancelled: bool = False


class Clinic(RuleBasedStateMachine):
    def __init__(self, bench, series_uid):
        super().__init__()
        self.bench, self.series_uid = bench, series_uid
        self.truths = defaultdict(Truth)
        self.checked = set()
        self.share, self.away = bench.folder / "tps", bench.folder / "away"

    def jobs(self):
        return {job["patient_id"]: job for job in self.bench.jobs([self.image("A", 0, 0)])}

    def image(self, patient, version, index, is_rle=False):
        image = encoded(patient, version, is_rle)[index]
        image.SeriesInstanceUID = self.series_uid
        return image

    def transfer(self, patient, version, indices, *, is_rle=False, refused=(), ending="release"):
        truth, transfer, has_news = (
            self.truths[patient],
            Transfer(TransferSource("CTSIM", "127.0.0.1"), "CONTOURNODE"),
            False,
        )
        for index in indices:
            image, file = self.image(patient, version, index, is_rle), self.bench.data.scratch_path()
            if index in refused:
                self.bench.intake.refuse(transfer, image, FULL_DISK)
                truth.refused.add(index)
                truth.causes.add("refusal")
                continue
            image.save_as(file, enforce_file_format=True)
            self.bench.intake.store(transfer, file)
            file.unlink(missing_ok=True)
            has_news |= truth.versions.get(index) != version
            truth.causes |= {"change"} if truth.versions.get(index, version) != version else set()
            truth.acknowledged.add(index)
            truth.versions[index], last = version, index
            if ending == "release" and truth.broke_off_at is not None and index >= truth.broke_off_at:
                truth.broke_off_at = None
        if ending != "release":
            truth.causes.add(ending)
            truth.broke_off_at = last if has_news else truth.broke_off_at
        if ending == "kill":
            self.bench.restart()
        else:
            self.bench.intake.end(transfer, ABORT if ending == "abort" else None)

    @initialize(stop=st.integers(2, SLICES))
    def begin(self, stop):
        self.send("A", 0, stop, SLICES, False, set(), "release")

    @rule(
        patient=st.sampled_from(("A", "A", "B")),
        version=st.sampled_from(VERSIONS),
        stop=st.integers(2, SLICES),
        per_association=st.sampled_from((SLICES, 2, 1)),
        is_rle=st.booleans(),
        refused=st.sampled_from(((), (), (0,), (0, 1), (2, 3), (3,))),
        ending=st.sampled_from(("release", "release", "abort", "kill")),
    )
    def send(self, patient, version, stop, per_association, is_rle, refused, ending):
        for start in range(0, stop, per_association):
            indices = range(start, min(start + per_association, stop))
            how = ending if indices.stop == stop else "release"
            self.transfer(patient, version, indices, is_rle=is_rle, refused=refused, ending=how)
        # A sender that goes on where it stopped has had the rest taken. Else nothing could tell its versions apart.
        self.truths[patient].stopped_at = None if refused else (version, stop)

    @precondition(lambda self: self.truths["A"].stopped_at)
    @rule()
    def send_the_rest(self):
        version, start = self.truths["A"].stopped_at
        self.transfer("A", version, range(start, SLICES))

    @rule(seconds=st.sampled_from((2, QUIET, LONG)), with_work=st.sampled_from((True, True, False)))
    def wait(self, seconds, with_work):
        self.bench.finish(seconds) if with_work else self.bench.pass_time(seconds)

    @rule()
    def restart(self):
        self.bench.restart()

    @rule()
    def destination_goes_or_comes_back(self):
        self.share.rename(self.away) if self.share.exists() else self.away.rename(self.share)

    @rule()
    def restore_loses_an_image(self):
        if (job := self.jobs()["A"])["state"] in ("receiving", "queued") and self.truths["A"].broke_off_at is None:
            for index, file in self.held(job).items():
                if index == max(self.truths["A"].versions):
                    file.unlink()
                    del self.truths["A"].versions[index]
                    self.truths["A"].causes.add("loss")
                    self.truths["A"].stopped_at = None
                    break

    @rule(patient=st.sampled_from(PATIENTS), action=st.sampled_from(Action))
    def operator_acts(self, patient, action):
        if job := self.jobs().get(patient):
            with suppress(ContournodeError), self.bench.job_log.write() as session:
                row = session.get_one(Job, job["id"])
                actions.perform(row, action, self.bench.config)
                self.truths[patient].was_cancelled |= action == Action.CANCEL
                self.truths[patient].is_forced |= action == Action.RETRY_WITH_GAPS

    def held(self, job):
        with self.bench.job_log.read() as session:
            folder = SeriesFolder(self.bench.data, session.get_one(Job, job["id"]))
        files = (folder.path / name for name in folder.names())
        return {int(dcmread(file, specific_tags=["InstanceNumber"]).InstanceNumber) - 1: file for file in files}

    @invariant()
    def each_result_is_of_one_whole_version_of_its_patients_scan(self):
        for patient, job in self.jobs().items():
            if job["rtstruct_uid"] is None or job["rtstruct_uid"] in self.checked:
                continue
            self.checked.add(job["rtstruct_uid"])
            written, truth = dcmread(job["rtstruct_file"]), self.truths[patient]
            contours = written.ROIContourSequence[0].ContourSequence
            slices = sorted(round(float(contour.ContourData[2]) / 3) for contour in contours)
            sums = [checksum(voxels(patient, version)[slices]) for version in VERSIONS]
            assert (written.PatientID, written.StructureSetROISequence[0].ROIDescription in sums) == (patient, True)
            assert truth.is_forced or not job["partial"]
            if not job["partial"] and not truth.was_cancelled:  # an operator who cancels lets a series start afresh
                assert set(slices) == truth.acknowledged | truth.refused and truth.broke_off_at is None

    def teardown(self):
        if self.away.exists():
            self.away.rename(self.share)
        if self.truths:
            for _ in range(2):
                self.bench.finish(LONG)
            self.each_result_is_of_one_whole_version_of_its_patients_scan()
            self.check_the_ends()

    def check_the_ends(self):
        jobs = self.jobs()
        for patient, truth in self.truths.items():
            job = jobs[patient]
            held = {index: dcmread(file).pixel_array for index, file in self.held(job).items()}
            for index, version in truth.versions.items() if not truth.was_cancelled else ():
                assert np.array_equal(held[index], self.image(patient, version, index).pixel_array)
            lowest = min(held, default=0)
            causes = truth.causes | ({"part"} if set(held) != set(range(lowest, lowest + len(held))) else set())
            match job["state"]:
                case "done":
                    assert job["rtstruct_uid"] == dcmread(self.share / Path(job["rtstruct_file"]).name).SOPInstanceUID
                case "failed":
                    assert any(job["cause"] in CAUSES[cause] for cause in causes), (job["reason"], causes)
                case "skipped":
                    assert len(held) == 1 or truth.is_forced, job["reason"]
                case state:
                    assert (state, truth.was_cancelled) == ("cancelled", True)
            if job["state"] != "cancelled":  # sending it whole mends anything
                self.transfer(patient, 0, range(SLICES))
                self.bench.finish(LONG)
                assert self.jobs()[patient]["state"] == "done"
                self.each_result_is_of_one_whole_version_of_its_patients_scan()


def test_the_promise_holds_under_any_mix_of_events(tmp_path):
    (tmp_path / "tps").mkdir()
    numbers = count(1)
    examples = int(os.environ.get("PROMISE_EXAMPLES", 30))
    how = settings(
        max_examples=examples,
        stateful_step_count=10,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with Bench(tmp_path, '[[destinations]]\nfolder = "tps"') as bench:
        run_state_machine_as_test(lambda: Clinic(bench, f"1.2.3.{next(numbers)}"), settings=how)
