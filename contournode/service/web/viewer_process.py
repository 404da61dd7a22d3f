"""What a viewer's child process does: it reads one scan, and answers with its slices and the outlines on them."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from contournode.errors import ContournodeError
from contournode.formats.dicom.files import calling_files
from contournode.formats.dicom.rtstruct_reader import read_rois, read_stored_rois
from contournode.formats.dicom.scan import Scan
from contournode.formats.dicom.series import read_scan
from contournode.geometry.contours import Roi
from contournode.render.slices import Slices, Window

_OPEN_SETS = 4


@dataclass(frozen=True)
class LayoutRequest:
    rtstruct: Path | None


@dataclass(frozen=True)
class PictureRequest:
    rtstructs: tuple[Path | None, ...]
    plane: str
    index: int
    window: Window


def start(images: tuple[Path, ...]) -> tuple[None, Callable[[LayoutRequest | PictureRequest], bytes]]:
    with suppress(OSError):  # short of memory, Linux should end this before the node or its worker
        Path("/proc/self/oom_score_adj").write_text("1000")

    @cache
    def scan() -> Scan:
        return read_scan(images, allow_gaps=True, allow_projections=True)

    @lru_cache(_OPEN_SETS)
    def drawn(rtstruct: Path | None) -> tuple[Slices, list[str]]:
        image = scan()
        with calling_files("The structure set"):
            rois, not_drawn = _rois_that_fit(rtstruct, image) if rtstruct else ([], [])
        return Slices(image, rois), not_drawn

    def answer(request: LayoutRequest | PictureRequest) -> bytes:
        if isinstance(request, LayoutRequest):
            slices, not_drawn = drawn(request.rtstruct)
            return json.dumps(slices.layout() | {"not_drawn": not_drawn}).encode()
        sets = [drawn(each)[0] for each in request.rtstructs]
        png = sets[0].png(request.plane, request.index, request.window)
        return json.dumps({"png": png, "paths": [each.paths(request.plane, request.index) for each in sets]}).encode()

    return None, answer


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
