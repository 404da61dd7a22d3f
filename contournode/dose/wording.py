"""A dose table as people read it. It is made of plain values, so that the node can keep it and show it later."""

from collections import Counter
from collections.abc import Sequence
from math import floor
from typing import Any

import numpy as np

from contournode import __version__
from contournode.anatomy.targets import target_kind
from contournode.dose.chart import Json, curve_colors, round_step
from contournode.dose.risk import RiskEstimate
from contournode.dose.table import DoseTable, StructureDose
from contournode.dose.verdicts import ConstraintCheck, DoseVerdict
from contournode.geometry.grids import Floats
from contournode.spreadsheets import plain

SECOND_HAND = (
    "The limits of a shipped protocol are second-hand. The clinic must compare them with the original before use."
)
_RISK_NOTES = (
    "These describe the published groups, and are no prediction for this patient. A ratio is to no dose to the heart.",
    "In brackets is the figure at each end of the 95% interval of the model's slope.",
)
_FIRST_SHOWN = ("Heart", "Lung_L", "Lung_R", "Esophagus", "SpinalCord", "A_LAD")
_FEW_CURVES = 12


def as_report(table: DoseTable) -> Json:
    """All that the terminal, the job's page and the chart report show. It does not name the patient."""
    return {
        "dose_uids": list(table.facts.dose_uids),
        "structures": table.as_json(),
        "checks": table.checks_as_json() if table.protocol else None,
        "facts": _facts(table),
        "cautions": list(table.cautions),
        "text": metrics_text(table),
        "check_text": checks_text(table),
        "target_text": _rows_text(table.targets, list(table.targets[0].values)) if table.targets else None,
        "risk_text": risks_text(table.risks),
        "histogram": _dvh_text(table),
        "curves": _curves(table),
    }


def metrics_text(table: DoseTable) -> Json:
    text = _rows_text(table.rows, table.metrics)
    empty = [f"These enclose nothing, and are left out: {', '.join(table.empty)}."] * bool(table.empty)
    return text | {"description": f"{table.dose_description}.", "notes": [*table.cautions, *text["notes"], *empty]}


def _rows_text(rows: Sequence[StructureDose], metrics: Sequence[str]) -> Json:
    has_widths = any(row.width_mm for row in rows)
    cells = [
        [
            [row.structure.name],
            [_figure(row.volume_ml)],
            *[[_figure(row.width_mm, 1)] if row.width_mm else []] * has_widths,
            *(_cell(row, name) for name in metrics),
        ]
        for row in rows
    ]
    notes = []
    if any(row.values_in_grid for row in rows):
        notes.append("A value with * is that of the part inside the dose grid, and not of the whole structure.")
    if shifts := [f"{row.structure.name} {row.shift_mm:g} mm" for row in rows if row.ranges]:
        notes.append(f"In brackets is the range when a structure is moved by its position error: {', '.join(shifts)}.")
    names_by_note: dict[str, list[str]] = {}
    for row in rows:
        for note in row.notes:
            names_by_note.setdefault(note, []).append(row.structure.name)
    notes += [f"{', '.join(names)}: {note}" for note, names in names_by_note.items()]
    return {
        "headings": ["Structure", "Volume ml", *["Width mm"] * has_widths, *metrics],
        "rows": [[" ".join(parts) for parts in row] for row in cells],
        "cell_parts": cells,  # for a page that sets a range below its figure
        "notes": notes,
    }


def _figure(value: float | None, decimals: int = 2) -> str:
    return "unknown" if value is None else f"{value:z.{decimals}f}"


def _cell(row: StructureDose, metric: str) -> list[str]:
    """The figure, and its range if it has one."""
    if metric in row.not_applicable:
        return []
    if (inside := row.values_in_grid.get(metric)) is not None:
        return [f"{_figure(inside)}*"]
    ends = row.ranges.get(metric)
    return [_figure(row.values[metric]), *([f"({ends[0]:z.1f}-{ends[1]:z.1f})"] if ends else [])]


