"""One stage of a model: its U-Net, with the input that it expects."""

from dataclasses import replace
from math import prod

import torch
from torch import Tensor, nn
from torch.nn import functional

from contournode.anatomy.structures import AIR_HU
from contournode.errors import UnsafeScanError
from contournode.geometry.grids import Grid, whole
from contournode.geometry.volume import Volume
from contournode.model.device import has_fast_bfloat16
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
        self._dtype = torch.float32  # of its weights
        self._classes = labels + 1
        self._values_per_voxel = labels * has_prior + self._classes  # the 2D network holds few slices' features at once
        self._image_channel_count = (len(stage.windows_hu) if stage.intensities == "windows" else 1) + stage.mr_channel
        self.unet: UNet | Vgg16UNet
        if isinstance(stage.architecture, Vgg16Architecture):
            self.unet = Vgg16UNet(stage.architecture, labels + 1)
        else:
            self._values_per_voxel += self._image_channel_count + stage.architecture.levels[0].filters
            self.unet = UNet(stage.architecture, self._image_channel_count + labels * has_prior, labels + 1)

    def prepare_for_inference(self, device: torch.device, *, half_precision: bool) -> None:
        """It cannot be trained afterwards."""
        self.unet.fold_normalisation()
        self.half_precision = half_precision
        # Statistics of the image itself magnify bfloat16's rounding, and would change with its larger tiles.
        is_local = isinstance(self.unet, UNet) and self.unet.is_local and self.stage.intensities == "windows"
        if half_precision and device.type == "cpu" and is_local and has_fast_bfloat16():
            self._dtype = torch.bfloat16
        self.eval().to(device).to(self._dtype)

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
        blank, inputs = self.stage.blank_slices, inputs.to(self._dtype)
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
        prior = previous_logits and self._with_room_for_the_image(as_prior(previous_logits))
        most_voxels = _BYTES_AT_ONCE // (self._values_per_voxel * self._dtype.itemsize)
        stride = self.stage.architecture.total_stride
        tiles = list(tiles_of(grid.shape, most_voxels=most_voxels, overlap=_TILE_OVERLAP, stride=stride))
        if len(tiles) == 1:
            logits = self._in_one_pass(image, grid, prior)
            return Volume(logits if compact and logits.stride(-1) == 1 else logits.float().contiguous(), grid)
        logits = image.values.new_empty((self._classes, *grid.shape), dtype=torch.half if compact else torch.float)
        for tile in tiles:
            logits[:, *tile.kept] = self._in_one_pass(image, grid.cropped(tile.seen), prior)[:, *tile.kept_of_seen]
        return Volume(logits, grid)

    def _with_room_for_the_image(self, prior: Volume) -> Volume:
        """As the U-Net's input, with the channels last, so that once it is resampled nothing has to be joined to it."""
        room = self._image_channel_count
        values = prior.values.new_empty((*prior.lattice.shape, room + len(prior.values)), dtype=self._dtype)
        values = values.movedim(-1, 0)
        values[:room], values[room:] = 0, prior.values
        return Volume(values, prior.lattice)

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
        channels = [channel.to(self._dtype) for channel in self._image_channels(hu)]

        def inputs(slab: slice) -> Tensor:
            if prior is None:
                values = hu.new_empty((*hu[0, 0, slab].shape, len(channels)), dtype=self._dtype).movedim(-1, 0)
            else:
                values = prior.resample(padded, box=(slab, *whole(padded.shape)[1:]), outside=0, dtype=self._dtype)
            for index, channel in enumerate(channels):
                values[index] = channel[0, 0, slab]
            return values.movedim(0, -1)[None].movedim(-1, 1)

        with torch.autocast("cuda", enabled=hu.is_cuda and self.half_precision):
            if isinstance(self.unet, UNet) and self.unet.starts_slice_by_slice and not self.stage.blank_slices:
                logits = self.unet.from_slabs(inputs, padded.shape, hu.device)[0]
            else:
                logits = self._logits(inputs(slice(0, padded.shape[0])))[0]
        return logits[:, : grid.shape[0], : grid.shape[1], : grid.shape[2]]


def _standardised(images: Tensor) -> Tensor:
    """Each image less its mean, over its deviation. A blank one stays blank."""
    deviation, mean = torch.std_mean(images, dim=(2, 3, 4), keepdim=True)
    return (images - mean) / deviation.clamp_min(1e-3)


def as_prior(logits: Volume) -> Volume:
    return Volume(logits.values.softmax(0)[1:], logits.lattice)
