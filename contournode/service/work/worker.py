"""The child process that contours, and keeps the models warm."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

from contournode.api import Contourer
from contournode.child_process import ChildProcess
from contournode.config import Config, ContouringConfig
from contournode.service.work.tasks import PhaseTask, SeriesTask

MAX_WARM_CHOICES = 3  # sets of models that rules chose, beside the default one

ContourerFactory = Callable[[], Contourer]  # it is called in the child, so it must pickle


@dataclass(frozen=True)
class Models:
    """How the worker comes by the default models, and by those that rules choose."""

    default: ContourerFactory
    choices: tuple[ContouringConfig, ...] = ()
    load_choice: Callable[[Config], Contourer] = Contourer


class Worker(ChildProcess):
    """It answers a task with what the task's `run` returns."""

    def __init__(self, models: Models, *, abandon: Callable[[], bool]) -> None:
        super().__init__(partial(_start, models), abandon=abandon)
        assert isinstance(self.greeting, tuple)
        self.model_version: str = self.greeting[0]
        self.device_name: str = self.greeting[1]


def release_freed_memory() -> None:
    """Scans of many sizes leave gaps in the heap, which would add a gigabyte over some dozens of jobs."""
    ctypes.CDLL(None).malloc_trim(0)


def _start(models: Models) -> tuple[object, Callable[[SeriesTask | PhaseTask], object]]:
    @lru_cache(maxsize=MAX_WARM_CHOICES)
    def chosen(choice: ContouringConfig) -> Contourer:
        return models.load_choice(Config(contouring=choice))

    def answer(task: SeriesTask | PhaseTask) -> object:
        try:
            return task.run(chosen(task.models) if task.models else default)
        finally:
            release_freed_memory()

    default = models.default()
    for choice in reversed(models.choices):  # every one, so that a wrong folder shows at the start
        chosen(choice)
    return (default.model_version, default.device_name), answer
