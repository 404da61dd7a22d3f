import numpy as np
import pytest
from scipy import ndimage

from contournode.errors import UnsafeScanError
from contournode.pipeline.checks.impossible import impossible
from contournode.pipeline.shapes.heart import with_a_flat_top
from contournode.pipeline.shapes.predicted import postprocessed
from contournode.results import FlagKind, NoteKind
from tests.pipeline.shapes import GRID, ball, column, region, regions, uniform_image


def pieces(shape):
    return ndimage.label(shape.mask, np.ones((3, 3, 3)))[1]


def test_a_broken_esophagus_is_bridged_and_says_so():
    broken = region(column(0, 0, 7, (-60, -10)), column(6, 4, 7, (10, 70)))
    esophagus = postprocessed({"Esophagus": broken})["Esophagus"]
    assert (pieces(broken), pieces(esophagus)) == (2, 1)
    assert [note.kind for note in esophagus.notes] == [NoteKind.INTERPOLATED]
    assert "21 mm" in esophagus.notes[0].text
    assert esophagus.volume_ml < 1.1 * broken.volume_ml


def test_a_whole_cord_loses_only_the_stray_beside_it():
    cord = column(0, 30, 7, (-60, 70))
    kept = postprocessed({"SpinalCord": region(cord, ball((40, 30, 0), (9, 9, 9)))})["SpinalCord"]
    assert kept.volume_ml == region(cord).volume_ml
    assert kept.notes == ()


def test_the_heart_is_one_solid_piece_with_a_flat_top():
    body = np.minimum(ball((0, 0, -10), (50, 45, 45)), -ball((0, 0, -10), (8, 8, 8)))
    heart = postprocessed({"Heart": region(body, column(0, 0, 8, (20, 70)), ball((70, 70, -60), (9, 9, 9)))})["Heart"]
    heart = with_a_flat_top(heart)
    assert pieces(heart) == 1
    assert heart.points_mm[:, 2].max() < 32
    assert np.linalg.norm(heart.points_mm - (0, 0, -10), axis=1).min() < 3


def test_an_apex_that_a_tumour_parts_from_its_lung_is_kept_and_a_far_piece_is_dropped_with_a_flag():
    lung, apex, far = ball((20, 0, -20), (55, 60, 55)), ball((20, 0, 60), (15,) * 3), ball((-70, 70, 80), (13,) * 3)
    kept = postprocessed({"Lung_L": region(lung, apex, far)})["Lung_L"]
    assert kept.volume_ml == region(lung, apex).volume_ml
    [anomaly] = kept.anomalies
    assert anomaly.kind is FlagKind.PIECES and 66 < min(anomaly.z_mm) < max(anomaly.z_mm) < 94


def test_a_sizeable_stretch_beside_the_esophagus_is_dropped_with_a_flag():
    kept = postprocessed({"Esophagus": region(column(0, 0, 7, (-70, 90)), column(35, 0, 8, (0, 50)))})["Esophagus"]
    assert pieces(kept) == 1 and [each.kind for each in kept.anomalies] == [FlagKind.PIECES]


def test_a_speck_is_not_a_lung():
    assert postprocessed({"Lung_L": region(ball((0, 0, 0), (12, 12, 12)))}) == {}


def test_neighbours_do_not_overlap_between_voxels():
    found = regions({"a": ball((-10, 0, 0), (25, 25, 25)), "b": ball((12, 3, 0), (25, 25, 25))})
    fine = type(GRID).centred((0, 0, 0), (1.1, 0.7, 0.7), (30, 50, 50))
    first, second = (shape.field_on(fine) > 0 for shape in found.values())
    assert first.any() and second.any() and not (first & second).any()


def test_swapped_lungs_refuse_the_scan():
    lungs = {"Lung_L": region(ball((-40, 0, 0), (30, 50, 60))), "Lung_R": region(ball((40, 0, 0), (30, 50, 60)))}
    with pytest.raises(UnsafeScanError, match="patient position"):
        postprocessed(lungs)


def test_a_heart_of_air_is_left_out():
    organs = {"Heart": region(ball((0, 0, 0), (50, 50, 50)))}
    assert impossible(organs, {}, uniform_image(40)) == {}
    assert "-800 HU" in impossible(organs, {}, uniform_image(-800))["Heart"]


def test_a_small_bone_far_from_the_ribs_is_not_one_of_them():
    ribs = [ball((-40, 0, -40), (14, 14, 14)), ball((40, 0, -40), (14, 14, 14)), ball((0, 0, -15), (7, 7, 7))]
    kept = postprocessed({"Ribs": region(*ribs, ball((0, 0, 55), (5.5, 5.5, 5.5)))})["Ribs"]
    assert pieces(kept) == 3 and kept.volume_ml == region(*ribs).volume_ml
