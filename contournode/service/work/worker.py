"""The child process that contours, and keeps the models warm."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import cast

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
    def __init__(self, models: Models, *, abandon: Callable[[], bool]) -> None:
        super().__init__(partial(_load, models), abandon=abandon)
        self.model_version, self.device_name = cast(tuple[str, str], self.greeting)


_default: Contourer  # in the child
_chosen: Callable[[ContouringConfig], Contourer]


def _load(models: Models) -> tuple[str, str]:
    global _default, _chosen
    _default = models.default()
    _chosen = lru_cache(MAX_WARM_CHOICES)(lambda choice: models.load_choice(Config(contouring=choice)))
    for choice in reversed(models.choices):  # every one, so that a wrong folder shows at the start
        _chosen(choice)
    gc.freeze()  # or every few jobs the collector walks all that torch imported
    return _default.model_version, _default.device_name


def perform(task: SeriesTask | PhaseTask) -> object:
    """In the child."""
    return task.run(_chosen(task.models) if task.models else _default)
