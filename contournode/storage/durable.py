"""File operations that survive a power cut, and leave files private to the service's user."""

import ctypes
import os
import shutil
from pathlib import Path
from typing import BinaryIO

_SYNC_FILE_RANGE_WRITE = 2
_libc = ctypes.CDLL(None)


def create_private(path: Path, mode: int = 0o600) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb")


def start_sync(file: BinaryIO) -> None:
    """Set the disk to work on a file without waiting, so that `sync` has less to wait for. It promises nothing."""
    file.flush()
    _libc.sync_file_range(file.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        sync(folder.parent)


def move(source: Path, target: Path) -> None:
    """Give a file that is already on the disk its final name."""
    source.replace(target)
    sync(target.parent)


def copy(source: Path, target: Path, *, mode: int = 0o600) -> None:
    """Copy so that whoever watches the target's folder never sees half a file under its final name."""
    partial = target.with_name(f".{target.name}.part")
    try:
        with source.open("rb") as original, create_private(partial, mode) as duplicate:
            shutil.copyfileobj(original, duplicate)
        sync(partial)
        move(partial, target)
    finally:
        partial.unlink(missing_ok=True)
