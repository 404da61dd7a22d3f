"""The plexus and the nodal levels among their neighbours, and the structures that only a template draws."""

from functools import cache
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import ndimage

import contournode
from contournode import NoteKind
from contournode.anatomy.catalogue import CATALOGUE
from contournode.anatomy.structures import Structure
from contournode.anatomy.targets import target_kind
from contournode.config import ContouringConfig
from contournode.formats.reading import read_image
from contournode.geometry.grids import SliceStack
from contournode.geometry.image import CtImage
from contournode.geometry.volume import Volume
from contournode.model.registry import ModelRegistry
from contournode.pipeline.shapes.postprocessing import own_pieces
from contournode.pipeline.shapes.soft_tissue import in_soft_tissue
from tests.needs import shared_data
from tests.pipeline.shapes import GRID, ball, column, region
from tests.pipeline.test_derived import holds

OPTIONAL = [name for name, entry in CATALOGUE.items() if not entry.by_default]
LEVELS = [name for name in OPTIONAL if name.startswith("LN_")]
AORTA = column(-50, 50, 12, (-60, 60))


def fitted(name, shape, dense=(), others=None, gap_mm=0):
    hu = np.full(GRID.shape, 30, np.int16)
    for field, value_hu in dense:
        hu[field > 0] = value_hu
    image = Volume(torch.from_numpy(hu)[None], GRID.as_stack())
    return in_soft_tissue(shape, CATALOGUE[name], {"A_Aorta": region(AORTA), **(others or {})}, image, gap_mm)


def test_a_level_loses_lung_and_bone_whether_or_not_a_model_drew_them():
    rib, coracoid, air = (ball((x_mm, 0, 0), (7, 7, 7)) for x_mm in (-20, 0, 20))
    level = fitted(
        "LN_Ax_L1_L", region(ball((0, 0, 0), (35, 25, 25))), [(coracoid, 500), (air, -800)], {"Ribs": region(rib)}
    )
    assert holds(level, (-20, 0, 0), (0, 0, 0), (20, 0, 0), (0, 15, 0)) == [False, False, False, True]


def test_a_level_holds_a_surgical_clip_and_its_streak_but_not_a_spur_of_bone():
    clip, streak, spur = (ball((x_mm, 0, 0), (3, 3, 4)) for x_mm in (0, 5, -18))
    dense = [(clip, 2500), (streak, -600), (spur, 600), (ball((-30, 0, 0), (11, 11, 11)), 600)]
    level = fitted("LN_Ax_L1_L", region(ball((0, 0, 0), (35, 25, 25))), dense)
    assert holds(level, (0, 0, 0), (5, 0, 0), (-18, 0, 0)) == [True, True, False]


def test_a_vein_full_of_contrast_stays_in_its_level():
    vein, rib = ball((10, 0, 0), (7, 7, 7)), ball((-20, 0, 0), (9, 9, 9))
    dense, drawn_small = [(vein, 900), (rib, 600), (AORTA, 200)], region(rib - 3)
    level = fitted("LN_Ax_L3_L", region(ball((0, 0, 0), (35, 25, 25))), dense, {"Ribs": drawn_small})
    assert holds(level, (10, 0, 0), (-15, 0, 0)) == [True, False]


def test_a_broken_plexus_is_joined_round_a_bone_and_says_so():
    bone = ball((0, 0, 0), (6, 6, 6))
    broken = region(column(0, 0, 5, (-50, -9)), column(0, 0, 5, (9, 50)))
    plexus = fitted("BrachialPlex_L", broken, [(bone, 600)], gap_mm=30)
    assert ndimage.label(plexus.mask)[1] == 1
    assert holds(plexus, (0, 0, -40), (0, 0, 0), (0, 0, 40)) == [True, False, True]
    assert [note.kind for note in plexus.notes] == [NoteKind.INTERPOLATED]


def test_a_piece_of_plexus_that_cannot_be_joined_is_dropped_with_a_flag():
    plexus = fitted("BrachialPlex_L", region(column(0, 0, 5, (-60, 0)), column(0, 0, 5, (45, 70))), gap_mm=30)
    assert holds(plexus, (0, 0, -30), (0, 0, 55)) == [True, False]
    assert [anomaly.kind for anomaly in plexus.anomalies] == ["pieces"]


def test_a_small_piece_is_a_kidney_only_if_the_scan_cuts_it():
    pole, stray = ball((40, 0, GRID.heights_mm[0]), (14, 14, 14)), ball((40, 0, 40), (15, 15, 15))
    assert own_pieces(region(stray), CATALOGUE["Kidney_L"]) is None
    assert own_pieces(region(pole, stray), CATALOGUE["Kidney_L"]).points_mm[:, 2].max() < -60


def test_the_default_set_runs_neither_of_the_optional_models():
    registry = ModelRegistry(ContouringConfig())
    assert len(OPTIONAL) == 24 and set(OPTIONAL) <= set(registry.names)
    assert registry.needed_for(filter(registry.is_drawn_by_default, registry.names)).isdisjoint(OPTIONAL)


@pytest.mark.parametrize("name", ["LN_GTV", "Sternum GTV"])
def test_a_tumour_that_is_named_for_one_of_them_is_still_a_tumour(name):
    assert target_kind(Structure(name, name, "", (0, 0, 0))) == "GTV"


@cache
def planning_ct():
    return read_image(shared_data("varied/LCTSC-Test-S1-202/ct"))


@pytest.mark.slow
def test_the_optional_structures_of_a_planning_ct():
    image = planning_ct()
    result = contournode.contour(image, template="all")
    assert set(OPTIONAL) <= set(result)
    assert all(
        "draft that no clinician has checked" in roi.description.lower()
        for roi in result.rois
        if roi.structure.name in OPTIONAL
    )
    assert [name for name in OPTIONAL if result[name].is_cut] == ["Kidney_L", "Kidney_R"]
    voxels = {name: set(np.flatnonzero(result[name].mask)) for name in (*LEVELS, "BrachialPlex_L", "BrachialPlex_R")}
    for first, second in combinations(LEVELS, 2):
        assert voxels[first].isdisjoint(voxels[second]), (first, second)
    for name, own in voxels.items():
        hu = image.hu.ravel()[list(own)]
        assert np.mean((hu < -500) | (hu > 300)) < 0.002, name
    for side in "LR":
        assert ndimage.label(result[f"BrachialPlex_{side}"].mask, np.ones((3, 3, 3)))[1] == 1


@pytest.mark.slow
def test_what_a_short_scan_does_not_cover_is_left_out_with_the_reason():
    image, kept = planning_ct(), slice(22, 84)
    stack = image.stack
    short = SliceStack(stack.origins_mm[kept], stack.row_step_mm, stack.column_step_mm, stack.rows, stack.columns)
    names = ["BrachialPlex_L", "LN_Ax_L4_R", "Kidney_L", "Kidney_R"]
    result = contournode.contour(CtImage(image.hu[kept], short), structures=names)
    assert {note.structure: note.kind for note in result.notes} == dict.fromkeys(names, NoteKind.OUTSIDE_SCAN)
