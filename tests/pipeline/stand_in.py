"""A pipeline that needs no network, for tests of what surrounds it."""

import numpy as np
from scipy import ndimage

from contournode.anatomy.structures import STRUCTURES
from contournode.geometry.tracing import trace
from contournode.pipeline.templating import apply_template
from contournode.results import DrawnStructure, Note, NoteKind, StructureSet
from tests.ct_files import voxel_centres_mm


class StandInPipeline:
    """Each lung is what has a lung's density on its side, however the scan is stored. All else is left out."""

    model_version = "stand-in"
    device_name = "cpu"
    names = tuple(STRUCTURES)

    def __init__(self, config):
        """No model is loaded."""

    def contour(self, hu, stack, template=None, *, only=None, clinic_rois=None, **_):
        is_lung = ndimage.binary_opening((hu > -930) & (hu < -500), np.ones((3, 3, 3)))
        x_mm = voxel_centres_mm(stack)[..., 0]
        masks = {"Lung_L": is_lung & (x_mm > 15), "Lung_R": is_lung & (x_mm < -15)}
        wanted = template.needs if template else only or masks
        drawn = [
            DrawnStructure(STRUCTURES[name], trace(np.float32(masks[name]), (0, 0, 0), stack), stack, drawn_as=name)
            for name in wanted
            if name in masks
        ]
        absent = tuple(Note(name, NoteKind.LEFT_OUT, "it was not found") for name in wanted if name not in masks)
        result = StructureSet(stack, drawn, self.model_version, absent)
        return apply_template(result, template, clinic_rois) if template else result
