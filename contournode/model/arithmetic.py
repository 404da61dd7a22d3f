"""How a folded U-Net stores its features and convolves them: as floats, or as 8-bit integers.

Features are shaped (slices, rows, columns, channels). A convolution pads rows and columns, and its caller pads slices.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from contournode.geometry.grids import Shape
from contournode.model.device import has_fast_bfloat16, has_fast_integers

Convolve = Callable[[Tensor], Tensor]

_LARGEST_WEIGHT = 63  # AVX2 adds each pair of products in 16 bits, which a larger one could overflow


@dataclass(frozen=True)
class Coding:
    """A stored value stands for (value - zero) * step."""

    layer: str | None  # None for the network's input
    steps: Tensor  # one for each channel, or one for all
    zero: int


@dataclass(frozen=True)
class FloatingPoint:
    device: torch.device
    dtype: torch.dtype

    @property
    def float_dtype(self) -> torch.dtype:
        return self.dtype

    def coding(self, layer: str | None) -> Coding:
        return Coding(layer, torch.ones(1), 0)

    def store(self, values: Tensor, coding: Coding, into: Tensor) -> None:
        into.copy_(values)

    def convolution(self, weight: Tensor, bias: Tensor | None, stride: Shape, padding: Shape, zero: int) -> Convolve:
        weight = weight.contiguous(memory_format=torch.channels_last_3d).to(self.device).to(self.dtype)
        bias = None if bias is None else bias.to(self.device).to(self.dtype)
        if self.device.type == "cpu" and torch.backends.mkldnn.is_available():
            # Left to itself, torch passes over oneDNN for the coarse levels, and takes several times as long.
            return _channels_last(lambda x: torch.mkldnn_convolution(x, weight, bias, padding, stride, (1, 1, 1), 1))
        return _channels_last(lambda x: functional.conv3d(x, weight, bias, stride, padding))


@dataclass(frozen=True)
class EightBits:
    """On an x86 processor, where it convolves twice as fast as single precision with AVX2, and four times with VNNI."""

    ranges: Mapping[str, Tensor]  # the highest value of each layer's channels; higher ones are clipped
    device = torch.device("cpu")
    dtype = torch.uint8
    float_dtype = torch.float32  # of what is to be stored

    def coding(self, layer: str | None) -> Coding:
        """The input, which is no layer, lies between -1 and 1. A leaky ReLU's output goes only a little below 0."""
        zero = 128 if layer is None else 8
        return Coding(layer, (torch.ones(1) if layer is None else self.ranges[layer]) / (255 - zero), zero)

    def store(self, values: Tensor, coding: Coding, into: Tensor) -> None:
        # Torch converts floats to bytes twice as fast by way of shorts.
        into.copy_(values.add_(coding.zero + 0.5).clamp_(0, 255).short())

    def convolution(self, weight: Tensor, bias: Tensor | None, stride: Shape, padding: Shape, zero: int) -> Convolve:
        steps = weight.abs().flatten(1).amax(1).clamp_min(1e-12) / _LARGEST_WEIGHT
        # Neighbouring voxels are alike, so rounding errors that cancel over a kernel hardly show in its answer.
        totals = functional.pad((weight.flatten(2) / steps[:, None, None]).cumsum(2).round_(), (1, 0))
        whole = totals.diff().clamp_(-_LARGEST_WEIGHT - 1, _LARGEST_WEIGHT + 1).view(weight.shape).char()
        geometry, zeros = (stride, padding, (1, 1, 1), 1), torch.zeros(len(steps), dtype=torch.long)
        # These are the operators into which torch compiles a quantised model for x86.
        packed = torch.ops.onednn.qconv_prepack(whole, steps, 1.0, zero, *geometry)
        operands: tuple[object, ...] = (
            1.0,
            zero,
            packed,
            steps,
            zeros,
            bias,
            *geometry,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )
        return _channels_last(lambda x: torch.ops.onednn.qconv3d_pointwise(x, *operands))


Arithmetic = FloatingPoint | EightBits


def quickest_arithmetic(
    device: torch.device, *, half_precision: bool, ranges: Mapping[str, Tensor] | None = None
) -> Arithmetic:
    """Of those that a model allows."""
    if not half_precision:
        return FloatingPoint(device, torch.float32)
    if device.type == "cuda":
        return FloatingPoint(device, torch.float16)
    if ranges and has_fast_integers():
        return EightBits(ranges)
    return FloatingPoint(device, torch.bfloat16 if has_fast_bfloat16() else torch.float32)


def _channels_last(convolve: Convolve) -> Convolve:
    return lambda features: convolve(features[None].movedim(-1, 1))[0].movedim(0, -1)
