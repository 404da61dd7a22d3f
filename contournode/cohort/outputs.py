"""The spreadsheets and the summary page. Only one patient's or one structure's values are in memory at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from contournode import __version__, own_files
from contournode.anatomy.targets import TARGET_KINDS
from contournode.cohort import columns
from contournode.cohort.flags import CohortFlag, PatientFlag
from contournode.cohort.journal import Journal, PatientReport
from contournode.cohort.layout import CHECKS, DICTIONARY, PATIENTS, PICTURE, PROBLEMS, RESULTS, REVIEW, SUMMARY
from contournode.cohort.review import Outliers, PatientToReview
from contournode.dose.metrics import parse_metrics
from contournode.dose.request import DoseRequest
from contournode.dose.verdicts import DoseVerdict
from contournode.spreadsheets import plain, write_csv

SHOWN = 50
_WORST_LAST = (DoseVerdict.MET, DoseVerdict.VARIATION, DoseVerdict.UNKNOWN, DoseVerdict.FAILED)

_TEMPLATES = Environment(
    loader=ChoiceLoader([PackageLoader("contournode.cohort"), PackageLoader("contournode.dose")]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.filters["plain"] = plain


@dataclass(frozen=True)
class LooseEnds:
    """Files that are no patient's. Their names may be a patient's, so the tables only count them."""

    strays: Sequence[Path] = ()
    unused_corrections: Sequence[Path] = ()

    @property
    def sentences(self) -> list[str]:
        strays = "Damaged files, or files with no Patient ID, that are no one patient's: {:,}; export them again."
        unused = "Files in corrected/ that are damaged, or drawn on no contoured CT: {:,}; they are not used."
        found = {strays: self.strays, unused: self.unused_corrections}
        return [words.format(len(paths)) for words, paths in found.items() if paths]


@dataclass
class CohortTotals:
    loose_ends: LooseEnds
    measured: int = 0
    with_dose: int = 0
    corrected: int = 0
    incomplete: int = 0  # whose earlier result stands, since the source lacks their files
    to_review: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    verdicts: Counter[str] = field(default_factory=Counter)  # each patient's worst

    @property
    def problems(self) -> int:
        return self.causes.total()


def write_outputs(
    request: DoseRequest,
    journal: Journal,
    dates: Mapping[str, str],
    flags: Mapping[str, Sequence[PatientFlag]],
    loose_ends: LooseEnds,
) -> CohortTotals:
    """`dates` and `flags` are by label. Those flags come on top of the ones that were recorded."""
    return _OutputWriter(request, journal, dates, flags, CohortTotals(loose_ends)).write()


class _OutputWriter:
    def __init__(
        self,
        request: DoseRequest,
        journal: Journal,
        dates: Mapping[str, str],
        flags: Mapping[str, Sequence[PatientFlag]],
        totals: CohortTotals,
    ) -> None:
        self._request, self._journal, self._dates, self._flags, self._totals = request, journal, dates, flags, totals
        self._if_cut_off = {metric.name for metric in parse_metrics(request.metrics) if metric.is_of_the_hottest_part}
        self._quantities, self._check_headings = ["volume_ml", *request.metrics], columns.check_headings(request)
        self._outliers = Outliers()
        self._to_review: list[PatientToReview] = []
        self._problems: list[dict[str, str]] = []
        self._checked: dict[str, Counter[str]] = {heading: Counter() for heading in self._check_headings}
        self._codes: set[str] = set()
        self._models: set[str] = set()

    def write(self) -> CohortTotals:
        journal, request, totals = self._journal, self._request, self._totals
        targets = {name: name.partition("_")[0] in TARGET_KINDS for name in journal.structures()}
        distributions = {
            name: self._outliers.examine(journal.rows_of_structure(name), name, self._quantities, self._if_cut_off)
            for name in targets
        }
        own = [*dict.fromkeys(name for patient in journal.listed() for name in patient.own)]
        wide, headings = columns.with_own_columns(columns.patients_columns(request, targets), own)
        tables = {PATIENTS: wide, RESULTS: columns.results_columns(request), **columns.small_tables()}
        self._save(PATIENTS, (self._patient(report, headings) for report in journal.reports()), wide)
        self._save(RESULTS, journal.rows(), tables[RESULTS])
        loose = [{"problem": sentence} for sentence in totals.loose_ends.sentences]
        self._save(PROBLEMS, self._problems + loose, tables[PROBLEMS])
        to_review = sorted(self._to_review, key=lambda patient: -patient.weight)
        self._save(REVIEW, (vars(each) | {"reasons": " ".join(each.reasons)} for each in to_review), tables[REVIEW])
        if request.protocol:
            self._save(CHECKS, self._checks(), tables[CHECKS])
        else:
            own_files.remove(journal.folder.root / CHECKS, marks=journal.folder.marks)
            del tables[CHECKS]
        self._save(DICTIONARY, columns.dictionary(tables, sorted(self._codes)), columns.DICTIONARY_COLUMNS)
        totals.to_review = len(to_review)
        page = _TEMPLATES.get_template(SUMMARY).render(
            version=__version__,
            models=", ".join(sorted(self._models)),
            request=request,
            has_pseudonyms=journal.setting("pseudonyms"),
            totals=totals,
            checks=zip(request.protocol.constraints if request.protocol else (), self._checked.values(), strict=True),
            quantities=self._quantities,
            table={name: found for name, found in distributions.items() if found},
            cases=to_review[:SHOWN],
        )
        own_files.write(journal.folder.root / SUMMARY, page.encode(), marks=journal.folder.marks)
        return totals

    def _save(self, name: str, rows: Iterable[Mapping[str, object]], headings: Iterable[str]) -> None:
        with own_files.replacing(self._journal.folder.root / name, marks=self._journal.folder.marks) as draft:
            write_csv(draft, rows, list(headings))

    def _patient(self, report: PatientReport, headings: Mapping[str, str]) -> dict[str, Any]:
        """The row of patients.csv. It also counts the patient."""
        label, kept, measurement, totals = report.patient.label, report.kept, report.measurement, self._totals
        row: dict[str, Any] = {headings[name]: value for name, value in report.patient.own.items()}
        row |= {"patient_id": label, "fractions": report.patient.fractions}
        if kept is None or measurement is None:
            self._problems.append({"patient_id": label, "problem": report.problem})
            totals.causes[report.problem] += 1
            return row | {"status": "problem", "problem": report.problem}
        flags = [*measurement.flags, *self._flags.get(label, ())]
        if patient := self._outliers.to_review(label, flags, f"{kept.folder}/{PICTURE}"):
            self._to_review.append(patient)
        flags += [CohortFlag.OUTLIER.raised()] * (label in self._outliers)
        self._models.add(kept.contours.model_version)
        totals.measured += 1
        totals.with_dose += "dose" in measurement.facts
        totals.corrected += measurement.facts["contours"] == "corrected"
        totals.incomplete += CohortFlag.SOURCE_INCOMPLETE.raised() in flags
        row |= {"age_years": kept.ct.age_years, "sex": kept.ct.sex, "date": self._dates.get(label), **measurement.facts}
        row["status"] = "measured" if "dose" in measurement.facts else "no_dose"
        shown = [flag for flag in flags if flag != CohortFlag.CUT_OFF.raised(flag.structure, is_serious=False)]
        self._codes.update(flag.code for flag in shown)
        row |= {"flags": ";".join(dict.fromkeys(flag.full_code for flag in shown)), **kept.contours.calcium}
        structures = self._journal.rows_of_patient(label)
        row["cut_off"] = ";".join(name for name, own in structures.items() if own["cut_off"] == "yes")
        for name, own in structures.items():
            # The mean of part of a lung must not pass for the lung's. A cord or a liver is cut on every scan.
            is_built_of_a_part = own["contours"] == "built" and own["cut_off"] == "yes"
            is_partial = is_built_of_a_part or CohortFlag.CUT_OFF.raised(own["structure"]) in flags
            row |= {f"{name} {each}": own.get(each) for each in (self._if_cut_off if is_partial else self._quantities)}
            row[f"{name} roi"] = own["structure"]
        for risk in measurement.risks:
            heading = f"risk {risk['model']}"
            row |= {heading: risk["value"], f"{heading} low": risk["low"], f"{heading} high": risk["high"]}
            row[f"{heading} reason"] = " ".join(risk["notes"])
        return row | self._verdicts(report)

    def _checks_of(self, report: PatientReport) -> list[dict[str, Any]]:
        assert self._request.protocol and report.measurement
        blank = {"value": None, "verdict": DoseVerdict.UNKNOWN.value, "reason": "no_dose", "notes": "There is no dose."}
        return report.measurement.checks or [
            {"structure": each.structure, "metric": each.metric.name, **blank}
            for each in self._request.protocol.constraints
        ]

    def _verdicts(self, report: PatientReport) -> dict[str, Any]:
        if self._request.protocol is None:
            return {}
        row: dict[str, Any] = {}
        checks = self._checks_of(report)
        for heading, check in zip(self._check_headings, checks, strict=True):
            row |= {heading: check["value"], f"{heading} verdict": check["verdict"]}
            self._checked[heading][check["verdict"]] += 1
        worst = max((check["verdict"] for check in checks), key=_WORST_LAST.index)
        self._totals.verdicts[worst] += 1
        return row | {"protocol verdict": worst}

    def _checks(self) -> Iterator[dict[str, Any]]:
        for report in (report for report in self._journal.reports() if report.measurement):
            yield from ({"patient_id": report.patient.label, **check} for check in self._checks_of(report))
