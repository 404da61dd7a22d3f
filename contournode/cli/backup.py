"""`contournode backup` and `contournode restore`."""

import os
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from contournode import durable, own_files
from contournode.cli.options import ConfigOption
from contournode.cli.printing import plain
from contournode.config import load_config
from contournode.errors import ConfigError
from contournode.storage.data_folder import DataFolder

_STREAM = Path("-")


def backup(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A tar file, a folder for a dated one, or - for standard output.")
    ],
    config: ConfigOption = None,
) -> None:
    """Back up the data folder and the config file. The node may go on running.

    The backup holds patients' scans and names, and is not encrypted. It does not hold your own models, or
    certificates and passwords that lie outside the data folder.
    """
    from contournode.storage.backup import write_backup

    data = DataFolder(load_config(config).data_dir)
    if file == _STREAM:
        if sys.stdout.isatty():
            raise ConfigError("A backup cannot go to a terminal; redirect it with > FILE, or name a file.")
        write_backup(data, config, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return
    if file.is_dir():
        file /= f"contournode-{datetime.now():%Y-%m-%d-%H%M%S}.tar"
    if file.resolve().is_relative_to(data.root.resolve()):
        raise ConfigError(f"{file} is inside the data folder, and would be lost with it; choose another disk.")
    if not file.parent.is_dir():
        raise ConfigError(f"The folder {file.parent} does not exist; make it, or mount its share.")
    with own_files.replacing(file) as draft, durable.create_private(draft) as archive:
        count = write_backup(data, config, archive)
        archive.flush()
        os.fsync(archive.fileno())
    print(plain(f"Backed up {count:,} files ({file.stat().st_size / 1e6:,.0f} MB) in {file}"))


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A backup, or - for standard input.")],
    to: Annotated[
        Path | None, typer.Option(metavar="FOLDER", file_okay=False, help="Without it, the config's data folder.")
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Check a backup, and restore it into a new or empty data folder. Nothing is overwritten."""
    from contournode.storage.backup import restore_backup

    data = DataFolder(to or load_config(config).data_dir)
    with sys.stdin.buffer if file == _STREAM else file.open("rb") as archive:
        count = restore_backup(archive, data)
    print(plain(f"Restored {count:,} files in {data.root}, each as it was backed up."))
