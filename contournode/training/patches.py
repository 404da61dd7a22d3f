"""Augmented training patches, with what is known of each voxel."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from contournode.anatomy.structures import AIR_HU
from contournode.errors import ConfigError
from contournode.geometry.grids import Floats, Grid, some_points_mm
from contournode.geometry.volume import Volume
from contournode.training.augmentation import vary_intensity
from contournode.training.case import Case
from contournode.training.contrast import synthesise, without_contrast
from contournode.training.findings import Painter, any_point_mm
from contournode.training.placement import Placement
from contournode.training.recipe import StageRecipe

_CENTRES_KEPT = 2000
_LOCAL_WARP_MM = 3.5  # a tighter warp, which changes the proportions of neighbouring structures
_NECK_MM, _SHOULDER_MM = 45, 150  # from the midline: where the drop begins, and where it is whole
_LUNGS = ("Lung_L", "Lung_R")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class PatchBatch:
    hu: Tensor  # (batch, 1, z, y, x)
    prior: Tensor | None
    labels: Tensor  # (batch, z, y, x)
    allowed: Tensor  # (batch, classes, z, y, x): 1 for each class that the voxel may be, given what was drawn
    mr: Tensor | None  # blank for a patient who has none, and whenever it is dropped


class CachedPatient:
    """A case, made ready for sampling on a device."""

    def __init__(self, case: Case, prior: Volume | None, device: torch.device = _CPU) -> None:
        self.case, self.device = case, device
        self.prior = prior and Volume(prior.values.to(device), prior.lattice)
        self.image = self._volume(case.hu)
        self.mr = None if case.mr is None else self._volume(case.mr)
        self._labels = torch.from_numpy(case.labels).to(device)
        classes = case.drawn.shape[1] + 1
        # Rows: each label; then the background of each slice, which may hide undrawn structures; then anything.
        background = np.column_stack([np.ones(len(case.drawn)), ~case.drawn])
        rows = np.vstack([np.eye(classes), background, np.ones(classes)])
        self._allowed = torch.tensor(rows.T, dtype=torch.float32, device=device).contiguous()
        self.centres_mm: dict[int, Floats] = {}
        for number in range(1, classes):
            if (mask := case.labels == number).any():
                self.centres_mm[number] = some_points_mm(mask, case.label_grid, at_most=_CENTRES_KEPT)

    def _volume(self, values: NDArray[np.int16] | NDArray[np.float32]) -> Volume:
        return Volume(torch.from_numpy(values)[None].to(self.device), self.case.grid)

    @cached_property
    def plain_image(self) -> Volume:
        return self._volume(without_contrast(self.case))

    def truth(self, placement: Placement, unseen: Tensor, emptied: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The labels and allowed classes of a patch. Voxels that were `emptied` hold none of their structure."""
        nearest = placement.at_voxels(self.case.label_grid.to_index(placement.knots_mm)).round().long()
        within = torch.stack([axis.clamp(0, size - 1) for axis, size in zip(nearest, self._labels.shape, strict=True)])
        unseen = unseen | (nearest != within).any(0)
        z, y, x = within
        labels = self._labels[z, y, x].long().masked_fill_(unseen if emptied is None else unseen | emptied, 0)
        classes, rows = self._allowed.shape
        row = torch.where(labels > 0, labels, classes + z).masked_fill_(unseen, rows - 1)
        return labels, self._allowed[:, row]


View = tuple[CachedPatient, Floats]  # and the point on which the patch is centred


