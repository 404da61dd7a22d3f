"""A patient's CT and the clinician's heart, cached because decoding the series is slow."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from contournode.anatomy.structures import standard_name
from contournode.geometry.grids import Floats, SliceStack

Mask = NDArray[np.bool_]
Labels = NDArray[np.uint8]


@dataclass(frozen=True)
class Case:
    hu: NDArray[np.int16]
    heart: Mask  # empty where the clinician drew none
    stack: SliceStack

    @property
    def spacing_mm(self) -> Floats:
        """In array order. The scans that are labelled have an even pitch."""
        return np.array([np.median(self.stack.thicknesses_mm), *self.stack.pixel_spacing_mm])


def load_case(folder: Path, cache: Path) -> Case:
    if not cache.exists():
        _write_cache(folder, cache)
    with np.load(cache) as saved:
        hu = saved["hu"]
        stack = SliceStack(saved["origins_mm"], saved["row_step_mm"], saved["column_step_mm"], *hu.shape[1:])
        return Case(hu, np.unpackbits(saved["heart"], axis=-1, count=hu.shape[2]).view(bool), stack)


def _write_cache(folder: Path, cache: Path) -> None:
    # Imported here so that a cached view does not wait for the DICOM libraries.
    from contournode.formats.dicom.rtstruct_reader import read_masks
    from contournode.formats.dicom.scan import Scan
    from contournode.formats.reading import read_image

    scan = read_image(folder / "ct" if (folder / "ct").exists() else folder / "ct.nii.gz")
    heart = np.zeros(scan.hu.shape, dtype=bool)
    for path in folder.glob("*.dcm"):
        assert isinstance(scan, Scan)
        for name, mask in read_masks(path, scan).items():
            if standard_name(name) == "Heart":
                heart |= mask
    cache.parent.mkdir(parents=True, exist_ok=True)
    np.savez(
        cache,
        hu=scan.hu,
        heart=np.packbits(heart, axis=-1),
        origins_mm=scan.stack.origins_mm,
        row_step_mm=scan.stack.row_step_mm,
        column_step_mm=scan.stack.column_step_mm,
    )


def write_labels(labels: Labels, case: Case, path: Path) -> None:
    import SimpleITK  # slow to import, and views do not need it

    steps_mm = np.array([case.stack.column_step_mm, case.stack.row_step_mm, case.stack.normal])
    image = SimpleITK.GetImageFromArray(labels)
    image.SetOrigin(case.stack.origins_mm[0].tolist())
    image.SetSpacing(case.spacing_mm[::-1].tolist())
    image.SetDirection((steps_mm.T / np.linalg.norm(steps_mm, axis=1)).ravel().tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(image, str(path))
