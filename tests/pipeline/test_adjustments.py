"""The catalogue's conventions, on schematic shapes."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from contournode.anatomy.catalogue import CATALOGUE
from contournode.geometry.volume import Volume
from contournode.pipeline.region import SURE
from contournode.pipeline.shapes.derived import adjust
from contournode.pipeline.shapes.predicted import postprocessed
from tests.pipeline.shapes import GRID, POINTS_MM, ball, column, findings, region, regions

X, Y, Z = np.moveaxis(POINTS_MM, -1, 0)
SKIN = region(Y + 60).as_volume()
CARINA_MM = 10


def adjusted(found):
    for name in found.shapes:
        for step in CATALOGUE[name].adjust:
            found.shapes[name] = adjust(CATALOGUE[name], step, found, SKIN)
    return found.regions


def ends_mm(shape):
    half_mm = shape.grid.spacing_mm[0] / 2
    return shape.points_mm[:, 2].min() - half_mm, shape.points_mm[:, 2].max() + half_mm


@pytest.mark.parametrize("seam_mm", [12, 24, 30, 36])
def test_the_trachea_runs_to_the_carina_and_shares_its_last_20_mm(seam_mm):
    aside_mm = np.maximum(CARINA_MM + 7 - Z, 0)
    depth_mm = np.minimum(10 - np.hypot(np.abs(X) - aside_mm, Y), Z + 30)
    labels = {"Trachea": depth_mm + (Z - seam_mm) / 100, "Bronchus_Prox": depth_mm - (Z - seam_mm) / 100}
    labels = {name: np.minimum(field, depth_mm) for name, field in labels.items()}
    found = findings(postprocessed(regions(labels)))
    found.image = Volume(torch.tensor(np.where(depth_mm > 3, -950.0, 30))[None], GRID)
    trachea, bronchi = adjusted(found).values()
    assert ends_mm(trachea)[0] == pytest.approx(CARINA_MM, abs=1.6)
    assert ends_mm(bronchi)[1] - ends_mm(trachea)[0] == pytest.approx(20, abs=1.6)
    in_trachea, in_bronchi = (shape.field_on(GRID) > 0 for shape in (trachea, bronchi))
    assert (in_trachea | in_bronchi)[depth_mm > 0.5].all()
    assert ndimage.label(in_trachea)[1] == ndimage.label(in_bronchi)[1] == 1


def test_the_aorta_ends_as_low_as_the_liver():
    shapes = {"A_Aorta": region(column(20, 30, 12, (-78, 60))), "Liver": region(ball((-40, 0, 0), (40, 40, 30)))}
    aorta, liver = adjusted(findings(shapes)).values()
    assert ends_mm(aorta) == (ends_mm(liver)[0], ends_mm(shapes["A_Aorta"])[1])


def test_a_breast_stops_5_mm_under_the_skin():
    breast = adjusted(findings({"Breast_L": region(ball((40, -50, 0), (35, 30, 35)))}))["Breast_L"]
    fine = type(GRID).centred((40, -55, 0), (1, 0.1, 1), (1, 200, 1))
    assert fine.to_patient(np.argwhere(breast.field_on(fine) > 0))[:, 1].min() == pytest.approx(-55, abs=0.6)
    assert breast.field.max() == SURE


@pytest.mark.parametrize("name", ["Ribs", "VBs"])
def test_bones_keep_their_pieces_and_lose_their_specks(name):
    bones = [ball((0, 0, -40), (30, 30, 30)), *(ball((x, 50, 40), (8, 8, 8)) for x in range(-70, 71, 20))]
    kept = postprocessed({name: region(*bones, ball((60, -60, 8), (3, 3, 3)))})[name]
    assert kept.volume_ml == region(*bones).volume_ml and ndimage.label(kept.mask)[1] == 9
