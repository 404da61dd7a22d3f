import sys

import pytest
import torch

from contournode.crf import messages, region
from contournode.crf.refine import refine
from contournode.errors import ConfigError
from tests.crf.scenes import LABELS, brute_force, foreground_agreement, kernels, parameters, probability_error, scene

SPACING_MM = (3.0, 2.0, 1.5)
KERNELS = {
    "smoothness": kernels(2, 3, 0),
    "appearance": kernels(0, 3, 2),
    "both": kernels(),
    "narrow": kernels(1, 1.5, 1, 1.5, 15),
    "wide and heavy": kernels(3, 2, 3, 10, 150),
}
each_kernel = pytest.mark.parametrize("k", KERNELS.values(), ids=KERNELS)
each_backend = pytest.mark.parametrize("backend", ["torch", "pydensecrf"])


def refine_together(logits, hu, k, spacing_mm=SPACING_MM, **options):
    return refine(logits, hu, spacing_mm, LABELS, parameters((LABELS, k)), **options)


def assert_close_to(reference, refined, logits, share):
    """The error is at most a share of all that the reference changed."""
    assert probability_error(refined, reference).sum() < share * probability_error(logits, reference).sum()


@each_backend
@each_kernel
@pytest.mark.parametrize(("shape", "spacing_mm"), [((10, 16, 18), SPACING_MM), ((22, 14, 8), (1.2, 2.0, 4.0))])
def test_it_matches_the_brute_force_crf(shape, spacing_mm, k, backend):
    logits, hu = scene(shape, spacing_mm)
    exact = brute_force(logits, hu, spacing_mm, k)
    refined = refine_together(logits, hu, k, spacing_mm, backend=backend)
    assert_close_to(exact, refined, logits, 0.15)
    assert foreground_agreement(refined, exact) > 0.97


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 2, 10])
def test_smoothness_is_exact_where_every_voxel_is_unsure(steps):
    random = torch.Generator().manual_seed(0)
    logits, hu = torch.rand(4, 6, 9, 11, generator=random) * 2, torch.zeros(6, 9, 11)
    refined = refine(logits, hu, SPACING_MM, LABELS, parameters((LABELS, KERNELS["smoothness"]), steps=steps))
    exact = brute_force(logits, hu, SPACING_MM, KERNELS["smoothness"], steps)
    torch.testing.assert_close(refined - refined[0], exact - exact[0], atol=1e-3, rtol=0)


@each_kernel
def test_it_matches_pydensecrf_where_most_voxels_are_sure(k):
    logits, hu = scene((24, 40, 48))
    reference = refine_together(logits, hu, k, backend="pydensecrf")
    refined = refine_together(logits, hu, k)
    assert (refined == logits).all(dim=0).float().mean() > 0.5
    assert foreground_agreement(refined, reference) > 0.99 > foreground_agreement(logits, reference)
    assert_close_to(reference, refined, logits, 0.15)


@pytest.mark.slow
@each_backend
def test_each_group_is_a_crf_of_its_structures_against_everything_else(backend):
    logits, hu = scene()
    groups = [(("Esophagus", "Heart"), kernels(2, 2, 0)), (("Lung_L",), kernels(0.5, 5, 2))]
    expected = logits.clone()
    for (_, k), channels, others in zip(groups, ([3, 1], [2]), ([0, 2], [0, 1, 3]), strict=True):
        merged = torch.cat([logits[others].logsumexp(dim=0, keepdim=True), logits[channels]])
        shift = brute_force(merged, hu, SPACING_MM, k) - merged
        expected[channels] += shift[1:] - shift[0]
    refined = refine(logits, hu, SPACING_MM, LABELS, parameters(*groups), backend=backend)
    assert_close_to(expected, refined, logits, 0.1)
    assert torch.equal(refined, refine(logits, hu, SPACING_MM, LABELS, parameters(*groups[::-1]), backend=backend))


@each_backend
def test_structures_that_are_not_refined_keep_their_logits(backend):
    logits, hu = scene()
    given = logits.clone()
    groups = parameters((("Heart",), kernels()), (("Lung_L",), kernels(0, 3, 0)))
    refined = refine(logits, hu, SPACING_MM, LABELS, groups, backend=backend)
    assert [torch.equal(*pair) for pair in zip(refined, given, strict=True)] == [True, False, True, True]
    assert torch.equal(logits, given)


@each_backend
def test_no_steps_change_nothing(backend):
    logits, hu = scene()
    no_steps = parameters((LABELS, kernels()), steps=0)
    assert torch.equal(refine(logits, hu, SPACING_MM, LABELS, no_steps, backend=backend), logits)


def refine_heart(heart_logits, hu, k, **options):
    logits = torch.stack([torch.zeros_like(heart_logits), heart_logits])
    refined = refine(logits, hu, SPACING_MM, ["Heart"], parameters((("Heart",), k), steps=10), **options)
    return refined[1] - refined[0]


def half_space(logit):
    return torch.where(torch.arange(24) < 12, logit, -logit).expand(12, 16, 24).clone()


