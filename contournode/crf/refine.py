"""A fully connected CRF with Potts potentials, solved by mean-field steps (Krähenbühl and Koltun, 2011)."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal

import torch
from torch import Tensor

from contournode.crf.messages import Appearance, Smoothness
from contournode.crf.parameters import CrfParameters, Kernels
from contournode.crf.reference import pydensecrf_messages
from contournode.crf.region import CrfRegion, flat_index
from contournode.errors import ConfigError
from contournode.geometry.grids import Triple

Backend = Literal["torch", "pydensecrf"]

# No message can lift a label from this far down. Lower ones would give denormal numbers, which are slow.
_LOWEST_LOG_PROBABILITY = -30.0
_NEGLIGIBLE_LOGITS = 8  # behind the best label


@torch.no_grad()
def refine(
    logits: Tensor,
    hu: Tensor,
    spacing_mm: Triple,
    labels: Sequence[str],
    parameters: CrfParameters,
    *,
    backend: Backend = "torch",
) -> Tensor:
    """Return refined float32 logits, (channels, z, y, x), on the device of `logits`.

    Channel 0 is the background and `labels` names the others. Each group is solved from the network's answer with
    every other channel merged into one label, and shifts only its own channels, so the groups' order is irrelevant.

    Raises ConfigError for a group's structure that is not among the labels, or a back end that is not installed.
    """
    if hu.ndim != 3 or logits.shape != (len(labels) + 1, *hu.shape):
        raise ValueError(f"Logits {tuple(logits.shape)} do not fit {len(labels)} labels on a CT {tuple(hu.shape)}.")
    if unknown := [name for group in parameters.groups for name in group.structures if name not in labels]:
        raise ConfigError(f"The CRF groups name {', '.join(unknown)}, which the model lacks; correct its manifest.")

    refined = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    groups = [group for group in parameters.groups if group.kernels.total_weight]
    if not groups or not parameters.steps:
        return refined

    hu = hu.to(logits.device).contiguous()
    with torch.autocast(logits.device.type, enabled=False):
        best, shifts = refined.amax(dim=0), []
        for group in groups:
            channels = [labels.index(name) + 1 for name in group.structures]
            if backend == "pydensecrf":
                positions = torch.arange(hu.numel(), device=hu.device)
                unary = _unary(_softmax(refined.flatten(1)), channels)
                messages = pydensecrf_messages(unary, hu, spacing_mm, group.kernels, parameters.steps)
            else:
                structures = _probabilities(refined, best, channels)
                region = CrfRegion.find(structures, spacing_mm, group.kernels)
                if region is None:
                    continue
                positions = flat_index(region.indices, hu.shape)
                unary = _unary(_softmax(refined.flatten(1)[:, positions]), channels)
                messages = _mean_field(unary, structures, region, hu, spacing_mm, group.kernels, parameters.steps)
            shifts += [(channel, positions, messages[n] - messages[0]) for n, channel in enumerate(channels, start=1)]
    for channel, positions, shift in shifts:
        refined[channel].view(-1).scatter_add_(0, positions, shift)
    return refined


def _probabilities(logits: Tensor, best: Tensor, channels: list[int]) -> list[Tensor]:
    """Those of some channels. Most of a volume is far from them all, and needs no softmax."""
    leading = reduce(torch.maximum, (logits[channel] for channel in channels))
    positions = (best - leading < _NEGLIGIBLE_LOGITS).flatten().nonzero()[:, 0]
    probabilities = logits.new_zeros((len(channels), best.numel()))
    probabilities[:, positions] = _softmax(logits.flatten(1)[:, positions])[channels]
    return list(probabilities.view(-1, *best.shape))


def _softmax(logits: Tensor) -> Tensor:
    odds = (logits - logits.amax(dim=0)).clamp_(min=_LOWEST_LOG_PROBABILITY).exp_()
    return odds.div_(odds.sum(dim=0))


def _unary(probabilities: Tensor, channels: list[int]) -> Tensor:
    """Log probabilities of everything outside the group, then of each of its structures."""
    others = [channel for channel in range(len(probabilities)) if channel not in channels]
    return torch.cat([probabilities[others].sum(dim=0, keepdim=True), probabilities[channels]]).log_()


def _mean_field(
    unary: Tensor,
    structures: Sequence[Tensor],
    region: CrfRegion,
    hu: Tensor,
    spacing_mm: Triple,
    kernels: Kernels,
    steps: int,
) -> Tensor:
    """The last step's messages to the region's unsure voxels."""
    senders: list[Appearance | Smoothness] = []
    if kernels.appearance_weight:
        senders.append(Appearance(structures, unary.exp(), region, hu, spacing_mm, kernels))
    if kernels.smoothness_weight:
        senders.append(Smoothness(structures, region, spacing_mm, kernels))

    messages, belief = torch.zeros_like(unary), torch.empty_like(unary)
    for _ in range(steps):
        # Log probabilities plus bounded messages cannot overflow, so no maximum is taken off first.
        torch.add(unary, messages, out=belief).exp_()
        belief /= belief.sum(dim=0)
        messages.zero_()
        for sender in senders:
            sender.add_to(messages, belief)
    return messages
