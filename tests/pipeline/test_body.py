import numpy as np
import pytest

from contournode.geometry.contours import rasterise
from contournode.geometry.grids import Grid
from contournode.geometry.volume import planning_volume
from contournode.pipeline.region import Region
from contournode.pipeline.shapes.body import body_field
from contournode.pipeline.tracing import trace_resampled
from tests.ct_files import make_stack, voxel_centres_mm


@pytest.mark.parametrize("orientation", ["HFS", "FFP", "HFDL"])
@pytest.mark.parametrize("couch_mm", [3, 18])
def test_the_body_keeps_its_lungs_and_arm_and_leaves_the_couch(orientation, couch_mm):
    stack = make_stack(np.arange(6) * 3, orientation=orientation, rows=440, columns=440)
    x, y, _ = np.moveaxis(voxel_centres_mm(stack), -1, 0)
    patient = ((np.hypot(x / 140, y / 100) < 1) & (y < 92)) | (np.hypot(x - 180, y) < 28)
    hu = np.where(patient, 20, -1000).astype(np.int16)
    hu[np.hypot((np.abs(x) - 65) / 45, y / 70) < 1] = -850
    hu[(y >= 92) & (y < 92 + couch_mm) & (np.abs(x) < 210)] = 100
    hu[(np.abs(x + 170) < 10) & (np.abs(y - 60) < 10)] = 1500

    body = rasterise(trace_resampled(body_field(planning_volume(hu, stack), []), stack), stack)

    assert (body & patient).sum() / patient.sum() > 0.99
    assert not body[y > 96].any()
    assert (body & ~patient).sum() / patient.sum() < 0.015


STACK = make_stack(np.arange(16) * 3, rows=280, columns=400)
X, Y, Z = np.moveaxis(voxel_centres_mm(STACK), -1, 0)
PATIENT = (np.hypot(X / 140, Y / 100) < 1) & (Y < 92)


def trunk_hu():
    hu = np.where(PATIENT, -90, -1000).astype(np.int16)
    hu[np.hypot(X / 130, Y / 84) < 1] = 40
    hu[np.hypot(X, Y - 45) < 16] = 600
    return hu


def body_of(hu):
    return rasterise(trace_resampled(body_field(planning_volume(hu, STACK), []), STACK), STACK)


@pytest.mark.parametrize(
    "channel",
    [
        (np.abs(X) < 9) & (Y > 60),
        (np.abs(X - 60) < 9) & (Y < -30) & (np.abs(Z - 21) < 2),
        (np.abs(Y) < 2) & (X > 90),
    ],
    ids=["a streak from the spine on every slice", "air on one slice", "a narrow track"],
)
def test_no_channel_is_cut_into_the_body(channel):
    hu = trunk_hu()
    hu[channel] = -1000
    body = body_of(hu)
    assert body[(np.hypot(X / 135, Y / 95) < 1) & (Y < 88)].all()
    assert (body & ~PATIENT).sum() < 0.01 * PATIENT.sum()


@pytest.mark.parametrize(
    "hardware",
    [
        (Y >= 92) & (Y < 98) & (np.abs(X) < 110),
        (Y >= 92) & (Y < 108) & (np.abs(np.abs(X) - 30) < 14) & (Z > 20),
        (X > 139) & (X < 158) & (np.abs(Y) < 12),
    ],
    ids=["a thin board, narrower than the patient", "clamps under the back", "a clamp at the side"],
)
def test_hardware_against_the_skin_is_left_out(hardware):
    hu = trunk_hu()
    hu[hardware] = 250
    body = body_of(hu)
    assert not body[(Y > 95) | (X > 143)].any()
    assert (body & PATIENT).sum() > 0.99 * PATIENT.sum()


def test_a_port_just_under_the_skin_stays_in():
    hu, port = trunk_hu(), (np.abs(X) < 9) & (np.abs(Y + 93) < 4)
    hu[port] = 2000
    assert body_of(hu)[port].all()


def test_the_bright_rim_where_the_field_of_view_cuts_the_patient_stays_in():
    radius_mm = np.hypot(X, Y)
    seen = (radius_mm < 140) & (np.abs(Y) < 80)
    hu = np.where(seen, np.where(radius_mm > 130, 300, 20), -1000).astype(np.int16)
    assert body_of(hu)[(radius_mm < 136) & (np.abs(Y) < 70)].all()


def test_a_thin_patients_rib_is_not_taken_for_a_clamp():
    def lung_at(x, y):
        return np.hypot((x - 70) / 57, y / 55) < 1

    hu = trunk_hu()
    hu[lung_at(X, Y)] = -850
    hu[rib := PATIENT & (X > 127) & (X < 138) & (np.abs(Y) < 22)] = 500
    grid = Grid.covering(STACK.corners_mm(), (3, 2, 2))
    x, y, _ = np.moveaxis(voxel_centres_mm(grid), -1, 0)
    lung = Region(np.where(lung_at(x, y), 5, -5).astype(np.float32), grid)
    body = rasterise(trace_resampled(body_field(planning_volume(hu, STACK), [lung]), STACK), STACK)
    assert body[rib].mean() > 0.95


def test_air_under_an_intact_skin_is_inside():
    hu = trunk_hu()
    rind = (np.hypot(X / 136, Y / 96) < 1) & (np.hypot(X / 122, Y / 82) > 1)
    hu[rind & (Y < 0) & (X % 40 < 32)] = -900
    assert (body_of(hu) & PATIENT).sum() > 0.99 * PATIENT.sum()


def test_air_under_a_mask_or_over_a_curved_couch_is_outside():
    hu, shell = trunk_hu(), np.hypot(X / 100, Y / 115)
    hu[(shell < 1) & (shell > 0.985) & (Y < 0) & ~PATIENT] = 0
    hu[(np.abs(X) < 25) & (Y > 80)] = -1000
    hu[(np.abs(Y - 94 + X**2 / 2000) < 2) & (np.abs(X) < 190) & (hu < -500)] = 0
    body = body_of(hu)
    assert not body[(Y < -104) | (Y > 96)].any() and not body[(np.abs(X) < 12) & (Y > 86)].any()
