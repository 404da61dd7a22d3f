from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from contournode.errors import UnsafeScanError
from contournode.formats.reading import read_image
from contournode.geometry.grids import Grid
from contournode.geometry.volume import Volume, planning_volume
from contournode.model.folder import BUNDLED, load_model
from contournode.pipeline.locate import find_thorax
from contournode.pipeline.position import AS_STATED, averaged, estimate_position
from contournode.pipeline.region import regions_from
from tests.needs import shared_data

pytestmark = pytest.mark.slow

# Arrays run foot to head, front to back, and right to left, so np.rot90 takes the back to the left.
WRONG = {
    "prone is": lambda hu: np.flip(hu, (1, 2)),
    "feet first is": lambda hu: np.flip(hu, (0, 2)),
    "feet first prone is": lambda hu: np.flip(hu, (0, 1)),
    "on the right side is": lambda hu: np.rot90(hu, 1, (1, 2)),
    "on the left side is": lambda hu: np.rot90(hu, -1, (1, 2)),
    "feet first on the left side is": lambda hu: np.rot90(np.flip(hu, (0, 2)), 1, (1, 2)),
    "feet first on the right side is": lambda hu: np.rot90(np.flip(hu, (0, 2)), -1, (1, 2)),
}
CUTS = {"whole": np.s_[:], "upper": np.s_[42:], "lower": np.s_[:42], "middle": np.s_[32:52]}


@pytest.fixture(scope="module")
def model():
    return load_model(BUNDLED / "thoracic", torch.device("cpu"))


@pytest.fixture(scope="module")
def chest():
    scan = read_image(shared_data("varied/RIDER-1225316081/ct"))
    return averaged(planning_volume(scan.hu, scan.stack)).values[0].numpy()


def image(hu):
    return Volume(torch.from_numpy(hu.copy())[None], Grid((0, 0, 0), (4, 4, 4), hu.shape))


@pytest.mark.parametrize("cut", CUTS)
def test_the_right_position_is_taken_and_each_wrong_one_fails_by_name(model, chest, cut):
    hu = chest[CUTS[cut]]
    assert find_thorax(model, image(hu)).rough_organs.keys() >= {"Lung_L", "Lung_R"}
    for words, turn in WRONG.items():
        with pytest.raises(UnsafeScanError, match=f"who lies {words} entered .* patient position"):
            find_thorax(model, image(turn(hu)))


def test_a_mirrored_chest_fails(model, chest):
    with pytest.raises(UnsafeScanError, match="heart lies on the right"):
        find_thorax(model, image(np.flip(chest, 2)))


@pytest.mark.parametrize("degrees", [-25, 25])
def test_a_patient_who_lies_rolled_is_taken(model, chest, degrees):
    rolled = ndimage.rotate(chest, degrees, (1, 2), order=1, cval=-1000)
    assert "SpinalCord" in find_thorax(model, image(rolled)).rough_organs


@pytest.mark.parametrize("side", [-1, 1])
def test_an_airless_lung_neither_turns_a_chest_nor_hides_a_turn(chest, side):
    hu, middle = chest.copy(), chest.shape[2] // 2
    half = np.s_[:, :, middle:] if side > 0 else np.s_[:, :, :middle]
    hu[half][np.array([ndimage.binary_fill_holes(plane > -400) & (plane < -100) for plane in chest])[half]] = 30
    assert estimate_position(image(hu)).positions == (AS_STATED,)
    assert all(AS_STATED not in estimate_position(image(turn(hu))).positions for turn in WRONG.values())


def test_a_chest_in_which_the_model_finds_no_cord_fails_and_is_not_skipped(model, chest, monkeypatch):
    def without_the_cord(logits, labels):
        return {name: region for name, region in regions_from(logits, labels).items() if name != "SpinalCord"}

    monkeypatch.setattr("contournode.pipeline.locate.regions_from", without_the_cord)
    with pytest.raises(UnsafeScanError, match=r"no spine.*patient position"):
        find_thorax(model, image(chest))


@pytest.mark.parametrize("degrees", [-20, 20])
def test_a_cord_that_runs_off_a_slanting_end_of_the_scan_still_counts_as_a_spine(model, chest, degrees):
    hu = chest[CUTS["middle"]]
    upright = image(hu).lattice.as_stack()
    angle = np.radians(degrees)
    tilted = replace(upright, row_step_mm=4 * np.array([0, np.cos(angle), np.sin(angle)]))
    scan = Volume(
        image(chest).resample(
            replace(tilted, origins_mm=tilted.origins_mm + np.array([0, 0, 128 - 160 * np.sin(angle)])), outside=-1000
        ),
        tilted,
    )
    cord = find_thorax(model, scan).rough_organs["SpinalCord"]
    assert np.isnan(cord.hu(scan)[cord.mask]).any()
