"""What every kind of destination has in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pynetdicom.status import code_to_category

from contournode.config import DestinationConfig

_DUPLICATE_INSTANCE = 0x0111  # the receiver has it already (PS3.7 C.5.8)
_SLOWEST_BYTES_PER_SECOND = 500_000


class DeliveryError(Exception):
    """The message is the cause in a few words."""


class Destination(Protocol):
    name: str
    formats: Sequence[str]
    forward_ct: bool
    give_up_seconds: float

    def send(self, files: Sequence[Path]) -> None:
        """Return only when the destination has every file."""

    def interrupt(self) -> None:
        """From another thread, cut short a send and refuse any more."""


def is_stored(status: int) -> bool:
    return code_to_category(status) in ("Success", "Warning") or status == _DUPLICATE_INSTANCE


def patience_seconds(settings: DestinationConfig, file: Path) -> float:
    return settings.timeout_seconds + file.stat().st_size / _SLOWEST_BYTES_PER_SECOND
