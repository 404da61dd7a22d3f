"""A model that nnU-Net itself trained, on files whose axes are flipped and swapped."""

import json
import shutil
import sys
from itertools import permutations, product
from pathlib import Path

import numpy as np
import pytest
import torch

from contournode.api import contour
from contournode.formats.dicom.rtstruct_reader import read_masks
from contournode.formats.dicom.series import read_scan
from contournode.geometry.grids import Grid
from contournode.geometry.volume import Volume
from contournode.model.folder import load_model, read_manifest
from contournode.model.orientation import Orientation
from contournode.phantoms.thorax import write_phantom
from tests.ct_files import voxel_centres_mm
from tests.evaluation.exports import dice, run, thorax_with_lungs, write_nifti
from tests.model.tiny_nnunet import train_nnunet
from tests.needs import python_module

SPACING_MM = (20, 16, 16)
STORED = "RIA"
LABELS = {"background": 0, "left_lower": 1, "right": 2, "left_upper": 3}
MAP = "left_lower=Lung_L,left_upper=Lung_L,2=Lung_R"


@pytest.fixture(scope="module", autouse=True)
def _nnunet():
    python_module("nnunetv2")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    hu, values, grid = thorax_with_lungs(SPACING_MM)
    upper = values[len(values) // 2 :]
    upper[upper == 1] = 3
    # Crops at several offsets, so that it learns the anatomy and not places in the array.
    boxes = [(slice(z, z + 14), slice(y, y + 16), slice(x, x + 22)) for z, y, x in product((0, 2), (0, 3), (0, 3))]
    cases = [(hu[box], values[box], grid.cropped(box)) for box in boxes]
    return train_nnunet(tmp_path_factory.mktemp("nnunet"), cases, LABELS, STORED)


@pytest.fixture
def copy(results, tmp_path):
    return Path(shutil.copytree(results, tmp_path / "results"))


def imported(capsys, results, folder, *options, status=0):
    options = options or ("--labels", MAP, "--orientation", STORED)
    return run(capsys, "models", "import-nnunet", results, "-o", folder, *options, status=status)


def edit_plans(results, edit):
    plans = json.loads((results / "plans.json").read_text())
    edit(plans)
    (results / "plans.json").write_text(json.dumps(plans))


def lung_dice(folder):
    hu, values, grid = thorax_with_lungs(SPACING_MM, seed=1)
    logits = load_model(folder, torch.device("cpu")).segment(
        Volume(torch.from_numpy(hu)[None], grid), grid.corners_mm()
    )
    assert logits.lattice == grid
    return [dice(logits.values.argmax(0).numpy() == value, values == value) for value in (1, 2)]


def test_every_orientation_gives_the_array_that_nnunet_reads(tmp_path):
    from nnunetv2.imageio.nibabel_reader_writer import NibabelIO, NibabelIOWithReorient
    from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO, SimpleITKIOWithReorient

    values, path = np.arange(24, dtype=np.int16).reshape(2, 3, 4), tmp_path / "image.nii.gz"
    ours = torch.from_numpy(values)[None]
    for code in ("".join(axes) for letters in product("LR", "AP", "SI") for axes in permutations(letters)):
        write_nifti(path, values, Grid((0, 0, 0), (3, 2, 1), values.shape), code)
        readers = {SimpleITKIO: code, NibabelIO: code, SimpleITKIOWithReorient: "RAS", NibabelIOWithReorient: "RAS"}
        for reader, wanted in readers.items():
            theirs, orientation = reader().read_images([str(path)])[0], Orientation.from_code(wanted)
            assert np.array_equal(orientation.from_grid(ours), theirs), (code, reader)
            assert torch.equal(orientation.to_grid(orientation.from_grid(ours)), ours)


@pytest.mark.slow
def test_the_sides_are_right_only_with_the_true_orientation(results, tmp_path, capsys):
    assert json.loads((results / "plans.json").read_text())["transpose_forward"] != [0, 1, 2]
    printed = imported(capsys, results, tmp_path / "true")
    assert "Lung_L     1, 3" in printed and "no code from the results folder is trusted" in printed
    assert {path.suffix for path in (tmp_path / "true").iterdir()} == {".json", ".safetensors", ".md"}
    assert min(lung_dice(tmp_path / "true")) > 0.8
    imported(capsys, results, tmp_path / "mirrored", "--labels", MAP, "--orientation", "LIA")
    assert max(lung_dice(tmp_path / "mirrored")) < 0.3


@pytest.mark.slow
def test_one_config_line_puts_it_into_the_pipeline(results, tmp_path, capsys):
    imported(capsys, results, tmp_path / "lungs")
    (tmp_path / "node.toml").write_text('[contouring]\ncardiac_substructures = false\nthoracic_model = "lungs"\n')
    files = write_phantom(tmp_path / "ct", shape=(52, 100, 100))
    outcome = contour(files, config=tmp_path / "node.toml")
    outcome.write_rtstruct(tmp_path / "rs.dcm")
    assert outcome.model_version.startswith("nnunet-") and not capsys.readouterr().out
    scan = read_scan(files)
    masks, x_mm = read_masks(tmp_path / "rs.dcm", scan), voxel_centres_mm(scan.stack)[..., 0]
    assert x_mm[masks["Lung_L"]].mean() > 50 and x_mm[masks["Lung_R"]].mean() < -50
    assert np.mean(scan.hu[masks["Lung_L"] | masks["Lung_R"]] < -500) > 0.7
    listed = json.loads(run(capsys, "models", "--json", "--config", tmp_path / "node.toml"))[0]
    assert (listed["version"], listed["kind"], listed["in_service_as"]) == (
        outcome.model_version.split("+")[0],
        "nnU-Net",
        "thoracic",
    )


def test_the_orientation_is_never_guessed(copy, tmp_path, capsys):
    assert "--orientation" in imported(capsys, copy, tmp_path / "model", "--labels", MAP, status=2)
    assert "not an orientation" in imported(
        capsys, copy, tmp_path / "model", "--labels", MAP, "--orientation", "LRS", status=2
    )
    edit_plans(copy, lambda plans: plans.update(image_reader_writer="NibabelIOWithReorient"))
    imported(capsys, copy, tmp_path / "model", "--labels", MAP)
    assert read_manifest(tmp_path / "model").nnunet.orientation == "RAS"


@pytest.mark.parametrize(("labels", "message"), [("", "give --labels"), ("liver=Heart", "no label liver")])
def test_labels_must_be_the_models_own(results, tmp_path, capsys, labels, message):
    assert message in imported(capsys, results, tmp_path / "m", "--labels", labels, "--orientation", STORED, status=2)


def test_code_in_a_checkpoint_is_not_run(copy, tmp_path, capsys):
    class Intruder:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    path = copy / "fold_all" / "checkpoint_final.pth"
    torch.save(torch.load(path, weights_only=False) | {"logging": Intruder()}, path)
    assert "more than tensors" in imported(capsys, copy, tmp_path / "model", status=2)
    assert not (tmp_path / "ran").exists() and not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: plan["architecture"].update(network_class_name="builtins.dict"), "would run builtins.dict"),
        (lambda plan: plan["architecture"]["arch_kwargs"].update(nonlin="builtins.dict"), "would run builtins.dict"),
        (lambda plan: plan["architecture"]["arch_kwargs"].update(conv_bias=False), "do not fit"),
        (lambda plan: plan.update(previous_stage="3d_lowres"), "cascade"),
    ],
)
def test_plans_that_cannot_be_run_safely_are_refused(copy, tmp_path, capsys, edit, message):
    edit_plans(copy, lambda plans: edit(plans["configurations"]["3d_fullres"]))
    assert message in imported(capsys, copy, tmp_path / "model", status=2)
    assert not (tmp_path / "model").exists()


