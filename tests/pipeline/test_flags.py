"""Each flag, on a schematic chest that raises none until one thing in it is changed."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from contournode.anatomy.structures import STRUCTURES
from contournode.geometry.contours import Contour
from contournode.geometry.grids import Grid
from contournode.geometry.volume import Volume
from contournode.pipeline.flags.scan import flag_scan
from contournode.pipeline.flags.structure import flag_structures
from contournode.pipeline.flags.wording import flag_slices
from contournode.pipeline.region import SURE, Region
from contournode.pipeline.uncertainty import Uncertainty, uncertainties_from
from contournode.results import DrawnStructure, FlagKind
from tests.ct_files import make_stack, voxel_centres_mm
from tests.formats.shapes import circle
from tests.pipeline import shapes

GRID = Grid.centred((0, -50, -120), (3, 4, 4), (101, 100, 100))
STACK = GRID.as_stack()
X, Y, Z = np.moveaxis(voxel_centres_mm(GRID), -1, 0)
SURE_OF_IT = Uncertainty(Z[:, 0, 0], np.ones(101), np.zeros(101))
SKIN = [Contour(index, circle((49.5, 49.5), 42)) for index in range(101)]


def egg(centre_mm, radii_mm):
    return np.sqrt(sum(((axis - c) / r) ** 2 for axis, c, r in zip((X, Y, Z), centre_mm, radii_mm, strict=True))) < 1


def rod(x_mm, y_mm, radius_mm, z_mm=(-250, 10)):
    return (np.hypot(X - x_mm, Y - y_mm) < radius_mm) & (np.clip(Z, *z_mm) == Z)


def region(mask):
    return Region(np.where(mask, SURE, -SURE).astype(np.float32), GRID).keeping(mask)


CHEST = {
    "Lung_L": region(egg((78, -55, -115), (50, 75, 115))),
    "Lung_R": region(egg((-70, -55, -115), (55, 80, 115))),
    "Heart": region(egg((25, -105, -160), (65, 55, 48))),
    "Esophagus": region(rod(4, -52, 8)),
    "SpinalCord": region(rod(0, 0, 8)),
}


def flags_of(regions, stack, uncertainties=None):
    found = shapes.findings(regions, stack)
    found.uncertainties = dict.fromkeys(regions, SURE_OF_IT) | (uncertainties or {})
    return list(flag_structures(found, {name: found.contours(name) for name in regions}))


def organ_flags(uncertainties=None, stack=STACK, **masks):
    organs = CHEST | {name: region(mask) for name, mask in masks.items()}
    return flags_of(organs, stack, uncertainties)


def chest_hu():
    return np.where(egg((78, -55, -115), (50, 75, 115)) | egg((-70, -55, -115), (55, 80, 115)), -800, 30)


def scan_flags(hu, *, organs=CHEST, stack=STACK, body=SKIN):
    return flag_scan(Volume(torch.tensor(hu).short()[None], STACK), stack, organs, body, GRID.corners_mm())


def test_a_usual_chest_raises_no_flag():
    assert organ_flags() == scan_flags(chest_hu()) == []


@pytest.mark.parametrize(
    ("name", "mask", "kind", "z_mm"),
    [
        ("Heart", egg((25, -105, -160), (45, 40, 35)), FlagKind.VOLUME, None),
        ("Heart", egg((25, -105, -160), (85, 70, 65)), FlagKind.VOLUME, None),
        ("SpinalCord", rod(0, 0, 8, (-250, -60)), FlagKind.POSITION, (-60,)),
        ("Esophagus", rod(4, -52, 8, (-120, 10)), FlagKind.POSITION, (-120,)),
    ],
)
def test_an_unusual_organ_is_flagged_on_slices_that_hold_it(name, mask, kind, z_mm):
    [flag] = organ_flags(**{name: mask})
    assert (flag.structure, flag.kind) == (name, kind)
    assert flag.z_mm == (z_mm or flag.z_mm) and set(flag.z_mm) <= set(Z[mask])


def test_a_flag_gives_the_volume_of_the_contours_as_they_are_written():
    found = shapes.findings({"Heart": region(egg((25, -105, -160), (45, 40, 35)))}, STACK)
    found.uncertainties = {"Heart": SURE_OF_IT}
    written = DrawnStructure(STRUCTURES["Heart"], found.contours("Heart")[2:], STACK)
    [flag] = flag_structures(found, {"Heart": written.contours})
    assert f" {written.volume_ml:.1f} ml " in flag.finding


def test_one_fault_gives_one_flag_however_many_checks_it_sets_off():
    small, unsure = region(egg((25, -105, -160), (45, 40, 35))), {"Heart": replace(SURE_OF_IT, limit=-1)}
    assert [flag.kind for flag in flags_of(CHEST | {"Heart": small}, STACK, unsure)] == [FlagKind.VOLUME]
    cut = small.flagged(FlagKind.SPREAD, "It lost a lump", (-150, -141))
    assert [flag.kind for flag in flags_of(CHEST | {"Heart": cut}, STACK, unsure)] == [FlagKind.SPREAD]


def test_a_piece_that_lay_beyond_its_structure_is_flagged_on_the_nearest_slices():
    [flag] = flags_of(CHEST | {"Heart": CHEST["Heart"].flagged(FlagKind.PIECES, "It lost a piece", (-30, -9))}, STACK)
    assert flag.z_mm == (-117, -114) and "-30 to -9" in flag.message


def test_organs_that_the_scan_cuts_off_are_not_called_small_or_short():
    masks = {name: (organ.field_on(GRID) > 0) & (Z >= -90) for name, organ in CHEST.items() if name != "Heart"}
    flags = organ_flags(stack=replace(STACK, origins_mm=STACK.origins_mm[60:]), **masks)
    assert flags == []


def test_the_networks_doubt_is_flagged_where_it_lies():
    depth = np.where(rod(4, -52, 8), 12.0, -12.0)
    hazy = np.where(rod(4, -52, 14, (-150, -60)), np.where(np.abs(Z + 90) < 7, 0.1, 0.7), depth)
    sure, unsure = (
        uncertainties_from(Volume(torch.tensor(np.stack([0 * field, field])), GRID), ["Esophagus"], {"Esophagus": 0.22})
        for field in (depth, hazy)
    )
    assert organ_flags(sure) == []
    [flag] = organ_flags(unsure)
    assert (flag.structure, flag.kind, flag.z_mm) == ("Esophagus", "unsure", (-96, -93, -90, -87, -84))


def test_what_was_cut_off_a_structure_is_flagged_on_those_slices():
    [flag] = flags_of(CHEST | {"Heart": CHEST["Heart"].flagged("spread", "It lost a lump", (-150, -141))}, STACK)
    assert (flag.structure, flag.kind, flag.z_mm) == ("Heart", "spread", (-150, -147, -144, -141))


def test_metal_counts_only_inside_the_chest():
    hu = chest_hu()
    hu[rod(0, 140, 6)] = 3071
    hu[rod(0, -100, 6, (20, 30))] = 3071
    assert scan_flags(hu) == []
    hu[rod(20, 20, 6, (-63, -54))] = 3071
    [flag] = scan_flags(hu)
    assert (flag.structure, flag.kind, flag.z_mm) == (None, "metal", (-63, -60, -57, -54))


@pytest.mark.parametrize(
    ("dense", "heart_hu", "kinds"),
    [
        (rod(-40, -100, 6, (-90, -20)), 250, []),
        (rod(-40, -100, 6, (-90, -20)), 30, ["metal"]),
        (rod(12, 14, 6, (-90, -20)), 250, ["metal"]),
        (rod(0, -208, 6, (-60, -40)), 250, ["metal"]),
        (rod(20, -100, 6, (-190, -170)), 250, ["metal"]),
    ],
    ids=["contrast in a vein", "the same without contrast", "a spinal rod", "a port", "a lead in the heart"],
)
def test_contrast_is_not_metal_and_does_not_hide_it(dense, heart_hu, kinds):
    hu = np.where(CHEST["Heart"].field_on(GRID) > 0, heart_hu, chest_hu())
    hu[dense] = 3071
    assert [flag.kind for flag in scan_flags(hu)] == kinds


@pytest.mark.parametrize(("noise_hu", "kinds"), [(25, []), (80, ["noise"])])
def test_noise_is_measured_in_the_heart(noise_hu, kinds):
    flags = scan_flags(chest_hu() + np.random.default_rng(0).normal(0, noise_hu, X.shape))
    assert [flag.kind for flag in flags] == kinds


def test_a_lung_that_is_airless_missing_or_blown_is_flagged():
    hu = chest_hu()
    [airless] = scan_flags(np.where((X < 0) & (Z < -80), 30, hu))
    [missing] = scan_flags(hu, organs={name: organ for name, organ in CHEST.items() if name != "Lung_L"})
    [blown] = scan_flags(np.where((X < 0) & (hu < 0), -1000, hu))
    assert airless.kind == missing.kind == blown.kind == "collapsed_lung"
    assert "right lung" in airless.message
    assert "left lung has only 0%" in missing.message
    assert "200 HU" in blown.message


def test_thick_slices_are_named_only_if_the_rest_are_thin():
    [all_thick] = scan_flags(chest_hu(), stack=replace(STACK, origins_mm=STACK.origins_mm[::2]), body=[])
    kept = [*range(30), *range(30, 37, 2), *range(37, 101)]
    [some_thick] = scan_flags(chest_hu(), stack=replace(STACK, origins_mm=STACK.origins_mm[kept]), body=[])
    assert (all_thick.kind, all_thick.z_mm) == ("thick_slices", ())
    assert some_thick.z_mm == (-180, -174, -168, -162)


@pytest.mark.parametrize(
    "cut", [circle((49.5, 49.5), 49.8), circle((49.5, 70), 40).clip(0, 99.5)], ids=["circle", "edge"]
)
def test_a_body_that_the_field_of_view_cuts_is_flagged(cut):
    [flag] = scan_flags(chest_hu(), body=[*SKIN[:50], Contour(50, cut), *SKIN[51:]])
    assert (flag.kind, flag.z_mm) == ("field_of_view", (-120,))


def test_the_longest_runs_of_slices_are_named_from_foot_to_head():
    stack = make_stack(np.arange(0, 60, 2.5), orientation="FFS")
    flag = flag_slices(
        "Heart", "unsure", "It is odd", stack, stack.shape[0] - 1 - np.array([0, 4, 5, 9, 10, 11, 20, 21])
    )
    assert flag.message == "It is odd; check z = 10.0 to 12.5, 22.5 to 27.5, 50.0 to 52.5 mm first."
