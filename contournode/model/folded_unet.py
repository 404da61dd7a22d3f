"""A trained U-Net rearranged for inference. It gives the same logits sooner, and in a fraction of the memory.

Each batch normalisation and each deconvolution is folded into a convolution. Every layer is worked a few slices at a
time, so that what follows a convolution finds its answer in the processor's cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from contournode.geometry.grids import Shape
from contournode.geometry.slabs import in_slabs
from contournode.model.arithmetic import Arithmetic, Coding
from contournode.model.unet import UNet


@dataclass(frozen=True)
class _Features:
    slab: Callable[[slice], Tensor]  # as they are stored
    shape: Shape


class _Convolution:
    """It takes stored features, and answers in floats."""

    def __init__(
        self, arithmetic: Arithmetic, weight: Tensor, bias: Tensor | None, source: Coding, stride: Shape, padding: Shape
    ) -> None:
        self.channels, self.stride = len(weight), stride
        self._depth, self._padding, self._zero = weight.shape[2], padding[0], source.zero
        weight = weight * source.steps.view(-1, 1, 1, 1)
        self._convolve = arithmetic.convolution(weight, bias, stride, (0, *padding[1:]), source.zero)

    def __call__(self, features: _Features, slab: slice) -> Tensor:
        first = slab.start * self.stride[0] - self._padding
        stop = (slab.stop - 1) * self.stride[0] - self._padding + self._depth
        before, after = max(-first, 0), max(stop - features.shape[0], 0)
        seen = features.slab(slice(first + before, stop - after))
        if before or after:
            seen = functional.pad(seen, (0, 0, 0, 0, 0, 0, before, after), value=self._zero)
        return self._convolve(seen)


def _folded(block: nn.Module, target: Coding) -> tuple[Tensor, Tensor]:
    """The weight and bias of a convolution with its normalisation, for an answer in the target's steps."""
    convolution, normalisation, _ = block.children()
    assert isinstance(convolution, nn.Conv3d) and isinstance(normalisation, nn.BatchNorm3d)
    merged = fuse_conv_bn_eval(convolution, normalisation).cpu()
    assert merged.bias is not None
    return merged.weight / target.steps.view(-1, 1, 1, 1, 1), merged.bias / target.steps