class PatchSampler:
    def __init__(self, patients: Sequence[CachedPatient], labels: Sequence[str], stage: StageRecipe) -> None:
        self._patients = patients
        self._stage = stage
        self._focus = {number: stage.focus.get(label, 1) for number, label in enumerate(labels, start=1)}
        self._lungs = [number for number, label in enumerate(labels, start=1) if label in _LUNGS]
        self._mirrored = torch.tensor([0, *(_other_side(label, labels) + 1 for label in labels)])
        sizes = Counter(patient.case.source for patient in patients)
        shares = np.array([stage.source_shares.get(p.case.source, 1) / sizes[p.case.source] for p in patients])
        if not shares.sum():
            raise ConfigError(f"The stage {stage.name} gives no training patient a share; correct its source_shares.")
        self._chances = shares / shares.sum()

    def batch(self, random: Generator, views: Sequence[View] | None = None) -> PatchBatch:
        """Patches at the views, or else wherever the recipe's shares and focus put them."""
        chosen = views or (self._any_view(random) for _ in range(self._stage.batch))
        hu, prior, labels, allowed, mr = (
            None if parts[0] is None else torch.stack(parts)
            for parts in zip(*(self._patch(random, *view) for view in chosen), strict=True)
        )
        assert hu is not None and labels is not None and allowed is not None
        return PatchBatch(hu, prior, labels, allowed, mr)

    @property
    def steps_per_epoch(self) -> int:
        return ceil(len(self._epoch) / self._stage.batch)

    def views_at(self, step: int, seed: int) -> list[View]:
        """Steps count from 1, and each epoch has an order of its own."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        order = np.random.default_rng([seed, epoch, 1]).permutation(len(self._epoch))
        return [self._epoch[index] for index in order[position * self._stage.batch :][: self._stage.batch]]

    @cached_property
    def _epoch(self) -> list[View]:
        views: list[View] = []
        for patient in (patient for patient, chance in zip(self._patients, self._chances, strict=True) if chance):
            case = patient.case
            if self._stage.patch[0] == 1:
                grid = Grid.covering(case.grid.corners_mm(), self._stage.spacing_mm)
                middle = [(size - 1) / 2 for size in grid.shape[1:]]
                views += [(patient, grid.to_patient([index, *middle])) for index in range(grid.shape[0])]
            elif patient.centres_mm:
                views.append((patient, case.label_grid.to_patient(np.argwhere(case.labels).mean(axis=0))))
        return views

    def _any_view(self, random: Generator) -> View:
        patient = self._patients[random.choice(len(self._patients), p=self._chances)]
        return patient, self._centre_mm(random, patient)

    def _centre_mm(self, random: Generator, patient: CachedPatient) -> Floats:
        weights = np.array([self._focus[number] for number in patient.centres_mm])
        if not weights.sum() or random.random() < self._stage.anywhere:
            return patient.case.grid.to_patient(random.random(3) * patient.case.grid.shape)
        centres_mm = patient.centres_mm[random.choice(list(patient.centres_mm), p=weights / weights.sum())]
        return np.asarray(random.choice(centres_mm))

    def _patch(
        self, random: Generator, patient: CachedPatient, centre_mm: Floats
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor | None]:
        stage, limits = self._stage, self._stage.augmentation
        placement = Placement.around(centre_mm, stage.patch, stage.spacing_mm, limits, random, patient.device)
        synthetic, plain = random.random(2) < (limits.synthesis_probability, limits.contrast_removal_probability)
        if limits.shoulder_drop_mm and random.random() < 0.5:
            placement = _with_shoulders_dropped(placement, patient, random.random() * limits.shoulder_drop_mm)
        if synthetic:
            placement = placement.warped(random, _LOCAL_WARP_MM)
        hu = placement.sample(patient.plain_image if synthetic or plain else patient.image, outside=torch.nan)
        painter = Painter(random, placement, patient.case.grid.corners_mm().mean(axis=0))
        if random.random() < limits.cut_probability:
            lost = random.integers(1, stage.patch[0] // 2 + 1)
            hu[:, slice(lost) if random.random() < 0.5 else slice(-lost, None)].fill_(torch.nan)
        if random.random() < limits.small_view_probability:
            hu.masked_fill_(painter.outside_the_view(), torch.nan)
        unseen = hu[0].isnan()
        labels, allowed = patient.truth(placement, unseen)
        hu = hu.nan_to_num(AIR_HU)
        if synthetic:
            hu = synthesise(random, hu, labels, len(allowed), with_contrast=not plain)
        if random.random() < limits.opacity_probability:
            hu, filled = painter.with_opacity(hu, self._lung(hu, labels), any_point_mm(random, placement))
            labels, allowed = patient.truth(placement, unseen, filled)
        if random.random() < limits.arms_probability:
            hu = painter.with_arms(hu, labels == 0)
        if random.random() < limits.metal_probability:
            hu = painter.with_metal(hu, centre_mm + random.normal(0, 25, 3))
        hu = vary_intensity(random, hu, limits).masked_fill_(unseen, AIR_HU)
        prior, mr = self._prior(random, patient, placement), self._mr(random, patient, placement)
        if not limits.mirror_probability or random.random() >= limits.mirror_probability:
            return hu, prior, labels, allowed, mr
        other = self._mirrored.to(patient.device)
        prior, mr = None if prior is None else prior[other[1:] - 1].flip(-1), None if mr is None else mr.flip(-1)
        return hu.flip(-1), prior, other[labels].flip(-1), allowed[other].flip(-1), mr

    def _lung(self, hu: Tensor, labels: Tensor) -> Tensor:
        """With the voxels that blur into it. Where no lung is labelled, it is told from the room's air by its HU."""
        if not self._lungs:
            return (hu[0] > -950) & (hu[0] < -130) & (labels == 0)
        lung = torch.stack([labels == number for number in self._lungs]).any(0)
        return lung | ((functional.max_pool3d(lung[None].float(), 3, 1, 1)[0] > 0) & (labels == 0))

    def _prior(self, random: Generator, patient: CachedPatient, placement: Placement) -> Tensor | None:
        """The last stage is too sure of the patients that it was trained on, so its answer is displaced or lost."""
        if patient.prior is None:
            return None
        limits = self._stage.augmentation
        displaced = placement.moved(random.uniform(-1, 1, 3) * limits.prior_shift_mm)
        prior = displaced.warped(random, limits.prior_shift_mm / 2).sample(patient.prior, outside=0)
        return prior.zero_() if random.random() < limits.prior_dropout_probability else prior

    def _mr(self, random: Generator, patient: CachedPatient, placement: Placement) -> Tensor | None:
        if not self._stage.mr_channel:
            return None
        if patient.mr is None or random.random() < self._stage.augmentation.mr_dropout_probability:
            return torch.zeros((1, *placement.shape), device=patient.device)
        return placement.sample(patient.mr, outside=0)


def _other_side(label: str, labels: Sequence[str]) -> int:
    """The place of the label's twin, or its own."""
    twin = label[:-2] + {"_L": "_R", "_R": "_L"}.get(label[-2:], label[-2:])
    return labels.index(twin if twin in labels else label)


def _with_shoulders_dropped(placement: Placement, patient: CachedPatient, drop_mm: float) -> Placement:
    """A lowered shoulder also comes forward."""
    midline_mm = patient.case.grid.corners_mm()[:, 0].mean()
    share = np.interp(np.abs(placement.knots_mm[..., :1] - midline_mm), (_NECK_MM, _SHOULDER_MM), (0, 1))
    return placement.moved(share * drop_mm * np.array([0, 0.4, 1]))
