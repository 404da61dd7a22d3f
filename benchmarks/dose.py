"""Dose metrics beside dicompyler-core: errors on the analytical set, and the time for a real plan.

    python -m venv peer && peer/bin/pip install dicompyler-core "pydicom<3" "numpy<2" scikit-image
    python -m benchmarks.dose ../shared/data/dose --peer peer/bin/python

dicompyler-core needs pydicom 2, so it runs in an environment of its own. Times are CPU seconds, with reading.
"""

import argparse
import csv
import json
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from contournode.dose.grids import read_dose
from contournode.dose.request import dose_table

METRICS = ["Mean[Gy]", "D99%[Gy]", "D95%[Gy]", "D5%[Gy]", "D1%[Gy]", "D0.03cc[Gy]", "V20Gy[%]"]
SCORED = ["volume_ml", *METRICS[:-1]]

Pair = tuple[Path, Path]
Measured = dict[str, Any]  # "seconds", and "rows" by the structure's name

_PEER = """
import json, sys, time, warnings
warnings.simplefilter("ignore")
import pydicom
from dicompylercore import dicomparser, dvhcalc
for structures, dose in json.load(sys.stdin):
    started = time.process_time()
    structures, dose, rows = pydicom.dcmread(structures), pydicom.dcmread(dose), {}
    for number, roi in dicomparser.DicomParser(structures).GetStructures().items():
        if not roi.get("empty", True) and (dvh := dvhcalc.get_dvh(structures, dose, number)).volume:
            doses = [dvh.statistic(name).value for name in ("D99", "D95", "D5", "D1", "D0.03cc")]
            v20 = 100 * dvh.volume_constraint(20, "Gy").value / dvh.volume
            rows[roi["name"]] = [float(value) for value in (dvh.volume, dvh.mean, *doses, v20)]
    print(json.dumps({"seconds": time.process_time() - started, "rows": rows}))
"""


def theirs(python: Path, pairs: Sequence[Pair]) -> list[Measured]:
    request = json.dumps([list(map(str, pair)) for pair in pairs])
    done = subprocess.run([python, "-c", _PEER], input=request, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def ours(structures: Path, dose: Path) -> Measured:
    started = time.process_time()
    table = dose_table(structures, read_dose(dose), METRICS)
    rows = {name: [row.volume_ml, *row.values.values()] for name, row in table.items()}
    return {"seconds": time.process_time() - started, "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer", type=Path, required=True, help="a Python that has dicompyler-core")
    parser.add_argument("--pair", type=Path, nargs=2, metavar=("RTSTRUCT", "RTDOSE"), help="compare only these")
    arguments = parser.parse_args()
    plans = [(path.with_name("rtstruct.dcm"), path) for path in sorted(arguments.data.glob("*/rtdose.dcm"))]
    if not arguments.pair:
        _analytical(arguments.data / "analytical", arguments.peer)
    for pair in [tuple(arguments.pair)] if arguments.pair else plans:
        mine, [other] = ours(*pair), theirs(arguments.peer, [pair])
        print(
            f"\n{pair[0]}: {len(mine['rows'])} structures in {mine['seconds']:.2f} s, theirs {other['seconds']:.2f} s"
        )
        print("ours/theirs:", *("volume_ml", *METRICS))
        for name in sorted(mine["rows"].keys() & other["rows"].keys()):
            both = zip(mine["rows"][name], other["rows"][name], strict=True)
            print(f"{name:16}", *(f"{np.nan if first is None else first:.2f}/{second:.2f}" for first, second in both))


def _analytical(folder: Path, peer: Path) -> None:
    cases = list(csv.DictReader((folder / "expected.csv").read_text().splitlines()))
    pairs = [(folder / "structures" / case["structures"], folder / "doses" / case["dose"]) for case in cases]
    right = np.array([[float(case[name]) for name in SCORED] for case in cases])
    for who, results in (("contournode", [ours(*pair) for pair in pairs]), ("dicompyler-core", theirs(peer, pairs))):
        found = np.array([max(result["rows"].values())[: len(SCORED)] for result in results])
        errors = 100 * np.abs(found / right - 1)
        print(
            f"{who}: {np.sum(errors > 3)} of {errors.size} values over 3% off; "
            f"median {np.median(errors):.2f}%, worst {errors.max():.1f}%"
        )


if __name__ == "__main__":
    main()
