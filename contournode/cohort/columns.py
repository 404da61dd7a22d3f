"""The columns of a study's tables, and the data dictionary that explains each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from contournode.agatston import ARTERIES, CalciumScore
from contournode.cohort.flags import CohortFlag
from contournode.cohort.layout import CHECKS, DVH, PATIENTS, PROBLEMS, RESULTS, REVIEW
from contournode.cohort.patient_list import unique_heading
from contournode.dose.metrics import Metric, MetricKind, parse_metrics
from contournode.dose.request import DoseRequest
from contournode.dose.risk import RISK_MODELS
from contournode.dose.table import columns_for
from contournode.dose.verdicts import CHECK_COLUMNS
from contournode.record.reasons import RecordNote, RecordReason
from contournode.results import FlagKind

DICTIONARY_COLUMNS = ("file", "column", "unit", "meaning")
_PROVENANCE = ("model_version", "dose_uid", "paired_by", "ct_series_uid", "folder", "contours", "flag_codes")
_UNITS = {"gy": "Gy", "cgy": "cGy", "eqd2gy": "Gy", "cc": "ml"}
_VERDICTS = "met, variation (the aim is missed), failed or unknown"


@dataclass(frozen=True)
class TableColumn:
    meaning: str
    unit: str = ""


Columns = dict[str, TableColumn]

_PATIENT = {
    "patient_id": TableColumn("The Patient ID or, in a study with pseudonyms, the pseudonym. Import it as text."),
    "status": TableColumn("measured, no_dose (volumes only), or problem (no result)."),
    "age_years": TableColumn("The age on the day of the planning CT.", "years"),
    "sex": TableColumn("F, M or O, as the CT states it."),
    "date": TableColumn("The day of the planning CT, as YYYY-MM-DD. With pseudonyms it is in the key file only."),
    "plans": TableColumn("The label of each plan in the dose, joined by +. With pseudonyms, a code for each label."),
    "prescription_gy": TableColumn("The physical dose that the RTPLANs prescribe, added over the plans.", "Gy"),
    "fractions": TableColumn("The number of fractions: from the patient list, or --fractions, or else the RTPLANs."),
    "dose": TableColumn("Whether the figures are physical dose or EQD2, and of which plans."),
    "contours": TableColumn("Whose organs were measured: automatic, or corrected (from the folder corrected)."),
}
_LAST = {
    "agatston": TableColumn("The coronary calcium score, on the automatic contours. Empty if the CT gives none."),
    **{f"agatston {artery}": TableColumn(f"The part of that score in {artery}.") for artery in ARTERIES},
    "agatston_note": TableColumn("Why there is no score, or why it may be too low or too high."),
    "cut_off": TableColumn(
        "The structures that the scan shows only in part, with semicolons between. For one that is often cut, such as "
        "the cord or the liver, the figures are of the part that is drawn. For one that should be whole, such as a "
        "lung, only those of its hottest part are given."
    ),
    "flags": TableColumn("Codes with semicolons between, each perhaps with :structure. This file lists the codes."),
    "problem": TableColumn("Why the patient has no result."),
}
_ROW = {
    "patient_id": _PATIENT["patient_id"],
    "structure": TableColumn("The ROI's name, or the protocol's."),
    "volume_ml": TableColumn("The volume that is drawn.", "ml"),
    "flags": TableColumn("Reasons to check this structure or patient, in words."),
    "flag_codes": TableColumn("The codes of this row's flags, with spaces between."),
    "cut_off": TableColumn("yes if the structure goes on past what is drawn, so that its mean is not the organ's."),
    "notes": TableColumn("What limits the figures, in words."),
    "dose": _PATIENT["dose"],
    "width_mm": TableColumn("The diameter with which a coronary, valve or node was drawn.", "mm"),
    "shift_mm": TableColumn("The position error of such a small structure.", "mm"),
    "outside_grid_percent": TableColumn("The part outside the dose grid. Above 0.5, the dose is unknown.", "%"),
    "model_version": TableColumn("The models that drew the automatic contours."),
    "dose_uid": TableColumn("The SOP Instance UID of each RTDOSE that counts, or its stand-in with pseudonyms."),
    "paired_by": TableColumn("How the dose was tied to the CT: references, or frame of reference."),
    "ct_series_uid": TableColumn("The Series Instance UID of the CT, or its stand-in with pseudonyms."),
    "folder": TableColumn("Where the patient's RTSTRUCT, picture and DVHs are."),
    "contours": TableColumn("Whose contour: automatic, corrected, clinic (a target), or built for the protocol."),
    "metric": TableColumn("The metric that the protocol limits, with its unit."),
    "value": TableColumn("Its value. Empty if it is unknown."),
    "verdict": TableColumn(f"{_VERDICTS}."),
    "aim": TableColumn("The protocol's aim."),
    "limit": TableColumn("The protocol's limit."),
    "low": TableColumn("The least value of a small structure, when it is moved by its position error."),
    "high": TableColumn("The greatest such value."),
    "range_crosses_limit": TableColumn("True if that range reaches past the limit."),
    "rois": TableColumn("The ROIs that were measured for the protocol's structure."),
    "reason": TableColumn("A code for why the verdict is unknown."),
    "source": TableColumn("Where the protocol's row comes from."),
    "problem": _LAST["problem"],
    "reasons": TableColumn("The patient's serious flags and outlying values."),
    "picture": TableColumn("The picture of the automatic contours."),
}


def calcium_cells(score: CalciumScore) -> dict[str, float | str | None]:
    by_artery = {f"agatston {artery}": own for artery, own in score.by_artery.items()}
    return {"agatston": score.agatston, **by_artery, "agatston_note": score.message}


def _unit(metric: Metric) -> str:
    return _UNITS.get(metric.unit, metric.unit)


def _metric_column(metric: Metric, request: DoseRequest, of: str) -> TableColumn:
    volume, dose = (f"{metric.number:g} {_UNITS.get(unit, unit)}" for unit in (metric.volume_unit, metric.dose_unit))
    dose += " of the prescription" * (metric.dose_unit == "%")
    meaning = {
        MetricKind.MEAN: f"The mean dose to {of}",
        MetricKind.MAX: f"The greatest dose in {of}",
        MetricKind.MIN: f"The least dose in {of}",
        MetricKind.D: f"The least dose in the hottest {volume} of {of}",
        MetricKind.DC: f"The greatest dose in the coldest {volume} of {of}",
        MetricKind.V: f"The volume of {of} that gets {dose} or more",
        MetricKind.CV: f"The volume of {of} that gets less than {dose}",
        MetricKind.CI: f"The volume of the prescription isodose over that of {of}",
        MetricKind.R50: f"The volume of the 50% isodose over that of {of}",
        MetricKind.D2CM: f"The greatest dose 2 cm or more from {of}",
        MetricKind.HI: f"(D2% - D98%) / D50% of {of}",
    }[metric.kind]
    terms = "physical dose"
    if request.alpha_beta_gy and not metric.is_always_physical:
        terms = f"EQD2 with alpha/beta {request.alpha_beta_gy:g} Gy"
    return TableColumn(f"{meaning}, in {terms}. Empty if it is unknown.", _unit(metric))


def results_columns(request: DoseRequest) -> Columns:
    table, known = columns_for(request.metrics), dict(_ROW)
    for metric in parse_metrics(request.metrics):
        name, unit = metric.name, _unit(metric)
        known[name] = _metric_column(metric, request, "the structure")
        known[f"{name} low"] = TableColumn(f"The least {name} of a small structure, moved by shift_mm.", unit)
        known[f"{name} high"] = TableColumn(f"The greatest {name} of a small structure, moved by shift_mm.", unit)
        known[f"{name} in grid"] = TableColumn(f"{name} of the part in the dose grid, if the whole is not.", unit)
    split = table.index("notes")
    return {
        name: known[name] for name in ("patient_id", *table[:split], "flags", "cut_off", *table[split:], *_PROVENANCE)
    }


def check_headings(request: DoseRequest) -> list[str]:
    """In patients.csv, for each row of the protocol."""
    headings: list[str] = []
    for each in request.protocol.constraints if request.protocol else ():
        headings.append(unique_heading(f"protocol {each.structure} {each.metric.name}", headings))
    return headings


def patients_columns(request: DoseRequest, structures: Mapping[str, bool]) -> Columns:
    """Without the user's own. `structures` says of each whether it is a target."""
    columns, metrics = dict(_PATIENT), parse_metrics(request.metrics)
    for name, is_target in structures.items():
        of = f"the target in the column {name} roi" if is_target else name
        if is_target:
            columns[f"{name} roi"] = TableColumn(
                "The target's own name. Of several of a kind, one that has just the kind's name is first, "
                "and the others follow by falling mean dose."
            )
        columns[f"{name} volume_ml"] = TableColumn(f"The volume of {of}, as far as it is drawn.", "ml")
        for metric in (metric for metric in metrics if is_target or not metric.is_for_targets):
            columns[f"{name} {metric.name}"] = _metric_column(metric, request, of)
    if protocol := request.protocol:
        columns["protocol verdict"] = TableColumn("The worst verdict, in the order met, variation, unknown, failed.")
        for heading, each in zip(check_headings(request), protocol.constraints, strict=True):
            bounds = " and ".join(map(str, each.bounds))
            columns[heading] = TableColumn(f"The value that {protocol.name} holds to {bounds}.", _unit(each.metric))
            columns[f"{heading} verdict"] = TableColumn(f"{_VERDICTS}; {CHECKS} has the reason.")
    for model in RISK_MODELS if request.risk else ():
        meaning = f"{model.outcome}, as found in {model.population}. Empty outside {model.validity}."
        columns[f"risk {model.name}"] = TableColumn(meaning, model.quantity)
        needs = " It needs the column risk_factors in the patient list." * model.takes_factors
        columns[f"risk {model.name} reason"] = TableColumn(f"Why that model gives no figure.{needs}")
        for end in ("low", "high") if model.interval else ():
            columns[f"risk {model.name} {end}"] = TableColumn(f"The {end} end of its 95% interval.", model.quantity)
    return columns | _LAST


