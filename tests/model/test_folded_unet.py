import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from contournode.errors import ConfigError
from contournode.formats.dicom.series import files_in, read_scan
from contournode.geometry import slabs
from contournode.geometry.volume import planning_volume
from contournode.model import arithmetic
from contournode.model.arithmetic import EightBits, FloatingPoint
from contournode.model.device import has_fast_integers
from contournode.model.folded_unet import FoldedUNet
from contournode.model.folder import BUNDLED, load_model, read_manifest, write_manifest
from contournode.model.manifest import RANGES, Manifest
from contournode.model.stage import Architecture
from contournode.model.unet import UNet
from contournode.pipeline.region import regions_from
from tests.evaluation.exports import dice
from tests.needs import shared_data

CPU = torch.device("cpu")
needs_integers = pytest.mark.skipif(not has_fast_integers(), reason="needs an x86 processor with AVX2")


def make_unet(kernel=(1, 3, 3), stride=(2, 2, 2), depth=3):
    torch.manual_seed(0)
    levels = [
        {"filters": 3, "stride": (1, 1, 1), "kernel": kernel},
        {"filters": 4, "stride": stride, "context_modules": 2},
        {"filters": 5},
    ]
    unet = UNet(Architecture(levels=levels[:depth]), 2, 3).requires_grad_(False)
    for parameter in unet.parameters():
        parameter += torch.randn_like(parameter) / 10
    for _ in range(30):  # so that the normalisations have statistics of their own
        unet.train()(torch.rand(2, 2, 8, 8, 8) * 2 - 1)
    return unet.eval()


def folded_logits(unet, how, image):
    return FoldedUNet(unet, how).logits(
        lambda slab: image[0, :, slab].movedim(0, -1).clone(), image.shape[2:], image.shape[2:], torch.float
    )


@pytest.mark.parametrize("kernel", [(1, 3, 3), (3, 3, 3), (1, 1, 1), (3, 1, 3)])
@pytest.mark.parametrize("stride", [(1, 2, 2), (2, 2, 2), (2, 1, 1)])
@pytest.mark.parametrize(("depth", "values"), [(2, 1), (3, 1), (3, 1500), (3, 10**6)])
def test_folding_and_slabs_give_the_answer_of_one_pass(monkeypatch, kernel, stride, depth, values):
    monkeypatch.setattr(slabs, "_VALUES_AT_ONCE", values)
    unet = make_unet(kernel, stride, depth)
    least = stride if depth == 2 else tuple(2 * step for step in stride)
    for shape in ((12, 8, 16), least):
        image = torch.rand(1, 2, *shape) * 2 - 1
        assert torch.allclose(folded_logits(unet, FloatingPoint(CPU, torch.float), image), unet(image)[0], atol=1e-4)


@needs_integers
def test_integer_convolution_is_exact_for_the_largest_values_and_pads_with_the_zero():
    weight, bias = torch.full((4, 16, 3, 3, 3), 0.5), torch.arange(4.0)
    stored = torch.full((3, 5, 6, 16), 255, dtype=torch.uint8)
    answer = EightBits({}).convolution(weight, bias, (1, 1, 1), (0, 1, 1), 8)(stored)
    exact = FloatingPoint(CPU, torch.float).convolution(weight, bias, (1, 1, 1), (0, 1, 1), 0)(stored.float() - 8)
    assert torch.allclose(answer, exact, rtol=1e-5)


def test_values_past_a_range_are_clipped_and_do_not_wrap_round():
    how, stored = EightBits({"layer": torch.ones(1)}), torch.empty(5, dtype=torch.uint8)
    how.store(torch.tensor([-1e9, -1.4, 0.6, 248, 1e9]), how.coding("layer"), stored)
    assert stored.tolist() == [0, 7, 9, 255, 255]


def test_ranges_that_were_measured_on_other_weights_are_refused(tmp_path):
    folder = shutil.copytree(BUNDLED / "chest", tmp_path / "model")
    weights = load_file(folder / "refine.safetensors")
    weights["unet.encoder.0.0.0.weight"] *= 2
    save_file(weights, folder / "refine.safetensors")
    with pytest.raises(ConfigError, match=f"{RANGES}.*remove eight_bit_stages"):
        load_model(folder, CPU)
    write_manifest(folder, read_manifest(folder).model_copy(update={"eight_bit_stages": ()}))
    assert torch.uint8 not in {network.arithmetic.dtype for network in load_model(folder, CPU).networks}


def test_a_manifest_that_names_no_stage_of_its_own_for_8_bits_is_refused():
    with pytest.raises(ValueError, match="coarse is in eight_bit_stages"):
        Manifest.model_validate(read_manifest(BUNDLED / "chest").model_dump() | {"eight_bit_stages": ["coarse"]})


def test_single_precision_overrules_8_bits(tmp_path):
    folder = shutil.copytree(BUNDLED / "chest", tmp_path / "model")
    write_manifest(folder, read_manifest(folder).model_copy(update={"precision": "single"}))
    assert {network.arithmetic.dtype for network in load_model(folder, CPU).networks} == {torch.float}


@needs_integers
@pytest.mark.slow
def test_the_chest_model_in_8_bits_labels_a_real_scan_as_in_single_precision(monkeypatch):
    scan = read_scan(files_in(shared_data("varied/LIDC-IDRI-0002/ct")))
    image, rounded = planning_volume(scan.hu, scan.stack), load_model(BUNDLED / "chest", CPU)
    assert rounded.networks[-1].arithmetic.dtype == torch.uint8
    for name in ("has_fast_integers", "has_fast_bfloat16"):
        monkeypatch.setattr(arithmetic, name, lambda: False)
    found, exact = (
        regions_from(model.segment(image, scan.stack.corners_mm()), model.manifest.labels)
        for model in (rounded, load_model(BUNDLED / "chest", CPU))
    )
    assert found.keys() == exact.keys() and len(exact) == 13
    for name, region in exact.items():
        assert dice(found[name].field_on(region.grid) > 0, region.mask) > 0.99, name
