"""The record of every training step, as one line of JSON each."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from contournode import durable

HISTORY = "history.jsonl"


@dataclass(frozen=True)
class TrainingProgress:
    stage: str
    step: int
    steps: int
    loss: float
    step_seconds: float
    validation_dice: dict[str, float] | None
    cpu_seconds: float | None = None  # of all threads, with any validation


def read_history(work: Path) -> list[TrainingProgress]:
    if not (work / HISTORY).exists():
        return []
    # What follows the last newline was cut short by a kill.
    return [
        TrainingProgress(**json.loads(line)) for line in (work / HISTORY).read_text(encoding="utf-8").split("\n")[:-1]
    ]


def append_history(work: Path, progress: TrainingProgress) -> None:
    with (work / HISTORY).open("a", encoding="utf-8") as file:
        file.write(_lines([progress]))


def rewind_history(work: Path, stage: str, step: int) -> None:
    """Forget a stage's steps after its checkpoint, since they are about to be done again."""
    kept = [progress for progress in read_history(work) if progress.stage != stage or progress.step <= step]
    durable.write(work / HISTORY, _lines(kept).encode())


def _lines(history: Iterable[TrainingProgress]) -> str:
    return "".join(json.dumps(asdict(progress)) + "\n" for progress in history)
