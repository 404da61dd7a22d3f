"""Corrected cases, laid out as an export that `contournode dataset` reads."""

import os
import shutil
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from pydicom.uid import generate_uid

from contournode import durable, own_files
from contournode.errors import ContournodeError
from contournode.formats.dicom.files import read_file, refusing_damage
from contournode.storage.data_folder import DataFolder
from contournode.storage.spool import SeriesFolder, digest_of
from contournode.storage.tables import JobResult, ReturnedSet


def keep_case(
    data: DataFolder, result: JobResult, returned: ReturnedSet, names: Mapping[str, str], *, min_free_mb: int
) -> None:
    """Keep the CT, and of the returned ROIs those in `names`, renamed.

    They replace an earlier correction, or go beside one that may have been edited.

    Raises OSError, or ContournodeError with a cause that completes "The case was not kept: ...".
    """
    if not names:
        raise ContournodeError("it has only derived structures")
    case = data.corrected / f"{result.job.file_stem}-{result.images_digest[:8]}"
    draft = data.scratch_path()
    try:
        durable.make_folder(draft)
        folder = case if case.is_dir() else draft
        paths = (folder / f"rtstruct{f'-{number}' * (number > 1)}.dcm" for number in count(1))
        target = next(path for path in paths if not os.path.lexists(path) or own_files.is_ours(path))
        _write_structures(data.returned / returned.file_name, target, names)
        if case.is_dir():
            return
        images = SeriesFolder(data, result.job).images()
        if digest_of(images) != result.images_digest:
            raise ContournodeError(
                "its images have changed since" if images else "its images were deleted; raise keep_images_days"
            )
        if data.free_mb() - sum(image.stat().st_size for image in images) // 10**6 < min_free_mb:
            raise ContournodeError("the disk is nearly full")
        for number, image in enumerate(images, 1):
            durable.copy(image, draft / f"ct-{number:04d}.dcm")
        durable.make_folder(data.corrected)
        durable.move(draft, case)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_structures(source: Path, target: Path, names: Mapping[str, str]) -> None:
    dataset = read_file(source)
    with refusing_damage("its structure set"):
        kept = {str(roi.get("ROIName")): roi for roi in reversed(dataset.StructureSetROISequence)}
        dataset.StructureSetROISequence = [kept[name] for name in names]
        for name, model_name in names.items():
            kept[name].ROIName = model_name
        numbers = {roi.ROINumber for roi in dataset.StructureSetROISequence}
        for keyword in ("ROIContourSequence", "RTROIObservationsSequence"):
            items = dataset.get(keyword) or ()
            setattr(dataset, keyword, [item for item in items if item.get("ReferencedROINumber") in numbers])
        # A new object. Under the node's own name, a data set would refuse it as unreviewed.
        dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = generate_uid(prefix=None)
        dataset.Manufacturer = "contournode, as corrected"
    with own_files.replacing(target) as draft, durable.replacing(draft) as file:
        dataset.save_as(file, enforce_file_format=True)
