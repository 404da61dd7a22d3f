"""Which missing folders the node makes at its start. One made in place of a lost mount would swallow results unseen."""

import logging
import os
from pathlib import Path

from contournode.config import Config
from contournode.storage import reports
from contournode.storage.job_log import JobLog

log = logging.getLogger(__name__)


def missing_folders(config: Config, job_log: JobLog | None) -> dict[Path, str | None]:
    """Each watched or destination folder that is missing, with why it must not be made, or None when it may be."""
    used = []
    if job_log:
        with job_log.read() as session:
            used = [each.folder for each in config.destinations if reports.last_delivered_at(session, each.name)]
    folders = [each.folder for each in config.watched_folders] + [each.folder for each in config.destinations]
    return {
        folder: "its destination has had results before" if folder in used else _why_it_looks_unmounted(folder)
        for folder in folders
        if folder and not os.path.lexists(folder)
    }


def make_missing_folders(config: Config, job_log: JobLog) -> None:
    """A share that is down must not keep the node from receiving, so a folder that is not made is only waited for."""
    for folder, why_not in missing_folders(config, job_log).items():
        try:
            if why_not is None:
                folder.mkdir(mode=0o770, parents=True, exist_ok=True)
        except OSError as error:
            why_not = error.strerror
        if why_not:
            log.warning("The folder %s is missing and was not made (%s); mount it or make it.", folder, why_not)


def nearest_existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.parents) if os.path.lexists(each))


def _why_it_looks_unmounted(folder: Path) -> str | None:
    above = nearest_existing(folder)
    try:
        if above.is_mount() or any(above.iterdir()):
            return None
    except OSError as error:
        return error.strerror
    return f"{above} is empty, as a mount point is while its share is away"
