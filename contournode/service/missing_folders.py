"""Telling a watched or destination folder from what is left while its share is away.

The node makes such a folder only once, and a destination holds a marker file, which a bare mount point lacks.
"""

import hashlib
import json
import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from contournode import durable
from contournode.config import Config
from contournode.storage.data_folder import DataFolder

log = logging.getLogger(__name__)

MARKER = ".contournode"
FSTAB = Path("/etc/fstab")


def why_not_to_make(folder: Path, data: DataFolder) -> str | None:
    if str(folder) in _read(data.known_folders, []):
        return "it was there at an earlier start"
    return "its share is not mounted" if _awaits_its_mount(folder) else None


def make_missing_folders(config: Config, data: DataFolder) -> None:
    """A share that is down must not keep the node from receiving, so a folder that is not made is only waited for."""
    known, destinations = set(_read(data.known_folders, [])), [each.folder for each in config.destinations]
    for folder in filter(None, [each.folder for each in config.watched_folders] + destinations):
        try:
            if not os.path.lexists(folder) and (why_not := why_not_to_make(folder, data)):
                raise OSError(0, why_not)
            folder.mkdir(mode=0o770, parents=True, exist_ok=True)
            known.add(str(folder))
            if folder in destinations and (cause := why_away(folder, data, mark=True)):
                log.warning("Results will wait, since %s.", cause)
        except OSError as error:
            log.warning("The folder %s cannot be used (%s); mount it or make it.", folder, error.strerror)
    data.write_json(data.known_folders, sorted(known))


def why_away(folder: Path, data: DataFolder, *, mark: bool) -> str | None:
    """Why results must not go into a destination folder now. With `mark`, one that is there is marked. Raises OSError.

    The data folder records the marker's token, the directory that held it, and the tokens that a person has disowned.
    """
    record_file = data.root / f"marker-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}.json"
    known = _read(record_file, {"token": "", "inode": 0, "former_tokens": []})
    if mark and not os.path.lexists(folder):
        record_file.unlink(missing_ok=True)  # it is no mount point, and whoever makes it again means it
    inode, token = folder.stat().st_ino, None
    with suppress(FileNotFoundError):
        token = (folder / MARKER).read_text("ascii", errors="ignore").strip()
    if token is None:  # some importers delete every file that they find
        is_away = inode != known["inode"] if known["token"] else _awaits_its_mount(folder)
    else:
        is_away = token in known["former_tokens"]
    if is_away:
        remedy = f"mount it or, if this is the right folder, put an empty file named {MARKER} in it"
        return f"the share at {folder} seems not to be mounted: {remedy}"
    if mark:
        former = known["former_tokens"] + [known["token"]] * bool(token == "" and known["token"])
        if not token:
            token = (token is None and known["token"]) or secrets.token_hex(16)
            durable.write(folder / MARKER, token.encode(), mode=0o660)
        record = {"token": token, "inode": inode, "former_tokens": former}
        if record != known and data.root.is_dir():  # `phantom --send` may come before any node
            durable.write(record_file, json.dumps(record).encode())
    return None


def _awaits_its_mount(folder: Path) -> bool:
    """Until the folder is first marked, only fstab can tell."""
    entries = map(str.split, FSTAB.read_text(errors="replace").splitlines() if FSTAB.exists() else [])
    places = [each[1].replace("\\040", " ") for each in entries if len(each) > 2 and not each[0].startswith("#")]
    return any(folder.resolve().is_relative_to(place) and not os.path.ismount(place) for place in places)


def _read(file: Path, default: Any) -> Any:
    """`check` may be unable to read the data folder, and says so itself."""
    return json.loads(file.read_bytes()) if os.access(file, os.R_OK) else default
