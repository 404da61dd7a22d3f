"""One stage of a model: its U-Net, with the input that it expects."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

import torch
from torch import Tensor, nn
from torch.nn import functional

from contournode.anatomy.structures import AIR_HU
from contournode.errors import UnsafeScanError
from contournode.geometry.grids import Grid, box_around, whole
from contournode.geometry.volume import Volume
from contournode.model.arithmetic import Arithmetic, FloatingPoint, quickest_arithmetic
from contournode.model.folded_unet import FoldedUNet
from contournode.model.stage import Stage, Vgg16Architecture
from contournode.model.tiles import tiles_of
from contournode.model.unet import UNet
from contournode.model.vgg import Vgg16UNet

_BYTES_AT_ONCE = 440_000_000  # of the finest level's inputs, features and logits; a pass then takes under 1 GB
_TILE_OVERLAP = 16
_MOST_LOGITS = 1_000_000_000


class Network(nn.Module):
    def __init__(self, stage: Stage, labels: int, *, has_prior: bool) -> None:
        super().__init__()
        self.stage = stage
        self.half_precision = True  # when it predicts on a GPU
        self.arithmetic: Arithmetic | None = None  # without one it predicts in single precision, wherever it lies
        self._folded: FoldedUNet | None = None
        self._classes = labels + 1
        self._values_per_voxel = labels * has_prior + self._classes  # the 2D network holds few slices' features at once
        self._image_channel_count = (len(stage.windows_hu) if stage.intensities == "windows" else 1) + stage.mr_channel
        self.unet: UNet | Vgg16UNet
        if isinstance(stage.architecture, Vgg16Architecture):
            self.unet = Vgg16UNet(stage.architecture, labels + 1)
        else:
            self._values_per_voxel += self._image_channel_count + stage.architecture.levels[0].filters
            self.unet = UNet(stage.architecture, self._image_channel_count + labels * has_prior, labels + 1)

    def prepare_for_inference(
        self, device: torch.device, *, half_precision: bool, ranges: Mapping[str, Tensor] | None = None
    ) -> None:
        """Its weights must not change afterwards. With the ranges of its features, it may run in 8 bits."""
        self.eval()
        self.half_precision = half_precision
        if self.stage.is_local:
            self.arithmetic = quickest_arithmetic(device, half_precision=half_precision, ranges=ranges)
        else:
            self.to(device)

    def forward(self, hu: Tensor, prior: Tensor | None, mr: Tensor | None = None) -> Tensor:
        """Map a batch of images, and the last stage's probabilities without the background, to logits."""
        parts = [*self._image_channels(hu, mr), *([] if prior is None else [prior])]
        # Joined with the channels last, as the U-Net wants them, which saves a copy.
        return self._logits(torch.cat([part.movedim(1, -1) for part in parts], dim=-1).movedim(-1, 1))

    def _image_channels(self, hu: Tensor, mr: Tensor | None = None) -> list[Tensor]:
        if self.stage.intensities == "zero_mean":
            channels = [_standardised(hu)]
        else:
            channels = [
                (hu - (low + high) / 2).mul_(2 / (high - low)).clamp_(-1, 1) for low, high in self.stage.windows_hu
            ]
        if self.stage.mr_channel:
            channels.append(torch.zeros_like(hu) if mr is None else _standardised(mr))
        return channels

    def _logits(self, inputs: Tensor) -> Tensor:
        blank = self.stage.blank_slices
        logits: Tensor = self.unet(functional.pad(inputs, (0, 0, 0, 0, blank, blank)) if blank else inputs)
        return logits[:, :, blank : blank + inputs.shape[2]]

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
        """Return logits on the grid. A large one is worked in tiles. If `compact`, they may be in half precision."""
        if prod(grid.shape) * self._classes > _MOST_LOGITS:
            raise UnsafeScanError(
                "The patient spans more than a model can hold; check the scan's spacing and positions."
            )
        arithmetic = self.arithmetic or FloatingPoint(image.values.device, torch.float32)
        most_voxels = _BYTES_AT_ONCE // (self._values_per_voxel * arithmetic.dtype.itemsize)
        stride = self.stage.architecture.total_stride
        tiles = list(tiles_of(grid.shape, most_voxels=most_voxels, overlap=_TILE_OVERLAP, stride=stride))
        is_halved = compact and (len(tiles) > 1 or arithmetic.dtype != torch.float32)
        dtype = torch.float16 if is_halved else torch.float32
        if len(tiles) == 1:
            return Volume(self._in_one_pass(image, grid, previous_logits, arithmetic, dtype).contiguous(), grid)
        logits = image.values.new_empty((self._classes, *grid.shape), dtype=dtype)
        for tile in tiles:
            seen = self._in_one_pass(image, grid.cropped(tile.seen), previous_logits, arithmetic, dtype)
            logits[:, *tile.kept] = seen[:, *tile.kept_of_seen]
        return Volume(logits, grid)

    def _prior_on(self, grid: Grid, logits: Volume, dtype: torch.dtype) -> Tensor:
        """It has the channels last in memory and room for the image's, so that it needs no copy to be the input."""
        assert isinstance(logits.lattice, Grid)
        box, room = box_around(logits.lattice, grid.corners_mm()), self._image_channel_count
        near = logits.lattice.cropped(box)
        values = logits.values.new_empty((*near.shape, room + self._classes - 1), dtype=dtype).movedim(-1, 0)
        values[:room], values[room:] = 0, as_prior(Volume(logits.values[:, *box].float(), near)).values
        return Volume(values, near).resample(grid, outside=0, dtype=dtype)

    def _in_one_pass(
        self, image: Volume, grid: Grid, previous_logits: Volume | None, arithmetic: Arithmetic, dtype: torch.dtype
    ) -> Tensor:
        lacking = [max(least - size, 0) for least, size in zip(self.stage.view, grid.shape, strict=True)]
        if any(lacking):
            z, y, x = (slice(-(n // 2), size + n - n // 2) for n, size in zip(lacking, grid.shape, strict=True))
            wider = self._in_one_pass(image, grid.cropped((z, y, x)), previous_logits, arithmetic, dtype)
            z, y, x = (slice(n // 2, n // 2 + size) for n, size in zip(lacking, grid.shape, strict=True))
            return wider[:, z, y, x]
        strides = self.stage.architecture.total_stride
        slices, rows, columns = (-size % stride for size, stride in zip(grid.shape, strides, strict=True))
        padding = (0, columns, 0, rows, 0, slices)
        padded = replace(grid, shape=(grid.shape[0] + slices, grid.shape[1] + rows, grid.shape[2] + columns))
        hu = functional.pad(image.resample(grid, outside=AIR_HU), padding, value=AIR_HU)[None]

        def inputs(slab: slice) -> Tensor:
            """With the channels last."""
            channels, floats = self._image_channels(hu[:, :, slab]), arithmetic.float_dtype
            if previous_logits is None:
                values = hu.new_empty((*hu[0, 0, slab].shape, len(channels)), dtype=floats).movedim(-1, 0)
            else:
                values = self._prior_on(padded.cropped((slab, *whole(padded.shape)[1:])), previous_logits, floats)
            for index, channel in enumerate(channels):
                values[index] = channel[0, 0]
            return values.movedim(0, -1)

        if isinstance(self.unet, UNet) and self.stage.is_local:
            folded = self._folded or FoldedUNet(self.unet, arithmetic)
            self._folded = folded if self.arithmetic else None  # in training, the weights go on changing
            return folded.logits(inputs, padded.shape, grid.shape, dtype)
        with torch.autocast("cuda", enabled=hu.is_cuda and self.half_precision):
            logits = self._logits(inputs(slice(0, padded.shape[0]))[None].movedim(-1, 1))[0]
        return logits[:, *whole(grid.shape)].to(dtype)


def _standardised(images: Tensor) -> Tensor:
    """Each image less its mean, over its deviation. A blank one stays blank."""
    deviation, mean = torch.std_mean(images, dim=(2, 3, 4), keepdim=True)
    return (images - mean) / deviation.clamp_min(1e-3)


def as_prior(logits: Volume) -> Volume:
    return Volume(logits.values.softmax(0)[1:], logits.lattice)
