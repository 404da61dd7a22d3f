"""What every kind of destination has in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from pynetdicom.status import code_to_category

from contournode.config import DestinationConfig

log = logging.getLogger(__name__)

_DUPLICATE_INSTANCE = 0x0111  # the receiver has it already (PS3.7 C.5.8)
_SLOWEST_BYTES_PER_SECOND = 500_000


class DeliveryError(Exception):
    """The message is the cause in a few words."""


class Destination(ABC):
    def __init__(self, settings: DestinationConfig) -> None:
        self.name = settings.name
        self.formats = settings.formats
        self.forward_ct = settings.forward_ct
        self.give_up_seconds = settings.give_up_seconds
        self._settings = settings
        self._is_interrupted = False

    @abstractmethod
    def send(self, files: Sequence[Path]) -> None:
        """Return only when the destination has every file."""

    def interrupt(self) -> None:
        """From another thread, cut short a send and refuse any more."""
        self._is_interrupted = True

    def _warn_of(self, statuses: set[int]) -> None:
        for status in sorted(statuses - {0}):
            log.warning("%s has what it was sent, but answered with status %04X.", self.name, status)


def is_stored(status: int) -> bool:
    return code_to_category(status) in ("Success", "Warning") or status == _DUPLICATE_INSTANCE


def patience_seconds(settings: DestinationConfig, file: Path) -> float:
    return settings.timeout_seconds + file.stat().st_size / _SLOWEST_BYTES_PER_SECOND
