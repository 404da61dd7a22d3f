"""Contourers that need no network. All else is the product: reading, the worker process and the writers."""

import hashlib

import numpy as np

from contournode.anatomy.structures import BODY, STRUCTURES
from contournode.api import Contourer
from contournode.config import Config
from contournode.geometry.contours import Contour
from contournode.results import DrawnStructure, Note, NoteKind, StructureSet


def checksum(hu):
    return hashlib.sha256(hu.astype("<i2").tobytes()).hexdigest()[:32]


class StandInContourer(Contourer):
    """Draws a square on each slice, and describes it by the checksum of the voxels, so that a mix-up would show."""

    model_version = "light"
    device_name = "cpu"
    names = tuple(STRUCTURES)
    _config = Config()

    def __init__(self):
        """No model is loaded."""

    def _draw(self, scan, template, **_):
        self.think(scan)
        square = np.array([(2, 2), (2, 9), (9, 9), (9, 2)], dtype=float)
        contours = [Contour(index, square) for index in range(len(scan.hu))]
        body = DrawnStructure(BODY, contours, scan.stack, provenance=checksum(scan.hu), drawn_as=BODY.name)
        notes = tuple(Note(None, NoteKind.SCAN, text) for text in scan.notes)
        return StructureSet(scan.stack, [body], self.model_version, notes)

    def think(self, scan):
        """In place of the networks."""
