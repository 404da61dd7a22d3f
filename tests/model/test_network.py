import pytest
import torch

from contournode.geometry import slabs
from contournode.geometry.grids import Grid
from contournode.geometry.volume import Volume
from contournode.model import arithmetic
from contournode.model.network import Network, as_prior
from contournode.model.stage import Stage

LEVELS = [
    {"filters": 3, "stride": (1, 1, 1), "kernel": (1, 3, 3)},
    {"filters": 4, "stride": (1, 2, 2)},
    {"filters": 5},
]
GRID = Grid((0, 0, 0), (2, 2, 2), (16, 16, 16))
HU = torch.randn(1, 1, *GRID.shape, generator=torch.Generator().manual_seed(0)) * 200


def make_network(normalisation="batch", **keys):
    torch.manual_seed(0)
    architecture = {"levels": LEVELS, "normalisation": normalisation}
    stage = Stage.model_validate({"name": "only", "spacing_mm": GRID.spacing_mm, "architecture": architecture, **keys})
    return Network(stage, 2, has_prior=False).eval()


def inputs_of(network, *arguments):
    seen = []
    network.unet.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    return network(*arguments), seen[0]


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [({}, torch.bfloat16), ({"normalisation": "instance"}, None), ({"intensities": "zero_mean"}, None)],
)
def test_a_network_that_normalises_by_the_image_is_not_run_in_bfloat16(monkeypatch, keys, dtype):
    monkeypatch.setattr(arithmetic, "has_fast_bfloat16", lambda: True)
    network = make_network(**keys)
    whole = network(HU, None)[0]
    network.prepare_for_inference(torch.device("cpu"), half_precision=True)
    assert (network.arithmetic and network.arithmetic.dtype) == dtype
    assert torch.allclose(network.predict(Volume(HU[0], GRID), GRID).values, whole, atol=1e-5) is (dtype is None)


def test_a_network_in_training_predicts_with_its_latest_weights():
    network, image = make_network(), Volume(HU[0], GRID)
    before = network.predict(image, GRID).values
    with torch.no_grad():
        network.unet.heads[-1].bias += 1
    assert torch.allclose(network.predict(image, GRID).values, before + 1, atol=1e-5)


def test_a_network_that_would_answer_at_half_the_resolution_is_refused():
    with pytest.raises(ValueError, match="first of the levels needs stride"):
        make_network(architecture={"levels": [{"filters": 2}, {"filters": 3}]})


def test_every_weight_gets_a_gradient_including_the_deep_heads():
    network = make_network()
    network(HU, None).square().mean().backward()
    assert len(network.unet.heads) == 2 and all(parameter.grad.any() for parameter in network.parameters())


def test_an_untrained_network_predicts_the_class_frequencies():
    network, frequencies = make_network(), torch.tensor([0.9, 0.09, 0.01])
    network.start_from_frequencies(frequencies)
    assert torch.allclose(network(HU, None).softmax(1).mean((0, 2, 3, 4)), frequencies, rtol=0.25)


def test_the_papers_input_is_standardised_padded_and_blank_where_there_is_no_mr():
    network = make_network("instance", intensities="zero_mean", mr_channel=True, blank_slices=3)
    logits, inputs = inputs_of(network, 3 * HU + 50, None)
    assert logits.shape == (1, 3, 16, 16, 16) and inputs.shape == (1, 2, 22, 16, 16)
    assert torch.allclose(inputs[0, 0, 3:19], (HU[0, 0] - HU.mean()) / HU.std(), atol=1e-4)
    assert not inputs[:, :, :3].any() and not inputs[:, :, 19:].any() and not inputs[:, 1].any()
    assert torch.equal(network(3 * HU + 50, None, torch.zeros_like(HU)), logits)
    assert not torch.allclose(network(3 * HU + 50, None, -HU), logits, atol=1e-2)


def test_a_small_region_is_seen_within_its_view_and_answered_in_its_place():
    network, image = make_network("instance", view=(16, 16, 16)), Volume(HU[0], GRID)
    box = (slice(5, 10), slice(4, 12), slice(1, 15))
    answer = network.predict(image, GRID.cropped(box))
    assert answer.lattice == GRID.cropped(box)
    assert torch.allclose(answer.values, network(HU, None)[0][:, *box], atol=1e-4)


def test_a_grid_of_any_shape_is_answered():
    grid = GRID.cropped((slice(0, 7), slice(0, 9), slice(0, 3)))
    assert make_network().predict(Volume(HU[0], GRID), grid).values.shape == (3, 7, 9, 3)


@pytest.mark.parametrize("voxels", [1, 1500, 10**6])
def test_an_input_made_in_slabs_gives_the_answer_of_one_pass(monkeypatch, voxels):
    network = Network(make_network().stage, 2, has_prior=True).eval()
    coarse = Volume(torch.randn(3, 8, 8, 8), Grid((1, 1, 1), (4, 4, 4), (8, 8, 8)))
    whole = network(HU, as_prior(coarse).resample(GRID, outside=0)[None])[0]
    monkeypatch.setattr(slabs, "_VALUES_AT_ONCE", voxels)
    assert torch.allclose(network.predict(Volume(HU[0], GRID), GRID, coarse).values, whole, atol=1e-4)
