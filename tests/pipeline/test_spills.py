"""A tumour or a collapsed lobe that a network took for heart or liver, on schematic shapes."""

import numpy as np
import pytest
import torch

from contournode.geometry.volume import Volume
from contournode.pipeline.shapes.spills import heart_without_spill, liver_without_spill
from contournode.results import FlagKind
from tests.pipeline.shapes import GRID, ball, region

CHAMBERS = ball((-10, 0, 0), (42, 40, 40))
SAC = CHAMBERS + 8
LUMP = ball((48, 0, -10), (24, 22, 22))
LIVER = ball((0, 0, -50), (70, 70, 60))


def image(soft):
    return Volume(torch.tensor(np.where(soft > 0, 35.0, -90.0))[None], GRID)


def test_soft_tissue_beside_the_heart_is_cut_off_and_flagged_on_its_slices():
    heart = heart_without_spill(region(SAC, LUMP), [region(CHAMBERS)], image(np.maximum(CHAMBERS, LUMP)))
    mask, [anomaly] = heart.field_on(GRID) > 0, heart.anomalies
    assert mask[CHAMBERS > 0].all() and mask[(LUMP > 0) & (SAC < -2)].mean() < 0.03
    assert anomaly.kind is FlagKind.SPREAD and -34 < np.min(anomaly.z_mm) < np.max(anomaly.z_mm) < 14


def test_fat_stays_in_the_heart_however_thick():
    drawn = region(SAC, LUMP)
    assert heart_without_spill(drawn, [region(CHAMBERS)], image(CHAMBERS)) is drawn


def test_a_pericardial_effusion_stays_in_the_heart_and_is_flagged():
    drawn = region(CHAMBERS + 18)
    heart = heart_without_spill(drawn, [region(CHAMBERS)], image(CHAMBERS + 18))
    assert heart.volume_ml == drawn.volume_ml and [each.kind for each in heart.anomalies] == [FlagKind.SPREAD]


@pytest.mark.parametrize("mass", [ball((-10, 10, 30), (32, 32, 36)), ball((-10, 0, 55), (66, 66, 34))])
def test_a_mass_above_the_livers_dome_is_cut_off_and_flagged(mass):
    liver = liver_without_spill(region(LIVER, mass))
    mask = liver.field_on(GRID) > 0
    assert mask[LIVER > 0].mean() > 0.97 and mask[(mass > 0) & (LIVER < 0)].mean() < 0.05
    assert [each.kind for each in liver.anomalies] == [FlagKind.SPREAD]


def test_a_dome_that_breathing_shows_twice_stays_and_is_flagged():
    drawn = region(LIVER, ball((0, 0, 18), (45, 45, 12)))
    liver = liver_without_spill(drawn)
    assert liver.volume_ml == drawn.volume_ml and [each.kind for each in liver.anomalies] == [FlagKind.SPREAD]


def test_a_liver_with_a_hump_and_a_high_left_lobe_is_left_whole():
    drawn = region(LIVER, ball((-10, 0, -12), (40, 40, 30)), ball((68, -10, -5), (20, 30, 45)))
    assert liver_without_spill(drawn) is drawn
