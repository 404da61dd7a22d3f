"""The training curves, as a picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy import ndimage

from contournode.training.history import TrainingProgress

_SMOOTHING_SHARE = 0.04


def write_curves(path: Path, history: Sequence[TrainingProgress]) -> None:
    """A row for each stage: its training loss, and each structure's validation Dice."""
    stages = list(dict.fromkeys(progress.stage for progress in history))
    figure = Figure(figsize=(11, 3.6 * len(stages)), layout="constrained")
    for stage, (loss_axes, dice_axes) in zip(stages, figure.subplots(len(stages), 2, squeeze=False), strict=True):
        rows = [progress for progress in history if progress.stage == stage]
        steps, losses = [row.step for row in rows], [row.loss for row in rows]
        loss_axes.plot(steps, losses, color="0.8", linewidth=0.5)
        loss_axes.plot(steps, ndimage.uniform_filter1d(losses, 1 + int(_SMOOTHING_SHARE * len(rows))), color="black")
        loss_axes.set(title=f"{stage}: training loss", xlabel="step", xlim=(0, rows[-1].steps), ylim=(0, None))
        dice_axes.set(title=f"{stage}: validation Dice", xlabel="step", xlim=(0, rows[-1].steps), ylim=(0, 1))
        dice_axes.set_prop_cycle(color=[colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))])
        dice_axes.grid(color="0.9")
        scores = {row.step: row.validation_dice for row in rows if row.validation_dice}
        labels = list(next(iter(scores.values()), ()))
        lines = [
            dice_axes.plot(list(scores), [s[name] for s in scores.values()], ".-", clip_on=False)[0] for name in labels
        ]
        if lines:
            # A clinic's own structure name is text, not a formula.
            names = [label.replace("$", r"\$") for label in labels]
            dice_axes.legend(lines, names, loc="upper left", bbox_to_anchor=(1.01, 1), fontsize="small", frameon=False)
    figure.savefig(path, format="png", dpi=100)
