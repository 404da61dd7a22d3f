"""Time a job cold and warm, by stage, beside its peers: python -m benchmarks.pipeline CT_FOLDER

The CT is first decompressed, as a scanner would send it. A GPU is used if there is one. Run it on an idle machine.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
from pydicom import dcmread
from pydicom.uid import generate_uid
from scipy.ndimage import binary_fill_holes

from contournode.api import Contourer
from contournode.cli.process import tune_libraries
from contournode.formats.dicom.series import files_in
from contournode.service.work.tasks import ResultSummary, SeriesTask
from contournode.service.work.worker import Models, Worker

_MANY_SLICES = 1300
_LONG_SCAN_MM = 1950
_ROUNDS = 3
_FIRST_18 = (
    *("Body", "Lung_L", "Lung_R", "Heart", "Esophagus", "SpinalCord"),
    *("Ventricle_L", "Ventricle_R", "Atrium_L", "Atrium_R", "V_Venacava_S", "V_Venacava_I"),
    *("A_Pulmonary", "V_Pulmonary", "A_Aorta_Asc", "A_Coronary_R", "A_Coronary_L", "A_LAD"),
)


def write_uncompressed(files: list[Path], folder: Path) -> None:
    folder.mkdir()
    for number, file in enumerate(files):
        image = dcmread(file)
        if image.file_meta.TransferSyntaxUID.is_compressed:
            image.decompress(generate_instance_uid=False)
        image.save_as(folder / f"{number}.dcm")


def write_resliced(files: list[Path], folder: Path, slices: int, length_mm: float | None) -> None:
    """The same patient in more slices. To fill a greater length, the lowest one is repeated without its lung."""
    folder.mkdir()
    images = sorted(map(dcmread, files), key=lambda image: float(image.ImagePositionPatient[2]))
    heights_mm = np.array([float(image.ImagePositionPatient[2]) for image in images])
    if length_mm:
        pixels = images[0].pixel_array
        water = -int(images[0].RescaleIntercept)
        tissue = pixels > water - 400
        images[0].PixelData = np.where(binary_fill_holes(tissue) & ~tissue, water, pixels).tobytes()
    lowest_mm = heights_mm[-1] - length_mm if length_mm else heights_mm[0]
    for number, z_mm in enumerate(np.linspace(lowest_mm, heights_mm[-1], slices)):
        image = images[np.abs(heights_mm - z_mm).argmin()]
        image.ImagePositionPatient[2], image.SOPInstanceUID = f"{z_mm:.4f}", generate_uid()
        image.save_as(folder / f"{number}.dcm")


def cold_run(ct: Path, output: Path, *options: object) -> tuple[float, float, float]:
    """The whole command's seconds, its seconds in the kernel, and its peak memory in GB."""
    program = Path(sys.executable).with_name("contournode")
    command = [str(part) for part in (program, "contour", ct, "-o", output, *(options or ("--config", os.devnull)))]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("contournode contour failed")
    return time.perf_counter() - started, usage.ru_stime, usage.ru_maxrss / 2**20


def report_cold(title: str, ct: Path, output: Path) -> None:
    seconds, kernel_seconds, peak_gb = cold_run(ct, output)
    structures = len(dcmread(output).StructureSetROISequence)
    print(f"{title}: {structures} structures in {seconds:.1f} s, kernel {kernel_seconds:.1f} s, peak {peak_gb:.2f} GB")


def spread(seconds: list[float]) -> str:
    return f"{median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def _kernel_seconds_and_peak_gb(pid: int | None) -> tuple[float, float]:
    ticks = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[12])
    peak_kb = int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    return ticks / os.sysconf("SC_CLK_TCK"), peak_kb / 2**20


def report_in_turns(ct: Path, output: Path) -> None:
    # Imported late, since a child's peak memory starts from its parent's.
    from benchmarks.peers import pydensecrf_seconds, rt_utils_seconds

    config, first_output = output.with_name("first.toml"), output.with_name("first.dcm")
    config.write_text(f"templates.first.structures = {list(_FIRST_18)}")
    tune_libraries()
    worker = Worker(Models(Contourer), abandon=lambda: False)
    (child,) = multiprocessing.active_children()
    seconds: dict[str, list[float]] = defaultdict(list)

    def note(name: str, taken: float, in_kernel: float, *_: float) -> None:
        seconds[name].append(taken)
        seconds[f"  {name}: kernel"].append(in_kernel)

    for _ in range(_ROUNDS):  # in turns, so that all meet the same machine
        note("all, cold", *cold_run(ct, output))
        note("first 18, cold", *cold_run(ct, first_output, "--config", config, "--template", "first"))
        task = SeriesTask(tuple(files_in(ct)), output)
        started, before = time.perf_counter(), _kernel_seconds_and_peak_gb(child.pid)[0]
        outcome = worker.ask(task, deadline_seconds=600, abandon=lambda: False)
        note("all, in the worker", time.perf_counter() - started, _kernel_seconds_and_peak_gb(child.pid)[0] - before)
        assert isinstance(outcome, ResultSummary)
        for stage, taken in outcome.stage_seconds.items():
            seconds[f"  {stage}"].append(taken)
        seconds["pydensecrf"].append(pydensecrf_seconds())
        seconds["rt-utils, first 18"].append(rt_utils_seconds(ct, first_output))
    print(f"On {worker.device_name}; the worker's first job took {seconds['all, in the worker'][0]:.2f} s, ", end="")
    print(f"and its peak was {_kernel_seconds_and_peak_gb(child.pid)[1]:.2f} GB")
    worker.kill()
    yardstick = median(seconds["pydensecrf"]) + median(seconds["rt-utils, first 18"])
    for name, times in seconds.items():
        print(f"{name}: {spread(times)}, {median(times) / yardstick:.2f} of the yardstick")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ct", type=Path)
    parser.add_argument("--long", action="store_true", help=f"also time {_MANY_SLICES} slices")
    options = parser.parse_args()
    files = files_in(options.ct)
    with tempfile.TemporaryDirectory() as name:
        ct, output = Path(name) / "ct", Path(name) / "out.dcm"
        write_uncompressed(files, ct)
        for kind, length_mm in (("thin", None), ("long", _LONG_SCAN_MM)) if options.long else ():
            write_resliced(files_in(ct), Path(name) / kind, _MANY_SLICES, length_mm)
            report_cold(f"{_MANY_SLICES} slices, {kind}", Path(name) / kind, output)
        report_cold(f"{len(files)} slices", ct, output)
        report_in_turns(ct, output)


if __name__ == "__main__":
    main()
