import numpy as np
import pytest
import torch

from contournode.geometry import volume
from contournode.geometry.grids import Grid, grid_within, map_axes, map_indices, whole
from contournode.geometry.volume import Volume, planning_volume
from tests.ct_files import ORIENTATIONS, make_stack, voxel_centres_mm

SLOPES = np.array([3.0, -5.0, 7.0])
UNEVEN_Z_MM = (-18, -15, -12, -9, -6, 0, 6, 12, 18)
GRID = Grid.centred((1, -2, 0.5), (2.5, 1.5, 1.1), (6, 7, 8))


def ramp(lattice):
    return voxel_centres_mm(lattice) @ SLOPES


def ramp_volume(lattice):
    return Volume(torch.tensor(ramp(lattice)).float()[None], lattice)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_values_stay_at_their_place_in_the_patient(orientation):
    stack = make_stack(UNEVEN_Z_MM, orientation=orientation, rows=40, columns=30, spacing_mm=(0.8, 1.3))
    assert np.allclose(ramp_volume(stack).resample(GRID, outside=np.nan)[0], ramp(GRID), atol=0.01)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_a_block_of_the_scan_gets_the_grids_values(orientation):
    stack = make_stack(UNEVEN_Z_MM, orientation=orientation, rows=12, columns=9, spacing_mm=(0.8, 1.3))
    box = (slice(3, 4), slice(2, 11), slice(1, 5))
    source = ramp_volume(Grid.centred((0, 0, 0), (3, 2, 2), (20, 20, 20)))
    assert np.allclose(source.resample(stack, box=box, outside=np.nan)[0], ramp(stack)[box], atol=0.01)


@pytest.mark.parametrize("orientation", ["HFS", "FFP", "FFDL"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.float32])
def test_slabs_of_any_type_get_the_values_of_the_slow_way(monkeypatch, orientation, dtype):
    monkeypatch.setattr(volume, "_VALUES_AT_ONCE", 1)
    stack = make_stack(UNEVEN_Z_MM, orientation=orientation, rows=9, columns=6, spacing_mm=(0.8, 1.3))
    source = Volume(torch.tensor(np.random.default_rng(0).integers(-1, 2, (3, *stack.shape)) * 30000).to(dtype), stack)
    wider = Grid.centred((0.33, 0.21, 0.1), (1.7, 1.1, 0.7), (29, 11, 17))
    expected = source.at(torch.tensor(map_indices(wider, whole(wider.shape), stack)).float(), outside=-7)
    assert torch.allclose(source.resample(wider, outside=-7), expected, atol=1e-5 * float(source.values.max()))


def test_the_same_voxels_are_a_copy_and_far_ones_are_outside():
    source = ramp_volume(GRID)
    same = source.resample(GRID, outside=np.nan)
    assert torch.equal(same, source.values)
    assert not np.shares_memory(same.numpy(), source.values.numpy())
    assert source.resample(Grid((900, 0, 0), (1, 1, 1), (2, 1, 3)), outside=-9).flatten().tolist() == [-9] * 6


@pytest.mark.parametrize(("orientation", "separable"), [("FFDL", True), ("tilted", False)])
def test_only_oblique_scans_take_the_slow_way(orientation, separable):
    assert (map_axes(GRID, whole(GRID.shape), make_stack(orientation=orientation)) is not None) == separable


def test_a_scan_reaches_half_a_slice_past_its_ends():
    stack = make_stack((0, 4, 8))
    heights = Grid((0, 0, -3), (1.5, 1, 1), (10, 1, 1))
    values = Volume(torch.ones(1, *stack.shape), stack).resample(heights, outside=-9).flatten()
    assert values.tolist() == pytest.approx([-9, *[1] * 8, -9])


def test_a_grid_at_the_scans_pitch_lies_on_its_slices():
    stack = make_stack(np.arange(20) * 3 + 0.7)
    grid = grid_within(stack, [(0, 0, 11), (3, 3, 31)], (3, 2, 2))
    assert np.allclose(grid.as_stack().positions_mm, stack.positions_mm[3:12])


def test_fine_voxels_are_averaged_without_moving_anything():
    stack = make_stack([*np.arange(0, 12, 0.5), 12, 17, 22], rows=33, columns=32, spacing_mm=(0.5, 0.33))
    planning = planning_volume(np.rint(20 * ramp(stack)).astype(np.int16), stack)
    assert planning.lattice.shape == (7, 16, 10)
    assert np.allclose(planning.values[0], 20 * ramp(planning.lattice), atol=1)
