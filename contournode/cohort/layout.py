"""Where things lie in a study's folder."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from contournode import own_files
from contournode.errors import ConfigError

PATIENTS, RESULTS, CHECKS, PROBLEMS = "patients.csv", "results.csv", "checks.csv", "problems.csv"
REVIEW, DICTIONARY, SUMMARY = "review.csv", "dictionary.csv", "summary.html"
TABLES = (PATIENTS, RESULTS, CHECKS, PROBLEMS, REVIEW, DICTIONARY, SUMMARY)
RTSTRUCT, PICTURE, DVH = "rtstruct.dcm", "contours.png", "dvh.csv"


@dataclass(frozen=True)
class CohortFolder:
    """All but `state` is the user's to change, so files there are replaced only through `own_files`."""

    root: Path

    @property
    def state(self) -> Path:
        return self.root / ".cohort"

    @property
    def journal(self) -> Path:
        return self.state / "journal.sqlite"

    @property
    def marks(self) -> Path:
        return self.state / "marks"

    @property
    def incoming(self) -> Path:
        return self.state / "incoming"

    @property
    def patients(self) -> Path:
        return self.root / "patients"

    @property
    def corrected(self) -> Path:
        return self.root / "corrected"

    def kept(self, label: str) -> Path:
        return self.state / "kept" / digest(label)

    def holds(self, path: Path) -> bool:
        """Whether a path is one of the study's, which are never part of an export."""
        return any(path.is_relative_to(each) for each in (self.state, self.patients, self.corrected))

    def check_is_free(self) -> None:
        """Raises ConfigError for a folder of that name that no study made."""
        if not self.journal.exists() and self.patients.is_dir() and any(self.patients.iterdir()):
            raise ConfigError(f"{self.patients} holds your own files, and a study needs that name; choose another -o.")

    def check_tables(self) -> None:
        for path in (self.root / name for name in TABLES):
            if path.exists() and not own_files.is_ours(path, marks=self.marks):
                raise ConfigError(f"{path} was changed or is your own, and the run would replace it; rename it first.")


def is_automatic_set(path: Path) -> bool:
    """Whether some study wrote it. An export may hold an earlier study, whose pseudonyms are no patients."""
    if path.name != RTSTRUCT:
        return False
    study = CohortFolder(path.parent.parent.parent)
    return path.parent.parent == study.patients and study.journal.exists()


def patient_folder(label: str, *, is_taken: bool = False) -> str:
    """Below the root. Any ID gives a name of its own that no file system takes for a path."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", label)[:64]
    return f"patients/{name}~{digest(label)[:12]}" if name != label or is_taken else f"patients/{name}"


def digest(*values: object) -> str:
    return hashlib.sha256("\0".join(map(str, values)).encode(errors="replace")).hexdigest()[:24]
