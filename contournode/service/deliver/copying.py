"""Copying into a folder that people and other programs also write in. Nothing of theirs is replaced."""

import filecmp
import os
from itertools import count
from pathlib import Path

from contournode import durable, own_files
from contournode.storage.spool import Fingerprint


def copy_into(folder: Path, file: Path, *, mode: int, marks: Path) -> None:
    """Raises OSError, or ConfigError if another's file has an image's name. `marks` records our images."""
    if file.name.startswith("ct-"):
        _copy_image(folder, file, mode, marks)
        return
    # Someone may have edited an earlier copy where it lies, so the result then goes beside it.
    names = (file.name if number == 1 else f"{file.stem}-copy{number}.dcm" for number in count(1))
    target = next(path for name in names if not os.path.lexists(path := folder / name) or _are_same(file, path))
    durable.copy(file, target, mode=mode)


def _copy_image(folder: Path, file: Path, mode: int, marks: Path) -> None:
    """An image is named for its job and its UID alone, so that a corrected one replaces the earlier."""
    target = folder / f"{file.parent.name}-ct-{Fingerprint.of_file(file.name).instance}.dcm"
    if not _are_same(file, target):
        with own_files.replacing(target, marks=marks / file.parent.name) as draft:
            durable.copy(file, draft, mode=mode)


def _are_same(file: Path, target: Path) -> bool:
    return target.is_file() and filecmp.cmp(file, target, shallow=False)
