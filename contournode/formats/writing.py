"""A result to any format. A new format is one more writer in `WRITERS`."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import NoReturn, Protocol

from contournode import own_files
from contournode.errors import ConfigError, ContournodeError
from contournode.formats.dicom.clinic_set import ClinicSet
from contournode.formats.dicom.contour_data import Holes
from contournode.formats.dicom.derived import check_names
from contournode.formats.dicom.rtstruct_writer import write_rtstruct
from contournode.formats.dicom.scan import Scan
from contournode.formats.dicom.seg_writer import write_seg
from contournode.formats.nifti import is_nifti
from contournode.formats.nifti_writer import earlier_masks, mask_header, write_masks
from contournode.formats.titles import Titles
from contournode.geometry.contours import Roi
from contournode.geometry.image import CtImage
from contournode.results import StructureSet

_OTHER_FORMATS = (".nrrd", ".mha", ".mhd", ".npy", ".npz", ".stl", ".png", ".jpg", ".json", ".csv", ".gz", ".zip")


class Format(StrEnum):
    RTSTRUCT = auto()
    SEG = auto()
    NIFTI = auto()

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise ConfigError(f"There is no format called {value!r}; choose from {', '.join(cls)}.")


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    holes: Holes = "keyhole"
    replaces_uid: str | None = None  # of an earlier result for the same scan
    titles: Titles = field(default_factory=Titles)
    beside: ClinicSet | None = None  # only an RTSTRUCT can hold its ROIs unchanged


class Writer(Protocol):
    def check(self, image: CtImage) -> object:
        """Raise ContournodeError for an image whose structures this format cannot hold."""

    def earlier(self, path: Path) -> list[Path]:
        """Our own unchanged files of an earlier result. Raise ConfigError for a path that must not be written."""

    def write(self, path: Path, image: CtImage, result: StructureSet, options: WriteOptions) -> str:
        """Return the SOP Instance UID, where the format has one."""


class _DicomWriter:
    what: str

    def check(self, image: CtImage) -> Scan:
        if not isinstance(image, Scan):
            raise ContournodeError(
                f"{self.what} must refer to DICOM images, and this CT was not read from DICOM; "
                "give the DICOM folder, or write NIfTI masks (`--format nifti`)."
            )
        return image

    def earlier(self, path: Path) -> list[Path]:
        if is_nifti(path):
            raise ConfigError(f"{path} is a NIfTI name, and {self.what} is DICOM; use `--format nifti` with a folder.")
        if path.suffix.lower() in _OTHER_FORMATS:
            raise ConfigError(f"{path} is named as another format, and {self.what} is DICOM; end its name in .dcm.")
        if path.is_dir():
            raise ConfigError(f"{path} is a folder, and {self.what} is one file; give a file's name.")
        own_files.check(path)
        return [path] if path.exists() else []


class _RtstructWriter(_DicomWriter):
    what = "An RTSTRUCT"

    def write(self, path: Path, image: CtImage, result: StructureSet, options: WriteOptions) -> str:
        return write_rtstruct(
            path,
            self.check(image),
            result.rois,
            model_version=result.model_version,
            holes=options.holes,
            replaces_uid=options.replaces_uid,
            titles=options.titles.marked(result),
            beside=options.beside,
        )


class _SegWriter(_DicomWriter):
    what = "A SEG"

    def write(self, path: Path, image: CtImage, result: StructureSet, options: WriteOptions) -> str:
        titles = options.titles.marked(result).replacing(options.replaces_uid)
        return write_seg(path, self.check(image), _drawn(result), model_version=result.model_version, titles=titles)


class _NiftiWriter:
    def check(self, image: CtImage) -> object:
        return mask_header(image)

    def earlier(self, path: Path) -> list[Path]:
        if not path.is_dir() and (is_nifti(path) or path.exists()):
            raise ConfigError(f"{path} names a file, and NIfTI masks go into a folder; give a folder's name.")
        return earlier_masks(path)

    def write(self, path: Path, image: CtImage, result: StructureSet, options: WriteOptions) -> str:
        write_masks(path, image, _drawn(result), titles=options.titles.marked(result))
        return ""


def _drawn(result: StructureSet) -> list[Roi]:
    """A template's placeholder would be an empty mask, which says that the structure is not there."""
    rois = [roi for roi in result.rois if roi.contours]
    check_names(rois)
    return rois


WRITERS: dict[Format, Writer] = {
    Format.RTSTRUCT: _RtstructWriter(),
    Format.SEG: _SegWriter(),
    Format.NIFTI: _NiftiWriter(),
}


def check_writable(file_format: Format, image: CtImage) -> None:
    """Raise ContournodeError now, and not after the contouring."""
    WRITERS[file_format].check(image)


def earlier_result(file_format: Format, path: Path) -> list[Path]:
    """The files that a result at this path would replace. Raises ConfigError if the path is the user's."""
    return WRITERS[file_format].earlier(path)


def save_result(
    file_format: Format, path: Path, image: CtImage, result: StructureSet, options: WriteOptions | None = None
) -> str:
    """As `write_result`, among the user's files: it replaces only an earlier result that nobody has changed."""
    earlier_result(file_format, path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if file_format is Format.NIFTI:  # a folder, in which each mask is guarded by itself
        return write_result(file_format, path, image, result, options)
    with own_files.replacing(path) as draft:
        return write_result(file_format, draft, image, result, options)


def write_result(
    file_format: Format, path: Path, image: CtImage, result: StructureSet, options: WriteOptions | None = None
) -> str:
    """Write it private to this user, and whole or not at all. Returns the SOP Instance UID, which NIfTI lacks."""
    return WRITERS[file_format].write(path, image, result, options or WriteOptions())
