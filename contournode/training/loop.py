"""Train a model's stages in turn, resuming wherever an earlier run stopped."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from contournode import durable
from contournode.errors import ConfigError, ContournodeError
from contournode.geometry.grids import Grid
from contournode.geometry.volume import Volume
from contournode.model.folder import MANIFEST, write_manifest, write_weights
from contournode.model.manifest import Manifest, Patients
from contournode.model.network import Network, as_prior
from contournode.model.vgg import Vgg16UNet
from contournode.training.case import Case
from contournode.training.checkpoint import restore_checkpoint, save_checkpoint
from contournode.training.history import TrainingProgress, append_history, read_history, rewind_history
from contournode.training.loss import segmentation_loss
from contournode.training.optimiser import Optimiser
from contournode.training.patches import CachedPatient, PatchSampler
from contournode.training.recipe import Recipe, StageRecipe
from contournode.training.schedule import EpochSchedule, Schedule, StepSchedule
from contournode.training.transfer import inherited_card, inherited_patients, load_encoder, transfer_weights
from contournode.training.validation import predict, validate

_STEPS_PER_CHECKPOINT = 500
_SECONDS_PER_CHECKPOINT = 60


def train(
    recipe: Recipe, cases: Sequence[Case], work: Path, device: torch.device, report: Callable[[TrainingProgress], None]
) -> Path:
    """Return the model folder, which is inside `work` beside the checkpoints and the history."""
    cases = [case for case in cases if case.patient not in recipe.test]
    patients = Patients(
        training=tuple(sorted({case.patient for case in cases} - set(recipe.validation))),
        validation=tuple(sorted({case.patient for case in cases} & set(recipe.validation))),
        scans=tuple(sorted({case.scan for case in cases if case.scan not in case.patient})),
    )
    _require_examples(recipe, [case for case in cases if case.patient in patients.training])
    runs = _runs(recipe, patients.training, cases)
    patients, card = inherited_patients(recipe, patients), inherited_card(recipe)
    folder = work / "model"
    work.mkdir(parents=True, exist_ok=True)
    logits: dict[Case, Volume] = {}
    networks = []
    for stage, run in zip(recipe.stages, runs, strict=True):
        torch.manual_seed(recipe.seed)
        network = Network(stage.as_stage(), len(recipe.labels), has_prior=bool(logits)).to(device)
        try:
            _StageTraining(recipe, stage, network, cases, logits, device).run(work, run, report)
        except torch.OutOfMemoryError as error:
            raise ContournodeError(f"The stage {stage.name} ran out of memory; lower its batch or patch.") from error
        networks.append(network.eval())
        if stage is not recipe.stages[-1]:
            for case in cases:
                grid = Grid.covering(case.grid.corners_mm(), stage.spacing_mm)
                logits[case] = predict(network, case, grid, logits.get(case))
    scores = [step.validation_dice for step in read_history(work) if step.stage == recipe.stages[-1].name]
    manifest = Manifest(
        **recipe.model_dump(include={"name", "labels", "region", "needs", "conventions", "precision", "crf"}),
        stages=tuple(network.stage for network in networks),
        validation_dice=next(filter(None, reversed(scores)), {}),
        card=card,
        patients=patients,
    )
    _save_model(folder, networks, manifest)
    return folder


def _save_model(folder: Path, networks: Sequence[Network], manifest: Manifest) -> None:
    """A finished run keeps its tuned CRF and its accuracy. Another model, which may be in service, is moved aside."""
    with TemporaryDirectory(prefix=".model-", dir=folder.parent) as drafts:
        (draft := Path(drafts, folder.name)).mkdir()
        for network in networks:
            write_weights(draft, network)
        ours, earlier = ({each.name: each.read_bytes() for each in at.glob("*.safetensors")} for at in (draft, folder))
        if ours == earlier and (folder / MANIFEST).exists():
            return
        write_manifest(draft, manifest)
        if folder.exists():
            names = (folder.with_name(f"{folder.name}-earlier-{number}") for number in count(1))
            folder.rename(next(name for name in names if not name.exists()))
        durable.move(draft, folder)


def _runs(recipe: Recipe, training: Sequence[str], cases: Sequence[Case]) -> Iterator[str]:
    """For each stage, a digest of the recipe up to it, the patients and their contours."""
    patients = json.dumps([recipe.seed, recipe.labels, training]).encode()
    contours, stages = b"".join(case.digest() for case in cases), b""
    for stage in recipe.stages:
        stages += stage.model_dump_json(exclude_defaults=True).encode()
        yield hashlib.sha256(patients + contours + stages).hexdigest()


def _require_examples(recipe: Recipe, cases: Sequence[Case]) -> None:
    for number, label in enumerate(recipe.labels, start=1):
        if not any((case.labels == number).any() for case in cases):
            raise ConfigError(f"No training patient has {label}; add one, or leave that structure out.")


class _StageTraining:
    def __init__(
        self,
        recipe: Recipe,
        stage: StageRecipe,
        network: Network,
        cases: Sequence[Case],
        previous_logits: dict[Case, Volume],
        device: torch.device,
    ) -> None:
        self._recipe, self._stage, self._network, self._device = recipe, stage, network, device
        self._previous_logits = previous_logits
        self._mixed_precision = (
            torch.cuda.is_bf16_supported(including_emulation=False) if device.type == "cuda" else stage.bfloat16_on_cpu
        )
        patients = [
            CachedPatient(case, as_prior(previous_logits[case]) if previous_logits else None, device) for case in cases
        ]
        self._validation = [p for p in patients if p.case.patient in recipe.validation and p.centres_mm]
        training = [patient for patient in patients if patient.case.patient not in recipe.validation]
        self._sampler = PatchSampler(training, recipe.labels, stage)

    def run(self, work: Path, run: str, report: Callable[[TrainingProgress], None]) -> None:
        stage, network = self._stage, self._network
        checkpoint = work / f"{stage.name}.checkpoint"
        optimiser, schedule = Optimiser(network, stage.optimiser), self._schedule()
        step = restore_checkpoint(checkpoint, network, optimiser, schedule, run)
        rewind_history(work, stage.name, step)
        if not step:
            self._initialise()
        saved = time.monotonic()
        while step < schedule.steps and not schedule.converged:
            step += 1
            progress = self._step(step, optimiser, schedule)
            append_history(work, progress)
            overdue = time.monotonic() - saved > _SECONDS_PER_CHECKPOINT
            if step % _STEPS_PER_CHECKPOINT == 0 or overdue or step == schedule.steps or schedule.converged:
                save_checkpoint(checkpoint, network, optimiser, schedule, step, run)
                saved = time.monotonic()
            report(progress)

    def _schedule(self) -> Schedule:
        stage = self._stage
        if stage.epochs is None:
            assert stage.steps is not None
            return StepSchedule(stage.steps, stage.validations)
        if stage.epochs.patience and not self._validation:
            raise ConfigError(f"The stage {stage.name} sets its rate by validation; hold out a validation patient.")
        return EpochSchedule(stage.epochs, self._sampler.steps_per_epoch, stage.steps)

    def _initialise(self) -> None:
        stage, network = self._stage, self._network
        random = np.random.default_rng(self._recipe.seed)
        labels = torch.cat([self._sampler.batch(random).labels for _ in range(10)])
        counts = labels.flatten().bincount(minlength=len(self._recipe.labels) + 1)
        network.start_from_frequencies((counts / counts.sum()).clamp_min(1e-3))
        if stage.start_from:
            transfer_weights(stage.start_from, network, self._recipe.labels)
        elif isinstance(network.unet, Vgg16UNet):
            load_encoder(stage.encoder_weights, network.unet)

    def _step(self, step: int, optimiser: Optimiser, schedule: Schedule) -> TrainingProgress:
        stage = self._stage
        started, cpu_started = time.monotonic(), time.process_time()
        # Every patch has one shape, so the search for the quickest kernels soon pays.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            loss = self._learn(step, optimiser, stage.learning_rate * schedule.rate_share(step))
        seconds = time.monotonic() - started
        dice, validation_loss = None, None
        if self._validation and (step % schedule.steps_per_validation == 0 or step == schedule.steps):
            dice, validation_loss = validate(
                self._network, self._validation, self._previous_logits, self._recipe.labels, stage.loss
            )
        schedule.record(loss, validation_loss)
        return TrainingProgress(
            stage.name, step, schedule.steps, loss, seconds, dice, time.process_time() - cpu_started
        )

    def _learn(self, step: int, optimiser: Optimiser, learning_rate: float) -> float:
        # Seeding each step makes a resumed run see what an unbroken one would.
        random = np.random.default_rng([self._recipe.seed, step])
        torch.manual_seed(random.integers(2**31))
        views = self._sampler.views_at(step, self._recipe.seed) if self._stage.epochs else None
        batch = self._sampler.batch(random, views)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._mixed_precision):
            logits = self._network.train()(batch.hu, batch.prior, batch.mr)
        loss = segmentation_loss(logits, batch.labels, batch.allowed, self._stage.loss)
        loss.backward()
        optimiser.step(learning_rate)
        if not loss.isfinite():
            raise ContournodeError(f"The loss diverged at step {step}; lower the learning rate and use a new folder.")
        return loss.item()
