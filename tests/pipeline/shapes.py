"""Regions with known geometry, and a schematic heart made of them."""

import numpy as np
import torch

from contournode.geometry.grids import Grid
from contournode.geometry.volume import Volume
from contournode.pipeline.region import SURE, Region, regions_from
from contournode.pipeline.shapes.findings import Findings
from tests.ct_files import voxel_centres_mm

GRID = Grid.centred((0, 0, 10), (3, 2, 2), (60, 90, 90))
POINTS_MM = voxel_centres_mm(GRID)


def ball(centre_mm, radii_mm):
    """Roughly the millimetres inside an ellipsoid."""
    return (1 - np.linalg.norm((POINTS_MM - centre_mm) / radii_mm, axis=-1)) * np.min(radii_mm)


def column(x_mm, y_mm, radius_mm, z_mm):
    around = radius_mm - np.hypot(POINTS_MM[..., 0] - x_mm, POINTS_MM[..., 1] - y_mm)
    return np.minimum(around, np.minimum(POINTS_MM[..., 2] - z_mm[0], z_mm[1] - POINTS_MM[..., 2]))


def region(*fields):
    return Region(np.max(fields, axis=0).clip(-SURE, SURE).astype(np.float32), GRID)


def logits(fields):
    return Volume(torch.tensor(np.stack([np.zeros(GRID.shape), *fields.values()])).float(), GRID)


def regions(fields):
    return regions_from(logits(fields), list(fields))


def uniform_image(hu):
    return Volume(torch.full((1, *GRID.shape), float(hu)), GRID)


def findings(shapes, stack=None):
    return Findings(uniform_image(30), stack or GRID.as_stack(), shapes=dict(shapes))


def heart_fields():
    return {
        "Ventricle_L": ball((38, -5, -20), (36, 30, 30)),
        "Ventricle_R": ball((0, -36, -16), (30, 24, 30)),
        "Atrium_L": ball((5, 34, 8), (28, 20, 20)),
        "Atrium_R": ball((-38, -5, -10), (22, 26, 28)),
        "V_Venacava_S": column(-38, 0, 10, (14, 70)),
        "V_Venacava_I": column(-36, 8, 12, (-54, -32)),
        "A_Pulmonary": column(22, -36, 13, (8, 65)),
        "V_Pulmonary": np.maximum(ball((42, 42, 10), (16, 7, 7)), ball((-32, 42, 10), (16, 7, 7))),
        "A_Aorta_Asc": column(-2, -4, 16, (0, 75)),
    }


def whole_heart():
    return region(ball((5, -5, -10), (80, 68, 55)))
