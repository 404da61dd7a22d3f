"""How many scans in a wrong patient position are refused, and how many in the right one, whole and cut short.

    python -m benchmarks.positions ../shared/data [--unseen]

It takes each folder named `ct` and each `ct.nii.gz`, averages it to 4 mm, and turns the pixels under the header.
"""

import argparse
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from contournode.errors import NotOurScanError, UnsafeScanError
from contournode.formats.reading import read_image
from contournode.geometry.grids import Grid, box_around
from contournode.geometry.volume import Volume, planning_volume
from contournode.model.folder import BUNDLED, Model, load_model, read_manifest
from contournode.pipeline.locate import LUNGS, find_thorax
from contournode.pipeline.position import AERATED_HU, AS_STATED, POSITIONS, PatientPosition, averaged
from contournode.pipeline.region import bounding_box

MIRRORED = PatientPosition(is_mirrored=True)


def verdict(model: Model, hu: Tensor, position: PatientPosition) -> str:
    flipped = [-3] * position.is_feet_first + [-1] * (position.is_feet_first != position.is_mirrored)
    hu = hu.flip(flipped).rot90(-position.quarter_turns, (-2, -1))
    try:
        find_thorax(model, Volume(hu, Grid((0, 0, 0), (4, 4, 4), (hu.shape[1], hu.shape[2], hu.shape[3]))))
    except NotOurScanError:
        return "skipped"
    except UnsafeScanError as error:
        return "failed, named" if position != AS_STATED and position.fault in str(error) else "failed"
    return "taken"


def cuts(model: Model, image: Volume) -> Iterator[tuple[str, Tensor]]:
    image = averaged(image)
    hu, grid = image.values, image.lattice
    _, rows, columns = bounding_box((hu[0] > AERATED_HU).numpy(), margin=4) or (slice(None),) * 3
    hu = hu[:, :, rows, columns]
    yield "whole", hu
    organs = find_thorax(model, image).rough_organs
    lungs = box_around(grid, np.vstack([organs[name].points_mm for name in LUNGS if name in organs]))[0]
    middle = (lungs.start + lungs.stop) // 2
    yield "upper half", hu[:, middle:]
    yield "lower half", hu[:, :middle]
    yield "middle 80 mm", hu[:, middle - 10 : middle + 10]


def count(scans: Iterable[tuple[str, Volume]]) -> None:
    model = load_model(BUNDLED / "thoracic", torch.device("cpu"))
    counts: Counter[tuple[str, str, str]] = Counter()
    for name, image in scans:
        try:
            for cut, hu in cuts(model, image):
                for position in (*POSITIONS, *[MIRRORED] * (cut == "whole")):
                    kind = {AS_STATED: "right", MIRRORED: "mirrored"}.get(position, "wrong")
                    outcome = verdict(model, hu, position)
                    counts[kind, cut, outcome] += 1
                    if outcome != ("taken" if kind == "right" else "failed, named"):
                        print(f"{name}, {cut}, {position}: {outcome}", flush=True)
        except (NotOurScanError, UnsafeScanError) as error:
            print(f"{name}, as it is: {error}", flush=True)
    print(model.version)
    for row, number in sorted(counts.items()):
        print(*row, number, sep="\t")


def scans_in(folder: Path, passed_over: Collection[str]) -> Iterator[tuple[str, Volume]]:
    for path in sorted([*folder.rglob("ct"), *folder.rglob("ct.nii.gz")]):
        if path.parent.name in passed_over:
            continue
        image = read_image(path)
        yield path.parent.name, planning_volume(image.hu, image.stack)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--unseen", action="store_true", help="leave out the thoracic model's training patients")
    arguments = parser.parse_args()
    count(scans_in(arguments.folder, read_manifest(BUNDLED / "thoracic").patients.training * arguments.unseen))