class _Layer:
    """One convolution of the encoder, with its activation."""

    def __init__(self, arithmetic: Arithmetic, block: nn.Module, source: Coding, target: Coding) -> None:
        convolution = cast(nn.Conv3d, next(block.children()))
        stride, padding = cast(Shape, convolution.stride), cast(Shape, convolution.padding)
        self._arithmetic, self._target = arithmetic, target
        self._convolution = _Convolution(arithmetic, *_folded(block, target), source, stride, padding)

    def __call__(self, features: _Features, added_to: _Features | None = None) -> _Features:
        """What it is added to must have the target's coding, and so brings the zero with it."""
        z, y, x = (size // step for size, step in zip(features.shape, self._convolution.stride, strict=True))
        stored = _empty(self._arithmetic, (z, y, x, self._convolution.channels))

        def work(slab: slice) -> None:
            values = functional.leaky_relu_(self._convolution(features, slab))
            if added_to:
                values += added_to.slab(slab)
            self._arithmetic.store(values, replace(self._target, zero=0) if added_to else self._target, stored[slab])

        in_slabs(work, stored)
        return _Features(stored.__getitem__, (z, y, x))


class _StepUp:
    """A deconvolution and the convolution that joins its answer to the skipped features.

    The two make one convolution of the coarse features, with channels for each fine voxel of a block. That takes about
    half the multiplications, and nothing has to be joined. Where the kernel has a reach, the blocks lie one voxel back.
    """

    def __init__(
        self, arithmetic: Arithmetic, up: nn.Module, block: nn.Module, coarse: Coding, skip: Coding, target: Coding
    ) -> None:
        assert isinstance(up, nn.ConvTranspose3d) and up.bias is not None
        weight, self._bias = _folded(block, target)
        self._of_upsampled, of_skip = weight.chunk(2, dim=1)
        self._up_bias, self._device, self._dtype = up.bias.detach().cpu(), arithmetic.device, arithmetic.float_dtype
        self.channels, self.stride = len(weight), cast(Shape, up.stride)
        self._reach = cast(Shape, tuple(size // 2 for size in weight.shape[2:]))
        self._shift = [reach % step for reach, step in zip(self._reach, self.stride, strict=True)]
        padding = cast(Shape, tuple(map(sum, zip(self._reach, self._shift, strict=True))))
        self._skip = _Convolution(arithmetic, of_skip, None, skip, (1, 1, 1), padding)
        self._coarse = _Convolution(arithmetic, self._composed(up.weight.cpu()), None, coarse, (1, 1, 1), self._reach)

    def _composed(self, up_weight: Tensor) -> Tensor:
        # The fine voxels' answer to one coarse voxel of each channel, which is then cut into blocks.
        padding = [2 * reach for reach in self._reach]
        response = functional.conv3d(up_weight, self._of_upsampled, padding=padding)
        (z, y, x), inputs = self.stride, len(up_weight)
        blocks: Tensor = response.unflatten(4, (-1, x)).unflatten(3, (-1, y)).unflatten(2, (-1, z)).flip(2, 4, 6)
        return blocks.permute(3, 5, 7, 1, 0, 2, 4, 6).reshape(-1, inputs, *blocks.shape[2::2])

    def _biases(self, shape: Shape) -> Tensor:
        """Those of the first, an inner and the last slice. They differ at the edges, since padding has no bias."""
        constant = self._up_bias.view(-1, 1, 1, 1).expand(-1, *(min(size, 3) for size in shape))
        biases = functional.conv3d(constant, self._of_upsampled, self._bias, padding=self._reach).movedim(0, -1)
        rows, columns = ([0, *[1] * (size - 2), -1][:size] for size in shape[1:])
        return biases[[0, len(biases) // 2, -1]].to(self._device).to(self._dtype)[:, rows][:, :, columns].contiguous()

    def __call__(self, coarse: _Features, skip: _Features, take: Callable[[slice, Tensor], None]) -> None:
        """Hands over each slab of the activations."""
        (slices, rows, columns), (z, y, x), (dz, dy, dx) = skip.shape, self.stride, self._shift
        first, inner, last = self._biases(skip.shape)

        def work(blocks: slice) -> None:
            start, stop = blocks.start * z, blocks.stop * z
            values, upsampled = self._skip(skip, slice(start, stop)).contiguous(), self._coarse(coarse, blocks)
            in_blocks = values.view(-1, z, upsampled.shape[1], y, upsampled.shape[2], x * self.channels)
            in_blocks += upsampled.unflatten(3, (z, y, -1)).permute(0, 3, 1, 4, 2, 5)
            slab = slice(max(start - dz, 0), min(stop - dz, slices))
            values = values[slab.start + dz - start : slab.stop + dz - start, dy : dy + rows, dx : dx + columns]
            values = values + inner
            if slab.start == 0:
                values[0] += first - inner
            if slab.stop == slices:
                values[-1] += last - inner
            take(slab, functional.leaky_relu_(values))

        in_slabs(work, inner.expand(coarse.shape[0] + dz, z, *inner.shape))


class _DecoderLevel:
    """A step up, with the head that adds its part to the logits."""

    def __init__(self, arithmetic: Arithmetic, step_up: _StepUp, head: nn.Module, coding: Coding) -> None:
        assert isinstance(head, nn.Conv3d) and head.bias is not None
        self._arithmetic, self._step_up, self._coding = arithmetic, step_up, coding
        self._weight = (head.weight.detach().cpu().flatten(1) * coding.steps).to(arithmetic.device)
        self._bias = head.bias.detach().view(-1, 1, 1, 1).to(arithmetic.device)

    def __call__(
        self, coarse: _Features, skip: _Features, below: Tensor | None, logits: Tensor, stored: Tensor | None
    ) -> None:
        """Fill in the logits, from those of the level below, and the features if they are to be stored."""
        z, y, x = self._step_up.stride
        # The bias is added where there are fewest voxels.
        biased = self._bias.expand(-1, *coarse.shape) if below is None else below.add_(self._bias)

        def take(slab: slice, values: Tensor) -> None:
            part = _upsampled(_upsampled(_upsampled(biased, 1, z, slab), 3, x), 2, y)
            part.view(len(part), -1).addmm_(self._weight, values.flatten(0, 2).float().T)
            wanted = logits[:, slab]
            wanted.copy_(part[:, *map(slice, wanted.shape[1:])])
            if stored is not None:
                self._arithmetic.store(values, self._coding, stored[slab])

        self._step_up(coarse, skip, take)


class FoldedUNet:
    @torch.no_grad()
    def __init__(self, unet: UNet, arithmetic: Arithmetic) -> None:
        self._arithmetic, self._classes = arithmetic, cast(nn.Conv3d, unet.heads[0]).out_channels
        self._input = coding = arithmetic.coding(None)
        self._encoder: list[tuple[_Layer, list[tuple[_Layer, _Layer]]]] = []
        layer, skips = partial(_Layer, arithmetic), []
        for depth, (entry, *modules) in enumerate(cast(list[nn.Sequential], unet.encoder)):
            source, coding, contexts = coding, arithmetic.coding(f"encoder.{depth}"), []
            for number, module in enumerate(modules, start=1):
                between = arithmetic.coding(f"encoder.{depth}.{number}.first")
                first, second = module.get_submodule("first"), module.get_submodule("second")
                contexts.append((layer(first, coding, between), layer(second, between, coding)))
            self._encoder.append((layer(entry, source, coding), contexts))
            skips.append(coding)
        self._decoder: list[_DecoderLevel] = []
        for step, (up, block, head) in enumerate(zip(unet.deconvolutions, unet.localisation, unet.heads, strict=True)):
            is_stored, source = head is not unet.heads[-1], coding
            coding = arithmetic.coding(f"localisation.{step}") if is_stored else Coding(None, torch.ones(1), 0)
            step_up = _StepUp(arithmetic, up, block, source, skips[-2 - step], coding)
            self._decoder.append(_DecoderLevel(arithmetic, step_up, head, coding))

    def logits(self, inputs: Callable[[slice], Tensor], shape: Shape, wanted: Shape, dtype: torch.dtype) -> Tensor:
        """The inputs come a slab at a time, with the channels last. The logits leave out the padding past `wanted`."""
        skips = [_Features(lambda slab: self._coded(inputs(slab)), shape)]
        for entry, contexts in self._encoder:
            features = entry(skips[-1])
            for first, second in contexts:
                features = second(first(features), added_to=features)
            skips.append(features)
        features, below, device = skips.pop(), None, self._arithmetic.device
        for level in self._decoder[:-1]:
            skip = skips.pop()
            logits, stored = (
                torch.empty((self._classes, *skip.shape), device=device),
                torch.empty_like(skip.slab(slice(None))),
            )
            level(features, skip, below, logits, stored)
            features, below = _Features(stored.__getitem__, skip.shape), logits
        logits = torch.empty((self._classes, *wanted), dtype=dtype, device=device)
        self._decoder[-1](features, skips.pop(), below, logits, None)
        return logits

    def _coded(self, inputs: Tensor) -> Tensor:
        if inputs.dtype == self._arithmetic.dtype:
            return inputs
        stored = _empty(self._arithmetic, inputs.shape)
        self._arithmetic.store(inputs.mul_(1 / float(self._input.steps)), self._input, stored)
        return stored


def _upsampled(values: Tensor, dim: int, stride: int, wanted: slice | None = None) -> Tensor:
    """A new tensor, upsampled along one axis as torch's `interpolate` does but several times as fast."""
    size = values.shape[dim]
    first, stop = (wanted.start, wanted.stop) if wanted else (0, size * stride)
    if stride == 1:
        return values.narrow(dim, first, stop - first).clone(memory_format=torch.contiguous_format)
    doubled = values.new_empty((*values.shape[:dim], stop - first, *values.shape[dim + 1 :]))
    source, target = values.movedim(dim, 0), doubled.movedim(dim, 0)
    low, high = max(first, 1), min(stop, 2 * size - 1)
    for start in range(low, min(low + 2, high)):
        part, below = target[start - first : high - first : 2], (start - 1) // 2
        torch.lerp(source[below:][: len(part)], source[below + 1 :][: len(part)], 0.25 if start % 2 else 0.75, out=part)
    target[: low - first], target[high - first :] = source[0], source[-1]
    return doubled


def _empty(arithmetic: Arithmetic, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=arithmetic.dtype, device=arithmetic.device)
