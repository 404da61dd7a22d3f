"""A cohort's run, from its source to its files."""

import filecmp
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from contournode import __version__, durable, own_files
from contournode.cohort.analysis import CohortAnalysis, PatientTask
from contournode.cohort.choosing import UnavailableError
from contournode.cohort.corrected import drawn_on, read_corrected
from contournode.cohort.flags import CohortFlag, PatientFlag
from contournode.cohort.identifiers import Alias
from contournode.cohort.journal import Journal, JournalEntry, ListedPatient, PatientOutcome, open_journal
from contournode.cohort.kept import prune
from contournode.cohort.layout import DVH, RTSTRUCT, patient_folder
from contournode.cohort.measuring import measured_for
from contournode.cohort.outputs import CohortTotals, LooseEnds, write_outputs
from contournode.cohort.patient_list import PatientList
from contournode.cohort.pseudonyms import Aliases
from contournode.cohort.sources import PatientSource, WantedPatient
from contournode.cohort.upgrade import upgrade
from contournode.cohort.workers import Lost, Workers, answers
from contournode.errors import ConfigError, ContournodeError, SourceLostError

_SECONDS_WITHOUT_WORKERS = 5  # to start one takes longer than to measure a few kept patients again


@dataclass
class CohortProgress:
    total: int
    done: int
    say: Callable[[str], None]
    clock: Callable[[], float] = time.monotonic
    problems: int = 0

    def __post_init__(self) -> None:
        self._started, self._measured = self.clock(), 0
        self.say(f"{self.done:,} of {self.total:,} patients are done.")

    def add(self, *, has_problem: bool) -> None:
        self.done += 1
        self._measured += 1
        self.problems += has_problem
        minutes = round((self.clock() - self._started) / self._measured * (self.total - self.done) / 60)
        left = f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{max(minutes, 1)} min"
        ending = f"; about {left} left." if self.done < self.total else "."
        self.say(f"{self.done:,} of {self.total:,} patients, {self.problems:,} with no result{ending}")


def run_cohort(
    analysis: CohortAnalysis,
    source: PatientSource | None,
    workers: Workers,
    say: Callable[[str], None],
    *,
    patients: PatientList | None = None,
    key_file: Path | None = None,
) -> CohortTotals:
    """Bring each patient's result up to date. Unless it is killed, it ends by writing the files.

    Without a source, it measures what the study has kept. Raises SourceLostError, after doing the same.
    """
    folder, aliases = analysis.folder, Aliases(key_file)
    folder.check_is_free()
    with open_journal(folder, upgrade) as journal:
        shutil.rmtree(folder.incoming, ignore_errors=True)
        _check_key(journal, aliases)
        if source:
            _hold_to_settings(journal, analysis)
        else:
            _check_needs_no_source(journal, analysis)
        folder.check_tables()
        durable.make_folder(folder.corrected)
        run = _CohortRun(analysis, journal, aliases, source, say)
        run.list_patients(patients, workers)
        try:
            run.bring_up_to_date(workers)
        finally:
            shutil.rmtree(folder.incoming, ignore_errors=True)
            totals = run.write_outputs()
        if run.loss:
            raise run.loss
        return totals


def _check_key(journal: Journal, aliases: Aliases) -> None:
    root, labels = journal.folder.root, journal.kept_labels()
    if journal.differences({"pseudonyms": bool(aliases.key_file)}) and not journal.is_empty():
        raise ConfigError(
            f"{root} holds Patient IDs already; choose another folder for a study with pseudonyms."
            if aliases.key_file
            else f"{root} is a study with pseudonyms; give its key file with --pseudonyms."
        )
    if lacking := [label for label in labels if aliases.patient_id(label) is None]:
        raise ConfigError(f"{aliases.key_file} lacks {lacking[0]}, who is in {root}; give that study's own key file.")
    journal.remember({"pseudonyms": bool(aliases.key_file)})


def _hold_to_settings(journal: Journal, analysis: CohortAnalysis) -> None:
    """One table must not mix contours that were asked for in different ways. An upgrade only flags the older ones."""
    contouring, name = analysis.config.contouring, analysis.template
    template = name and analysis.config.template_named(name).model_dump(mode="json")
    settings = {
        "template": name,
        f"template's structures in {__version__}": template,
        "models": [*map(str, (*contouring.replacements.values(), *contouring.extra_models))],
        "contouring settings": [contouring.crf, contouring.cardiac_substructures],
    }
    if journal.kept_labels() and (changed := journal.differences(settings)):
        raise ConfigError(
            f"{journal.folder.root} holds contours that differ in their {changed[0]}; "
            "run it as before, or choose another folder."
        )
    if journal.differences({"add_plans": analysis.add_plans}):
        journal.doubt_all()
    journal.remember({**settings, "add_plans": analysis.add_plans})


