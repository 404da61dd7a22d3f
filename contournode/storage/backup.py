"""A backup of the data folder while the node runs, as one tar file, and its restore.

The backup is the folder as a power cut would have left it at one moment, from which the node knows how to go on.
"""

import errno
import hashlib
import io
import json
import os
import shutil
import sqlite3
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO

from contournode import durable
from contournode.errors import ConfigError, ContournodeError
from contournode.storage.data_folder import DataFolder

CONFIG_COPY = "config-at-backup.toml"
_DIGESTS = "backup-digests.json"  # the last member, so that an archive that was cut short lacks it
_MIB = 1024 * 1024


class _DigestingReader:
    """The digest is of what goes into the archive: a file of the user's, such as a log, may grow meanwhile."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.digest = hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        self.digest.update(content := self._file.read(size))
        return content


def write_backup(data: DataFolder, config_file: Path | None, archive: IO[bytes]) -> int:
    """Return the number of files."""
    if not data.database.exists():
        raise ContournodeError(f"{data.root} has no job log to back up; give the node's config with --config.")
    digests = {}
    with _snapshot(data) as folder, tarfile.open(fileobj=archive, mode="w|", bufsize=_MIB, dereference=True) as tar:
        if config_file:
            durable.write(folder / CONFIG_COPY, config_file.read_bytes())
        for file in sorted(each for each in folder.rglob("*") if each.is_file()):
            name = file.relative_to(folder).as_posix()
            with file.open("rb") as content:
                tar.addfile(tar.gettarinfo(file, name), reader := _DigestingReader(content))
            digests[name] = reader.digest.hexdigest()
        last, listing = tarfile.TarInfo(_DIGESTS), json.dumps(digests).encode()
        last.size, last.mode = len(listing), 0o600
        tar.addfile(last, io.BytesIO(listing))
    return len(digests)


@contextmanager
def _snapshot(data: DataFolder) -> Iterator[Path]:
    """The node never changes a file in place, so links to them keep the moment. It waits only while they are made."""
    durable.make_folder(data.scratch)
    durable.make_folder(folder := data.scratch_path())
    try:
        with _connection(data.database) as reader, _connection(folder / data.database.name) as copy:
            with _connection(data.database) as writer:
                writer.execute("BEGIN IMMEDIATE")
                reader.execute("BEGIN")
                reader.execute("SELECT count(*) FROM sqlite_master").fetchone()  # which fixes what it will see
                _link_all(data.root, folder, but={each.name for each in data.passing_files} | {data.database.name})
            reader.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
            if copy.execute("PRAGMA quick_check").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("it is damaged")
        (folder / data.database.name).chmod(0o600)
        yield folder
    except sqlite3.Error as error:
        raise ContournodeError(f"Cannot copy the job log ({error}); check the disk and the file's owner.") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _connection(path: Path) -> "closing[sqlite3.Connection]":
    """Not a JobLog: a backup is made before an upgrade too, when the log is of another version."""
    return closing(sqlite3.connect(path, timeout=30, isolation_level=None))


def _link_all(source: Path, target: Path, *, but: set[str]) -> None:
    for entry in os.scandir(source):
        if entry.name in but or entry.name == "lost+found":
            continue
        with suppress(FileNotFoundError):  # a draft, or an image that has just been replaced
            if entry.is_dir():
                (target / entry.name).mkdir()
                _link_all(Path(entry), target / entry.name, but=set())
            elif entry.is_file():
                _link(os.path.realpath(entry) if entry.is_symlink() else entry.path, target / entry.name)


def _link(source: str, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM):  # on another disk, or another user's
            raise
        shutil.copy2(source, target)


def restore_backup(archive: IO[bytes], data: DataFolder) -> int:
    """Into a new or empty folder, and only once every file has been checked. Return the number of files."""
    if data.root.exists() and any(each.name != "lost+found" for each in data.root.iterdir()):
        raise ConfigError(f"{data.root} is not empty; stop the node and move what it holds aside, or give --to.")
    durable.make_folder(data.root)
    with TemporaryDirectory(prefix=".restoring-", dir=data.root) as name:
        folder, found = Path(name), {}
        try:
            with tarfile.open(fileobj=archive, mode="r|*", bufsize=_MIB) as tar:
                for member in tar:
                    found[member.name] = _extract(tar, member, folder)
            is_whole = found.pop(_DIGESTS, None) and json.loads((folder / _DIGESTS).read_bytes()) == found
        except (tarfile.TarError, zlib.error, EOFError, ValueError):
            is_whole = False
        if not is_whole:
            raise ContournodeError("The file is damaged, cut short or not from `contournode backup`; try another one.")
        (folder / _DIGESTS).unlink()
        os.sync()
        for entry in sorted(folder.iterdir(), key=lambda each: each.name == data.database.name):  # the log last
            durable.move(entry, data.root / entry.name)
    return len(found)


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> str:
    """Return its digest. Raises ValueError for what no backup holds."""
    name, digest = PurePosixPath(member.name), hashlib.sha256()
    content = tar.extractfile(member) if member.isfile() else None
    if content is None or name.is_absolute() or ".." in name.parts or not name.parts:
        raise ValueError("It is no file of a data folder.")
    for parent in reversed(name.parents):
        (folder / parent).mkdir(mode=0o700, exist_ok=True)
    with durable.create_private(folder / name) as file:
        while chunk := content.read(_MIB):
            digest.update(chunk)
            file.write(chunk)
    os.utime(folder / name, (member.mtime, member.mtime))  # it tells where a transfer broke off
    return digest.hexdigest()
