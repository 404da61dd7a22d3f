"""The received files of each job, and what they lack of the series as the job log knows it."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from contournode import durable
from contournode.storage.data_folder import DataFolder
from contournode.storage.reasons import Cause, Reason
from contournode.storage.states import OPEN, JobState
from contournode.storage.tables import Job


@dataclass(frozen=True)
class Fingerprint:
    """What tells a file from another, and its name in the spool. Digests alone, so no DICOM value steers a path."""

    kind: str  # "ct" for an axial CT image, else "other"
    instance: str
    header: str
    encoding: str
    pixels: str

    @classmethod
    def of_file(cls, name: str) -> Self:
        return cls(*name.removesuffix(".dcm").split("-"))

    @property
    def file_name(self) -> str:
        return f"{self.kind}-{self.instance}-{self.header}-{self.encoding}-{self.pixels}.dcm"

    @property
    def is_image(self) -> bool:
        return self.kind == "ct"


class SeriesFolder:
    def __init__(self, data: DataFolder, job: Job) -> None:
        self.path = data.spool / job.file_stem
        self._data = data
        self._job = job

    def names(self, prefix: str = "") -> list[str]:
        try:
            # Called for every image received, where building a Path for each entry would be most of the cost.
            return [name for name in os.listdir(self.path) if name.startswith(prefix) and name.endswith(".dcm")]  # noqa: PTH208
        except FileNotFoundError:
            return []

    def images(self) -> list[Path]:
        """The CT images of the series' latest version."""
        return [self.path / name for name in sorted(set(self.names("ct-")).difference(self._job.outdated_images))]

    def instances(self) -> set[str]:
        return {name.split("-")[1] for name in self.names("ct-")}

    def files(self) -> list[Path]:
        """The CT images or, in a series without any, whatever came instead."""
        return self.images() or [self.path / name for name in sorted(self.names())]

    def what_is_missing(self) -> Reason | None:
        """Why the images are known to be only part of the series, whatever their positions say."""
        job, held = self._job, self.instances()
        # An image that was refused may have been a changed one, so the held copy is not to be joined with new images.
        is_open = job.state in (*OPEN, JobState.FAILED)
        for why, refused in job.refused.items():
            is_new = is_open and digest_of(self.images()) not in (result.images_digest for result in job.results)
            if lacking := len(refused if is_new else set(refused) - held):
                return Reason(Cause.LACKS_REFUSED, why=why, count=lacking)
        if len(held) < job.deleted_image_count:
            return Reason(Cause.LACKS_EXPIRED, earlier=job.deleted_image_count, held=len(held))
        # A job of the first schema has only a count.
        if lost := len(set(job.instances) - held) if job.instances else max(job.image_count - len(held), 0):
            return Reason(Cause.LACKS_LOST, count=lost, total=len(held) + lost)
        if outdated := len(set(self.names("ct-")).intersection(job.outdated_images)):
            return Reason(Cause.LACKS_CHANGED, count=outdated)
        return None

    def versions_of(self, fingerprint: Fingerprint) -> list[Fingerprint]:
        """The files held under the same SOP Instance UID."""
        return [Fingerprint.of_file(name) for name in self.names(f"{fingerprint.kind}-{fingerprint.instance}-")]

    def add(self, file: Path, fingerprint: Fingerprint) -> None:
        """Take in a file that is already on the disk. It is safe once the folder is synced."""
        durable.make_folder(self.path)
        file.replace(self.path / fingerprint.file_name)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def set_aside(self) -> Path:
        """Empty the folder in one step, and return the scratch path that is left to delete."""
        doomed = self._data.scratch_path()
        if self.path.exists():
            self.path.rename(doomed)
            durable.sync(self._data.spool)
        return doomed


def digest_of(images: list[Path]) -> str:
    """Stands for a whole series, so that it is still recognised after its images are deleted."""
    return hashlib.sha256("".join(sorted(image.name for image in images)).encode()).hexdigest()
