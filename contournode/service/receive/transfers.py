"""What the node remembers of the transfers under way. What must survive a restart is also in the jobs."""

from dataclasses import dataclass, field

from contournode.service.receive.fingerprints import Summary
from contournode.storage.spool import Fingerprint


@dataclass(frozen=True)
class Source:
    ae_title: str  # or the name of a watched folder, which has no host
    host: str

    def __str__(self) -> str:
        return f"{self.ae_title!r} at {self.host}" if self.host else f"the watched folder {self.ae_title!r}"


@dataclass(eq=False)
class Batch:
    """Images that were sent together, and so are of one version: in one transfer, or one by one with no repeat."""

    source: Source
    version: int
    images: dict[str, Fingerprint] = field(default_factory=dict)  # by instance
    has_changes: bool = False


@dataclass(eq=False)
class Part:
    """What one transfer brought to one job."""

    interruptions_before: int
    images: dict[str, Fingerprint] = field(default_factory=dict)  # by instance, in the order in which they came
    new_instances: set[str] = field(default_factory=set)  # of the images that the job lacked, or held in another form
    batch: Batch | None = None


@dataclass(eq=False)
class Transfer:
    """One association, or anything else that brings files and then ends well or badly."""

    source: Source
    called_ae_title: str = ""
    parts: dict[int, Part] = field(default_factory=dict)  # by job
    unplaced_loss: str | None = None  # why an image was lost before it had said which series it is of


@dataclass(eq=False)
class Arrival:
    """A job that was heard from lately."""

    heard_at: float
    interruption: str | None
    reopened: bool
    parts: set[Part] = field(default_factory=set)
    interruptions: int = 0
    version: int = 0  # goes up whenever the images begin to change
    first_instance: str | None = None  # where its sender begins
    one_by_one: Batch | None = None  # the latest, while no transfer has brought two of its images
    summaries: dict[str, Summary] = field(default_factory=dict)  # by file name, so that no header is parsed again

    def interrupt(self, why: str) -> None:
        self.interruption = why
        self.interruptions += 1

    def outdated_after(
        self, part: Part, source: Source, image: Fingerprint, held: set[str], outdated: set[str], replaced: set[str]
    ) -> set[str]:
        """Take note of an image, and name the files that are then of an earlier version of the series.

        Once an image changes, the rest count only when they have come again along with it, or as one whole.
        """
        batch = self._batch_with(part, source, image)
        together = {each.file_name for each in batch.images.values()}
        is_overtaken = batch.version != self.version  # another transfer has changed the series meanwhile
        if replaced - outdated or (is_overtaken and image.file_name not in held):
            batch.version = self.version = self.version + 1
            batch.has_changes = True
            return held - together
        batch.has_changes |= bool(replaced)
        if together >= held or (batch.has_changes and not is_overtaken):
            return (outdated | replaced) - together
        return outdated if image.file_name in held else (outdated | replaced) - {image.file_name}

    def _batch_with(self, part: Part, source: Source, image: Fingerprint) -> Batch:
        batch = part.batch or self.one_by_one
        if batch is None or batch.source != source or image.instance in batch.images:
            batch = Batch(source, self.version, dict(part.images))
        self.one_by_one = None if part.images else batch
        part.batch = batch
        part.images[image.instance] = batch.images[image.instance] = image
        return batch
