"""The dose to each structure of a set."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from contournode.anatomy.catalogue import entry_for
from contournode.anatomy.structures import Structure, standard_name
from contournode.dose.grids import Dose, read_dose
from contournode.dose.histogram import Histogram, histogram_of, shifted_histograms
from contournode.dose.metrics import USUAL_METRICS, Metric, parse_metrics
from contournode.dose.outlines import Outlines, outlines_of, read_outlines
from contournode.dose.sampling import Solid, solid_of
from contournode.errors import ContournodeError
from contournode.folders import AnyPath
from contournode.formats.dicom.files import printable
from contournode.geometry.contours import Roi
from contournode.results import StructureSet
from contournode.spreadsheets import csv_bytes

NEGLIGIBLE_OUTSIDE_PERCENT = 0.5


@dataclass(frozen=True, eq=False)
class StructureDose:
    """The dose to one structure. A value of None is unknown, and the notes say why.

    Attributes:
        structure: Its name and colour.
        volume_ml: The volume of all of it.
        values: Each metric, under its name as it was asked for.
        histogram: That of the part in the dose grid.
        outside_percent: How much of it is outside the grid. Above 0.5, the values are unknown.
        values_in_grid: When they are unknown for that reason, those of the part that is inside.
        width_mm: The diameter with which a coronary, valve or node was drawn.
        shift_mm: How far such a structure may be from where it was drawn.
        ranges: The least and the greatest of each metric, when it is moved that far.
        notes: Sentences on what limits the values.
    """

    structure: Structure
    volume_ml: float | None
    values: Mapping[str, float | None]
    histogram: Histogram | None = field(default=None, repr=False)
    outside_percent: float | None = None
    values_in_grid: Mapping[str, float | None] = field(default_factory=dict)
    width_mm: float | None = None
    shift_mm: float | None = None
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class DoseTable(Mapping[str, StructureDose]):
    """Each structure's dose, by its name.

    Attributes:
        rows: One for each structure that encloses something.
        metrics: Their names.
        dose_description: What quantity was measured, and of what.
        cautions: Sentences on why the dose may not be that of a whole course.
        empty: The names of the ROIs that enclose nothing, such as points and placeholders.
    """

    rows: Sequence[StructureDose]
    metrics: tuple[str, ...]
    dose_description: str
    cautions: tuple[str, ...] = ()
    empty: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> StructureDose:
        return {row.structure.name: row for row in self.rows}[name]

    def __iter__(self) -> Iterator[str]:
        return (row.structure.name for row in self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<DoseTable of {', '.join(self)}>"

    def as_json(self) -> list[dict[str, Any]]:
        """A list of objects, as `contournode dose --json` prints it."""
        return [
            {
                "structure": row.structure.name,
                "volume_ml": _rounded(row.volume_ml),
                **{name: _rounded(value) for name, value in row.values.items()},
                "outside_grid_percent": _rounded(row.outside_percent),
                "in_grid": {name: _rounded(value) for name, value in row.values_in_grid.items()} or None,
                "width_mm": _rounded(row.width_mm, 1),
                "shift_mm": row.shift_mm,
                "ranges": {name: list(map(_rounded, ends)) for name, ends in row.ranges.items()} or None,
                "dose": self.dose_description,
                "notes": [*self.cautions, *row.notes],
            }
            for row in self.rows
        ]

    def as_records(self) -> list[dict[str, Any]]:
        """Flat rows, as a spreadsheet or a data frame takes them."""
        records = self.as_json()
        for record in records:
            record |= {f"{name} in grid": value for name, value in (record.pop("in_grid") or {}).items()}
            for name, (low, high) in (record.pop("ranges") or {}).items():
                record |= {f"{name} low": low, f"{name} high": high}
            record["notes"] = " ".join(record["notes"])
        return records

    def as_csv(self) -> bytes:
        """The records, as a CSV file in UTF-8."""
        return csv_bytes(self.as_records(), columns_for(self.metrics))


def columns_for(metrics: Sequence[str]) -> list[str]:
    return [
        *("structure", "volume_ml", *metrics, "notes", "dose", "width_mm", "shift_mm"),
        *(f"{name} {end}" for name in metrics for end in ("low", "high")),
        "outside_grid_percent",
        *(f"{name} in grid" for name in metrics),
    ]


def _rounded(value: float | None, decimals: int = 4) -> float | None:
    return None if value is None else round(value, decimals) + 0.0


def dose_table(
    structures: AnyPath | StructureSet | Iterable[Outlines],
    dose: Dose | AnyPath,
    metrics: str | Iterable[str] = USUAL_METRICS,
    *,
    prescription_gy: float | None = None,
    known_as: Mapping[str, str] | None = None,
) -> DoseTable:
    """Measure the dose to every structure.

    Args:
        structures: An RTSTRUCT file from any system, or the result of `contournode.contour`.
        dose: From `read_dose`, or a path for it to read.
        metrics: As TG-263 writes them, in a list or with commas between.
        prescription_gy: What 100% means in a metric such as V95%[%].
        known_as: The standard name of each coronary, valve or node that is under a name of its own.

    Raises:
        ContournodeError: The file cannot be read, a metric is unknown, or the dose is in another frame of reference.
    """
    wanted = parse_metrics(metrics, prescription_gy)
    dose = dose if isinstance(dose, Dose) else read_dose(dose)
    if isinstance(structures, StructureSet):
        if structures.frame_of_reference_uid is None:
            raise ContournodeError("Only a DICOM scan says whether a dose was calculated on it; contour the DICOM CT.")
        known_as = {**structures.roi_names, **(known_as or {})}
        structures = _drawn_outlines(structures)
    outlines = read_outlines(Path(structures)) if isinstance(structures, str | PathLike) else list(structures)
    rows, empty = [], []
    for own in outlines:
        name = own.structure.name
        if own.rings and own.frame_of_reference_uid not in (None, dose.frame_of_reference_uid):
            raise ContournodeError(
                f"The ROI {printable(name)} is in another frame of reference than the dose; "
                "give the dose that was calculated on the same CT."
            )
        if own.rings and len((solid := solid_of(own)).planes):
            shift_mm = entry_for((known_as or {}).get(name) or standard_name(name) or name).position_error_mm
            rows.append(_measured(solid, dose, wanted, shift_mm))
        else:
            empty.append(name)
    return DoseTable(rows, tuple(metric.name for metric in wanted), dose.description, dose.cautions, tuple(empty))


def _drawn_outlines(result: StructureSet) -> list[Outlines]:
    rois = [Roi(drawn.structure, drawn.contours) for drawn in result.structures]
    return [
        replace(own, notes=tuple(note.without_name for note in drawn.notes))
        for own, drawn in zip(
            outlines_of(rois, result.stack, result.frame_of_reference_uid), result.structures, strict=True
        )
    ]


def _measured(solid: Solid, dose: Dose, metrics: Sequence[Metric], shift_mm: float | None) -> StructureDose:
    outlines, volume_ml = solid.outlines, solid.volume_ml
    unknown: dict[str, float | None] = dict.fromkeys(metric.name for metric in metrics)
    if not volume_ml:
        note = "Its thickness is unknown, since no two neighbouring planes of the set are drawn."
        return StructureDose(outlines.structure, None, unknown, notes=(*outlines.notes, note))
    row = StructureDose(outlines.structure, volume_ml, unknown, width_mm=outlines.width_mm if shift_mm else None)
    if (histogram := histogram_of(solid, dose)) is None:
        note = "It lies outside the dose grid, so its dose is unknown."
        return replace(row, outside_percent=100.0, notes=(*outlines.notes, note))
    values = {metric.name: metric.of(histogram) for metric in metrics}
    notes = [*outlines.notes, *(f"It is too small for {name}." for name, value in values.items() if value is None)]
    outside_percent = round(100 * (1 - histogram.volume_ml / volume_ml), 6)
    row = replace(row, histogram=histogram, outside_percent=outside_percent)
    if outside_percent > NEGLIGIBLE_OUTSIDE_PERCENT:
        notes.append(f"{outside_percent:.1f}% of it lies outside the dose grid, so the dose to the whole is unknown.")
        return replace(row, values_in_grid=values, notes=tuple(notes))
    if outside_percent:
        notes.append(f"{outside_percent:.2g}% of it lies outside the dose grid, and is left out.")
    ranges = {}
    if shift_mm and (shifted := shifted_histograms(solid, dose, shift_mm)):
        for metric in metrics:
            if found := [value for each in (histogram, *shifted) if (value := metric.of(each)) is not None]:
                ranges[metric.name] = min(found), max(found)
    elif shift_mm:
        notes.append(f"A shift of {shift_mm:g} mm takes it out of the dose grid, so its ranges are unknown.")
    return replace(row, values=values, shift_mm=shift_mm, ranges=ranges, notes=tuple(notes))