def checks_text(table: DoseTable) -> Json | None:
    if table.protocol is None:
        return None
    counts = Counter(found.verdict for found in table.checks)
    worst_first = (DoseVerdict.FAILED, DoseVerdict.UNKNOWN, DoseVerdict.VARIATION, DoseVerdict.MET)
    notes = list(dict.fromkeys(str(caveat) for found in table.checks for caveat in found.caveats))
    sources = dict.fromkeys(filter(None, (found.constraint.source for found in table.checks)))
    is_eqd2 = table.facts.alpha_beta_gy is not None
    return {
        "protocol": table.protocol.name,
        "summary": ", ".join(f"{counts[verdict]} {verdict}" for verdict in worst_first if counts[verdict]),
        "worst": next(verdict.value for verdict in worst_first if counts[verdict]),
        "headings": ["Structure", "Metric", "Value", "Aim", "Limit", "Verdict", "ROIs", "Notes"],
        "rows": [_check_cells(found, notes) for found in table.checks],
        "verdicts": [found.verdict.value for found in table.checks],
        "notes": [f"[{number}] {note}" for number, note in enumerate(notes, 1)],
        "warnings": [SECOND_HAND] * table.protocol.is_shipped
        + ["Limits in Gy are checked on the physical dose, and only those in EQD2Gy on the EQD2."] * is_eqd2,
        "sources": list(sources),
    }


def _check_cells(found: ConstraintCheck, notes: Sequence[str]) -> list[str]:
    constraint, match = found.constraint, found.match
    return [
        found.structure,
        found.metric,
        _checked_figure(found) + (f" ({found.range[0]:z.1f}-{found.range[1]:z.1f})" if found.range else ""),
        str(constraint.aim or ""),
        str(constraint.limit or ""),
        found.verdict.value + ", but the range crosses the limit" * found.range_crosses_limit,
        match.recipe + " (automatic)" * match.is_automatic if match else "",
        " ".join(f"[{notes.index(str(caveat)) + 1}]" for caveat in found.caveats),
    ]


def _checked_figure(found: ConstraintCheck) -> str:
    """With as many decimals as it takes to be on the right side of its limit."""
    if (value := found.value) is None:
        return ""
    bounds = found.constraint.bounds
    agrees = (
        n for n in range(2, 9) if all(each.holds_for(round(value, n)) == each.holds_for(value) for each in bounds)
    )
    return _figure(value, next(agrees, 9))


def risks_text(risks: Sequence[RiskEstimate]) -> Json | None:
    def figure(risk: RiskEstimate) -> str:
        if risk.value is None:
            return "no figure"
        is_percent = risk.model.quantity.startswith("%")
        value, *ends = (f"{each:.{1 if is_percent else 2}f}" for each in (risk.value, *(risk.interval or ())))
        interval = f" ({'-'.join(ends)})" if ends else " (no interval is known)"
        return f"{value}%{interval}" if is_percent else f"{risk.model.quantity} {value}{interval}"

    rows = [
        [each.model.name, each.model.outcome, f"{each.model.structure} {_figure(each.mean_gy)}", figure(each)]
        for each in risks
    ]
    notes = [
        f"{each.model.name} is from {each.model.population}, and holds for {each.model.validity}."
        + (f" It gives no figure here. {each.reason}" if each.reason else "")
        for each in risks
    ]
    headings = ["Model", "Outcome", "Mean dose, Gy", "Estimate"]
    return {"headings": headings, "rows": rows, "notes": [*_RISK_NOTES, *notes]} if risks else None


