"""From a job's files to the files of its result, by way of the neutral structure set."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from contournode.config import ContouringConfig
from contournode.config.templates import Template
from contournode.errors import ContournodeError, NotOurScanError, UnsafeScanError
from contournode.formats.dicom.clinic_set import ClinicSet, read_clinic_set
from contournode.formats.dicom.contour_data import Holes
from contournode.formats.dicom.files import describe
from contournode.formats.dicom.scan import Scan
from contournode.formats.dicom.series import read_scan
from contournode.formats.titles import titles_for
from contournode.formats.writing import Format, WriteOptions, write_result
from contournode.geometry.contours import Roi
from contournode.geometry.grids import SliceStack
from contournode.results import Flag, Note, NoteKind, StructureSet
from contournode.service.work.envelopes import DrawnPhase, with_envelopes


@dataclass(frozen=True, kw_only=True)
class Options:
    template: Template | None = None
    allow_gaps: bool = False
    allow_projections: bool = False
    replaces_uid: str | None = None
    with_seg: bool = False
    clinic_set: Path | None = None
    envelopes: tuple[str, ...] = ()
    phases: tuple[DrawnPhase, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """What the job log keeps of a structure set."""

    rtstruct_uid: str
    model_version: str
    volumes_ml: dict[str, float]
    notes: tuple[Note, ...]
    stage_seconds: dict[str, float]
    flags: tuple[Flag, ...] = ()
    roi_names: dict[str, str] = field(default_factory=dict)  # as written -> as the model calls it; no derived ROI
    stack: SliceStack | None = None  # where the slices lie, for measuring corrections once the images are gone
    is_partial: bool = False
    frame_of_reference_uid: str = ""


def seg_beside(rtstruct: Path) -> Path:
    return rtstruct.with_stem(f"{rtstruct.stem}-seg")


class Contourer(ABC):
    model_version: str
    device_name: str
    holes: Holes = "keyhole"

    @abstractmethod
    def draw(
        self,
        scan: Scan,
        template: Template | None,
        *,
        only: Collection[str] | None = None,
        clinic_rois: Sequence[Roi] | None = None,
    ) -> StructureSet:
        """Raises NotOurScanError or UnsafeScanError."""

    def draw_phase(self, phase: str, files: Sequence[Path], names: Collection[str]) -> DrawnPhase:
        try:
            return DrawnPhase(phase, dict(self.draw(read_scan(files), None, only=names)))
        except (NotOurScanError, UnsafeScanError):  # the envelope then says that it lacks this phase
            return DrawnPhase(phase)

    def run(self, files: Sequence[Path], output: Path, options: Options | None = None) -> Outcome:
        """Write the RTSTRUCT and, if asked, a SEG beside it. Raises as `draw` does."""
        options, started = options or Options(), time.perf_counter()
        scan = read_scan(files, allow_gaps=options.allow_gaps, allow_projections=options.allow_projections)
        beside = _clinic_set(options.clinic_set, scan, options.template) if options.clinic_set else None
        seconds = {"read": time.perf_counter() - started}
        result = self.draw(scan, options.template, clinic_rois=beside.rois if beside else None)
        result = with_envelopes(result, options.envelopes, options.phases)
        if options.allow_gaps:
            note = Note(None, NoteKind.PARTIAL, "Contoured on request, although the series may be incomplete.")
            result = replace(result, set_notes=(note, *result.set_notes))
        titles, started = titles_for(scan, options.template), time.perf_counter()
        how = WriteOptions(holes=self.holes, replaces_uid=options.replaces_uid, titles=titles, beside=beside)
        uid = write_result(Format.RTSTRUCT, output, scan, result, how)
        if options.with_seg:
            write_result(Format.SEG, seg_beside(output), scan, result, how)
        seconds |= {**result.stage_seconds, "rtstruct": time.perf_counter() - started}
        return Outcome(
            rtstruct_uid=uid,
            model_version=result.model_version,
            volumes_ml=result.volumes_ml,
            notes=result.notes,
            stage_seconds=seconds,
            flags=result.flags,
            roi_names=result.roi_names,
            stack=scan.stack,
            is_partial=result.is_partial,
            frame_of_reference_uid=str(scan.header.FrameOfReferenceUID),
        )


def _clinic_set(path: Path, scan: Scan, template: Template | None) -> ClinicSet:
    try:
        return read_clinic_set(path, scan, template)
    except ContournodeError as error:  # the node's name for the file means nothing to anyone
        raise ContournodeError(str(error).replace(describe(path), "The clinic's structure set")) from None


class FileContourer(Contourer):
    def __init__(self, config: ContouringConfig) -> None:
        from contournode.pipeline.contouring import Pipeline  # torch is imported in the child alone

        self._pipeline, self.holes = Pipeline(config), config.holes
        self.model_version, self.device_name = self._pipeline.model_version, self._pipeline.device_name

    def draw(
        self,
        scan: Scan,
        template: Template | None,
        *,
        only: Collection[str] | None = None,
        clinic_rois: Sequence[Roi] | None = None,
    ) -> StructureSet:
        sex = scan.header.get("PatientSex")
        return self._pipeline.contour(
            scan.hu, scan.stack, template, only=only, sex=sex, scan_notes=scan.notes, clinic_rois=clinic_rois
        )