def test_old_plans_load_without_torchvision_and_leave_cudnn_alone(copy, tmp_path, capsys, monkeypatch):
    from dynamic_network_architectures.architectures.unet import ResidualEncoderUNet

    kernels, strides = [[3, 3, 3]] * 2, [[1, 1, 1], [2, 2, 2]]
    old = {"UNet_class_name": "ResidualEncoderUNet", "UNet_base_num_features": 4, "unet_max_num_features": 8}
    old |= {"n_conv_per_stage_encoder": [1, 1], "n_conv_per_stage_decoder": [1], "num_pool_per_axis": [1, 1, 1]}
    old |= {"conv_kernel_sizes": kernels, "pool_op_kernel_sizes": strides}
    edit_plans(copy, lambda plans: plans["configurations"]["3d_fullres"].update(old))
    edit_plans(copy, lambda plans: plans["configurations"]["3d_fullres"].pop("architecture"))
    layers = {"conv_bias": True, "norm_op": torch.nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}}
    network = ResidualEncoderUNet(
        1, 2, [4, 8], torch.nn.Conv3d, kernels, strides, [1, 1], len(LABELS), [1], nonlin=torch.nn.LeakyReLU, **layers
    )
    checkpoint = {"network_weights": network.state_dict(), "init_args": {"configuration": "3d_fullres"}}
    torch.save(checkpoint, copy / "fold_all" / "checkpoint_final.pth")
    monkeypatch.setitem(sys.modules, "timm", None)  # which imports torchvision
    imported(capsys, copy, tmp_path / "old")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    load_model(tmp_path / "old", torch.device("cuda"))
    assert not torch.backends.cudnn.benchmark
