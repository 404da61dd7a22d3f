from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from contournode.anatomy.structures import AIR_HU
from contournode.errors import ConfigError
from contournode.geometry.grids import Grid
from contournode.geometry.volume import Volume
from contournode.training.patches import CachedPatient, PatchSampler
from contournode.training.placement import Placement
from contournode.training.recipe import Augmentation, StageRecipe
from tests.training.toys import CPU, GRID, LABEL_HU, LABELS, PLAIN, STILL, make_case, stage_keys

WILD = {"rotation_degrees": (40, 30, 30), "scaling": 0.3, "shift_mm": 8, "warp_mm": 6, "flip_probability": 0.5}
FINE = {"spacing_mm": (2, 2, 2), "patch": (16, 16, 16), "batch": 12}


def sampler(patients, **keys):
    return PatchSampler(patients, LABELS, StageRecipe.model_validate(stage_keys(**keys)))


def batch_of(patients, **keys):
    return sampler(patients, **keys).batch(np.random.default_rng(0))


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def test_image_labels_prior_and_mr_stay_aligned_under_every_change_of_shape():
    case = make_case(label_grid=Grid((-44, -46, -43), (2, 1.5, 1), (44, 61, 90)))
    case = replace(case, mr=(case.hu > 0).astype(np.int16))
    prior = Volume(torch.from_numpy(np.stack([case.labels == 1, case.labels == 2])).float(), case.label_grid)
    limits = WILD | PLAIN | {"prior_shift_mm": 0, "mr_dropout_probability": 1e-9, "cut_probability": 0}
    batch = batch_of([CachedPatient(case, prior)], **FINE, augmentation=limits, mr_channel=True)
    seen = batch.allowed.sum(1) == 1
    hu = batch.hu[:, 0]
    assert dice(hu > LABEL_HU[1] / 2, batch.labels == 1) > 0.94
    assert dice((hu < LABEL_HU[2] / 2) & seen, batch.labels == 2) > 0.92
    assert dice(batch.prior[:, 0] > 0.5, batch.labels == 1) > 0.97
    assert dice(batch.mr[:, 0] > 0.5, batch.labels == 1) > 0.94


def test_a_still_patch_is_the_scan_itself_with_air_and_no_labels_past_its_edge():
    patient = CachedPatient(make_case(), None)
    patches = sampler([patient], spacing_mm=(3, 3, 3), patch=(20, 20, 20), augmentation=STILL | PLAIN)
    batch = patches.batch(np.random.default_rng(0), [(patient, GRID.to_patient([6.5, 19.5, 12.5]))])
    assert np.allclose(batch.hu[0, 0, 3:], patient.case.hu[:17, 10:30, 3:23], atol=0.01)
    assert np.array_equal(batch.labels[0, 3:], patient.case.labels[:17, 10:30, 3:23])
    assert (batch.hu[0, 0, :3] == AIR_HU).all() and batch.allowed[0, :, :3].all()


def still_patch(labels=LABELS, **limits):
    case = make_case()
    patient = CachedPatient(
        case, Volume(torch.from_numpy(np.stack([case.labels == 1, case.labels == 2])).float(), GRID)
    )
    keys = stage_keys(
        spacing_mm=(3, 3, 3), patch=(20, 20, 40), augmentation=STILL | PLAIN | {"prior_shift_mm": 0} | limits
    )
    views = [(patient, GRID.corners_mm().mean(axis=0))] * 8
    return PatchSampler([patient], labels, StageRecipe.model_validate(keys)).batch(np.random.default_rng(0), views)


def test_a_mirrored_patch_swaps_the_labels_of_a_pair_and_of_no_others():
    plain, pair = still_patch(), still_patch(("Kidney_L", "Kidney_R"), mirror_probability=1)
    assert torch.allclose(pair.hu, plain.hu.flip(-1), atol=0.01)
    assert torch.equal(pair.labels == 2, plain.labels.flip(-1) == 1) and (pair.labels == 2).any()
    assert torch.equal(pair.allowed, plain.allowed[:, [0, 2, 1]].flip(-1))
    assert torch.allclose(pair.prior, plain.prior[:, [1, 0]].flip(-1), atol=1e-4)
    assert torch.equal(still_patch(("Liver", "Kidney_R"), mirror_probability=1).labels, plain.labels.flip(-1))


