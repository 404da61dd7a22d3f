"""An imported nnU-Net v2, run by nnU-Net's own preprocessor and predictor."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from contournode.anatomy.structures import AIR_HU
from contournode.errors import ConfigError
from contournode.geometry.grids import Floats, Triple, grid_within
from contournode.geometry.volume import Volume
from contournode.model.manifest import Manifest, model_files
from contournode.model.orientation import Orientation
from contournode.text_files import read_json

# nnU-Net imports and calls whatever its plans name, so plans are code unless they name only these.
_NETWORKS = re.compile(
    r"dynamic_network_architectures\.architectures\.(unet|residual_unet)\.(PlainConvUNet|ResidualEncoderUNet)"
)
_LAYERS = re.compile(
    r"torch\.nn\.(modules\.[a-z]+\.)?((Conv|InstanceNorm|BatchNorm|Dropout)[23]d|Dropout|(Leaky|P)?ReLU|GELU)"
)
_CONTEXT_MM = 15


class NnUnetSegmenter:
    def __init__(self, folder: Path, manifest: Manifest, device: torch.device) -> None:
        assert manifest.nnunet
        self._values = [list(manifest.nnunet.values[label]) for label in manifest.labels]
        self._orientation = Orientation.from_code(manifest.nnunet.orientation)
        plans_path, dataset_path, *weight_paths = (folder / name for name in model_files(manifest))
        try:
            plans, dataset = read_json(plans_path), read_json(dataset_path)
            folds = [load_file(path) for path in weight_paths]
            with _quietly():
                self._predictor = _predictor(plans, dataset, manifest.nnunet.configuration, folds, device)
        except (SafetensorError, ValueError, LookupError, TypeError, RuntimeError, AssertionError) as error:
            raise ConfigError(
                "The nnU-Net's weights and plans are damaged or do not fit each other; "
                "import a model whose trainer keeps the planned network."
            ) from error
        classes = self._predictor.label_manager.num_segmentation_heads
        mapped = [value for values in self._values for value in values]
        if max(mapped) >= classes:
            raise ConfigError(f"The nnU-Net has no label {max(mapped)}; import it again.")
        self._others = [value for value in range(classes) if value not in mapped]

    def __call__(self, image: Volume, region_mm: Floats) -> Volume:
        predictor, orientation = self._predictor, self._orientation
        plans, configuration = predictor.plans_manager, predictor.configuration_manager
        if configuration.normalization_schemes != ["CTNormalization"]:  # the others depend on all that is in view
            region_mm = image.lattice.corners_mm()
        # The grid already has the planned spacing, so nnU-Net resamples nothing and its logits lie on the grid.
        spacing_mm = self._grid_spacing_mm()
        grid = grid_within(image.lattice, region_mm, spacing_mm, margin_mm=_CONTEXT_MM)
        hu = orientation.from_grid(image.resample(grid, outside=AIR_HU)).cpu()
        properties: dict[str, Any] = {"spacing": [spacing_mm[axis] for axis in orientation.grid_axes]}
        with _quietly():
            data, *_ = configuration.preprocessor_class(verbose=False).run_case_npy(
                hu.numpy(), None, properties, plans, configuration, predictor.dataset_json
            )
            theirs = predictor.predict_logits_from_preprocessed_data(torch.from_numpy(data))
        logits = torch.zeros((len(self._values) + 1, *properties["shape_before_cropping"]))
        logits[0] = 1
        box = tuple(slice(*ends) for ends in properties["bbox_used_for_cropping"])
        for channel, values in enumerate([self._others, *self._values]):
            logits[channel][box] = _best_of(theirs, values)
        logits = orientation.to_grid(logits.permute(0, *(axis + 1 for axis in plans.transpose_backward)))
        return Volume(logits.contiguous().to(image.values.device), grid)

    def _grid_spacing_mm(self) -> Triple:
        plans, planned = self._predictor.plans_manager, self._predictor.configuration_manager.spacing
        transposed = [plans.original_median_spacing_after_transp[0], *planned][-3:]  # a 2D network plans only two
        z, y, x = (transposed[plans.transpose_backward[self._orientation.grid_axes.index(axis)]] for axis in range(3))
        return z, y, x


def _predictor(
    plans_json: Any, dataset: Any, configuration_name: str, folds: list[dict[str, Tensor]], device: torch.device
) -> Any:
    plans = PlansManager(plans_json)
    configuration = plans.get_configuration(configuration_name)
    labels = plans.get_label_manager(dataset)
    if len(configuration.normalization_schemes) != 1 or configuration.previous_stage_name or labels.has_regions:
        raise ConfigError(
            "The nnU-Net has several input channels, is a cascade or predicts overlapping regions; "
            "import one that maps a CT alone to plain labels."
        )
    name, arguments = configuration.network_arch_class_name, configuration.network_arch_init_kwargs
    imported = configuration.network_arch_init_kwargs_req_import
    layers = [arguments[key] for key in imported if arguments[key] is not None]
    foreign = [layer for layer in layers if not _LAYERS.fullmatch(layer)] if _NETWORKS.fullmatch(name) else [name]
    if foreign:
        raise ConfigError(
            f"The nnU-Net's plans would run {foreign[0]}; import a stock PlainConvUNet or ResidualEncoderUNet."
        )
    # Old plans name a module that is gone. nnU-Net would then import all its others, and with them torchvision.
    name = name.replace(".residual_unet.", ".unet.")
    network = get_network_from_plans(
        name, arguments, imported, 1, labels.num_segmentation_heads, allow_init=False, deep_supervision=False
    )
    for weights in folds:
        network.load_state_dict(weights)
    benchmark = torch.backends.cudnn.benchmark
    predictor = nnUNetPredictor(use_mirroring=False, device=device, allow_tqdm=False)
    torch.backends.cudnn.benchmark = benchmark  # it turns this on, and every new size of scan would then be retuned
    predictor.manual_initialization(network, plans, configuration, folds, dataset, "nnUNetTrainer", None)
    return predictor


def _best_of(logits: Tensor, values: list[int]) -> Tensor:
    """One channel at a time, since a model may have over a hundred."""
    best = logits[values[0]].float()
    for value in values[1:]:
        best = best.maximum(logits[value])
    return best


@contextmanager
def _quietly() -> Iterator[None]:
    """nnU-Net prints advice that is meant for those who train it."""
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield
