"""What the worker is asked to do, and what it answers. It reads and contours through the Python API's path."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from contournode.api import Contourer
from contournode.config import ContouringConfig
from contournode.config.templates import Template
from contournode.errors import NotOurScanError, UnsafeScanError
from contournode.formats.dicom.files import calling_files
from contournode.formats.dicom.phases import phases_averaged
from contournode.formats.dicom.series import read_scan
from contournode.formats.writing import Format, write_result
from contournode.results import Note, NoteKind
from contournode.service.work.envelopes import DrawnPhase, with_envelopes


@dataclass(frozen=True)
class ResultSummary:
    """What the job log keeps of a structure set, under the names of its columns."""

    rtstruct_uid: str
    model_version: str
    volumes_ml: dict[str, float]
    notes: list[dict[str, Any]]
    flags: list[dict[str, Any]]
    stage_seconds: dict[str, float]
    roi_names: dict[str, str]  # as written -> as the model calls it; no derived ROI
    stack: dict[str, Any]  # where the slices lie, for measuring corrections once the images are gone
    is_partial: bool
    frame_of_reference_uid: str
    calcium: dict[str, Any] | None


@dataclass(frozen=True)
class PhaseTask:
    """Draw the envelopes' structures on one phase of a 4DCT."""

    files: tuple[Path, ...]
    phase: str
    names: tuple[str, ...]
    models: ContouringConfig | None = None  # None for the default ones

    def run(self, contourer: Contourer) -> DrawnPhase:
        try:
            drawn = contourer.contour(self.files, structures=[name for name in self.names if name in contourer.names])
        except (NotOurScanError, UnsafeScanError):  # the envelope then says that it lacks this phase
            return DrawnPhase(self.phase)
        return DrawnPhase(self.phase, {name: replace(each, image=None) for name, each in drawn.items()})


@dataclass(frozen=True)
class SeriesTask:
    """Write a series' RTSTRUCT and, if asked, a SEG beside it."""

    files: tuple[Path, ...]
    output: Path
    models: ContouringConfig | None = None
    template: Template | None = None
    allow_gaps: bool = False
    allow_projections: bool = False
    replaces_uid: str | None = None
    with_seg: bool = False
    clinic_set: Path | None = None
    envelopes: tuple[str, ...] = ()
    phases: tuple[DrawnPhase, ...] = ()

    def run(self, contourer: Contourer) -> ResultSummary:
        """Raises as `contournode.contour` does."""
        started = time.perf_counter()
        scan = read_scan(self.files, allow_gaps=self.allow_gaps, allow_projections=self.allow_projections)
        seconds = {"read": time.perf_counter() - started}
        with calling_files("The clinic's structure set"):
            result = contourer.contour(scan, template=self.template, with_structures=self.clinic_set)
        drawn = with_envelopes(result, self.envelopes, self.phases, phases_averaged(scan.header))
        if self.allow_gaps:
            note = Note(None, NoteKind.PARTIAL, "Contoured on request, although the series may be incomplete.")
            drawn = replace(drawn, set_notes=(note, *drawn.set_notes))
        assert result.write_options
        options, started = replace(result.write_options, replaces_uid=self.replaces_uid), time.perf_counter()
        uid = write_result(Format.RTSTRUCT, self.output, scan, drawn, options)
        if self.with_seg:
            write_result(Format.SEG, seg_beside(self.output), scan, drawn, options)
        return ResultSummary(
            rtstruct_uid=uid,
            model_version=drawn.model_version,
            volumes_ml=drawn.volumes_ml,
            notes=[note.as_json() for note in drawn.notes],
            flags=[flag.as_json() for flag in drawn.flags],
            stage_seconds={**seconds, **drawn.stage_seconds, "rtstruct": time.perf_counter() - started},
            roi_names=drawn.roi_names,
            stack=scan.stack.as_json(),
            is_partial=drawn.is_partial,
            frame_of_reference_uid=str(scan.header.FrameOfReferenceUID),
            calcium=drawn.calcium.as_json() if drawn.calcium else None,
        )


def seg_beside(rtstruct: Path) -> Path:
    return rtstruct.with_stem(f"{rtstruct.stem}-seg")
