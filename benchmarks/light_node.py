"""A node whose contourer needs no network: `python -m benchmarks.light_node CONFIG`.

Everything else is the product: the listener, the reader, the worker process, the RTSTRUCT writer and the senders.
"""

import hashlib
import sys
import time
from pathlib import Path

import numpy as np

from contournode.anatomy.structures import BODY
from contournode.api import Contourer
from contournode.config import Config, load_config
from contournode.config.templates import Template
from contournode.geometry.contours import Contour
from contournode.geometry.image import CtImage
from contournode.results import DrawnStructure, Note, NoteKind, StructureSet


def checksum(hu: np.ndarray) -> str:
    return hashlib.sha256(hu.astype("<i2").tobytes()).hexdigest()[:32]


class LightContourer(Contourer):
    """Draws a square on each slice, and describes it by the checksum of the voxels, so that a mix-up would show."""

    model_version = "light"
    device_name = "cpu"

    def __init__(self) -> None:
        self._config = Config()

    def _draw(self, image: CtImage, template: Template | None, **_: object) -> StructureSet:
        time.sleep(0.1)  # in place of the networks, so that a kill can land here too
        square = np.array([(2, 2), (2, 9), (9, 9), (9, 2)], dtype=float)
        contours = [Contour(index, square) for index in range(len(image.hu))]
        body = DrawnStructure(BODY, contours, image.stack, provenance=checksum(image.hu), drawn_as=BODY.name)
        notes = tuple(Note(None, NoteKind.SCAN, text) for text in image.notes)
        return StructureSet(image.stack, [body], self.model_version, notes)


if __name__ == "__main__":
    from contournode.service.node import serve

    serve(load_config(Path(sys.argv[1])), LightContourer)
