"""A stage's learning rate, when it is validated and when it ends."""

from math import ceil, inf

import numpy as np
import torch
from torch import Tensor

from contournode.training.recipe import Epochs

_WARM_UP_STEPS = 40
_FALLING_SHARE = 0.6


class StepSchedule:
    """A short rise, a plateau, and a straight fall to the last step."""

    converged = False

    def __init__(self, steps: int, validations: int) -> None:
        self.steps = steps
        self.steps_per_validation = ceil(steps / validations)

    def rate_share(self, step: int) -> float:
        return min(step / _WARM_UP_STEPS, 1, (1 - (step - 1) / self.steps) / _FALLING_SHARE)

    def record(self, loss: float, validation_loss: float | None) -> None:
        """The losses change nothing here."""

    def state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, state: dict[str, Tensor]) -> None:
        """There is nothing to restore."""


class EpochSchedule:
    """The papers' way: the rate drops when validation stalls, and training ends when its loss is steady."""

    def __init__(self, epochs: Epochs, steps_per_epoch: int, most_steps: int | None) -> None:
        self._epochs = epochs
        all_steps = epochs.count * steps_per_epoch
        self.steps = min(all_steps, most_steps or all_steps)
        self.steps_per_validation = steps_per_epoch
        self._losses: list[float] = []
        self._validation_losses: list[float] = []

    def rate_share(self, step: int) -> float:
        share, best, waited = 1.0, inf, 0
        for loss in self._validation_losses:
            best, waited = (loss, 0) if loss < best else (best, waited + 1)
            if waited == self._epochs.patience:
                share, waited = share * self._epochs.rate_factor, 0
        return share

    @property
    def converged(self) -> bool:
        compared = (self._epochs.steady_epochs + 1) * self.steps_per_validation
        if len(self._losses) < compared or len(self._losses) % self.steps_per_validation:
            return False
        means = np.reshape(self._losses[-compared:], (-1, self.steps_per_validation)).mean(axis=1)
        return bool(np.abs(np.diff(means)).max() < self._epochs.steady_change)

    def record(self, loss: float, validation_loss: float | None) -> None:
        self._losses.append(loss)
        if validation_loss is not None:
            self._validation_losses.append(validation_loss)

    def state(self) -> dict[str, Tensor]:
        return {
            "losses": torch.tensor(self._losses, dtype=torch.float64),
            "validation_losses": torch.tensor(self._validation_losses, dtype=torch.float64),
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        self._losses, self._validation_losses = state.pop("losses").tolist(), state.pop("validation_losses").tolist()


Schedule = StepSchedule | EpochSchedule
