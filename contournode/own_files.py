"""Writing and deleting among the user's files: only a file that we wrote, and that nobody has changed, may go.

A file is marked with a digest of its name and bytes, so an edit, a copy and a new name each make it the user's. The
mark is an extended attribute or, where the file system has none, a file in a hidden folder beside it. A caller whose
folder must outlive being copied names its own folder of `marks`.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from contournode import durable
from contournode.errors import ConfigError

_ATTRIBUTE = "user.contournode"
_MARKS = ".contournode-marks"


def is_ours(path: Path, *, marks: Path | None = None) -> bool:
    """Whether we wrote this very file. One that cannot be read is not known to be ours."""
    folder, attribute = marks or path.parent / _MARKS, b""
    with suppress(OSError):
        attribute = os.getxattr(path, _ATTRIBUTE)
    with suppress(OSError):
        if (attribute or folder.is_dir()) and path.is_file() and not path.is_symlink():
            digest = _digest(path, path, marks)
            return attribute == digest.encode() or (folder / digest).exists()
    return False


def check(*paths: Path, marks: Path | None = None) -> None:
    """Raise ConfigError unless each name is free, empty or ours. Call it before long work, for a quick refusal."""
    for path in paths:
        is_empty = path.is_file() and not path.is_symlink() and not path.stat().st_size  # as mktemp leaves one
        if os.path.lexists(path) and not is_empty and not is_ours(path, marks=marks):
            raise ConfigError(
                f"{path} has been changed, or is not known to be contournode's; move it, or choose another name."
            )


def remove(path: Path, *, marks: Path | None = None) -> bool:
    """Delete the file if it is ours, and say whether it was."""
    if not is_ours(path, marks=marks):
        return False
    mark = (marks or path.parent / _MARKS) / _digest(path, path, marks)
    path.unlink()
    mark.unlink(missing_ok=True)
    with suppress(OSError):  # it still holds other marks
        (path.parent / _MARKS).rmdir()
    return True


@contextmanager
def replacing(path: Path, *, marks: Path | None = None) -> Iterator[Path]:
    """Give a draft to write and sync, which takes the name if the block ends well. Raises ConfigError, as `check`."""
    check(path, marks=marks)
    draft = path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.part")
    try:
        yield draft
        check(path, marks=marks)
        earlier = _digest(path, path, marks) if path.exists() else None
        _mark(draft, digest := _digest(draft, path, marks), marks)  # first, so that a kill never leaves it unmarked
        durable.move(draft, path)
        if earlier and earlier != digest:
            ((marks or path.parent / _MARKS) / earlier).unlink(missing_ok=True)
    finally:
        draft.unlink(missing_ok=True)


def write(path: Path, content: bytes, *, mode: int = 0o600, marks: Path | None = None) -> None:
    """Whole or not at all. Raises ConfigError, as `check`."""
    with replacing(path, marks=marks) as draft:
        durable.write(draft, content, mode=mode)


def write_all(folder: Path, files: Mapping[str, bytes]) -> None:
    """Files that belong together, by name. If one of the names is the user's, none is written."""
    check(*(folder / name for name in files))
    durable.make_folder(folder)
    for name, content in files.items():
        write(folder / name, content)


def _mark(draft: Path, digest: str, marks: Path | None) -> None:
    if marks is None:
        with suppress(OSError):
            os.setxattr(draft, _ATTRIBUTE, digest.encode())
            return
    durable.make_folder(marks := marks or draft.parent / _MARKS)
    (marks / digest).touch(0o600)
    durable.sync(marks)


def _digest(content: Path, path: Path, marks: Path | None) -> str:
    """Two files that are alike in different folders must not share a mark."""
    name = os.fsencode(os.path.relpath(path, marks) if marks else path.name)
    with content.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(name + b"\0")).hexdigest()
