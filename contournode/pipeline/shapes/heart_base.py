"""The cardiac avoidance area, as one piece."""

import numpy as np
from scipy.spatial import KDTree

from contournode.geometry.grids import Grid, box_around, padded
from contournode.pipeline.region import SURE, Region
from contournode.pipeline.shapes.coronaries import RADIUS_MM, Tube
from contournode.pipeline.shapes.fields import outside_mm, region_from
from contournode.pipeline.shapes.valves import artery_valve

_SPACING_MM = (2.0, 2.0, 2.0)
_ROOT_MM = 25
_ABOVE_OSTIA_MM = 5
_PROXIMAL_MM = 20
_AROUND_ARTERIES_MM = 1.5  # keeps a tube whole on these voxels, and on thick slices
_CLOSING_MM = 5


def heart_base(
    vena_cava: Region,
    right_atrium: Region,
    aorta: Region,
    left_ventricle: Region,
    left_main: Tube,
    lad: Tube,
    right_coronary: Tube,
) -> Region:
    """The superior vena cava, right atrium, aortic root and proximal coronaries, with the clefts between them."""
    arteries_mm = np.vstack(
        [left_main.centreline_mm, lad.first_mm(_PROXIMAL_MM), right_coronary.first_mm(_PROXIMAL_MM)]
    )
    root = artery_valve(aorta, left_ventricle, _ROOT_MM)
    corners_mm = np.vstack([arteries_mm, *(part.grid.corners_mm() for part in (vena_cava, right_atrium, root))])
    grid = Grid.covering(corners_mm, _SPACING_MM, margin_mm=2 * _CLOSING_MM)
    # The root reaches at least to both ostia, so that the arteries hang on it.
    ostia_mm = max(left_main.centreline_mm[0, 2], right_coronary.centreline_mm[0, 2]) + _ABOVE_OSTIA_MM
    to_ostia = np.minimum(aorta.field_on(grid), (ostia_mm - grid.heights_mm[:, None, None]).astype(np.float32))
    depth_mm = np.maximum.reduce([to_ostia, *(part.field_on(grid) for part in (vena_cava, right_atrium, root))])
    box = box_around(grid, padded(arteries_mm, 3 * RADIUS_MM))
    centres_mm, radius_mm = grid.to_patient(np.moveaxis(np.mgrid[box], 0, -1)), RADIUS_MM + _AROUND_ARTERIES_MM
    from_arteries_mm = KDTree(arteries_mm).query(centres_mm, distance_upper_bound=radius_mm + SURE)[0]
    depth_mm[box] = np.maximum(depth_mm[box], radius_mm - from_arteries_mm)
    is_far = outside_mm(depth_mm > 0, grid, _CLOSING_MM) > _CLOSING_MM
    closed_mm = outside_mm(is_far, grid, _CLOSING_MM + SURE) - _CLOSING_MM
    return region_from(np.maximum(depth_mm, closed_mm), grid).filled()
