"""A data set on its way from the network to a scratch file, so that memory does not grow with its size."""

import zlib
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from pydicom import Dataset
from pydicom.filereader import read_dataset
from pydicom.tag import Tag
from pydicom.uid import UID, CTImageStorage
from pynetdicom.dsutils import create_file_meta, encode_file_meta

from contournode import durable
from contournode.errors import ContournodeError, UnsafeScanError
from contournode.formats.dicom import limits
from contournode.formats.dicom.completeness import CT_SOP_CLASSES
from contournode.storage.data_folder import DataFolder

_BYTES_BETWEEN_DISK_CHECKS = 8 * limits.MIB
_START_BYTES = 128 * 1024
_SERIES_UID, _LAST_OF_START = Tag("SeriesInstanceUID"), Tag("ImageComments")


class IncomingDataSet:
    """A problem is kept for `finish`, so that the response can tell the sender."""

    def __init__(self, command: Dataset, syntax: UID, data: DataFolder, min_free_mb: int) -> None:
        sop_class, instance = command.AffectedSOPClassUID, command.AffectedSOPInstanceUID
        meta = create_file_meta(sop_class_uid=sop_class, sop_instance_uid=instance, transfer_syntax=syntax)
        self._file_header = bytes(128) + b"DICM" + encode_file_meta(meta)
        self._max_bytes = limits.MAX_SINGLE_FRAME_BYTES if sop_class == CTImageStorage else limits.MAX_IMAGE_BYTES
        self._syntax = syntax
        self._data = data
        self._min_free_mb = min_free_mb
        self._path = data.scratch_path()
        self._file: BinaryIO | None = None
        self._start = b""
        self._size = self._check_disk_at = 0
        self._problem: Exception | None = None
        self._is_whole = False
        self.message_id: int = command.MessageID
        self.is_ct = sop_class in CT_SOP_CLASSES

    def write(self, fragment: memoryview, *, is_last: bool) -> None:
        if self._is_whole:
            raise ValueError("A fragment came without a command.")
        self._start += fragment[: _START_BYTES - len(self._start)]
        self._size, self._is_whole = self._size + len(fragment), is_last
        if self._problem is None:
            try:
                self._check_room()
                if self._file is None:
                    self._file = durable.create_private(self._path)
                    self._file.write(self._file_header)
                self._file.write(fragment)
            except (ContournodeError, OSError) as problem:
                self._problem = problem
                self.discard()

    def finish(self) -> Path:
        """Return the file, which is not yet synced. Raises ContournodeError or OSError."""
        if self._problem or self._file is None or not self._is_whole:
            raise self._problem or UnsafeScanError("The object is incomplete; send it again.")
        durable.start_sync(self._file)
        self._file.close()
        return self._path

    def discard(self) -> None:
        if self._file:
            with suppress(OSError):  # closing flushes, which fails again on a full disk
                self._file.close()
        with suppress(OSError):  # it was moved, or the disk is failing, which must not keep the sender from its answer
            self._path.unlink()

    def start_of_header(self) -> Dataset | None:
        """Whose image it is and of which series, if its first bytes say so. That needs no disk."""
        tags = [0]

        def is_past_start(tag: int, *_: object) -> bool:
            tags.append(tag)
            return bool(tag > _LAST_OF_START)

        with suppress(Exception):  # whatever a parser raises on bad bytes
            syntax, start = self._syntax, self._start
            if syntax.is_deflated:
                start = zlib.decompressobj(-zlib.MAX_WBITS).decompress(start, _START_BYTES)
            header = read_dataset(BytesIO(start), syntax.is_implicit_VR, True, stop_when=is_past_start)
            return header if max(tags) > _SERIES_UID else None  # or that UID may itself be cut short
        return None

    def _check_room(self) -> None:
        if self._size > self._max_bytes:
            raise UnsafeScanError(f"The object is larger than the limit of {self._max_bytes // limits.MIB} MiB.")
        if self._size >= self._check_disk_at:
            self._check_disk_at = self._size + _BYTES_BETWEEN_DISK_CHECKS
            self._data.confirm()
            if self._data.free_mb() < self._min_free_mb:
                raise ContournodeError(f"The node's disk has less than {self._min_free_mb} MB free.")
