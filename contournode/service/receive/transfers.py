"""What the node remembers of the transfers under way. What must survive a restart is also in the jobs."""

from dataclasses import dataclass, field

from contournode.service.receive.fingerprints import HeaderSummary
from contournode.storage.spool import Fingerprint


@dataclass(frozen=True)
class TransferSource:
    ae_title: str  # or the name of a watched folder, which has no host
    host: str

    def __str__(self) -> str:
        return f"{self.ae_title!r} at {self.host}" if self.host else f"the watched folder {self.ae_title!r}"


@dataclass(eq=False)
class SeriesTransfer:
    """What one transfer brought to one job. Its images are of one version of the series."""

    interruptions_before: int
    version: int = 0
    heard_at: float = 0
    images: dict[str, Fingerprint] = field(default_factory=dict)  # by instance, in the order in which they came
    new_instances: set[str] = field(default_factory=set)  # of the images that the job lacked, or held in another form
    has_changes: bool = False


@dataclass(eq=False)
class Transfer:
    """One association, or anything else that brings files and then ends well or badly."""

    source: TransferSource
    called_ae_title: str = ""
    series: dict[int, SeriesTransfer] = field(default_factory=dict)  # by job
    unplaced_loss: str | None = None  # why an image was lost before it had said which series it is of


@dataclass(eq=False)
class IncomingSeries:
    """A job that was heard from lately."""

    heard_at: float
    interruption: str | None
    reopened: bool
    transfers: set[SeriesTransfer] = field(default_factory=set)  # that are open
    interruptions: int = 0
    version: int = 0  # goes up whenever the images begin to change
    first_instance: str | None = None  # where its sender begins
    sent_singly_by: TransferSource | None = None  # if its latest transfer brought one image
    summaries: dict[str, HeaderSummary] = field(default_factory=dict)  # by file name, so that no header is parsed again

    def outdated_after(
        self, sent: SeriesTransfer, image: Fingerprint, held: set[str], outdated: set[str], replaced: set[str]
    ) -> set[str]:
        """Take note of an image, and name the files that are then of an earlier version of the series.

        Once an image changes, the rest count only when they have come again along with it, or as one whole.
        """
        sent.images[image.instance] = image
        together = {each.file_name for each in sent.images.values()}
        is_overtaken = sent.version != self.version  # another transfer has changed the series meanwhile
        if replaced - outdated or (is_overtaken and image.file_name not in held):
            sent.version = self.version = self.version + 1
            sent.has_changes = True
            return held - together
        sent.has_changes |= bool(replaced)
        if together >= held or (sent.has_changes and not is_overtaken):
            return (outdated | replaced) - together
        return outdated if image.file_name in held else (outdated | replaced) - {image.file_name}
