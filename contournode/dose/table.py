"""The dose to each structure of a set, and a protocol's verdicts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from contournode.anatomy.structures import Structure
from contournode.dose.caveats import Caveat, CaveatKind
from contournode.dose.dosimeter import Dosimeter
from contournode.dose.dvh import Dvh
from contournode.dose.grids import Dose
from contournode.dose.outlines import Outlines
from contournode.dose.protocol import DoseProtocol
from contournode.dose.risk import RiskEstimate
from contournode.dose.verdicts import CHECK_COLUMNS, ConstraintCheck, DoseVerdict
from contournode.spreadsheets import csv_bytes


@dataclass(frozen=True, eq=False)
class StructureDose:
    """The dose to one structure. A value of None is unknown, and the notes say why.

    Attributes:
        structure: Its name and colour.
        volume_ml: The volume of all of it.
        values: Each metric, under its name as it was asked for.
        dvh: That of the part in the dose grid.
        outside_percent: How much of it is outside the grid. Above 0.5, the values are unknown.
        values_in_grid: When they are unknown for that reason, those of the part that is inside.
        width_mm: The diameter with which a coronary, valve or node was drawn.
        shift_mm: How far such a structure may be from where it was drawn.
        ranges: The least and the greatest of each metric, when it is moved that far.
        caveats: What limits the values.
        is_automatic: Whether contournode drew it.
        rois: The set's ROI, or those from which it was built for a protocol.
        standard_name: Its name in the catalogue, if it has one.
        not_applicable: The metrics that are only for targets, if it is none.
    """

    structure: Structure
    volume_ml: float | None
    values: Mapping[str, float | None]
    dvh: Dvh | None = field(default=None, repr=False)
    outside_percent: float | None = None
    values_in_grid: Mapping[str, float | None] = field(default_factory=dict)
    width_mm: float | None = None
    shift_mm: float | None = None
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    caveats: tuple[Caveat, ...] = ()
    is_automatic: bool = False
    rois: str = ""
    standard_name: str | None = None
    not_applicable: tuple[str, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        """The caveats, as sentences."""
        return tuple(map(str, self.caveats))

    @property
    def is_cut(self) -> bool:
        """Whether it goes on past what was drawn, so that its volume, mean and percentages are not the organ's."""
        return Caveat(CaveatKind.CUT) in self.caveats


@dataclass(frozen=True)
class PlanFacts:
    """What a report says of the dose and the contours.

    Attributes:
        plans: Each one's label, fractions and prescription in Gy, as far as they are known.
        fractions: Their number, as stated or as planned.
        prescription_gy: Likewise.
        model_versions: Those that drew the automatic contours.
        structure_sets: The label and approval status of each file that the contours come from.
    """

    dose_uids: tuple[str, ...] = ()
    plans: tuple[tuple[str, int | None, float | None], ...] = ()
    fractions: int | None = None
    are_fractions_stated: bool = False
    prescription_gy: float | None = None
    is_prescription_stated: bool = False
    model_versions: tuple[str, ...] = ()
    alpha_beta_gy: float | None = None
    patient_id: str = field(default="", repr=False)
    patient_name: str = field(default="", repr=False)
    structure_sets: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, dose: Dose, dosimeter: Dosimeter, rois: Sequence[Outlines], *, is_prescription_stated: bool) -> Self:
        return cls(
            tuple(dose.uids),
            tuple((plan.label, plan.fractions, plan.prescription_gy) for plan in dose.plans),
            dosimeter.fractions or dose.fractions,
            dosimeter.fractions not in (None, dose.fractions),
            dosimeter.prescription_gy,
            is_prescription_stated,
            tuple(dict.fromkeys(own.model_version for own in rois if own.model_version)),
            dose.alpha_beta_gy,
            dose.patient_id,
            dose.patient_name,
            tuple(dict.fromkeys(own.stored_in for own in rois if own.stored_in)),
        )


@dataclass(frozen=True, eq=False, repr=False)
class DoseTable(Mapping[str, StructureDose]):
    """Each structure's dose, by its name.

    Attributes:
        rows: One for each structure that encloses something.
        metrics: Their names.
        dose_description: What quantity was measured, and of what.
        cautions: Sentences on why the dose may not be that of a whole course.
        empty: The names of the ROIs that enclose nothing, such as points and placeholders.
        protocol: That which was checked.
        checks: Each of its rows' value and verdict.
        targets: Each PTV's coverage, conformity and homogeneity in physical dose, if they were asked for.
        risks: Each risk model's figure, likewise.
        facts: What a report says of the plan.
    """

    rows: Sequence[StructureDose]
    metrics: tuple[str, ...]
    dose_description: str
    cautions: tuple[str, ...] = ()
    empty: tuple[str, ...] = ()
    protocol: DoseProtocol | None = None
    checks: tuple[ConstraintCheck, ...] = ()
    targets: tuple[StructureDose, ...] = ()
    risks: tuple[RiskEstimate, ...] = ()
    facts: PlanFacts = field(default_factory=PlanFacts)

    @property
    def passes(self) -> bool:
        """Whether a protocol was checked, and no verdict is failed or unknown."""
        verdicts = {found.verdict for found in self.checks}
        return bool(verdicts) and verdicts <= {DoseVerdict.MET, DoseVerdict.VARIATION}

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

    def checks_as_json(self) -> list[dict[str, Any]]:
        """A list of objects, as `contournode dose --protocol --json` prints it."""
        return [record | {"dose": self.dose_description} for record in self._checks_with_cautions()]

    def _checks_with_cautions(self) -> list[dict[str, Any]]:
        records = (found.as_json() for found in self.checks)
        return [record | {"notes": [*record["notes"], *self.cautions]} for record in records]

    def checks_as_records(self) -> list[dict[str, Any]]:
        """Flat rows, with the columns `verdicts.CHECK_COLUMNS`."""
        return [record | {"notes": " ".join(record["notes"])} for record in self._checks_with_cautions()]

    def checks_as_csv(self) -> bytes:
        """Those records, as a CSV file in UTF-8."""
        return csv_bytes(self.checks_as_records(), CHECK_COLUMNS)


def columns_for(metrics: Sequence[str]) -> list[str]:
    return [
        *("structure", "volume_ml", *metrics, "notes", "dose", "width_mm", "shift_mm"),
        *(f"{name} {end}" for name in metrics for end in ("low", "high")),
        "outside_grid_percent",
        *(f"{name} in grid" for name in metrics),
    ]


def _rounded(value: float | None, decimals: int = 4) -> float | None:
    return None if value is None else round(value, decimals) + 0.0
