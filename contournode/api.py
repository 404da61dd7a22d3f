"""The Python API, which the `contour` command, cohorts and the node also run on.

Formats are imported where they are used, since pydicom's GDCM sets an environment variable as it loads.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from contournode import own_files
from contournode.agatston import ARTERIES, CalciumCaution, CalciumScore, NoCalciumScore
from contournode.config import Config, load_config
from contournode.config.templates import Template
from contournode.config.values import nearest
from contournode.errors import ConfigError
from contournode.folders import AnyPath
from contournode.geometry.contours import Roi
from contournode.geometry.image import CtImage, Geometry
from contournode.results import Note, NoteKind, StructureSet

if TYPE_CHECKING:
    from contournode.formats.writing import WriteOptions

Input = AnyPath | Sequence[AnyPath] | CtImage | ArrayLike


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(StructureSet):
    """A `StructureSet` with the CT that it was drawn on, so that it can be written.

    `result["Heart"]` is a `DrawnStructure`. Its mask is on the input's own grid: for DICOM with the slices from the
    feet, for an array in that array's order, and for NIfTI with the file's last axis first.

    Each writer makes the folders that it needs, and its files are private to the user. It replaces an earlier result
    that nobody has changed, and raises `ConfigError` rather than replace any other file.

    Attributes:
        image: The CT as it was read, with `hu` and `stack`.
    """

    image: CtImage
    write_options: "WriteOptions | None" = None
    _clinic_path: Path | None = None

    def write_rtstruct(self, path: AnyPath) -> str:
        """Write a DICOM RT Structure Set, which also holds the ROIs of `with_structures`, unchanged.

        Returns:
            Its SOP Instance UID.

        Raises:
            ContournodeError: The CT was not read from DICOM.
        """
        return self.write(path, "rtstruct")

    def write_seg(self, path: AnyPath) -> str:
        """Write a binary DICOM Segmentation, without a template's placeholders.

        Returns:
            Its SOP Instance UID.

        Raises:
            ContournodeError: The CT was not read from DICOM.
        """
        return self.write(path, "seg")

    def write_nifti(self, folder: AnyPath) -> None:
        """Write NAME.nii.gz for each structure that has contours, on the input's grid.

        Raises:
            ContournodeError: The slices are unevenly spaced, which NIfTI cannot hold.
        """
        self.write(folder, "nifti")

    def write(self, path: AnyPath, file_format: str) -> str:
        """Write "rtstruct", "seg" or "nifti", as the three methods above do. NIfTI's UID is empty."""
        from contournode.formats.writing import Format, check_writable, save_result

        path, file_format = Path(path), Format(file_format)
        check_writable(file_format, self.image)
        spare_clinic_set(path, self._clinic_path)
        return save_result(file_format, path, self.image, self, self.write_options)

    def save_preview(self, path: AnyPath) -> None:
        """Save a PNG of the contours over the CT, in three planes."""
        from contournode.render.preview import save_preview

        spare_clinic_set(path := Path(path), self._clinic_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with own_files.replacing(path) as draft:
            save_preview(draft, self.image, self.rois)


class Contourer:
    """Keeps the models loaded, for many scans in turn.

    Args:
        config: A config file, whose `[contouring]` and `[templates]` apply. Without one, the defaults do.

    Attributes:
        model_version: The versions of all the models, joined by "+".
        device_name: "cpu" or "cuda".
        names: The structures that the models can draw.

    Raises:
        ConfigError: The config or one of its models is wrong.
    """

    def __init__(self, config: AnyPath | Config | None = None) -> None:
        from contournode.pipeline.contouring import Pipeline  # which loads torch

        self._config = config if isinstance(config, Config) else load_config(None if config is None else Path(config))
        self._pipeline = Pipeline(self._config.contouring)
        self.model_version, self.device_name = self._pipeline.model_version, self._pipeline.device_name
        self.names: Collection[str] = self._pipeline.names

    def contour(
        self,
        image: Input,
        geometry: Geometry | None = None,
        *,
        template: str | Template | None = None,
        structures: Collection[str] | None = None,
        with_structures: AnyPath | None = None,
        sex: str | None = None,
        allow_gaps: bool = False,
    ) -> Result:
        """Contour one scan. `contournode.contour` describes the arguments, the result and the errors."""
        from contournode.formats.dicom.clinic_set import read_clinic_set
        from contournode.formats.dicom.files import optional
        from contournode.formats.dicom.scan import Scan
        from contournode.formats.scan_titles import titles_for
        from contournode.formats.writing import WriteOptions

        chosen = self._config.template_named(template) if isinstance(template, str) else template
        structures = [structures] if isinstance(structures, str) else structures
        self._check(chosen, structures, sex)
        image = _read(image, geometry, allow_gaps)
        header, clinic_path, beside = image.header if isinstance(image, Scan) else None, None, None
        if with_structures is not None:
            if not isinstance(image, Scan):
                raise ConfigError("A clinic's structure set goes with a DICOM CT; give the CT's folder.")
            beside = read_clinic_set(clinic_path := Path(with_structures), image, chosen)
        sex = sex or (optional(header, "PatientSex") if header else None)
        drawn = self._draw(image, chosen, only=structures, sex=sex, clinic_rois=beside.rois if beside else None)
        drawn = replace(
            drawn,
            structures=[replace(structure, image=image) for structure in drawn.structures],
            set_notes=(Note(None, NoteKind.PARTIAL, "Slices are missing."),) * image.has_gaps + drawn.set_notes,
            frame_of_reference_uid=str(header.FrameOfReferenceUID) if header else None,
            calcium=drawn.calcium and _as_acquired(drawn.calcium, image),
        )
        titles = titles_for(image, chosen, self._config.templates)
        options = WriteOptions(holes=self._config.contouring.holes, titles=titles, beside=beside)
        own = {each.name: getattr(drawn, each.name) for each in fields(drawn)}
        return Result(**own, image=image, write_options=options, _clinic_path=clinic_path and clinic_path.absolute())

    def _draw(
        self,
        image: CtImage,
        template: Template | None,
        *,
        only: Collection[str] | None,
        sex: str | None,
        clinic_rois: Sequence[Roi] | None,
    ) -> StructureSet:
        return self._pipeline.contour(
            image.hu, image.stack, template, only=only, sex=sex, scan_notes=image.notes, clinic_rois=clinic_rois
        )

    def _check(self, template: Template | None, structures: Collection[str] | None, sex: str | None) -> None:
        if template and structures is not None:
            raise ConfigError("A template lists its own structures; give either template or structures.")
        if unknown := [name for name in structures or () if name not in self.names]:
            raise ConfigError(f"No model draws {unknown[0]}; the nearest name is {nearest(unknown[0], self.names)}.")
        if sex not in (None, "F", "M", "O"):
            raise ConfigError(f'The sex cannot be {sex!r}; give "F", "M" or "O".')


def contour(
    image: Input,
    geometry: Geometry | None = None,
    *,
    config: AnyPath | Config | None = None,
    template: str | Template | None = None,
    structures: Collection[str] | None = None,
    with_structures: AnyPath | None = None,
    sex: str | None = None,
    allow_gaps: bool = False,
) -> Result:
    """Contour a CT of the chest, as the node would. For many scans, a `Contourer` loads the models only once.

    Args:
        image: A folder with one DICOM CT series, a list of its files, a NIfTI file, or an array of Hounsfield units
            indexed (slice, row, column).
        geometry: Where an array lies in the patient. Files say that themselves.
        config: A config file, for its models and templates. Its rules are not applied.
        template: The name of a shipped template, such as "lung_sbrt", or of one in the config.
        structures: In place of a template, the only structures to draw. Models that they do not need are not run.
        with_structures: The clinic's own RTSTRUCT for this CT. Its targets complete a template's `Lungs-GTV`, and
            `write_rtstruct` copies its ROIs. Any structure of ours with the name of one of them gains `_auto`.
        sex: "F", "M" or "O", in place of the DICOM header's. For "M", breasts are drawn only when they are listed.
        allow_gaps: Contour a DICOM series although slices are missing. The result is then partial.

    Returns:
        The structures by name. One that could not be drawn is absent, and `left_out` has the reason.

    Raises:
        ConfigError: An argument, the config or a model is wrong.
        NotOurScanError: The input is not a CT of the chest.
        UnsafeScanError: The scan cannot be contoured safely, as with a wrong patient position. Its subclass
            `MissingSlicesError` is the one that `allow_gaps` overrides.
        ContournodeError: The base of those three, and any other input that is refused.
        MemoryError: There is too little memory for this scan.
    """
    return Contourer(config).contour(
        image,
        geometry,
        template=template,
        structures=structures,
        with_structures=with_structures,
        sex=sex,
        allow_gaps=allow_gaps,
    )


def calcium_score(
    image: Input, geometry: Geometry | None = None, *, config: AnyPath | Config | None = None
) -> CalciumScore:
    """The Agatston score of a CT's coronary arteries. A `Result` that holds the heart has the same in `calcium`.

    The arguments and errors are those of `contour`. A scan with contrast has no score, and `reason` says so.
    """
    contourer = Contourer(config)
    result = contourer.contour(image, geometry, structures=[name for name in ARTERIES if name in contourer.names])
    return result.calcium or CalciumScore(reason=NoCalciumScore.NO_CORONARIES)


def _as_acquired(score: CalciumScore, image: CtImage) -> CalciumScore:
    """Add what the voxels do not show."""
    from contournode.formats.dicom.completeness import is_projection
    from contournode.formats.dicom.files import optional
    from contournode.formats.dicom.scan import Scan

    if image.has_gaps:
        return CalciumScore(reason=NoCalciumScore.MISSING_SLICES)
    if not isinstance(image, Scan) or score.reason:
        return score
    if is_projection(image.header):
        return CalciumScore(reason=NoCalciumScore.PROJECTION)
    if (kilovolts := optional(image.header, "KVP")) and kilovolts != 120:
        return replace(score, cautions=(*score.cautions, CalciumCaution.TUBE_VOLTAGE))
    return score


def spare_clinic_set(path: Path, clinic_path: Path | None) -> None:
    """A clinic's set may be one that we once wrote."""
    if clinic_path and clinic_path.exists() and path.exists() and path.samefile(clinic_path):
        raise ConfigError(f"{path} is the clinic's own set, which is never overwritten; choose another name.")


def _read(image: Input, geometry: Geometry | None, allow_gaps: bool) -> CtImage:
    from contournode.formats.arrays import read_array
    from contournode.formats.dicom.series import read_scan
    from contournode.formats.reading import read_image

    if geometry is None:
        if isinstance(image, CtImage):
            return image
        if isinstance(image, str | PathLike):
            return read_image(Path(image), allow_gaps=allow_gaps)
        if isinstance(image, list | tuple) and all(isinstance(file, str | PathLike) for file in image):
            return read_scan(list(map(Path, image)), allow_gaps=allow_gaps)
    elif not isinstance(image, CtImage | str | PathLike):
        return read_array(np.asarray(image), geometry)
    raise ConfigError("An array needs its geometry, and files take none; give a path, or an array and a Geometry.")
