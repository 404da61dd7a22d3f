import pytest
import torch
from torch import nn

from contournode.geometry.grids import Grid
from contournode.geometry.volume import Volume
from contournode.model import network as network_module
from contournode.model import unet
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


@pytest.mark.parametrize("normalisation", ["batch", "instance"])
def test_folding_normalisation_changes_nothing(normalisation):
    network = make_network(normalisation)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(torch.randn_like(parameter) / 10)
        network.train()(HU + 100, None)
    before = network.eval()(HU, None)
    network.unet.fold_normalisation()
    assert not any(isinstance(module, nn.BatchNorm3d) for module in network.modules())
    assert torch.allclose(network(HU, None), before, atol=1e-4)


@pytest.mark.parametrize("normalisation", ["batch", "instance"])
@pytest.mark.parametrize(("kernel", "stride"), [((1, 3, 3), (1, 2, 2)), ((3, 3, 3), (1, 2, 2)), ((3, 3, 3), (2, 2, 2))])
@pytest.mark.parametrize(("depth", "voxels"), [(2, 1), (3, 1), (3, 1500)])
def test_slabs_give_the_answer_of_one_pass(monkeypatch, normalisation, kernel, stride, depth, voxels):
    levels = [LEVELS[0] | {"kernel": kernel}, LEVELS[1] | {"stride": stride}, LEVELS[2]][:depth]
    network = make_network(architecture={"levels": levels, "normalisation": normalisation})
    images = torch.cat([HU, -HU])
    network.unet.training = True  # the one pass of training, with the layers still as they are in service
    whole = network(images, None)
    network.unet.fold_normalisation()
    monkeypatch.setattr(unet, "_VOXELS_AT_ONCE", voxels)
    assert torch.allclose(network(images, None), whole, atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [
        ({}, torch.bfloat16),
        ({"normalisation": "instance"}, torch.float32),
        ({"intensities": "zero_mean"}, torch.float32),
    ],
)
def test_a_network_that_normalises_by_the_image_is_not_run_in_bfloat16(monkeypatch, keys, dtype):
    monkeypatch.setattr(network_module, "has_fast_bfloat16", lambda: True)
    network = make_network(**keys)
    network.prepare_for_inference(torch.device("cpu"), half_precision=True)
    assert {parameter.dtype for parameter in network.parameters()} == {dtype}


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
    monkeypatch.setattr(unet, "_VOXELS_AT_ONCE", voxels)
    assert torch.allclose(network.predict(Volume(HU[0], GRID), GRID, coarse).values, whole, atol=1e-4)
