"""One patient's CT and contours, read from DICOM, NIfTI or a mix of the two."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from contournode.errors import ContournodeError
from contournode.formats.dicom.rtstruct_reader import read_rois
from contournode.formats.dicom.scan import Scan
from contournode.formats.dicom.series import read_scan
from contournode.formats.nifti import is_nifti, read_nifti, read_nifti_ct
from contournode.geometry.contours import Roi, rasterise
from contournode.geometry.grids import SliceStack

DrawnAs = str | int | tuple[int, ...]  # an ROI's name, or a label map's values


@dataclass(frozen=True, eq=False)
class PatientData:
    hu: NDArray[np.int16]
    stack: SliceStack
    masks: Mapping[str, NDArray[np.bool_]]  # by our names; a structure that is not here is unknown, not absent
    mask_stack: SliceStack  # a NIfTI label map may have other voxels than its CT
    scan: Scan | None  # None for a NIfTI CT
    rois: Mapping[str, Roi] = field(default_factory=dict)  # what the masks were filled from; a label map has none


def read_ct(files: Sequence[Path]) -> PatientData:
    """DICOM files or one NIfTI file, as a patient on whom nothing is drawn."""
    image = read_nifti_ct(files[0]) if files and is_nifti(files[0]) else read_scan(files)
    return PatientData(image.hu, image.stack, {}, image.stack, image if isinstance(image, Scan) else None)


class ContouredCt:
    """Says what the contours hold, so that the caller can choose among them before any mask is made."""

    def __init__(self, ct: Sequence[Path], contours: Path) -> None:
        self._ct = read_ct(ct)
        self.rois: dict[str, Roi] = {}
        self._label_map: NDArray[np.int16] | None = None
        self._mask_stack = self._ct.stack
        if is_nifti(contours):
            self._label_map, self._mask_stack = read_nifti(contours)
        elif self._ct.scan:
            self.rois = {roi.structure.name: roi for roi in read_rois(contours, self._ct.scan)}
        else:
            raise ContournodeError(f"{contours} can only be read with its DICOM CT; give that in place of the NIfTI.")

    @property
    def roi_names(self) -> list[str]:
        return [name for name, roi in self.rois.items() if roi.contours]

    @cached_property
    def label_values(self) -> list[int]:
        return [] if self._label_map is None else list(np.unique(self._label_map[self._label_map != 0]).tolist())

    def data(self, structures: Mapping[str, DrawnAs]) -> PatientData:
        """With a mask for each of the structures that covers a voxel."""
        drawn = {name: drawn_as for name, drawn_as in structures.items() if self._covers_a_voxel(drawn_as)}
        rois = {name: self.rois[str(drawn_as)] for name, drawn_as in drawn.items() if self.rois}
        return replace(self._ct, masks=_Masks(self, drawn), mask_stack=self._mask_stack, rois=rois)

    def _covers_a_voxel(self, drawn_as: DrawnAs) -> bool:
        if self._label_map is None:
            return drawn_as in self.rois and bool(self.mask(drawn_as).any())
        return bool(np.isin(self.label_values, drawn_as).any())

    def mask(self, drawn_as: DrawnAs) -> NDArray[np.bool_]:
        if self._label_map is None:
            return rasterise(self.rois[str(drawn_as)].contours, self._mask_stack)
        return np.isin(self._label_map, drawn_as, kind="sort")


@dataclass(frozen=True, eq=False)
class _Masks(Mapping[str, NDArray[np.bool_]]):
    """Each is made when it is asked for, since forty at once would take gigabytes."""

    files: ContouredCt
    structures: Mapping[str, DrawnAs]

    def __getitem__(self, name: str) -> NDArray[np.bool_]:
        return self.files.mask(self.structures[name])

    def __contains__(self, name: object) -> bool:
        return name in self.structures

    def __iter__(self) -> Iterator[str]:
        return iter(self.structures)

    def __len__(self) -> int:
        return len(self.structures)
