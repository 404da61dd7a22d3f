"""The result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    verdict: Literal["ok", "warning", "failed"]
    subject: str
    detail: str  # one sentence which, unless all is well, gives the cause and the remedy
