"""One patient's rows, from what the study has kept. It needs no CT, no model and no source."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from contournode import __version__, own_files
from contournode.anatomy.catalogue import Extent, entry_for
from contournode.anatomy.structures import organ_name
from contournode.anatomy.targets import target_kind
from contournode.cohort.corrected import CorrectedSet
from contournode.cohort.flags import CohortFlag, PatientFlag
from contournode.cohort.identifiers import Alias
from contournode.cohort.journal import PatientMeasurement
from contournode.cohort.kept import DOSES, SAMPLES, TARGETS, KeptPatient
from contournode.cohort.layout import DVH, CohortFolder, digest
from contournode.cohort.patient_list import unique_heading
from contournode.cohort.samples import PatientSamples, load_samples, save_samples
from contournode.dose.caveats import Caveat, CaveatKind
from contournode.dose.grids import read_dose
from contournode.dose.outlines import Outlines, cut_as_before, is_body, read_structures
from contournode.dose.request import DoseRequest
from contournode.dose.sampling import scan_lines_of
from contournode.dose.table import DoseTable
from contournode.dose.wording import dvh_records
from contournode.errors import ContournodeError
from contournode.geometry.grids import SliceStack
from contournode.spreadsheets import csv_bytes

AUTOMATIC, CORRECTED, CLINIC, BUILT = "automatic", "corrected", "clinic", "built"


def measured_for(request: DoseRequest, kept: KeptPatient, corrected: Iterable[CorrectedSet] = ()) -> str:
    """Text that changes with anything that a patient's rows rest on."""
    asked = (request.metrics, request.alpha_beta_gy, request.fractions, request.protocol, request.risk)
    own = (
        kept.contours.file,
        kept.treatment.folder,
        kept.treatment.paired_by,
        kept.treatment.folder and kept.treatment.flags,
    )
    return digest(*asked, *request.risk_factors, *own, *sorted(each.digest for each in corrected))