def _facts(table: DoseTable) -> list[list[str]]:
    facts = table.facts

    def figure(value: float | None, unit: str, is_stated: bool) -> str:
        return f"{value:g}{unit}, {'as stated' if is_stated else 'from the RTPLAN'}" if value else "Not known"

    plans = [
        f"{label or 'A plan'}: {f'{gy:g} Gy' if gy else 'an unknown dose'} in {fractions or 'an unknown number of'} "
        f"fraction{'s' * (fractions != 1)}"
        for label, fractions, gy in facts.plans
    ]
    automatic = sum(row.is_automatic for row in table.rows)
    whose = "Automatic, by contournode" if 0 < automatic == len(table.rows) else "The clinic's own"
    if 0 < automatic < len(table.rows):
        whose += f", and {automatic} automatic ones by contournode"
    sets = [
        f"structure set {label or 'without a label'}, {approval.lower() or 'approval not stated'}"
        for label, approval in facts.structure_sets
    ]
    models = [f"models {', '.join(facts.model_versions)}"] * bool(facts.model_versions)
    return [
        ["Dose", table.dose_description],
        *[["Plans", "; ".join(plans)]] * (len(plans) > 1),
        ["Prescription", figure(facts.prescription_gy, " Gy", facts.is_prescription_stated)],
        ["Fractions", figure(facts.fractions, "", facts.are_fractions_stated)],
        ["Contours", "; ".join([whose, *sets])],
        ["Versions", ", ".join([f"contournode {__version__}", *models])],
    ]


def dvh_percents(table: DoseTable, steps: int) -> tuple[Floats, dict[str, Floats]]:
    """Common doses, and the percentage of each whole structure that is known to get each of them."""
    measured = [(row, row.dvh) for row in table.rows if row.dvh]
    most_gy = max((dvh.gy[-1] for _, dvh in measured), default=1)
    step_gy = round_step(most_gy, steps)
    gy = step_gy * np.arange(floor(most_gy / step_gy) + 2, dtype=np.float64)
    return gy, {row.structure.name: 100 * dvh.ml_with_each(gy) / (row.volume_ml or np.nan) for row, dvh in measured}


def dvh_records(table: DoseTable) -> list[dict[str, float]]:
    """Every DVH, as a row for each dose with a column for each structure."""
    gy, curves = dvh_percents(table, 1000)
    return [
        {"Dose[Gy]": float(dose), **{f"{name} [%]": float(percent[at]) for name, percent in curves.items()}}
        for at, dose in enumerate(gy)
    ]


def _dvh_text(table: DoseTable) -> list[Any]:
    """For a terminal: headings, and each structure's percentage at a dozen doses."""
    gy, curves = dvh_percents(table, 16)
    rows = [
        [name + "*" * bool(table[name].values_in_grid), *(f"{share:.1f}" for share in percent[1:])]
        for name, percent in curves.items()
    ]
    return [["DVH, % with", *(f"{dose:g} Gy" for dose in gy[1:])], rows]


def _curves(table: DoseTable) -> Json:
    """Of many, only the targets and the protocol's structures, or else the main organs, are shown at first."""
    gy, curves = dvh_percents(table, 400)
    checked = {found.match.recipe for found in table.checks if found.match}

    def is_shown(row: StructureDose) -> bool:
        is_main = row.rois in checked if checked else len(curves) <= _FEW_CURVES or row.standard_name in _FIRST_SHOWN
        return is_main or target_kind(row.structure) in ("PTV", "GTV")

    rows = [row for row in table.rows if row.structure.name in curves]
    has_choice = any(map(is_shown, rows))
    shown_first = sorted(rows, key=lambda row: not is_shown(row))
    colors = curve_colors({row.structure.name: row.structure.color for row in shown_first})
    lines = [
        {
            "name": plain(row.structure.name),
            "color": colors[row.structure.name],
            "ml": round(row.volume_ml or 0, 3),
            "is_partial": bool(row.values_in_grid),
            "is_shown": is_shown(row) or not has_choice,
            "percent": [*np.trim_zeros(curves[row.structure.name].round(2), "b").tolist(), 0],
        }
        for row in rows
    ]
    title = "Dose" if table.facts.alpha_beta_gy is None else f"EQD2 (alpha/beta {table.facts.alpha_beta_gy:g} Gy)"
    return {"title": title, "step_gy": float(gy[1]), "most_gy": float(gy[-1]), "lines": lines}