def _check_needs_no_source(journal: Journal, analysis: CohortAnalysis) -> None:
    if analysis.add_plans and not journal.setting("add_plans"):
        raise ConfigError("The study has not kept the plans that --sum would add; give the export or the PACS too.")
    if analysis.template and journal.differences({"template": analysis.template}):
        raise ConfigError(f"{journal.folder.root} was contoured with another template; this one needs a new folder.")


class _CohortRun:
    def __init__(
        self,
        analysis: CohortAnalysis,
        journal: Journal,
        aliases: Aliases,
        source: PatientSource | None,
        say: Callable[[str], None],
    ) -> None:
        self._analysis, self._folder, self._journal = analysis, analysis.folder, journal
        self._aliases, self._source, self._say = aliases, source, say
        self._corrected, self._damaged = read_corrected(self._folder.corrected)
        self._listed: list[ListedPatient] = []
        self._current: set[str] = set()
        self._absent: set[str] = set(journal.setting("absent") or ())  # until a source has the patient's files again
        self._folders: set[str] = set()  # in lower case, since some shares take abc and ABC for one name
        self.loss: SourceLostError | None = None

    def _alias(self, label: str) -> Alias:
        if (patient_id := self._aliases.patient_id(label)) is None:
            raise ConfigError(f"{self._aliases.key_file} lacks {label}; give the study's own key file.")
        return self._aliases.of(patient_id)

    def list_patients(self, patients: PatientList | None, workers: Workers) -> None:
        """Those of the list; or else the export's, with all who have contours; or else those of the last run."""
        journal, found = self._journal, []
        try:
            found = self._source.list_patient_ids(journal, workers, self._aliases, self._say) if self._source else []
        except SourceLostError as error:
            self.loss = error
        if patients:
            withheld = patients.withheld(has_pseudonyms=bool(self._aliases.key_file))
            self._listed = [
                ListedPatient(
                    self._aliases.of(patient_id).label,
                    {column: value for column, value in own.items() if column not in withheld},
                    patients.fractions.get(patient_id),
                )
                for patient_id, own in patients.rows.items()
            ]
        elif found:
            labels = {*(self._aliases.of(patient_id).label for patient_id in found), *journal.kept_labels()}
            earlier = {patient.label: patient for patient in journal.listed()}  # with the last list's columns
            self._listed = [earlier.get(label) or ListedPatient(label) for label in sorted(labels)]
        else:
            self._listed = journal.listed()
        if not self._listed:
            raise self.loss or ConfigError("The study has no patient yet; give an export folder, or --pacs.")
        if self._aliases.key_file:
            self._listed.sort(key=lambda patient: patient.label)  # the list's order may tell who is who
        self._aliases.save(self._alias(patient.label) for patient in self._listed)
        self._current = {patient.label for patient in self._listed if self._is_current(patient)}
        journal.list_patients((patient, patient.label in self._current) for patient in self._listed)
        kept = (journal.entry(label).kept for label in journal.kept_labels())
        self._folders = {each.folder.casefold() for each in kept if each}

    def _is_current(self, patient: ListedPatient) -> bool:
        entry, request = self._journal.entry(patient.label), self._analysis.request_for(patient)
        if not (entry.kept and entry.stands):
            return False
        corrected = drawn_on(self._corrected, entry.kept.ct, self._alias(patient.label))
        return entry.measured_for == measured_for(request, entry.kept, corrected)

    def bring_up_to_date(self, workers: Workers) -> None:
        self._progress = CohortProgress(len(self._listed), len(self._current), self._say)
        deadline_seconds = self._analysis.config.worker.deadline_seconds
        for task, outcome in answers(workers, self._analysis.process, self._tasks(), deadline_seconds):
            if isinstance(outcome, Lost):
                problem = f"The worker {outcome.cause}; run this again, with fewer workers."
                outcome = PatientOutcome(task.entry.fingerprint, task.entry.kept, problem)
            self._record(task.wanted.alias.label, outcome)
            if task.files:
                self._mark(task.wanted.alias.label, is_absent=bool(outcome.absence))
            if outcome.kept and outcome.kept.contours != (task.entry.kept and task.entry.kept.contours):
                self._journal.remember({"latest models": outcome.kept.contours.models})
            if task.files and task.files.fetched_to:
                shutil.rmtree(task.files.fetched_to)

    def _tasks(self) -> Iterator[PatientTask]:
        """New patients first, and last those who are only to be checked against the source."""
        tried = {patient.label for patient in self._listed if self._journal.entry(patient.label).problem}
        spent_seconds = 0.0
        for patient in sorted(self._listed, key=lambda each: (each.label in self._current, each.label in tried)):
            if (task := self._task(patient)) is None:
                continue
            started = time.monotonic()
            if task.files or spent_seconds > _SECONDS_WITHOUT_WORKERS or not (outcome := self._try_here(task)):
                yield task
            else:
                self._record(patient.label, outcome)
                spent_seconds += time.monotonic() - started

    def _try_here(self, task: PatientTask) -> PatientOutcome | None:
        """Whatever goes wrong is left to a worker, where it costs one patient and is explained."""
        with suppress(Exception):
            return self._analysis.process(task)
        return None

    def _task(self, patient: ListedPatient) -> PatientTask | None:
        entry, files = self._journal.entry(label := patient.label), None
        wanted = WantedPatient(self._alias(label), add_plans=self._analysis.add_plans)
        if entry.kept and (self._folder.root / entry.kept.folder).is_dir():
            wanted = replace(wanted, fingerprint=entry.fingerprint, earlier=entry.kept)
        try:
            if self._source and not self.loss and (files := self._source.fetch(wanted)) is None:
                self._mark(label, is_absent=False)
        except SourceLostError as error:
            self.loss = error
        except ConfigError:
            raise
        except ContournodeError as error:
            if not (isinstance(error, UnavailableError) and entry.stands):
                self._record(label, entry.withdrawn(str(error)))
                return None
            self._mark(label, is_absent=True)
        if files is None and (label in self._current or not entry.stands):
            return None
        request = self._analysis.request_for(patient)
        return PatientTask(wanted, self._folder_for(label, entry), entry, request, files, self._corrected)

    def _mark(self, label: str, *, is_absent: bool) -> None:
        """It is stored, or a run without the source would show the earlier result as current."""
        if is_absent != (label in self._absent):
            self._absent ^= {label}
            self._journal.remember({"absent": sorted(self._absent)})

    def _folder_for(self, label: str, entry: JournalEntry) -> str:
        if entry.kept:
            return entry.kept.folder
        name = patient_folder(label, is_taken=patient_folder(label).casefold() in self._folders)
        self._folders.add(name.casefold())
        return name

    def _record(self, label: str, outcome: PatientOutcome) -> None:
        self._journal.record(label, outcome)
        prune(self._folder.kept(label), outcome.kept)
        if outcome.kept and not outcome.fingerprint:
            own_files.remove(self._folder.root / outcome.kept.folder / DVH, marks=self._folder.marks)
        if label not in self._current:
            self._progress.add(has_problem=bool(outcome.problem))

    def write_outputs(self) -> CohortTotals:
        flags: dict[str, list[PatientFlag]] = {}
        unused, dates, latest = set(self._corrected), {}, self._journal.setting("latest models")
        entries = (self._journal.entry(patient.label) for patient in self._listed)
        patients_by_ct = Counter(entry.kept.ct.series_uid for entry in entries if entry.kept)
        for label in self._journal.kept_labels():
            kept, alias = self._journal.entry(label).kept, self._alias(label)
            assert kept
            unused -= {each for each in unused if each.is_drawn_on(kept.ct, alias)}
            if day := alias.shifted(kept.ct.date, back=True):
                dates[label] = f"{day[:4]}-{day[4:6]}-{day[6:]}"
            copies = self._folder.root / kept.folder / RTSTRUCT, self._folder.kept(label) / kept.contours.file
            is_edited = all(path.is_file() for path in copies) and not filecmp.cmp(*copies)
            raised = {
                CohortFlag.SOURCE_INCOMPLETE: label in self._absent,
                CohortFlag.SAME_CT: label in self._absent and patients_by_ct[kept.ct.series_uid] > 1,
                CohortFlag.EDITED_IN_PLACE: is_edited and not drawn_on(self._corrected, kept.ct, alias),
            }
            flags[label] = [kind.raised() for kind, holds in raised.items() if holds]
            flags[label] += [CohortFlag.OTHER_MODELS.raised(is_serious=False)] * (
                latest not in (None, kept.contours.models)
            )
        self._aliases.save((self._alias(patient.label) for patient in self._listed), dates)
        strays = self._source.strays if self._source else ()
        loose_ends = LooseEnds(strays, [*self._damaged, *sorted(each.path for each in unused)])
        return write_outputs(
            self._analysis.request, self._journal, {} if self._aliases.key_file else dates, flags, loose_ends
        )
