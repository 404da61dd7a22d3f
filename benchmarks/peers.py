"""What nnU-Net's own predictor takes for a scan. It needs the extra `nnunet`."""

import time
from pathlib import Path

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from contournode.formats.reading import read_image

_PATCH = [64, 192, 192]
_ORGANS = 5
# The default 3d_fullres network, with the first level in-plane as for slices three times as thick as the pixels.
_ARCHITECTURE = {
    "n_stages": 6,
    "features_per_stage": [32, 64, 128, 256, 320, 320],
    "conv_op": "torch.nn.modules.conv.Conv3d",
    "kernel_sizes": [[1, 3, 3], *[[3, 3, 3]] * 5],
    "strides": [[1, 1, 1], [1, 2, 2], *[[2, 2, 2]] * 4],
    "n_conv_per_stage": [2] * 6,
    "n_conv_per_stage_decoder": [2] * 5,
    "conv_bias": True,
    "norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d",
    "norm_op_kwargs": {"eps": 1e-5, "affine": True},
    "nonlin": "torch.nn.LeakyReLU",
    "nonlin_kwargs": {"inplace": True},
}


def nnunet_seconds(ct: Path) -> float:
    """One fold for five organs, with random weights and no mirroring. Only its sliding window is timed."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind = "dynamic_network_architectures.architectures.unet.PlainConvUNet"
    network = get_network_from_plans(
        kind, _ARCHITECTURE, ["conv_op", "norm_op", "nonlin"], 1, _ORGANS + 1, deep_supervision=False
    )
    plans = PlansManager({"configurations": {"3d_fullres": {"patch_size": _PATCH, "architecture": {}}}})
    labels = {"background": 0} | {f"organ {value}": value for value in range(1, _ORGANS + 1)}
    predictor = nnUNetPredictor(
        use_mirroring=False, perform_everything_on_device=device.type == "cuda", device=device, allow_tqdm=False
    )
    predictor.manual_initialization(
        network, plans, plans.get_configuration("3d_fullres"), None, {"labels": labels}, "nnUNetTrainer", None
    )
    image = torch.from_numpy(read_image(ct).hu)[None] / 500
    started = time.perf_counter()
    predictor.predict_sliding_window_return_logits(image).cpu()
    return time.perf_counter() - started
