"""What a viewer's child process does: it reads one scan, and answers with its slices and the outlines on them."""

import json
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from contournode.errors import ContournodeError
from contournode.formats.dicom.files import calling_files
from contournode.formats.dicom.rtstruct_reader import read_rois, read_stored_rois
from contournode.formats.dicom.scan import Scan
from contournode.formats.dicom.series import read_scan
from contournode.geometry.contours import Roi
from contournode.render.slices import Slices, Window

_OPEN_SETS = 4

Images = tuple[Path, ...]  # named by their content, so the same names are the same scan


def give_way_to_the_node() -> None:
    """Short of memory, Linux should end this process before the node or its worker."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def layout(rtstruct: Path | None, images: Images) -> bytes:
    slices, not_drawn = _drawn(rtstruct, images)
    return json.dumps(slices.layout() | {"not_drawn": not_drawn}).encode()


def picture(rtstructs: tuple[Path | None, ...], plane: str, index: int, window: Window, images: Images) -> bytes:
    sets = [_drawn(each, images)[0] for each in rtstructs]
    png = sets[0].png(plane, index, window)
    return json.dumps({"png": png, "paths": [each.paths(plane, index) for each in sets]}).encode()


@lru_cache(1)
def _scan(images: Images) -> Scan:
    return read_scan(images, allow_gaps=True, allow_projections=True)


@lru_cache(_OPEN_SETS)
def _drawn(rtstruct: Path | None, images: Images) -> tuple[Slices, list[str]]:
    scan = _scan(images)
    with calling_files("The structure set"):
        rois, not_drawn = _rois_that_fit(rtstruct, scan) if rtstruct else ([], [])
    return Slices(scan, rois), not_drawn


def _rois_that_fit(rtstruct: Path, scan: Scan) -> tuple[list[Roi], list[str]]:
    """And the names of the others. A couch between the slices, or a tumour drawn on an MR, must not hide the rest."""
    with suppress(ContournodeError):
        return read_rois(rtstruct, scan), []
    rois, not_drawn = [], []
    for name in (roi.structure.name for roi in read_stored_rois(rtstruct)):
        try:
            rois += read_rois(rtstruct, scan, only={name})
        except ContournodeError:
            not_drawn.append(name)
    return rois, not_drawn
