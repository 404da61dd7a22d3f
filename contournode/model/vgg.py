"""The 2D U-Net: VGG16 with its ImageNet weights locked, and a decoder that mirrors it."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from contournode.model.stage import VGG16_CONVOLUTIONS, VGG16_FILTERS, Vgg16Architecture

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)
_SLICES_AT_ONCE = 4


def _encoder() -> nn.Sequential:
    """The layers are numbered as `features` is in the published weights."""
    layers: list[nn.Module] = []
    inputs = 3
    for filters, convolutions in zip(VGG16_FILTERS, VGG16_CONVOLUTIONS, strict=True):
        for _ in range(convolutions):
            layers += [nn.Conv2d(inputs, filters, 3, padding=1), nn.ReLU(inplace=True)]
            inputs = filters
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers).requires_grad_(False)


def _block(widths: list[int], dropout: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        layers += [convolution, nn.LeakyReLU(inplace=True), nn.BatchNorm2d(outputs), nn.Dropout(dropout)]
    return nn.Sequential(*layers)


class Vgg16UNet(nn.Module):
    """Maps (batch, 1 or 3, z, y, x) in -1..1 to logits, each slice alone. Rows and columns are multiples of 32."""

    def __init__(self, architecture: Vgg16Architecture, classes: int) -> None:
        super().__init__()
        self.features = _encoder()
        self.decoder = nn.ModuleList()
        below = VGG16_FILTERS[-1]
        levels = zip(VGG16_FILTERS, architecture.decoder_filters, architecture.decoder_convolutions, strict=True)
        for skip, filters, convolutions in reversed(list(levels)):
            self.decoder.append(_block([below + skip, *[filters] * convolutions], architecture.dropout))
            below = filters
        self.heads = nn.ModuleList([nn.Conv2d(below, classes, 1)])
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> Tensor:
        slices = image.transpose(1, 2).flatten(0, 1)
        # A whole scan's features would take gigabytes.
        groups = slices.split(len(slices) if self.training else _SLICES_AT_ONCE)
        logits = torch.cat([self._segment(group) for group in groups])
        return logits.reshape(len(image), -1, *logits.shape[1:]).transpose(1, 2)

    def _segment(self, slices: Tensor) -> Tensor:
        mean, deviation = (slices.new_tensor(values)[:, None, None] for values in (_IMAGENET_MEAN, _IMAGENET_DEVIATION))
        features = (((slices + 1) / 2 - mean) / deviation).contiguous(memory_format=torch.channels_last)
        skips = []
        for layer in self.features:
            if isinstance(layer, nn.MaxPool2d):
                skips.append(features)
            features = layer(features)
        for block in self.decoder:
            features = block(torch.cat([functional.interpolate(features, scale_factor=2), skips.pop()], dim=1))
        logits: Tensor = self.heads[0](features)
        return logits
