import pytest
import torch

from contournode.training.loss import segmentation_loss, soft_dice
from contournode.training.patches import CachedPatient
from contournode.training.placement import Placement
from tests.training.toys import CPU, GRID, labels_on, make_case

TRUE_LABELS = torch.from_numpy(labels_on(GRID)).long()
KINDS = ["both", "dice", "cross_entropy"]


def truth(case, unseen=False):
    labels, allowed = CachedPatient(case, None).truth(Placement.of_grid(GRID, CPU), torch.full(GRID.shape, unseen))
    return labels[None], allowed[None]


def sure_of(labels, logit=20.0):
    return torch.nn.functional.one_hot(labels, 3).movedim(-1, 0)[None] * logit


@pytest.mark.parametrize("kind", KINDS)
def test_an_undrawn_organ_gets_no_gradient_against_it(kind):
    def gradient_in_the_heart(case):
        logits = torch.zeros(1, 3, *GRID.shape, requires_grad=True)
        segmentation_loss(logits, *truth(case), kind).backward()
        return logits.grad[0][:, TRUE_LABELS == 1]

    background, heart, _ = gradient_in_the_heart(make_case(undrawn="Heart"))
    assert torch.equal(heart, background) and heart.max() <= 0
    background, heart, _ = gradient_in_the_heart(make_case())
    assert (heart < background).all()


@pytest.mark.parametrize("kind", KINDS)
def test_finding_an_undrawn_organ_costs_nothing_but_missing_a_drawn_one_does(kind):
    assert segmentation_loss(sure_of(TRUE_LABELS), *truth(make_case(undrawn="Heart")), kind) < 1e-3
    assert segmentation_loss(sure_of(TRUE_LABELS * (TRUE_LABELS == 2)), *truth(make_case()), kind) > 0.3


def test_an_undrawn_organ_may_not_take_a_drawn_ones_voxels():
    assert segmentation_loss(sure_of(TRUE_LABELS.clamp_max(1)), *truth(make_case(undrawn="Heart"))) > 1


def test_nothing_is_learnt_outside_the_scan():
    logits = torch.randn(1, 3, *GRID.shape, requires_grad=True)
    segmentation_loss(logits, *truth(make_case(), unseen=True)).backward()
    assert logits.grad.abs().max() < 1e-10


def test_dice_of_half_a_structure():
    half = TRUE_LABELS.clone()
    half.view(-1)[torch.nonzero(half.view(-1) == 2)[::2]] = 0
    dice, present = soft_dice(sure_of(half, 1.0), *truth(make_case()))
    assert dice.tolist() == pytest.approx([1, 2 / 3], abs=0.005)
    assert present.all()
