"""Whether two files hold the same pixels in different compressions. A decoder can crash, so a child finds out."""

from functools import partial
from pathlib import Path

import numpy as np

from contournode.child_process import ChildOnDemand, WorkerLostError
from contournode.errors import ContournodeError
from contournode.formats.dicom.files import read_file, refusing_damage
from contournode.formats.dicom.frames import frames_of
from contournode.storage.spool import Fingerprint

_DEADLINE_SECONDS = 300


def _are_equal(files: tuple[Path, Path]) -> bool:
    from contournode.formats.dicom.pixels import decode_hu

    with refusing_damage("An image"):
        ours, theirs = (decode_hu(image, frames_of(image)) for image in map(read_file, files))
        return all(np.array_equal(*pair) for pair in zip(ours, theirs, strict=True))


class PixelComparer(ChildOnDemand):
    def are_same(self, one: Fingerprint, other: Fingerprint, files: tuple[Path, Path]) -> bool:
        """False also if either cannot be decoded."""
        if one.encoding == other.encoding:
            return one.pixels == other.pixels
        try:
            return self.run(partial(_are_equal, files), deadline_seconds=_DEADLINE_SECONDS)
        except (ContournodeError, WorkerLostError):
            return False
