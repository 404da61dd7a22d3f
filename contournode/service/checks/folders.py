"""The data folder, its disk, and the folders that the node reads and writes."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from contournode.config import Config
from contournode.service.checks.check import Check
from contournode.service.missing_folders import why_away, why_not_to_make
from contournode.service.receive.dropped_files import list_files
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog, JobLogError

_NETWORK_FILE_SYSTEMS = {"nfs", "cifs", "smb", "smb2"}  # as `stat` names them
_HEADROOM_MB = 5000  # some fifty planning CTs


def check_data_folder(config: Config) -> Iterator[Check]:
    data = DataFolder(config.data_dir)
    if cause := _why_unwritable(data.root):
        remedy = "run this as the node's user, give that user the folder, or change data_dir"
        yield Check("failed", "data folder", f"{data.root} cannot be written ({cause}); {remedy}.")
        return
    yield _check_job_log(data)
    if data.root.exists() and data.root.stat().st_uid != os.geteuid() == 0:
        remedy = "run it as that user, since root can open files that the node cannot"
        yield Check("warning", "user", f"The data folder belongs to another user than this check; {remedy}.")
    yield _check_disk(data, config.storage.min_free_mb)


def check_folders(config: Config) -> Iterator[Check]:
    data = DataFolder(config.data_dir)
    folders = {f"destination {each.name}": each.folder for each in config.destinations if each.folder}
    watched = {f"watched {each.name}": each.folder for each in config.watched_folders}
    for subject, folder in (folders | watched).items():
        if not os.path.lexists(folder):
            yield _check_missing(subject, folder, data)
        else:
            yield _check_readable(subject, folder) if subject in watched else _check_writable(subject, folder, data)


def _check_writable(subject: str, folder: Path, data: DataFolder) -> Check:
    if cause := _why_unwritable(folder):
        return Check("failed", subject, f"{folder} cannot be written ({cause}); let the node's user write in it.")
    try:
        cause = why_away(folder, data, mark=False)
    except OSError as error:
        cause = f"the marker in {folder} cannot be read ({error.strerror}): let the node's user read it"
    if cause:
        return Check("failed", subject, f"Results would wait, since {cause}.")
    return Check("ok", subject, f"{folder} can be written.")


def _check_readable(subject: str, folder: Path) -> Check:
    files, unread = list_files(folder)
    if unread or not all(os.access(file.path, os.R_OK) for file in files):
        # Which part is not said, since the folders below may be named after patients.
        return Check("failed", subject, f"{folder} cannot be read in full; let the node's user read all of it.")
    return Check("ok", subject, f"{folder} can be read.")


def _check_missing(subject: str, folder: Path, data: DataFolder) -> Check:
    if cause := why_not_to_make(folder, data) or _why_unwritable(folder):
        remedy = "make or mount it, and give the node's user access"
        return Check("failed", subject, f"{folder} is missing, and the node will not make it ({cause}); {remedy}.")
    return Check("warning", subject, f"{folder} is missing, so the node will make it; if it is a share, mount it.")


def _nearest_existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.parents) if os.path.lexists(each))


def _why_unwritable(folder: Path) -> str | None:
    # A missing folder is not made here, or it would belong to whoever ran the check.
    try:
        with tempfile.TemporaryFile(dir=_nearest_existing(folder), prefix=".", buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        return error.strerror
    return None


def _check_job_log(data: DataFolder) -> Check:
    command = ["stat", "--file-system", "--format=%T", str(_nearest_existing(data.root))]
    if (kind := subprocess.run(command, capture_output=True, text=True).stdout.strip()) in _NETWORK_FILE_SYSTEMS:
        cause = f"{data.root} is on a network share ({kind}), where the job log is not safe"
        return Check("failed", "data folder", f"{cause}; set data_dir to a local disk.")
    try:
        job_log = JobLog.existing(data.database)
    except JobLogError as error:
        return Check("failed", "data folder", str(error))
    if job_log is None:
        return Check("ok", "data folder", f"{data.root} can be written, and has no job log yet.")
    job_log.close()
    return Check("ok", "data folder", f"{data.root} can be written, and its job log opens.")


def _check_disk(data: DataFolder, min_free_mb: int) -> Check:
    free_mb = data.free_mb()
    free, limit = f"{free_mb / 1000:.1f} GB are free", f"images are refused below {min_free_mb / 1000:.1f} GB"
    if free_mb >= min_free_mb + _HEADROOM_MB:
        return Check("ok", "disk", f"{free}.")
    remedy = "free some space, or lower keep_images_days under [storage]"
    return Check("failed" if free_mb < min_free_mb else "warning", "disk", f"{free}, and {limit}; {remedy}.")
