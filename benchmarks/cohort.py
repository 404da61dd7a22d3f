"""A cohort's pace on real scans, and how its own time and memory grow with the number of patients.

    python -m benchmarks.cohort real EXPORT_FOLDER [--workers N]
    python -m benchmarks.cohort growth [1000 10000]

`real` runs the command itself: once to contour, and again for new metrics, a protocol and a corrected set.
In `growth` a patient is two small CT slices. The indexing, the record, the workers, the journal, the spreadsheets and
the summary are the real ones; 41 rows of made-up values take the place of the contouring and the dose.
"""

import argparse
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
from pydicom import dcmread

from contournode.cohort.analysis import CohortAnalysis, PatientTask
from contournode.cohort.choosing import choose
from contournode.cohort.export_folder import ExportFolder
from contournode.cohort.journal import PatientMeasurement, PatientOutcome
from contournode.cohort.kept import KeptContours, KeptCt, KeptPatient
from contournode.cohort.layout import CohortFolder
from contournode.cohort.measuring import measured_for
from contournode.cohort.running import run_cohort
from contournode.cohort.workers import LocalWorkers
from contournode.geometry.grids import Grid
from contournode.phantoms.thorax import ct_images
from contournode.record.headers import read_objects

_STRUCTURES = 41
_RERUNS = {
    "first run": [],
    "new metrics": ["--metrics", "Mean[Gy],D2%[Gy],V10Gy[%],V25Gy[cc],V40Gy[%]"],
    "a protocol": ["--protocol", "lung_conventional"],
    "one corrected set": ["--protocol", "lung_conventional"],
    "nothing new": ["--protocol", "lung_conventional"],
}


class StandInAnalysis(CohortAnalysis):
    def process(self, task: PatientTask) -> PatientOutcome:
        assert task.files
        choice = choose(read_objects(task.files.exported), None, add_plans=False)
        assert choice
        random, metrics = np.random.default_rng(zlib.crc32(task.folder.encode())), self.request.metrics
        values = random.lognormal(2, 0.3, (_STRUCTURES, 1 + len(metrics))).round(4).tolist()
        common = {"ct_series_uid": choice.ct_uid, "cut_off": "no", "contours": "automatic"}
        rows = {
            f"S{number}": {**common, "structure": f"S{number}"} | dict(zip(("volume_ml", *metrics), own, strict=True))
            for number, own in enumerate(values)
        }
        kept = KeptPatient(task.folder, KeptCt(choice.ct_uid), KeptContours("", "", "", {}, [], []), choice.treatment)
        measurement = PatientMeasurement(rows, facts={"contours": "automatic"})
        return PatientOutcome(task.files.fingerprint, kept, "", measured_for(self.request, kept), measurement)


def write_stand_ins(folder: Path, count: int) -> None:
    images = ct_images(np.zeros((2, 4, 4), np.int16), Grid((0, 0, 0), (3, 1, 1), (2, 4, 4)).as_stack())
    for index, image in enumerate(images):
        image.PatientID = "########"
        image.save_as(original := folder / "original", enforce_file_format=True)
        content = original.read_bytes()
        original.unlink()
        for number in range(count):
            (folder / f"{number}-{index}.dcm").write_bytes(content.replace(b"########", b"%08d" % number))


def _children_cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return children.ru_utime + children.ru_stime


def growth(count: int, root: Path) -> str:
    (export := root / "export").mkdir()
    write_stand_ins(export, count)
    folder, started = CohortFolder(root / "out"), time.process_time()
    with closing(LocalWorkers(1)) as pool:
        totals = run_cohort(StandInAnalysis(folder), ExportFolder(export, folder), pool, lambda words: None)
    own, children = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return (
        f"{totals.measured:,} patients: {time.process_time() - started + _children_cpu_seconds():.0f} CPU s; "
        f"peak {own.ru_maxrss // 1024} MB, and {children.ru_maxrss // 1024} MB in the worker"
    )


def _correct_one(output: Path) -> None:
    """Its last structure loses a contour."""
    corrected = dcmread(min(output.glob("patients/*/rtstruct.dcm")))
    del [item for item in corrected.ROIContourSequence if item.get("ContourSequence")][-1].ContourSequence[0]
    corrected.save_as(output / "corrected" / "set.dcm")


def real(export: Path, workers: int | None, output: Path) -> None:
    command = [sys.executable, "-c", "from contournode.cli.main import main; main()", "cohort", str(export)]
    command += ["-o", str(output), *(["--workers", str(workers)] if workers else [])]
    for name, options in _RERUNS.items():
        if name == "one corrected set":
            _correct_one(output)
        started, cpu_started = time.perf_counter(), _children_cpu_seconds()
        done = subprocess.run([*command, *options], capture_output=True, text=True)
        if done.returncode not in (0, 3):
            sys.exit(done.stderr)
        print(f"{name}: {time.perf_counter() - started:.1f} s, {_children_cpu_seconds() - cpu_started:.1f} CPU s")
    print(done.stdout, f"{sum(path.stat().st_size for path in output.rglob('*')) / 1e6:.0f} MB on disk", sep="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    kinds = parser.add_subparsers(dest="kind", required=True)
    of_real = kinds.add_parser("real")
    of_real.add_argument("export", type=Path)
    of_real.add_argument("--workers", type=int)
    kinds.add_parser("growth").add_argument("counts", type=int, nargs="*", default=[1000, 10000])
    arguments = parser.parse_args()
    if arguments.kind == "real":
        with tempfile.TemporaryDirectory() as name:
            return real(arguments.export, arguments.workers, Path(name, "out"))
    for count in arguments.counts:
        # A new process for each, since the peak of memory cannot be reset.
        with (
            tempfile.TemporaryDirectory() as name,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
        ):
            print(fresh.submit(growth, count, Path(name)).result(), flush=True)


if __name__ == "__main__":
    main()