@dataclass(frozen=True)
class PatientMeasurer:
    folder: CohortFolder
    alias: Alias
    kept: KeptPatient
    corrected: Sequence[CorrectedSet]

    @property
    def _hidden(self) -> Path:
        return self.folder.kept(self.alias.label)

    def measure(self, request: DoseRequest, dvh_for: str) -> PatientMeasurement:
        """`dvh_for` tells what the saved DVHs are of. Raises ContournodeError for this patient alone."""
        treatment, contours = self.kept.treatment, self.kept.contours
        if len(self.corrected) > 1:
            raise ContournodeError(
                f"There are {len(self.corrected)} sets for this CT in corrected/; leave one of them."
            )
        if not treatment.folder:
            raise ContournodeError(
                "Version 0.2.0 kept no dose to measure again; run this once with the export or PACS."
            )
        doses = self._hidden / treatment.folder / DOSES
        if not (doses.is_dir() and (self._hidden / contours.file).is_file()):
            raise ContournodeError(f"The patient's kept files are gone; delete {self.kept.folder} to start afresh.")
        key = digest(__version__, contours.file, treatment.folder)
        set_key = digest(*(each.digest for each in self.corrected))
        samples = stored = load_samples(self._hidden / SAMPLES, key)
        if samples is None or samples.set_key != set_key:
            samples = self._structures(set_key)
            samples.doses.update(stored.doses_of_unchanged(samples.outlines) if stored else {})
        sampled, table = len(samples.doses), None
        if any(doses.iterdir()):
            table = request.measure(samples.outlines, read_dose(doses, add_plans=True), kept=samples.doses)
        if samples is not stored or len(samples.doses) > sampled:
            save_samples(self._hidden / SAMPLES, key, samples)
        dvh_now = digest(key, set_key, table.dose_description, *table) if table else ""
        self._save_dvhs(table, is_saved=dvh_now == dvh_for)
        flags = self._flags(samples, table)
        return PatientMeasurement(
            self._rows(samples, table, flags),
            flags,
            {"contours": CORRECTED if self.corrected else AUTOMATIC} | (_of_plans(table) if table else {}),
            table.checks_as_records() if table else [],
            [risk.as_json() for risk in table.risks] if table else [],
            dvh_now,
        )

    def _structures(self, set_key: str) -> PatientSamples:
        """The automatic or the corrected ones, and then the clinic's targets of each kind that those lack."""
        contours, flags = self.kept.contours, []
        stack = SliceStack.from_json(contours.slices) if contours.slices else None
        if self.corrected:
            own = self.corrected[0].outlines(self.kept.ct, stack, self.alias, contours.known_as)
            if contours.cut and (automatic := self._hidden / contours.file).exists():
                own = cut_as_before(own, read_structures(automatic, stack, contours.known_as))
        else:
            own = read_structures(self._hidden / contours.file, stack, contours.known_as)
        cut = Caveat(CaveatKind.CUT)
        is_known_cut = not self.corrected or stack is None
        own = [
            replace(each, caveats=(cut, *each.caveats))
            if is_known_cut and each.name in contours.cut and not each.is_cut
            else each
            for each in own
            if each.rings
        ]
        if not own:
            raise ContournodeError("No ROI of the patient's structure set has a contour; correct it, or remove it.")
        targets: list[Outlines] = []
        if (path := self._hidden / self.kept.treatment.folder / TARGETS).exists():
            try:
                targets = read_structures(path, stack)
            except ContournodeError:
                flags.append(CohortFlag.UNREAD_TARGETS.raised())
        kinds = {None, *(target_kind(each.structure) for each in own)}
        origins: dict[str, str] = {}
        outlines: list[Outlines] = []
        for each in (*own, *(each for each in targets if each.rings and target_kind(each.structure) not in kinds)):
            name = unique_heading(each.name, origins)
            origins[name] = CLINIC if len(outlines) >= len(own) else CORRECTED if self.corrected else AUTOMATIC
            outlines.append(replace(each, structure=replace(each.structure, name=name)))
        volumes_ml = {
            each.name: contours.volumes_ml.get(each.name, 0) if origins[each.name] == AUTOMATIC else _volume_ml(each)
            for each in outlines
        }
        return PatientSamples(set_key, outlines, origins, volumes_ml, flags, {})

    def _save_dvhs(self, table: DoseTable | None, *, is_saved: bool) -> None:
        path, marks = self.folder.root / self.kept.folder / DVH, self.folder.marks
        if not table:
            own_files.remove(path, marks=marks)
        elif not (is_saved and path.exists()):
            if path.exists() and not own_files.is_ours(path, marks=marks):
                raise ContournodeError(f"{self.kept.folder}/{DVH} was changed, and is out of date; rename it.")
            if path.parent.is_dir():  # a folder that the user deleted asks for a fresh start
                own_files.write(path, csv_bytes(dvh_records(table)), marks=marks)

    def _flags(self, samples: PatientSamples, table: DoseTable | None) -> list[PatientFlag]:
        flags = [flag for flag in self.kept.contours.flags if not (self.corrected and flag.is_of_contours)]
        flags += [*self.kept.treatment.flags, *samples.flags]
        for each in (each for each in samples.outlines if each.is_cut):
            if CohortFlag.CUT_OFF.raised(each.name) not in flags:
                organ = each.standard_name or organ_name(each.name)
                is_serious = bool(organ and entry_for(organ).extent is Extent.WHOLE and not is_body(each))
                flags.append(CohortFlag.CUT_OFF.raised(each.name, is_serious=is_serious))
        if table:
            outside = [
                row.structure.name for row in table.rows if row.values_in_grid or (row.volume_ml and not row.dvh)
            ]
            flags += [CohortFlag.OUTSIDE_GRID.raised(name, is_serious=False) for name in outside]
            planned = [fractions for _, fractions, _ in table.facts.plans]
            if table.facts.are_fractions_stated and planned and all(planned):
                flags.append(CohortFlag.FRACTIONS_DIFFER.raised())
        return list(dict.fromkeys(flags))

    def _rows(
        self, samples: PatientSamples, table: DoseTable | None, flags: Sequence[PatientFlag]
    ) -> dict[str, dict[str, Any]]:
        rows = {row["structure"]: row for row in table.as_records()} if table else {}
        cut = {row.structure.name for row in table.rows if row.is_cut} if table else set()
        for own in samples.outlines:
            row = rows.setdefault(own.name, {"dose": "none", "notes": " ".join(map(str, own.caveats))})
            row["volume_ml"] = samples.volumes_ml[own.name] or row.get("volume_ml")
            cut |= {own.name} if own.is_cut else set()
        for name, row in rows.items():
            own_flags = [flag for flag in flags if flag.structure in (None, name)]
            said = [flag for flag in own_flags if flag.code not in ("cut_off", "outside_grid")]  # by their own columns
            lacking = [str(flag) for flag in flags if flag.code == "left_out"]
            row |= {
                "structure": name,
                "flags": " ".join([*(flag.text for flag in said), *lacking]),
                "flag_codes": " ".join(dict.fromkeys(flag.code for flag in own_flags)),
                "cut_off": "yes" if name in cut else "no",
                "contours": samples.origins.get(name, BUILT),
                "model_version": self.kept.contours.model_version,
                "dose_uid": " ".join(table.facts.dose_uids) if table else "",
                "paired_by": self.kept.treatment.paired_by,
                "ct_series_uid": self.kept.ct.series_uid,
                "folder": self.kept.folder,
            }
        return {column: rows[name] for name, column in self._columns(samples, table, rows).items()}

    def _columns(self, samples: PatientSamples, table: DoseTable | None, names: Iterable[str]) -> dict[str, str]:
        """By each ROI's name, the name that it shares with other patients' ROIs.

        A target goes by its kind. Among several, one that has just that name is first, and then the hottest.
        """
        kinds = {own.name: kind for own in samples.outlines if (kind := target_kind(own.structure))}
        hottest = {row.structure.name: row.dvh.mean_gy for row in table.rows if row.dvh} if table else {}
        ours = {standard: name for name, standard in self.kept.contours.known_as.items()}
        columns: dict[str, str] = {}
        for name in (name for name in names if name not in kinds):
            standard = organ_name(name) if samples.origins.get(name) == CORRECTED else None
            shared = ours.get(standard, standard) if standard and name not in self.kept.contours.volumes_ml else name
            columns[name] = unique_heading(name if shared in samples.origins else shared, columns.values())
        for name in sorted(kinds, key=lambda name: (name.upper() != kinds[name], -hottest.get(name, 0), name)):
            columns[name] = unique_heading(kinds[name], columns.values())
        return columns


def _volume_ml(outlines: Outlines) -> float:
    return round(scan_lines_of(outlines).volume_ml, 4)


def _of_plans(table: DoseTable) -> dict[str, Any]:
    facts = table.facts
    return {
        "plans": " + ".join(label or "no label" for label, _, _ in facts.plans),
        "prescription_gy": facts.prescription_gy,
        "fractions": facts.fractions,
        "dose": table.dose_description,
    }
