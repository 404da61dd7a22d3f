"""Time a job, warm and cold: python -m benchmarks.pipeline CT_FOLDER... [--against CHECKOUT] [--long] [--peer]

Each CT is first decompressed, as a scanner would send it. A GPU is used if there is one. Run it on an idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import numpy as np
from pydicom import dcmread
from pydicom.uid import generate_uid
from scipy.ndimage import binary_fill_holes

from contournode.formats.dicom.series import files_in

_HERE = Path(__file__).resolve().parent.parent
_LONG_SCAN_MM = 1950

Figures = dict[str, float]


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


def spread(seconds: list[float]) -> str:
    return f"{median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


class Checkout:
    """One version of the product, with a process that keeps its models warm."""

    def __init__(self, folder: Path, first_ct: Path, *, cores: set[int] | None = None, replaying: bool = False) -> None:
        self._environment = os.environ | {"PYTHONPATH": str(folder.resolve()), "CONTOURNODE_CONFIG": os.devnull}
        self._warm = subprocess.Popen(
            [sys.executable, _HERE / "benchmarks" / "warm_jobs.py", *["--replaying"] * replaying],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self._environment | ({"OMP_NUM_THREADS": str(len(cores))} if cores else {}),
        )
        if cores:
            os.sched_setaffinity(self._warm.pid, cores)
        self.warm(first_ct)

    def warm(self, ct: Path) -> Figures:
        assert self._warm.stdin and self._warm.stdout
        print(ct, file=self._warm.stdin, flush=True)
        self.device, figures = json.loads(self._warm.stdout.readline())
        return dict(figures)

    def cold(self, ct: Path) -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            command = [str(Path(sys.executable).with_name("contournode")), "contour", str(ct), "-o", f"{folder}/o.dcm"]
            started = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=self._environment) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit("contournode contour failed")
            return {"cold command, s": time.perf_counter() - started, "cold peak, GB": usage.ru_maxrss / 2**20}

    def close(self) -> None:
        self._warm.communicate()


def in_turns(checkouts: Sequence[Checkout], ct: Path, rounds: int) -> list[Figures]:
    """The medians for each checkout. They take turns, so that all meet the same machine."""
    seen: list[dict[str, list[float]]] = [defaultdict(list) for _ in checkouts]
    for _ in range(rounds):
        for checkout, own in zip(checkouts, seen, strict=True):
            for name, value in (checkout.warm(ct) | checkout.cold(ct)).items():
                own[name].append(value)
    return [{name: median(values) for name, values in own.items()} for own in seen]


def without_networks(folder: Path, ct: Path, rounds: int) -> Figures:
    """All the rest of a job, some of which would otherwise run beside the networks. A GPU does little to shorten it."""
    checkout = Checkout(folder, ct, replaying=True)
    seconds = median(checkout.warm(ct)["warm job, s"] for _ in range(rounds))
    checkout.close()
    return {"with the networks' answers given, s": seconds}


def report_serial_share(ct: Path, seconds: float) -> None:
    """By Amdahl's law, from the time on one core and on all."""
    cores = os.sched_getaffinity(0)
    alone = Checkout(_HERE, ct, cores={min(cores)})
    one_core_seconds = alone.warm(ct)["warm job, s"]
    alone.close()
    share = (seconds / one_core_seconds - 1 / len(cores)) / (1 - 1 / len(cores))
    print(f"  On one core {one_core_seconds:.2f} s, so {share:.0%} of the work is serial")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ct", type=Path, nargs="+")
    parser.add_argument("--against", type=Path, help="another checkout, to time side by side")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as-stored", action="store_true", help="do not decompress the files first")
    parser.add_argument("--long", action="store_true", help="also time the first scan in ten times the slices")
    parser.add_argument("--peer", action="store_true", help="also time nnU-Net on the first scan")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scans = options.ct if options.as_stored else [Path(name) / str(n) for n in range(len(options.ct))]
        for source, ct in () if options.as_stored else zip(options.ct, scans, strict=True):
            write_uncompressed(files_in(source), ct)
        folders = [folder for folder in (_HERE, options.against) if folder]
        checkouts = [Checkout(folder, scans[-1]) for folder in folders]
        for source, ct in zip(options.ct, scans, strict=True):
            timed = zip(in_turns(checkouts, ct, options.rounds), folders, strict=True)
            ours, *others = (figures | without_networks(folder, ct, options.rounds) for figures, folder in timed)
            print(f"{source}: {len(files_in(ct))} slices, on {checkouts[0].device}")
            for what, value in ours.items():
                print(f"  {what}: {value:.2f}", *(f"against {o[what]:.2f}, or {value / o[what]:.2f}" for o in others))
            if ct is scans[0] and len(os.sched_getaffinity(0)) > 1:
                report_serial_share(ct, ours["warm job, s"])
        for kind, length_mm in (("thin", None), ("long", _LONG_SCAN_MM)) if options.long else ():
            slices = 10 * len(files_in(scans[0]))
            write_resliced(files_in(scans[0]), Path(name) / kind, slices, length_mm)
            figures = checkouts[0].cold(Path(name) / kind)
            print(f"{slices} slices, {kind}:", *(f"{what} {value:.2f};" for what, value in figures.items()))
        for checkout in checkouts:
            checkout.close()
        if options.peer:
            from benchmarks.peers import nnunet_seconds  # late, since a child's peak memory starts from its parent's

            print(f"nnU-Net on {options.ct[0]}: {nnunet_seconds(scans[0]):.0f} s")


if __name__ == "__main__":
    main()