def with_own_columns(columns: Columns, own: Sequence[str]) -> tuple[Columns, dict[str, str]]:
    """They follow the ID. Also gives the heading of each, which differs only where the table has that one already."""
    taken = {name.casefold() for name in columns}
    headings: dict[str, str] = {}
    for name in own:
        headings[name] = unique_heading(
            f"list {name}" if name.casefold() in taken else name, [*columns, *headings.values()]
        )
    added = {heading: TableColumn(f"The column {name} of your patient list.") for name, heading in headings.items()}
    return {"patient_id": columns["patient_id"]} | added | columns, headings


def small_tables() -> dict[str, Columns]:
    names = {
        CHECKS: ("patient_id", *CHECK_COLUMNS),
        PROBLEMS: ("patient_id", "problem"),
        REVIEW: ("patient_id", "reasons", "picture"),
    }
    return {file: {name: _ROW[name] for name in columns} for file, columns in names.items()}


def dictionary(tables: Mapping[str, Columns], codes: Sequence[str]) -> Iterator[dict[str, str]]:
    """A row for each column, and one for each of the flags' codes that occur."""
    dvh = {
        "Dose[Gy]": TableColumn("The dose, physical or EQD2 as in the column dose.", "Gy"),
        "STRUCTURE [%]": TableColumn("The part of each structure that is known to get that dose or more.", "%"),
    }
    for file, columns in {**tables, f"patients/ID/{DVH}": dvh}.items():
        for name, column in columns.items():
            yield {"file": file, "column": name, "unit": column.unit, "meaning": column.meaning}
    meanings = {kind.value: kind.sentence for kind in FlagKind}
    meanings |= {reason.name.lower(): str(RecordNote(reason, "[as results.csv names it]")) for reason in RecordReason}
    meanings |= {flag.name.lower(): flag.value for flag in CohortFlag}
    for code in codes:
        meaning = meanings.get(code, f"See the column flags of {RESULTS}.")
        yield {"file": PATIENTS, "column": f"flags = {code}", "unit": "code", "meaning": meaning}
