"""Patients from a folder, however their files are jumbled. The index is on disk, so its size does not matter."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from pydicom.uid import MediaStorageDirectoryStorage

from contournode.cohort.choosing import UnavailableError
from contournode.cohort.journal import Journal
from contournode.cohort.layout import CohortFolder, is_automatic_set
from contournode.cohort.pseudonyms import Aliases
from contournode.cohort.sources import PatientFiles, WantedPatient
from contournode.cohort.workers import Lost, Workers, answers
from contournode.errors import ConfigError, ContournodeError, SourceLostError
from contournode.folders import files_under
from contournode.formats.dicom.files import is_dicom, optional, read_header

_BATCH = 500
_BATCH_SECONDS = 3600
_UNKNOWN = ""  # the owner of a file that is damaged or has no Patient ID

_SCHEMA = """
CREATE TEMP TABLE files (path BLOB NOT NULL, folder BLOB NOT NULL, file_key BLOB NOT NULL, patient_id TEXT);
CREATE INDEX temp.files_by_patient ON files (patient_id);
CREATE INDEX temp.files_by_folder ON files (folder, patient_id);
"""

FilesWithKeys = list[tuple[Path, bytes]]


class ExportFolder:
    """Its files are only ever read."""

    def __init__(self, folder: Path, output: CohortFolder) -> None:
        self._folder, self._output = folder.resolve(), output
        takes_a_folder = output.corrected.is_relative_to(self._folder) and output.corrected.exists()
        if output.holds(self._folder) or (takes_a_folder and not output.journal.exists()):
            raise ConfigError(f"The study would write into the export, {folder}; choose another folder with -o.")
        if not folder.is_dir() and not output.journal.exists():
            raise ConfigError(f"{folder} is not a folder; give the folder that holds the exported patients.")
        self.strays: list[Path] = []

    def list_patient_ids(
        self, journal: Journal, workers: Workers, aliases: Aliases, say: Callable[[str], None]
    ) -> list[str]:
        self._database = database = journal.database
        database.executescript(_SCHEMA)
        unread, read = self._unread(aliases), 0
        batches = iter(lambda: list(islice(unread, _BATCH)), [])
        for batch, owners in _read(workers, batches):
            for (path, key), owner in zip(batch, owners, strict=True):
                self._add(path, key, owner)
                if owner != _UNKNOWN:
                    database.execute("REPLACE INTO owners VALUES (?, ?)", [key, owner and aliases.of(owner).label])
            database.commit()
            say(f"Read {(read := read + len(batch)):,} files.")
        self._place_strays()
        database.commit()
        if found := database.execute("SELECT DISTINCT patient_id FROM files WHERE patient_id != ''").fetchall():
            return [patient_id for (patient_id,) in found]
        raise SourceLostError(
            f"{self._folder} holds no DICOM file with a Patient ID, and any earlier results stay; "
            "give the folder of the export, or mount its share."
        )

    def fetch(self, wanted: WantedPatient) -> PatientFiles | None:
        query = "SELECT path, file_key FROM files WHERE patient_id = ? ORDER BY 1"
        if not (files := self._database.execute(query, [wanted.alias.patient_id]).fetchall()):
            raise UnavailableError("The export has no file with this Patient ID; check it, and its leading zeros.")
        if (fingerprint := hashlib.sha256(b"".join(key for _, key in files)).hexdigest()) == wanted.fingerprint:
            return None
        return PatientFiles(fingerprint, [self._folder / os.fsdecode(path) for path, _ in files])

    def _unread(self, aliases: Aliases) -> Iterator[tuple[Path, bytes]]:
        """Index the files that an earlier run has read, and give the others."""
        holds_output = self._output.root.is_relative_to(self._folder)
        for path in files_under(self._folder) if self._folder.is_dir() else ():
            if (holds_output and self._output.holds(path)) or is_automatic_set(path):
                continue
            try:
                status = path.stat()
            except OSError:  # as a link into a share that is not mounted
                self._add(path, b"", _UNKNOWN)
                continue
            if not stat.S_ISREG(status.st_mode):
                continue
            name = os.fsencode(path.relative_to(self._folder))
            key = hashlib.blake2b(b"%d %d %b" % (status.st_size, status.st_mtime_ns, name), digest_size=16).digest()
            known = self._database.execute("SELECT patient_id FROM owners WHERE file_key = ?", [key]).fetchone()
            # The key file has no row for a patient who is not in the study, so their files are read each time.
            if known and (known[0] is None or (owner := aliases.patient_id(known[0]))):
                self._add(path, key, known[0] and owner)
            else:
                yield path, key

    def _add(self, path: Path, key: bytes, owner: str | None) -> None:
        if owner is not None:
            name = path.relative_to(self._folder)
            row = os.fsencode(name), os.fsencode(name.parent), key, owner
            self._database.execute("INSERT INTO files VALUES (?, ?, ?, ?)", row)

    def _place_strays(self) -> None:
        """A damaged file among one patient's is theirs: it may be their last slice, or the dose of their replan."""
        for (stored,) in self._database.execute("SELECT DISTINCT folder FROM files WHERE patient_id = ''").fetchall():
            folder = Path(os.fsdecode(stored))
            nearest = next(filter(None, map(self._owners_under, [folder, *folder.parents])), [])
            if len(nearest) == 1:
                query = "UPDATE files SET patient_id = ? WHERE folder = ? AND patient_id = ''"
                self._database.execute(query, [nearest[0], stored])
        strays = self._database.execute("SELECT path FROM files WHERE patient_id = '' ORDER BY 1")
        self.strays = [self._folder / os.fsdecode(path) for (path,) in strays]

    def _owners_under(self, folder: Path) -> list[str]:
        """Two at most."""
        name = os.fsencode(folder)
        query = """SELECT DISTINCT patient_id FROM files INDEXED BY files_by_folder
                   WHERE folder BETWEEN ? AND ? AND patient_id != '' LIMIT 2"""
        spans = [(b"", b"\xff")] if folder == Path() else [(name, name), (name + b"/", name + b"/\xff")]
        return list({owner for span in spans for (owner,) in self._database.execute(query, span)})


def _read(workers: Workers, batches: Iterable[FilesWithKeys]) -> Iterator[tuple[FilesWithKeys, list[str | None]]]:
    """A batch that ends its worker is halved, until the file at fault is found and counts as damaged."""
    lost = []
    for batch, owners in answers(workers, _owners, batches, _BATCH_SECONDS):
        if isinstance(owners, Lost):
            lost.append(batch)
        else:
            yield batch, owners
    for batch in lost:
        half = len(batch) // 2
        if half:
            yield from _read(workers, [batch[:half], batch[half:]])
        else:
            yield batch, [_UNKNOWN]


def _owners(batch: FilesWithKeys) -> list[str | None]:
    """Each file's Patient ID, or None for one that is no DICOM object."""
    if not batch[0][0].parent.is_dir():
        raise ConfigError("A worker does not see the export; share it with every machine, under the same path.")
    return [_owner(path) for path, _ in batch]


def _owner(path: Path) -> str | None:
    try:
        if not is_dicom(path):
            return _UNKNOWN if path.suffix.lower() in (".dcm", ".ima") else None
        header = read_header(path)
    except ContournodeError:
        return _UNKNOWN
    if optional(header.file_meta, "MediaStorageSOPClassUID") == MediaStorageDirectoryStorage:
        return None
    return str(optional(header, "PatientID") or _UNKNOWN).strip()
