"""Small patients, and a study that draws a box in place of running the models. All else is the real thing."""

import csv
import os
import signal
import time
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path

import numpy as np
from pydicom import uid

from contournode.agatston import CalciumScore
from contournode.anatomy.structures import STRUCTURES
from contournode.api import Result
from contournode.cohort.analysis import CohortAnalysis
from contournode.cohort.export_folder import ExportFolder
from contournode.cohort.layout import CohortFolder
from contournode.cohort.pacs import Pacs
from contournode.cohort.patient_list import PatientList
from contournode.cohort.running import run_cohort
from contournode.config import PacsConfig
from contournode.dose.request import DoseRequest
from contournode.geometry.contours import Contour
from contournode.results import DrawnStructure, Flag, FlagKind
from tests.ct_files import write_series
from tests.dose.files import box, item, write_dose, write_plan, write_structures

NAME, BORN, SCANNED = "Secretname", "19510203", "20190517"


class BoxAnalysis(CohortAnalysis):
    """A patient's ID says what goes wrong. Each try is logged beside the output folder."""

    def contour(self, scan):
        patient_id = scan.header.PatientID
        with self.folder.root.with_name("tries").open("a") as log:
            print(patient_id, os.getpid(), file=log)
        if patient_id == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if patient_id == "bug":
            raise KeyError(NAME)
        while patient_id == "slow" and not self.folder.root.with_name("go").exists():
            time.sleep(0.05)
        square = np.array([(2.5, 2.5), (2.5, 12.5), (12.5, 12.5), (12.5, 2.5)])
        flags = (Flag("Heart", FlagKind.VOLUME, "It is small."),) * (patient_id == "flagged")
        drawn = [
            DrawnStructure(STRUCTURES[name], [Contour(index, square) for index in (1, 2)], scan.stack, own_flags)
            for name, own_flags in (("Heart", flags), ("A_LAD", ()))
        ]
        frame = scan.header.FrameOfReferenceUID
        return Result(
            scan.stack, drawn, "box-1", frame_of_reference_uid=frame, calcium=CalciumScore({"A_LAD": 12.5}), image=scan
        ), "box-2"


class InProcess:
    """In place of workers, where nothing is to crash."""

    count = 1

    def submit(self, function, task, deadline_seconds):
        future = Future()
        future.set_result(function(task))
        return future

    def result(self, future):
        return future.result()

    def close(self):
        pass


class Patient:
    """Their name is wherever people type it."""

    def __init__(self, folder, patient_id, **keys):
        self.folder, self.frame = folder, uid.generate_uid()
        person = {"PatientID": patient_id, "PatientName": f"{NAME}^Jane", "PatientBirthDate": BORN, "PatientSex": "F"}
        self.keys = {**person, "StudyInstanceUID": uid.generate_uid(), "StudyDate": SCANNED, **keys}
        self.keys["StudyDescription"] = f"{NAME} {patient_id}"

    def _path(self):
        return self.folder / f"{NAME}.{uid.generate_uid()}.dcm"

    def ct(self, **attributes):
        series = uid.generate_uid()
        usual = {
            "FrameOfReferenceUID": self.frame,
            "SeriesInstanceUID": series,
            "SeriesDescription": f"{NAME.upper()} chest",
        }
        self.slices = write_series(self.folder, **self.keys | usual | {"SeriesDate": SCANNED} | attributes)
        return series

    def dose(self, gy, **attributes):
        return write_dose(self._path(), gy, **self.keys | {"FrameOfReferenceUID": self.frame} | attributes)

    def structures(self, series, rois, path=None, **attributes):
        study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=series)])
        frames = [item(FrameOfReferenceUID=self.frame, RTReferencedStudySequence=[study])]
        keys = self.keys | {"ReferencedFrameOfReferenceSequence": frames} | attributes
        return write_structures(path or self._path(), rois, frame=self.frame, **keys)

    def plan_on(self, series, rois=None, prescription_gy=60, **attributes):
        """A plan and a structure set, whose references lead to the series."""
        self.set_path = self.structures(series, rois or {"A": block()}, SOPInstanceUID=(own := uid.generate_uid()))
        target = item(DoseReferenceType="TARGET", TargetPrescriptionDose=prescription_gy)
        usual = {"RTPlanLabel": f"{NAME} 1", "DoseReferenceSequence": [target], "FrameOfReferenceUID": self.frame}
        return write_plan(self._path(), structure_set=own, **self.keys | usual | attributes)


def block(half_width_mm=2):
    """On two inner slices of the CT, which are 3 mm apart."""
    return box((-half_width_mm, half_width_mm), (-half_width_mm, half_width_mm), (6, 9))


def patient(folder, patient_id, gy=None):
    made = Patient(folder, patient_id)
    made.series = made.ct()
    if gy:
        made.dose_path = made.dose(gy)
    return made


def run(source, output, ids=None, *, workers=None, key_file=None, sleep=time.sleep, **options):
    """The source is a folder, the config of a PACS, or None. The options are the request's or the analysis's."""
    folder, own = (
        CohortFolder(output),
        {key: options.pop(key) for key in ("config", "template", "add_plans") if key in options},
    )
    analysis = BoxAnalysis(folder, DoseRequest(**{"metrics": ("Mean[Gy]",)} | options), **own)
    if source:
        source = Pacs(source, folder, sleep=sleep) if isinstance(source, PacsConfig) else ExportFolder(source, folder)
    patients = PatientList({each: {} for each in ids}) if isinstance(ids, list) else ids
    with closing(workers or InProcess()) as pool:
        return run_cohort(analysis, source, pool, lambda words: None, patients=patients, key_file=key_file)


def table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def hearts(output):
    rows = [row for row in table(output / "results.csv") if row["structure"] == "Heart"]
    assert len({row["patient_id"] for row in rows}) == len(rows)
    return {row["patient_id"]: row for row in rows}


def means(output):
    return {patient_id: row["Mean[Gy]"] for patient_id, row in hearts(output).items()}


def overview(output):
    return {row["patient_id"]: row for row in table(output / "patients.csv")}


def holding(folder, *secrets):
    """The files whose name or content has any of these, in any case."""
    files = filter(Path.is_file, folder.rglob("*"))
    texts = {path: (os.fsencode(path.relative_to(folder)) + path.read_bytes()).lower() for path in files}
    return [(path, each) for path, text in texts.items() for each in secrets if each.lower().encode() in text]


def problems(output):
    return {row["patient_id"]: row["problem"] for row in table(output / "problems.csv")}


def contoured(output):
    return [patient_id for patient_id, _ in tries(output)]


def tries(output):
    log = output.with_name("tries")
    return [line.rsplit(" ", 1) for line in log.read_text().splitlines()] if log.exists() else []
