"""Structures to a folder of NIfTI masks, each on the image's own grid."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from nibabel.nifti1 import Nifti1Extension

from contournode import durable, own_files
from contournode.cores import side_by_side
from contournode.errors import ContournodeError
from contournode.formats.dicom.derived import MAKER, line, text
from contournode.formats.nifti import RAS_TO_DICOM, NiftiImage
from contournode.formats.titles import Titles
from contournode.geometry.contours import Roi, rasterise
from contournode.geometry.image import CtImage

_OFF_GRID_MM = 0.1  # scanners round positions
_INTENT = f"{MAKER}:roi"


def write_masks(folder: Path, image: CtImage, rois: Sequence[Roi], *, titles: Titles) -> None:
    """Write NAME.nii.gz for each ROI, private to this user, in place of our earlier masks. On an error none stays."""
    header = mask_header(image)
    header["descrip"] = line(titles.name, 79)
    paths = [folder / (re.sub(r"^\.|[^\w .+()-]", "_", roi.structure.name) + ".nii.gz") for roi in rois]
    if len({path.name.casefold() for path in paths}) < len(paths):
        raise ContournodeError("Two structures would have the same file name; rename one in the template.")
    own_files.check(*paths)
    _remove_masks(folder)
    durable.make_folder(folder)

    def compressed(roi: Roi) -> bytes:
        voxels = image.as_stored(rasterise(roi.contours, image.stack).view(np.uint8)).T
        kind: Any = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
        mask = kind(voxels, None, header)
        comment = text(f"{titles.description} {roi.description}".strip(), 4096)
        mask.header.extensions.append(Nifti1Extension("comment", comment.encode()))
        with igzip.IGzipFile(fileobj=(packed := io.BytesIO()), mode="wb", compresslevel=1) as stream:
            mask.to_stream(stream)  # a slice at a time
        return packed.getvalue()

    try:
        for path, data in zip(paths, side_by_side(compressed, rois), strict=True):
            own_files.write(path, data)
    except BaseException:
        _remove_masks(folder)
        raise


def earlier_masks(folder: Path) -> list[Path]:
    """Those that were written here, and are unchanged."""
    return list(filter(own_files.is_ours, folder.glob("*.nii.gz")))


def _remove_masks(folder: Path) -> None:
    """One left from another patient would pass for this one's."""
    for path in earlier_masks(folder):
        own_files.remove(path)


def mask_header(image: CtImage) -> nibabel.Nifti1Header:
    """Raises ContournodeError for slices that NIfTI cannot place."""
    if isinstance(image, NiftiImage):
        header: nibabel.Nifti1Header = image.header.copy()
        header.extensions.clear()
        header["cal_min"] = header["cal_max"] = 0
        header["aux_file"] = b""
    else:
        header = _header_of_slices(image)
    header.set_data_dtype(np.uint8)
    header.set_intent("label", name=_INTENT)
    return header


def _header_of_slices(image: CtImage) -> nibabel.Nifti1Header:
    stack = image.stack
    origins_mm = image.as_stored(stack.origins_mm)
    even_mm, step_mm = np.linspace(origins_mm[0], origins_mm[-1], len(origins_mm), retstep=True)
    if np.abs(origins_mm - even_mm).max() > _OFF_GRID_MM:
        raise ContournodeError(
            "The slices are not evenly spaced, and a NIfTI file cannot say so; write an RTSTRUCT or a SEG."
        )
    affine = np.eye(4)
    affine[:3] = np.column_stack([stack.column_step_mm, stack.row_step_mm, step_mm, origins_mm[0]])
    # A qform cannot hold the shear of a tilted gantry.
    is_sheared = np.linalg.norm(np.cross(origins_mm[-1] - origins_mm[0], stack.normal)) > _OFF_GRID_MM
    header = nibabel.Nifti1Header()
    header.set_data_shape(stack.shape[::-1])
    header.set_sform(RAS_TO_DICOM @ affine, code="scanner")
    header.set_qform(RAS_TO_DICOM @ affine, code="unknown" if is_sheared else "scanner")
    header.set_xyzt_units("mm")
    return header
