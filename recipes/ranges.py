"""Let stages of a model of the thorax or the trunk run in 8 bits, by measuring their features on its training patients.

    python -m recipes.ranges DATA MODEL_FOLDER STAGE...

Score it on the validation patients afterwards, since the rounding can move a contour.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from contournode.formats.dicom.series import files_in, read_scan
from contournode.geometry.volume import planning_volume
from contournode.model.arithmetic import Coding, FloatingPoint
from contournode.model.folder import BUNDLED, load_model, read_manifest, write_manifest, write_ranges
from contournode.model.manifest import SearchRegion
from contournode.pipeline.locate import find_thorax

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Watching(FloatingPoint):
    highest: dict[str, Tensor] = field(default_factory=lambda: defaultdict(lambda: torch.tensor(1e-3)))

    def store(self, values: Tensor, coding: Coding, into: Tensor) -> None:
        assert coding.layer
        self.highest[coding.layer] = values.amax((0, 1, 2)).maximum(self.highest[coding.layer])
        super().store(values, coding, into)


def measure_ranges(folder: Path, stages: tuple[str, ...], cts: list[Path]) -> None:
    write_manifest(folder, manifest := read_manifest(folder).model_copy(update={"eight_bit_stages": ()}))
    model, locator = load_model(folder, _CPU), load_model(BUNDLED / "thoracic", _CPU)
    ranges = {}
    for network in model.networks:
        network.arithmetic = watching = _Watching(_CPU, torch.float32)
        ranges[network.stage.name] = watching.highest
    for ct in cts:
        scan = read_scan(files_in(ct))
        image = planning_volume(scan.hu, scan.stack)
        thorax = find_thorax(locator, image)
        model.segment(image, thorax.corners_mm if manifest.where is SearchRegion.THORAX else thorax.trunk_corners_mm)
        print(folder.name, ct.parent.name, flush=True)
    write_ranges(folder, {stage: ranges[stage] for stage in stages})
    write_manifest(folder, manifest.model_copy(update={"eight_bit_stages": stages}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("stages", nargs="+")
    arguments = parser.parse_args()
    patients = read_manifest(arguments.model).patients.training
    found = [ct for name in patients for ct in arguments.data.glob(f"*/{name}/ct")]
    measure_ranges(arguments.model, tuple(arguments.stages), found)
