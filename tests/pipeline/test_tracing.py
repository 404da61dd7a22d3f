import numpy as np
import pytest
import torch

from contournode.geometry.contours import rasterise
from contournode.geometry.grids import Grid, whole
from contournode.geometry.polygons import signed_area
from contournode.geometry.volume import Volume
from contournode.pipeline import tracing
from contournode.pipeline.tracing import cut_off_at, trace_field, trace_resampled
from tests.ct_files import make_stack
from tests.pipeline.shapes import GRID, ball, region


@pytest.mark.parametrize("orientation", ["HFS", "FFDL", "tilted"])
@pytest.mark.parametrize("voxels", [1, 9000])
def test_slabs_give_the_contours_of_one_block(monkeypatch, orientation, voxels):
    stack = make_stack(np.arange(-30, 31, 3), orientation=orientation, rows=60, columns=50)
    egg = region(ball((3, -2, 1), (15, 20, 40))).as_volume()
    at_once = trace_resampled(egg, stack)
    monkeypatch.setattr(tracing, "_VOXELS_AT_ONCE", voxels)
    in_slabs = trace_resampled(egg, stack)
    assert [contour.slice_index for contour in in_slabs] == list(range(21))
    assert all(np.allclose(first.points, second.points) for first, second in zip(in_slabs, at_once, strict=True))


@pytest.mark.parametrize("orientation", ["HFS", "FFP", "FFDL", "tilted"])
@pytest.mark.parametrize("spacing_mm", [(0.5, 0.5), (0.7, 1.2)])
def test_a_field_traced_at_its_own_voxels_lies_where_it_does_at_the_pixels(orientation, spacing_mm):
    stack = make_stack((-3, 0, 3), orientation=orientation, spacing_mm=spacing_mm, rows=110, columns=100)
    egg = region(ball((3, -2, 1), (15, 20, 40)))
    at_pixels = trace_field(egg.field_on(stack), whole(stack.shape), stack)
    for own, fine in zip(trace_resampled(egg.as_volume(), stack), at_pixels, strict=True):
        assert signed_area(own.points) == pytest.approx(signed_area(fine.points), rel=0.005)
        assert np.allclose([own.points.min(0), own.points.max(0)], [fine.points.min(0), fine.points.max(0)], atol=0.3)


@pytest.mark.parametrize("shift_mm", [0, 0.4, 0.9, 1.3, 1.7])
def test_a_field_wider_than_the_image_is_closed_at_the_images_edge(shift_mm):
    stack = make_stack((0, 3), spacing_mm=(0.6, 0.7), rows=30, columns=41)
    grid = Grid.centred((shift_mm, -shift_mm, 1), (3, 2, 2), (4, 30, 30))
    contours = trace_resampled(Volume(torch.ones(1, *grid.shape), grid), stack)
    assert np.allclose([contours[0].points.min(0), contours[0].points.max(0)], [(-0.5, -0.5), (29.5, 40.5)], atol=0.02)
    assert rasterise(contours, stack).mean() > 0.98
    assert "field of view" in cut_off_at(contours, stack)


def test_finer_pixels_keep_the_same_specks_and_points():
    noise = np.random.default_rng(0).normal(-1.5, 1, (1, 4, 20, 20)).astype(np.float32)
    field, found_mm = Volume(torch.from_numpy(noise), Grid.centred((0, 0, 1), (3, 2, 2), (4, 20, 20))), []
    for pixel_mm in (0.98, 0.49):
        stack = make_stack((0, 3), spacing_mm=(pixel_mm, pixel_mm), rows=128, columns=128)
        found_mm.append(stack.to_patient(np.vstack([contour.indices for contour in trace_resampled(field, stack)])))
    assert len(found_mm[0]) > 20 and found_mm[0] == pytest.approx(found_mm[1], abs=1e-3)


def test_pixels_coarser_than_the_field_do_not_swell_a_structure():
    rod, areas_mm2 = region(ball((1, -2, 0), (5, 6, 40))).as_volume(), []
    for pixel_mm in (GRID.spacing_mm[1], 5):
        (contour, _) = trace_resampled(rod, make_stack((0, 3), spacing_mm=(pixel_mm, pixel_mm), rows=40, columns=40))
        areas_mm2.append(abs(signed_area(contour.points)) * pixel_mm**2)
    assert areas_mm2[1] == pytest.approx(areas_mm2[0], rel=0.04)