def test_dropping_the_shoulders_lowers_the_sides_and_leaves_the_midline():
    wide = Grid.centred((0, 0, 0), (3, 3, 3), (60, 40, 120))
    heights = np.broadcast_to(wide.heights_mm[:, None, None], wide.shape).astype(np.int16)
    case = replace(make_case(), hu=heights, grid=wide)
    patient, limits = CachedPatient(case, None), STILL | PLAIN | {"shoulder_drop_mm": 40}
    patches = sampler([patient], spacing_mm=(3, 3, 3), patch=(4, 4, 108), augmentation=limits)
    seen_mm = patches.batch(np.random.default_rng(0), [(patient, np.zeros(3))] * 80).hu[:, 0].mean((1, 2))
    assert seen_mm[:, 54].abs().max() < 0.5
    assert 25 < seen_mm[:, [0, -1]].max() <= 40.5 and seen_mm.min() > -0.5


def test_turns_and_shifts_keep_to_their_axes_and_limits():
    limits = Augmentation.model_validate(STILL | {"rotation_degrees": (30, 0, 0), "shift_mm": (30, 0, 0)})
    random = np.random.default_rng(0)
    placed = [Placement.around(np.zeros(3), (1, 1, 3), (1, 1, 1), limits, random, CPU) for _ in range(100)]
    offsets = torch.stack([placement.at_voxels(placement.knots_mm[..., ::-1])[:, 0, 0].T for placement in placed])
    z, y, x = (offsets[:, 2] - offsets[:, 1]).T
    assert z.abs().max() < 1e-4 and 27 < torch.atan2(y, x).rad2deg().abs().max() <= 30
    assert 27 < offsets[:, 1, 0].abs().max() <= 30 and offsets[:, 1, 1:].abs().max() < 1e-6


def test_the_mr_is_dropped_from_some_patches_and_blank_for_a_patient_without_one():
    case = make_case()
    with_mr = CachedPatient(replace(case, mr=np.full_like(case.hu, 500)), None)
    assert 10 <= batch_of([with_mr], batch=40, mr_channel=True).mr.flatten(1).any(1).sum() <= 30
    assert not batch_of([CachedPatient(case, None)], mr_channel=True).mr.any()


def test_an_epoch_shows_each_patient_once_in_an_order_of_its_own():
    patches = sampler([CachedPatient(make_case(name), None) for name in "abcde"], epochs={"count": 2})
    assert patches.steps_per_epoch == 3
    first, second = (
        [patient.case.patient for step in steps for patient, _ in patches.views_at(step, 0)]
        for steps in ((1, 2, 3), (4, 5, 6))
    )
    assert sorted(first) == sorted(second) == list("abcde") and first != second


def test_an_epoch_of_slices_shows_each_slice_once():
    flat = {"levels": [{"filters": 2, "stride": (1, 1, 1)}, {"filters": 2, "stride": (1, 2, 2)}]}
    keys = {"spacing_mm": (3, 3, 3), "patch": (1, 8, 8), "architecture": flat, "augmentation": STILL}
    patches = sampler([CachedPatient(make_case(), None)], **keys, epochs={"count": 1})
    views = [view for step in range(1, patches.steps_per_epoch + 1) for view in patches.views_at(step, 0)]
    assert Counter(tuple(centre_mm) for _, centre_mm in views) == Counter((0, 0, z) for z in range(-45, 46, 3))


def test_a_source_without_a_share_is_never_shown():
    patients = [CachedPatient(make_case(), None), CachedPatient(make_case("b", source="other", undrawn="Heart"), None)]
    batch = batch_of(patients, batch=20, source_shares={"toys": 0})
    assert not (batch.labels == 1).any()
    with pytest.raises(ConfigError, match="no training patient a share"):
        sampler(patients, source_shares={"toys": 0, "other": 0})
