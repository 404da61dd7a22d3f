"""The 3D U-Net: residual context modules with dropout, deconvolution, and summed deep supervision."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from contournode.geometry.grids import Shape
from contournode.model.stage import Architecture, Level

_VOXELS_AT_ONCE = 200_000  # few enough to stay in the cache, and for the allocator to use the same memory again
_CHANNELS_IN_A_VECTOR = 16


def slabs_of(slices: int, voxels: int, device: torch.device) -> list[slice]:
    """The runs of slices in which to work through a volume. A GPU does best with the whole."""
    count = min(math.ceil(voxels / _VOXELS_AT_ONCE), slices) if device.type == "cpu" else 1
    return [slice(*ends) for ends in pairwise(slices * slab // count for slab in range(count + 1))]


def _convolution(inputs: int, outputs: int, normalisation: str, kernel: Shape, stride: Shape = (1, 1, 1)) -> nn.Module:
    padding = (kernel[0] // 2, kernel[1] // 2, kernel[2] // 2)
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, kernel, stride, padding, bias=False),
        nn.BatchNorm3d(outputs) if normalisation == "batch" else nn.InstanceNorm3d(outputs, affine=True),
        nn.LeakyReLU(inplace=True),
    )


class _FoldedConvolution(nn.Module):
    """A convolution with its batch normalisation merged in."""

    def __init__(self, convolution: nn.Conv3d, normalisation: nn.BatchNorm3d) -> None:
        super().__init__()
        self.merged = fuse_conv_bn_eval(convolution, normalisation)

    def forward(self, features: Tensor) -> Tensor:
        merged = self.merged
        if features.is_cpu and torch.backends.mkldnn.is_available():
            # Left to itself, torch passes over oneDNN for the coarse levels, and takes several times as long.
            padding = cast(Shape, merged.padding)
            return torch.mkldnn_convolution(
                features, merged.weight, merged.bias, padding, merged.stride, merged.dilation, merged.groups
            )
        return merged.forward(features)


class _PointwiseConvolution(nn.Module):
    """A convolution of one voxel as a matrix product, which leaves the channels last and so copies nothing.

    It adds blank channels to fill a vector, without which upsampling its answer takes twice as long.
    """

    def __init__(self, convolution: nn.Module) -> None:
        super().__init__()
        assert isinstance(convolution, nn.Conv3d)
        assert convolution.bias is not None
        spare = -convolution.out_channels % _CHANNELS_IN_A_VECTOR
        self.weight = nn.Parameter(functional.pad(convolution.weight.detach().flatten(1), (0, 0, 0, spare)))
        self.bias = nn.Parameter(functional.pad(convolution.bias.detach(), (0, spare)))

    def forward(self, features: Tensor) -> Tensor:
        return functional.linear(features.movedim(1, -1), self.weight, self.bias).movedim(-1, 1)


class _SliceWiseDeconvolution(nn.Module):
    """The same answer from a batch of single slices, for which torch never passes over oneDNN."""

    def __init__(self, deconvolution: nn.Module) -> None:
        super().__init__()
        self.deconvolution = deconvolution

    def forward(self, features: Tensor) -> Tensor:
        slices: Tensor = self.deconvolution(features.transpose(1, 2).flatten(0, 1).unsqueeze(2))
        channels_last = slices.movedim(1, -1)
        return channels_last.reshape(len(features), -1, *channels_last.shape[2:]).movedim(-1, 1)


class _ContextModule(nn.Module):
    """Two convolutions with dropout between them, added to their input."""

    def __init__(self, level: Level, normalisation: str) -> None:
        super().__init__()
        self.first = _convolution(level.filters, level.filters, normalisation, level.kernel)
        self.dropout = nn.Dropout3d(level.dropout)
        self.second = _convolution(level.filters, level.filters, normalisation, level.kernel)

    def forward(self, features: Tensor) -> Tensor:
        context: Tensor = self.second(self.dropout(self.first(features)))
        return features + context if context.requires_grad else context.add_(features)


class UNet(nn.Module):
    """Maps (batch, inputs, z, y, x) to logits. Each side must be a multiple of the architecture's total stride."""

    def __init__(self, architecture: Architecture, inputs: int, classes: int) -> None:
        super().__init__()
        levels, normalisation = architecture.levels, architecture.normalisation
        self.is_local = normalisation == "batch"  # instance normalisation needs the whole volume at once
        self._finest_reach = levels[0].kernel[0] // 2
        self._classes = classes
        self.encoder = nn.ModuleList()
        for level in levels:
            # A strided convolution must span its stride, or it would skip slices.
            z, y, x = (3 if stride > 1 else size for size, stride in zip(level.kernel, level.stride, strict=True))
            entry = _convolution(inputs, level.filters, normalisation, (z, y, x), level.stride)
            context = [_ContextModule(level, normalisation) for _ in range(level.context_modules)]
            self.encoder.append(nn.Sequential(entry, *context))
            inputs = level.filters
        steps_up = list(pairwise(levels))[::-1]
        self.deconvolutions = nn.ModuleList(
            nn.ConvTranspose3d(coarse.filters, fine.filters, coarse.stride, coarse.stride) for fine, coarse in steps_up
        )
        self.localisation = nn.ModuleList(
            _convolution(2 * fine.filters, fine.filters, normalisation, fine.kernel) for fine, _ in steps_up
        )
        self.heads = nn.ModuleList(nn.Conv3d(fine.filters, classes, 1) for fine, _ in steps_up)
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> Tensor:
        return self._from_first_level(self.encoder[0](image.contiguous(memory_format=torch.channels_last_3d)))

    @property
    def starts_slice_by_slice(self) -> bool:
        return self.is_local and not self._finest_reach and not self.training

    def from_slabs(self, image: Callable[[slice], Tensor], shape: Shape, device: torch.device) -> Tensor:
        """If it starts slice by slice, the logits of one image that is made a few slices at a time and never held."""
        features: Tensor | None = None
        for slab in slabs_of(shape[0], math.prod(shape), device):
            part = self.encoder[0](image(slab))
            if features is None:
                features = part.new_empty((1, *shape, part.shape[1])).movedim(-1, 1)
            features[:, :, slab] = part
        assert features is not None
        return self._from_first_level(features)

    def _from_first_level(self, features: Tensor) -> Tensor:
        skips, in_slabs = [], self.is_local and not self.training
        for level in list(self.encoder)[1:]:
            skips.append(features)
            features = level(features)
        logits: Tensor | None = None
        for step, head in enumerate(self.heads):
            skip = skips.pop()
            if not skips and logits is not None and in_slabs:
                return self._finest_in_slabs(logits, features, skip)
            if logits is not None:
                logits = functional.interpolate(logits, size=skip.shape[2:], mode="trilinear")
            features = self._step_up(step, features, skip)
            logits = head(features) if logits is None else head(features) + logits
        assert logits is not None
        return logits[:, : self._classes]

    def _step_up(self, step: int, coarse: Tensor, skip: Tensor) -> Tensor:
        features: Tensor = self.localisation[step](torch.cat([self.deconvolutions[step](coarse), skip], dim=1))
        return features

    def _finest_in_slabs(self, coarse_logits: Tensor, coarse: Tensor, skip: Tensor) -> Tensor:
        """The same answer as one pass gives, whose features would be most of a job's memory."""
        slices = coarse.shape[2]
        stride = skip.shape[2] // slices
        logits = coarse_logits.new_empty((len(skip), self._classes, *skip.shape[2:]))
        for slab in slabs_of(slices, skip[0, 0].numel(), skip.device):
            first, stop = slab.start, slab.stop
            low, high = max(first - self._finest_reach, 0), min(stop + self._finest_reach, slices)
            part = self.heads[-1](self._step_up(-1, coarse[:, :, low:high], skip[:, :, low * stride : high * stride]))
            part = part[:, :, (first - low) * stride : (stop - low) * stride]
            low, high = max(first - stride + 1, 0), min(stop + stride - 1, slices)
            size = ((high - low) * stride, *skip.shape[3:])
            below = functional.interpolate(coarse_logits[:, :, low:high], size=size, mode="trilinear")
            part += below[:, :, (first - low) * stride : (stop - low) * stride]
            logits[:, :, first * stride : stop * stride] = part[:, : self._classes]
        return logits

    def fold_normalisation(self) -> None:
        """Merge each batch normalisation into its convolution. The network is then quicker, and for inference only."""
        self.eval()
        for block in [module for module in self.modules() if isinstance(module, nn.Sequential)]:
            if isinstance(block[0], nn.Conv3d) and isinstance(block[1], nn.BatchNorm3d):
                block[0], block[1] = _FoldedConvolution(block[0], block[1]), nn.Identity()
        self.deconvolutions = nn.ModuleList(map(_SliceWiseDeconvolution, self.deconvolutions))
        self.heads = nn.ModuleList(map(_PointwiseConvolution, self.heads))
