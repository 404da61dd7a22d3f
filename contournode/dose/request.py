"""The one way from doses, structures, metrics and a protocol to a table: for the command, the node and cohorts."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from math import isfinite
from os import PathLike
from pathlib import Path

from contournode.anatomy.targets import target_kind
from contournode.cores import side_by_side
from contournode.dose.caveats import Caveat, CaveatKind
from contournode.dose.dosimeter import DoseSample, Dosimeter
from contournode.dose.grids import Dose, read_dose
from contournode.dose.matching import RoiFinder, RoiMatch
from contournode.dose.metrics import TARGET_METRICS, USUAL_METRICS, Metric, parse_metrics
from contournode.dose.outlines import Outlines, is_body, outlines_of_result, read_structures
from contournode.dose.protocol import DoseProtocol, read_protocol
from contournode.dose.risk import RISK_FACTORS, RISK_MODELS, estimate
from contournode.dose.table import DoseTable, PlanFacts, StructureDose
from contournode.dose.verdicts import check
from contournode.errors import ConfigError, ContournodeError
from contournode.folders import AnyPath
from contournode.formats.dicom.files import printable
from contournode.record.reasons import RecordNote, RecordReason
from contournode.results import StructureSet
from contournode.text_files import brief

Structures = AnyPath | StructureSet | Iterable[Outlines]


@dataclass(frozen=True)
class DoseRequest:
    """What to measure. One request serves any number of patients.

    Attributes:
        metrics: For every structure, as TG-263 writes them. With none, only the protocol's structures are measured.
        protocol: From `read_protocol`.
        prescription_gy: The physical dose that 100% means. Without it, the RTPLAN's.
        alpha_beta_gy: With it the metrics and DVHs are in EQD2. A protocol's limits in Gy stay physical.
        fractions: Their number, for EQD2 and the protocol. Without it, the RTPLAN's.
        conformity: Also give the coverage, conformity and homogeneity of each PTV.
        risk: Also give the published risk models.
        risk_factors: The patient's, for the model that takes them, from `risk.RISK_FACTORS`.

    Raises:
        ConfigError: One of these is wrong.
    """

    metrics: tuple[str, ...] = tuple(USUAL_METRICS.split(","))
    protocol: DoseProtocol | None = None
    prescription_gy: float | None = None
    alpha_beta_gy: float | None = None
    fractions: int | None = None
    conformity: bool = False
    risk: bool = False
    risk_factors: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.metrics or not (self.protocol or self.risk):
            object.__setattr__(self, "metrics", tuple(metric.name for metric in parse_metrics(self.metrics)))
        if self.prescription_gy is not None and not (isfinite(self.prescription_gy) and 0 < self.prescription_gy < 400):
            raise ConfigError(f"The prescription cannot be {self.prescription_gy:g} Gy; give the course's dose in Gy.")
        if self.alpha_beta_gy is None and any(metric.dose_unit == "eqd2gy" for metric in self._metrics):
            raise ConfigError("A metric in EQD2Gy needs an alpha/beta; state that, or write the metric in Gy.")
        if unknown := [factor for factor in self.risk_factors if factor not in RISK_FACTORS]:
            raise ConfigError(f"{brief(unknown[0])} is not a risk factor; choose from {', '.join(RISK_FACTORS)}.")
        stated = set(self.risk_factors)
        if {"smoker", "former-smoker"} <= stated or {"none"} < stated:
            raise ConfigError(f"The risk factors {' and '.join(sorted(stated))} cannot all apply; leave one out.")

    @property
    def _metrics(self) -> list[Metric]:
        return parse_metrics(self.metrics) if self.metrics else []

    def need_prescription(self, dose: Dose) -> None:
        """Raise ConfigError if a metric would be unknown for want of the prescription, which the user can state."""
        relative = [metric.name for metric in self._metrics if metric.needs_prescription]
        if relative and not (self.prescription_gy or dose.prescription_gy):
            raise ConfigError(
                f"{brief(relative[0])} is relative to the prescribed dose, which no plan gives; state it."
            )

    def measure(
        self,
        structures: Structures,
        dose: Dose,
        *,
        kept: MutableMapping[str, DoseSample] | None = None,
    ) -> DoseTable:
        """Measure one dose on one set of structures.

        Args:
            structures: An RTSTRUCT file, the result of `contournode.contour`, or outlines from `read_structures`.
            dose: From `read_dose`.
            kept: Samples of these same structures in this same dose. Those that it lacks are added to it.

        Raises:
            ContournodeError: The file cannot be read, the dose is in another frame of reference, or it has no EQD2.
        """
        rois, left_out = _in_frame(_outlines(structures), dose.frame_of_reference_uid)
        alpha_beta_gy = self.alpha_beta_gy if self.alpha_beta_gy is not None else dose.alpha_beta_gy
        dosimeter = Dosimeter(
            replace(dose, eqd2=None, phases=()),
            self.fractions or (dose.eqd2.fractions if dose.eqd2 else None),
            self.prescription_gy or dose.prescription_gy,
            next((own for own in rois if own.rings and is_body(own)), None),
            {} if kept is None else kept,
        )
        shown, finder = dosimeter.dose(alpha_beta_gy), RoiFinder(rois)
        constraints = self.protocol.constraints if self.protocol else ()
        checks = tuple(check(each, finder.find(each.structure), dosimeter, alpha_beta_gy) for each in constraints)
        listed = {own.name: RoiMatch((own,)) for own in rois if self.metrics and own.rings}
        for found in checks:
            if (match := found.match) and all(match.key != other.key for other in listed.values()):
                name = found.structure if match.is_built else match.recipe
                listed[
                    f"{name} (built)"
                    if any(own.rings and own.name == name for own in rois) and match.is_built
                    else name
                ] = match
        rows = _rows(listed, self._metrics, dosimeter, alpha_beta_gy)
        ptvs = {own.name: RoiMatch((own,)) for own in rois if self.conformity and target_kind(own.structure) == "PTV"}
        has_prescription = bool(dosimeter.prescription_gy)
        target_metrics = [
            each for each in parse_metrics(TARGET_METRICS) if has_prescription or not each.needs_prescription
        ]
        is_mixed = alpha_beta_gy and any(metric.is_always_physical for metric in self._metrics)
        facts = PlanFacts.of(shown, dosimeter, rois, is_prescription_stated=bool(self.prescription_gy))
        return DoseTable(
            rows,
            self.metrics,
            shown.description,
            (*shown.cautions, *left_out, *[str(Caveat(CaveatKind.PERCENT_IS_PHYSICAL))] * bool(is_mixed)),
            tuple(own.name for own in rois if self.metrics and all(row.structure.name != own.name for row in rows)),
            self.protocol,
            checks,
            _rows(ptvs, target_metrics, dosimeter, None),
            tuple(estimate(model, finder, dosimeter, self.risk_factors) for model in RISK_MODELS if self.risk),
            facts,
        )


def _outlines(structures: Structures) -> list[Outlines]:
    if isinstance(structures, StructureSet):
        return outlines_of_result(structures)
    return read_structures(Path(structures)) if isinstance(structures, str | PathLike) else list(structures)


def _in_frame(rois: Sequence[Outlines], frame_of_reference_uid: str) -> tuple[list[Outlines], list[str]]:
    """Those that can be measured, and a sentence on the rest. A set may also hold ROIs that were drawn on an MR."""
    others = [own for own in rois if own.rings and own.frame_of_reference_uid not in (None, frame_of_reference_uid)]
    if others and len(others) == sum(bool(own.rings) for own in rois):
        raise ContournodeError(
            f"The ROI {printable(others[0].name)} is in another frame of reference than the dose; "
            "give the dose that was calculated on the same CT."
        )
    note = RecordNote(RecordReason.OTHER_FRAME_ROIS, ", ".join(printable(own.name) for own in others))
    return [own for own in rois if all(own is not other for other in others)], [str(note)] if others else []


def _rows(
    listed: Mapping[str, RoiMatch], metrics: Sequence[Metric], dosimeter: Dosimeter, alpha_beta_gy: float | None
) -> tuple[StructureDose, ...]:
    rows, samples = [], side_by_side(lambda rois: dosimeter.sample(rois, alpha_beta_gy), listed.values())
    for (name, rois), sample in zip(listed.items(), samples, strict=True):
        if sample.volume_ml is None:
            continue
        structure = replace(rois.united[0].structure, name=name)
        is_target = target_kind(structure) is not None
        readings = {
            metric.name: dosimeter.read(rois, metric, alpha_beta_gy)
            for metric in metrics
            if is_target or not metric.is_for_targets
        }
        unknown: dict[str, float | None] = dict.fromkeys(metric.name for metric in metrics)
        values = unknown | {metric: reading.value for metric, reading in readings.items()}
        rows.append(
            StructureDose(
                structure,
                sample.volume_ml or None,
                values if sample.is_in_grid else unknown,
                sample.dvh,
                sample.outside_percent,
                values if sample.dvh and not sample.is_in_grid else {},
                sample.width_mm,
                sample.shift_mm if sample.is_in_grid else None,
                {metric: reading.range for metric, reading in readings.items() if reading.range},
                (*rois.caveats, *(each for reading in readings.values() for each in reading.caveats), *sample.caveats),
                rois.is_automatic,
                rois.recipe,
                None if rois.is_built else rois.united[0].standard_name,
                tuple(metric for metric in unknown if metric not in readings),
            )
        )
    return tuple(rows)


def dose_table(
    structures: Structures,
    dose: Dose | AnyPath,
    metrics: str | Iterable[str] = USUAL_METRICS,
    *,
    prescription_gy: float | None = None,
    known_as: Mapping[str, str] | None = None,
    protocol: DoseProtocol | AnyPath | None = None,
    fractions: int | None = None,
) -> DoseTable:
    """Measure the dose to every structure, and perhaps check it against a protocol. `DoseRequest` has more options.

    Args:
        structures: An RTSTRUCT file from any system, or the result of `contournode.contour`.
        dose: From `read_dose`, or a path for it to read.
        metrics: As TG-263 writes them, in a list or with commas between.
        prescription_gy: What 100% means in a metric such as V95%[%]. Without it, the RTPLAN's prescription.
        known_as: The standard name of each structure that is under a name of its own.
        protocol: A shipped protocol's name, or a CSV file. The table's `checks` then has each row's verdict.
        fractions: Their number, for a protocol that states one, where there is no RTPLAN.

    Raises:
        ContournodeError: A file cannot be read, a metric is unknown, or the dose is in another frame of reference.
    """
    request = DoseRequest(
        tuple(metric.name for metric in parse_metrics(metrics)),
        protocol if protocol is None or isinstance(protocol, DoseProtocol) else read_protocol(protocol),
        prescription_gy,
        dose.alpha_beta_gy if isinstance(dose, Dose) else None,
        fractions,
    )
    dose = dose if isinstance(dose, Dose) else read_dose(dose)
    request.need_prescription(dose)
    rois = [replace(own, known_as=(known_as or {}).get(own.name, own.known_as)) for own in _outlines(structures)]
    return request.measure(rois, dose)
