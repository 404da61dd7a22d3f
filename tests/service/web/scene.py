"""A scan whose every part has a known place, and a contourer that finds the parts by their HU."""

import numpy as np

from contournode.agatston import CalciumCaution, CalciumScore
from contournode.anatomy.structures import STRUCTURES, Structure
from contournode.geometry.tracing import trace
from contournode.results import DrawnStructure, Flag, FlagKind, Note, NoteKind, StructureSet
from tests.ct_files import make_images, make_stack, voxel_centres_mm
from tests.service.faulty import FaultyContourer

BALL_MM, BALL_RADIUS_MM, BALL_HU = (18, -12, 15), 10, 140  # to the patient's left, front and head
PIPE_MM, PIPE_RADII_MM, PIPE_HU = (-14, 12), (5, 11), -100  # upright and hollow, from z = -27 to -3
HEART = STRUCTURES["Heart"]
PIPE = Structure("<img src=x>'\"", "Pipe", "", (0, 255, 0))
FLAGGED_Z_MM = (-24.0, -21.0, -18.0, -6.0)
CALCIUM = CalciumScore({"A_LAD": 120.4, "A_LCX": 31}, cautions=(CalciumCaution.METAL,))


def scene_images(orientation="HFS", *, z_mm=range(-36, 37, 3), spacing_mm=(1.25, 1), **attributes):
    stack = make_stack(z_mm, orientation=orientation, rows=64, columns=80, spacing_mm=spacing_mm)
    points_mm = voxel_centres_mm(stack)
    hu = np.full(stack.shape, -1000, dtype=np.int16)
    hu[np.linalg.norm(points_mm - BALL_MM, axis=-1) < BALL_RADIUS_MM] = BALL_HU
    hu[(points_mm[..., 1] > 28) & (np.abs(points_mm[..., 0]) < 30)] = 20  # a couch, so that no slice is blank
    from_axis_mm = np.linalg.norm(points_mm[..., :2] - PIPE_MM, axis=-1)
    is_wall = (from_axis_mm > PIPE_RADII_MM[0]) & (from_axis_mm < PIPE_RADII_MM[1])
    hu[is_wall & (np.abs(points_mm[..., 2] + 15) < 13)] = PIPE_HU
    return make_images(stack, hu, **attributes)


class SceneContourer(FaultyContourer):
    model_version = "scene"

    def _draw(self, scan, template, **_):
        self.think(scan)
        parts = {HEART: BALL_HU, PIPE: PIPE_HU, Structure("GTV", "GTV", "", (255, 0, 0)): 3000}
        flags = {PIPE: (Flag(PIPE.name, FlagKind.PIECES, "It has a hole.", FLAGGED_Z_MM),)}
        structures = [
            DrawnStructure(
                part,
                trace(np.float32(scan.hu == hu), (0, 0, 0), scan.stack),
                scan.stack,
                flags.get(part, ()),
                drawn_as=part.name if part is HEART else None,
            )
            for part, hu in parts.items()
        ]
        note = Note(None, NoteKind.SCAN, "A note for the reviewer.")
        flag = Flag(None, FlagKind.THICK_SLICES, "Thick slices.")
        return StructureSet(
            scan.stack, structures, "scene", (note,), scan_flags=(flag,), stage_seconds={"draw": 1.5}, calcium=CALCIUM
        )
