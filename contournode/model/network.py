"""One stage of a model: its U-Net, with the input that it expects."""

from dataclasses import replace
from math import prod

import torch
from torch import Tensor, nn
from torch.nn import functional

from contournode.anatomy.structures import AIR_HU
from contournode.errors import UnsafeScanError
from contournode.geometry.grids import Grid
from contournode.geometry.volume import Volume
from contournode.model.stage import Stage, Vgg16Architecture
from contournode.model.tiles import tiles_of
from contournode.model.unet import UNet
from contournode.model.vgg import Vgg16UNet

_VALUES_AT_ONCE = 110_000_000  # of the finest level's inputs, features and logits; a pass then takes under 1 GB
_TILE_OVERLAP = 16
_MOST_LOGITS = 1_000_000_000


class Network(nn.Module):
    def __init__(self, stage: Stage, labels: int, *, has_prior: bool) -> None:
        super().__init__()
        self.stage = stage
        self.half_precision = True  # when it predicts on a GPU
        self._classes = labels + 1
        self._values_per_voxel = labels * has_prior + self._classes  # the 2D network holds few slices' features at once
        self.unet: UNet | Vgg16UNet
        if isinstance(stage.architecture, Vgg16Architecture):
            self.unet = Vgg16UNet(stage.architecture, labels + 1)
        else:
            ct_channels = len(stage.windows_hu) if stage.intensities == "windows" else 1
            self._values_per_voxel += ct_channels + stage.architecture.levels[0].filters
            self.unet = UNet(stage.architecture, ct_channels + stage.mr_channel + labels * has_prior, labels + 1)

    def forward(self, hu: Tensor, prior: Tensor | None, mr: Tensor | None = None) -> Tensor:
        """Map a batch of images, and the last stage's probabilities without the background, to logits."""
        if self.stage.intensities == "zero_mean":
            channels = [_standardised(hu)]
        else:
            channels = [((2 * hu - low - high) / (high - low)).clamp(-1, 1) for low, high in self.stage.windows_hu]
        if self.stage.mr_channel:
            channels.append(torch.zeros_like(hu) if mr is None else _standardised(mr))
        # Joined with the channels last, as the U-Net wants them, which saves a copy.
        parts = channels if prior is None else [*channels, prior]
        inputs = torch.cat([part.movedim(1, -1) for part in parts], dim=-1).movedim(-1, 1)
        blank = self.stage.blank_slices
        logits: Tensor = self.unet(functional.pad(inputs, (0, 0, 0, 0, blank, blank)) if blank else inputs)
        return logits[:, :, blank : blank + hu.shape[2]]

    @torch.no_grad()
    def start_from_frequencies(self, frequencies: Tensor) -> None:
        """Make the untrained network predict each class at its frequency, so that small organs are found early."""
        for name, parameter in self.unet.heads.named_parameters():
            if name.endswith("bias"):
                parameter.copy_(frequencies.log() / len(self.unet.heads))

    @torch.no_grad()
    def predict(
        self, image: Volume, grid: Grid, previous_logits: Volume | None = None, *, compact: bool = False
    ) -> Volume:
        """Return logits on the grid. A large one is worked in tiles and then, if `compact`, held in half precision."""
        if prod(grid.shape) * self._classes > _MOST_LOGITS:
            raise UnsafeScanError(
                "The patient spans more than a model can hold; check the scan's spacing and positions."
            )
        prior = previous_logits and as_prior(previous_logits)
        most_voxels, stride = _VALUES_AT_ONCE // self._values_per_voxel, self.stage.architecture.total_stride
        tiles = list(tiles_of(grid.shape, most_voxels=most_voxels, overlap=_TILE_OVERLAP, stride=stride))
        if len(tiles) == 1:
            return Volume(self._in_one_pass(image, grid, prior).float().contiguous(), grid)
        logits = image.values.new_empty((self._classes, *grid.shape), dtype=torch.half if compact else torch.float)
        for tile in tiles:
            logits[:, *tile.kept] = self._in_one_pass(image, grid.cropped(tile.seen), prior)[:, *tile.kept_of_seen]
        return Volume(logits, grid)

    def _in_one_pass(self, image: Volume, grid: Grid, prior: Volume | None) -> Tensor:
        lacking = [max(least - size, 0) for least, size in zip(self.stage.view, grid.shape, strict=True)]
        if any(lacking):
            z, y, x = (slice(-(n // 2), size + n - n // 2) for n, size in zip(lacking, grid.shape, strict=True))
            wider = self._in_one_pass(image, grid.cropped((z, y, x)), prior)
            z, y, x = (slice(n // 2, n // 2 + size) for n, size in zip(lacking, grid.shape, strict=True))
            return wider[:, z, y, x]
        strides = self.stage.architecture.total_stride
        slices, rows, columns = (-size % stride for size, stride in zip(grid.shape, strides, strict=True))
        padding = (0, columns, 0, rows, 0, slices)
        padded = replace(grid, shape=(grid.shape[0] + slices, grid.shape[1] + rows, grid.shape[2] + columns))
        hu = functional.pad(image.resample(grid, outside=AIR_HU), padding, value=AIR_HU)[None]
        probabilities = None if prior is None else prior.resample(padded, outside=0)[None]
        with torch.autocast("cuda", enabled=hu.is_cuda and self.half_precision):
            logits: Tensor = self(hu, probabilities)[0]
        return logits[:, : grid.shape[0], : grid.shape[1], : grid.shape[2]]


def _standardised(images: Tensor) -> Tensor:
    """Each image less its mean, over its deviation. A blank one stays blank."""
    deviation, mean = torch.std_mean(images, dim=(2, 3, 4), keepdim=True)
    return (images - mean) / deviation.clamp_min(1e-3)


def as_prior(logits: Volume) -> Volume:
    return Volume(logits.values.softmax(0)[1:], logits.lattice)
