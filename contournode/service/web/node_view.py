"""What the page is given of the node that serves it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from flask import current_app
from werkzeug.local import LocalProxy

from contournode.config import Config
from contournode.service.logins.sessions import Sessions
from contournode.service.web.viewers import Viewers
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog


@dataclass(frozen=True)
class Health:
    worker: str  # starting, ready, restarting or failing
    is_listening: bool
    problems: tuple[str, ...]  # each completes a sentence, and names no patient
    model_version: str | None
    device: str | None


@dataclass(frozen=True)
class NodeView:
    config: Config
    data: DataFolder
    job_log: JobLog
    health: Callable[[], Health]
    viewers: Viewers


node = cast(NodeView, LocalProxy(lambda: current_app.config["NODE"]))  # the one whose request is being answered
sessions = cast(Sessions, LocalProxy(lambda: current_app.config["SESSIONS"]))