def test_an_island_goes_and_a_hole_fills():
    heart = half_space(8.0)
    heart[5, 8, 4], heart[5, 8, 20] = -1, 1
    assert torch.equal(refine_heart(heart, torch.zeros_like(heart), kernels()) > 0, half_space(1.0) > 0)


def test_heavy_kernels_overturn_a_sure_island():
    heart = half_space(12.0)
    heart[4:7, 7:10, 18:21] = 5
    assert torch.equal(refine_heart(heart, torch.zeros_like(heart), kernels(5, 5, 5, 5)) > 0, half_space(1.0) > 0)


@pytest.mark.parametrize("k", [kernels(), kernels(5, 3, 5, 3)], ids=["light", "heavy"])
def test_a_far_haze_is_left_alone_and_the_labels_are_still_pydensecrfs(k):
    heart = torch.where(torch.arange(48) < 12, 6.0, -1.15).expand(8, 10, 48).clone()
    hu = torch.zeros_like(heart)
    refined = refine_heart(heart, hu, k)
    assert torch.equal(refined[..., 24:], heart[..., 24:])
    assert torch.equal(refined > 0, refine_heart(heart, hu, k, backend="pydensecrf") > 0)


def test_a_boundary_moves_to_the_edge_in_the_ct():
    heart = (0.7 * (13.5 - torch.arange(24))).expand(12, 16, 24)
    refined = refine_heart(heart, half_space(200.0), kernels(0, 3, 3))
    assert torch.equal(refined > 0, half_space(1.0) > 0)


def test_both_sides_of_a_sure_boundary_move_so_that_it_stays_in_place():
    heart = half_space(9.0)
    heart[..., 11] = 2
    hu = torch.zeros_like(heart)
    refined, reference = (refine_heart(heart, hu, kernels(), backend=name) for name in ("torch", "pydensecrf"))
    torch.testing.assert_close(refined[..., 11:13], reference[..., 11:13], atol=0.2, rtol=0)


@pytest.mark.parametrize("logit", [-20.0, 20.0])
def test_a_structure_that_is_nowhere_or_everywhere_is_left_alone(logit):
    heart = torch.full((4, 5, 6), logit)
    assert torch.equal(refine_heart(heart, torch.zeros_like(heart), kernels()), heart)


@pytest.mark.slow
def test_an_absent_structure_does_not_disturb_its_group():
    logits, hu = scene()
    logits[3] = -1000
    refined = refine_together(logits, hu, kernels())
    assert_close_to(brute_force(logits, hu, SPACING_MM, kernels()), refined, logits, 0.1)


@each_backend
@pytest.mark.parametrize("k", [kernels(5, 1, 5, 1, 5), kernels(5, 100, 5, 100, 2000)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 2), (6, 7, 8)])
def test_extreme_parameters_logits_and_metal_stay_finite(shape, k, backend):
    logits, hu = scene(shape)
    logits[..., 1::2] *= 500
    hu.view(-1)[::5] = 32767
    assert refine_together(logits, hu, k, backend=backend).isfinite().all()


def test_past_the_limits_the_least_sure_voxels_are_refined(monkeypatch):
    logits, hu = scene((24, 40, 48))
    unlimited = refine_together(logits, hu, kernels())
    monkeypatch.setattr(region, "_MOST_UNSURE_VOXELS", 5000)
    monkeypatch.setattr(messages, "_MOST_SAMPLES", 4000)
    limited = refine_together(logits, hu, kernels())
    assert (limited != logits).any(dim=0).sum() == 5000 < (unlimited != logits).any(dim=0).sum()
    assert foreground_agreement(limited, unlimited) > 0.995 > foreground_agreement(logits, unlimited)


def test_mixed_precision_and_memory_layout_do_not_change_the_result():
    logits, hu = scene()
    logits, hu = logits.bfloat16(), hu.short()
    channels_last = logits.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2)
    with torch.autocast("cpu"):
        refined = refine_together(channels_last, hu.mT.contiguous().mT, kernels())
    assert torch.equal(refined, refine_together(logits.float(), hu.float(), kernels()))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_kernel
def test_cuda_gives_the_processors_result(k):
    logits, hu = scene((24, 40, 48))
    on_cuda, on_cpu = refine_together(logits.cuda(), hu.cuda(), k), refine_together(logits, hu, k)
    assert on_cuda.is_cuda
    assert_close_to(on_cpu, on_cuda.cpu(), logits, 0.01)
    assert foreground_agreement(on_cuda.cpu(), on_cpu) > 0.999


def test_a_missing_pydensecrf_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydensecrf.densecrf", None)
    with pytest.raises(ConfigError, match=r"contournode\[pydensecrf\]"):
        refine_together(*scene(), kernels(), backend="pydensecrf")


def test_a_group_with_a_structure_that_the_model_lacks_is_refused():
    with pytest.raises(ConfigError, match="A_LAD"):
        refine(*scene(), SPACING_MM, LABELS, parameters((("A_LAD",), kernels())))


def test_logits_that_do_not_fit_the_ct_are_refused():
    logits, hu = scene()
    with pytest.raises(ValueError, match="do not fit"):
        refine_together(logits, hu.mT, kernels())
