"""The 3D U-Net: residual context modules with dropout, deconvolution, and summed deep supervision."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from contournode.geometry.grids import Shape
from contournode.model.stage import Architecture, Level


def _convolution(inputs: int, outputs: int, normalisation: str, kernel: Shape, stride: Shape = (1, 1, 1)) -> nn.Module:
    padding = (kernel[0] // 2, kernel[1] // 2, kernel[2] // 2)
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, kernel, stride, padding, bias=False),
        nn.BatchNorm3d(outputs) if normalisation == "batch" else nn.InstanceNorm3d(outputs, affine=True),
        nn.LeakyReLU(inplace=True),
    )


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
        features, skips = image.contiguous(memory_format=torch.channels_last_3d), []
        for level in self.encoder:
            skips.append(features)
            features = level(features)
        logits: Tensor | None = None
        for up, localise, head in zip(self.deconvolutions, self.localisation, self.heads, strict=True):
            features = localise(torch.cat([up(features), skips.pop()], dim=1))
            if logits is None:
                logits = head(features)
            else:
                logits = head(features) + functional.interpolate(logits, size=features.shape[2:], mode="trilinear")
        assert logits is not None
        return logits
