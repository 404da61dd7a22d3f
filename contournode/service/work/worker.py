"""The child process that contours, and keeps the models warm."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path

from contournode.child_process import ChildProcess
from contournode.config import ContouringConfig
from contournode.service.work.contourer import Contourer, FileContourer, Options, Outcome, seg_beside
from contournode.service.work.envelopes import DrawnPhase

MAX_WARM_CHOICES = 3  # sets of models that rules chose, beside the default one

# Both are called in the child, so they must pickle.
ContourerFactory = Callable[[], Contourer]
ModelLoader = Callable[[ContouringConfig], Contourer]


@dataclass(frozen=True)
class Task:
    files: tuple[Path, ...]
    output: Path = field(compare=False)
    options: Options
    choice: ContouringConfig | None  # None for the default models
    phase: str | None = None  # if the files are another phase's, on which only the envelopes' structures are drawn

    def delete_output(self) -> None:
        for file in (self.output, seg_beside(self.output)):
            file.unlink(missing_ok=True)


@dataclass(frozen=True)
class Models:
    """How the worker comes by the default models, and by those that rules choose."""

    default: ContourerFactory
    choices: tuple[ContouringConfig, ...] = ()
    load_choice: ModelLoader = FileContourer


class Worker(ChildProcess):
    def __init__(self, models: Models, *, abandon: Callable[[], bool]) -> None:
        super().__init__(partial(_start, models), abandon=abandon)
        assert isinstance(self.greeting, tuple)
        self.model_version: str = self.greeting[0]
        self.device_name: str = self.greeting[1]

    def run(self, task: Task, *, deadline_seconds: float, abandon: Callable[[], bool]) -> Outcome | DrawnPhase:
        outcome = self.ask(task, deadline_seconds=deadline_seconds, abandon=abandon)
        assert isinstance(outcome, Outcome | DrawnPhase)
        return outcome


def release_freed_memory() -> None:
    """Scans of many sizes leave gaps in the heap, which would add a gigabyte over some dozens of jobs."""
    ctypes.CDLL(None).malloc_trim(0)


def _start(models: Models) -> tuple[object, Callable[[Task], Outcome | DrawnPhase]]:
    default = models.default()
    chosen = lru_cache(maxsize=MAX_WARM_CHOICES)(models.load_choice)
    for choice in reversed(models.choices):  # every one, so that a wrong folder shows at the start
        chosen(choice)

    def contour(task: Task) -> Outcome | DrawnPhase:
        contourer = chosen(task.choice) if task.choice else default
        try:
            if task.phase:
                return contourer.draw_phase(task.phase, task.files, task.options.envelopes)
            return contourer.run(task.files, task.output, task.options)
        finally:
            release_freed_memory()

    return (default.model_version, default.device_name), contour
