"""Patients from a PACS: their plans first, and then only the CT that is needed. Each object loses its names at once.

It asks one level at a time, and needs only the keys that PS3.4 requires. An archive may cut any list of matches short,
so a list of images is never taken for the whole series.
"""

import hashlib
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from pydicom import Dataset

from contournode import durable
from contournode.cohort.analysis import is_contoured
from contournode.cohort.archives import NEEDED_CLASSES, Archive, NoAnswerError, QueryLevel, RequestRefusedError
from contournode.cohort.choosing import CourseChoice, UnavailableError, choose, header_of
from contournode.cohort.flags import CohortFlag
from contournode.cohort.identifiers import remove_identifiers
from contournode.cohort.journal import TO_BE_CHECKED, Journal
from contournode.cohort.kept import KeptCt, keep_only_targets, write_object
from contournode.cohort.layout import CohortFolder, digest
from contournode.cohort.pseudonyms import Aliases
from contournode.cohort.sources import PatientFiles, WantedPatient
from contournode.cohort.workers import Workers
from contournode.config import PacsConfig
from contournode.errors import ContournodeError, SourceLostError
from contournode.formats.dicom.files import calling_files, optional
from contournode.record.headers import drawn_on_series, person_of, read_object
from contournode.record.objects import CtHeader, Header, Person
from contournode.record.patient import people
from contournode.record.reasons import RecordError, RecordNote, RecordReason

_RT_MODALITIES = ("RTDOSE", "RTPLAN", "RTSTRUCT")
_WAITS_SECONDS = (5, 30, 120, 300)  # for a PACS that has answered before
_TRIES = 2  # for a patient at whom the PACS breaks off
_WHY_NOT_SENT = "see in its log whether it can send their SOP class and transfer syntax in this way"
_DATES = ("ContentDate", "ContentTime", "InstanceCreationDate", "InstanceCreationTime")


class Pacs:
    strays: Sequence[Path] = ()

    def __init__(
        self, settings: PacsConfig, output: CohortFolder, *, sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self._name, self._output, self._sleep = settings.name, output, sleep
        self._archive = _archive_of(settings)
        self._numbers = count()
        self._has_answered = False

    def list_patient_ids(
        self, journal: Journal, workers: Workers, aliases: Aliases, say: Callable[[str], None]
    ) -> list[str]:
        return []

    def fetch(self, wanted: WantedPatient) -> PatientFiles | None:
        if {"*", "?"} & set(wanted.alias.patient_id):
            raise UnavailableError("A PACS would take this ID for a pattern; export the patient to a folder.")
        waits, breaks = iter(_WAITS_SECONDS), 0
        while True:
            folder, files = self._output.incoming / str(next(self._numbers)), None
            visit = _PatientRetrieval(self._archive, wanted, folder, self._output.kept(wanted.alias.label))
            try:
                with calling_files("A file"), self._archive.connected():
                    files = visit.fetch()
                return files
            except NoAnswerError as error:
                if (breaks := breaks + visit.has_answered) >= _TRIES:
                    raise UnavailableError(f"The PACS broke off twice at this patient {error}.") from None
                if not (self._has_answered or visit.has_answered) or (seconds := next(waits, None)) is None:
                    raise SourceLostError(
                        f"{self._name} cannot be reached {error}, and run this again to go on."
                    ) from None
            except RequestRefusedError as error:
                raise UnavailableError(
                    f"The PACS answered a query with {error}; see its log, and run this again."
                ) from None
            finally:
                self._has_answered |= visit.has_answered
                if files is None:
                    shutil.rmtree(folder, ignore_errors=True)
            self._sleep(seconds)


def _archive_of(settings: PacsConfig) -> Archive:
    """Each client takes a while to import."""
    if settings.url:
        from contournode.cohort.web_archive import WebArchive

        return WebArchive(settings)
    from contournode.cohort.dimse_archive import DimseArchive

    return DimseArchive(settings)


@dataclass
class _ListedSeries:
    study_uid: str
    uid: str
    modality: str
    stated_count: int  # 0 if the archive does not say
    images: list[Dataset] | None = None  # once they are asked for
    files: dict[str, Path | None] = field(default_factory=dict)  # by SOP Instance UID; None for what is not needed


class _PatientRetrieval:
    """One try at one patient."""

    def __init__(self, archive: Archive, wanted: WantedPatient, folder: Path, hidden: Path) -> None:
        self._archive, self._wanted, self._alias = archive, wanted, wanted.alias
        self._folder, self._hidden, self._numbers = folder, hidden, count()
        self._studies: list[str] = []
        self._series: dict[str, _ListedSeries] = {}
        self._named_cts: set[str] = set()  # by the structure sets
        self._people: set[CtHeader] = set()
        self._has_gaps = False
        self.has_answered = False

    def fetch(self) -> PatientFiles | None:
        self._list_series()
        earlier, contoured = self._wanted.earlier, self._contoured()
        rt = [each for each in self._series.values() if each.modality in _RT_MODALITIES]
        for each in (self._folder.parent, self._folder):
            durable.make_folder(each)
        # A dose is recalculated, and a plan approved or rejected, with nothing to show for it in a query's answer.
        course = [each for each in rt if each.modality != "RTSTRUCT"]
        self._retrieve_rt(course)
        files = [path for series in course for path in series.files.values() if path]
        fingerprint = digest(
            *sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in files),
            *sorted(f"{each.uid} {each.stated_count}" for each in self._series.values()),
            *sorted(
                str([_text(image, key) for key in ("SOPInstanceUID", *_DATES)])
                for each in rt
                for image in self._images(each)
            ),
        )
        has_same_ct = not (earlier and contoured) or self._count(contoured) == earlier.ct.images
        if fingerprint == self._wanted.fingerprint and has_same_ct:
            return None
        self._retrieve_rt([each for each in rt if each.modality == "RTSTRUCT"])
        if choice := self._choose([header for series in rt for header in _headers(series)], contoured):
            choice = self._with_ct(choice)
            if self._has_gaps:
                choice, fingerprint = choice.flagged(CohortFlag.UNREAD_OBJECTS.raised()), TO_BE_CHECKED
        return PatientFiles(fingerprint, choice=choice, fetched_to=self._folder)

    def _retrieve_rt(self, listed: Sequence[_ListedSeries]) -> None:
        for series in listed:
            try:
                self._retrieve(series)
            except UnavailableError:
                if series.modality == "RTDOSE":
                    raise
                self._has_gaps = True

    def _find(self, level: QueryLevel, *asked: str, **stated: str) -> list[Dataset]:
        matches = self._archive.find(level, dict.fromkeys(asked, "") | stated)
        self.has_answered = True
        return matches

    def _list_series(self) -> None:
        patient_id = self._alias.patient_id
        asked = ("StudyInstanceUID", "PatientName", "PatientBirthDate", "IssuerOfPatientID")
        # A PACS may ignore case, or match the start of an ID.
        matches = [
            each for each in self._find("STUDY", *asked, PatientID=patient_id) if _text(each, "PatientID") == patient_id
        ]
        self._studies = [*dict.fromkeys(filter(None, (_text(each, "StudyInstanceUID") for each in matches)))]
        if not self._studies:
            raise UnavailableError("The PACS has no patient with this ID; check it, and its leading zeros.")
        self._people.update(map(_whose, matches))
        self._check_one_person()
        for study in self._studies:
            # Each by itself, so that the daily cone-beam CTs cannot crowd a dose out of a limited list.
            for modality in ("CT", *_RT_MODALITIES):
                self._add_series(study, Modality=modality)

    def _add_series(self, study_uid: str, **stated: str) -> None:
        asked = ("SeriesInstanceUID", "Modality", "NumberOfSeriesRelatedInstances")
        try:
            matches = self._find("SERIES", *asked, StudyInstanceUID=study_uid, **stated)
        except RequestRefusedError as error:
            if stated.get("Modality") != "CT" or not error.matches:
                raise
            matches = list(error.matches)
        for match in matches:
            uid, modality, stated_count = (_text(match, key) for key in asked)
            if uid and modality in ("CT", *_RT_MODALITIES):
                number = int(stated_count) if stated_count.isdecimal() else 0
                self._series.setdefault(uid, _ListedSeries(study_uid, uid, modality, number))

    def _images(self, series: _ListedSeries) -> list[Dataset]:
        """Some or all, in their order."""
        if series.images is None:
            asked = ("SOPInstanceUID", "SOPClassUID", "InstanceNumber", *(_DATES if series.modality != "CT" else ()))
            try:
                matches = self._find("IMAGE", *asked, StudyInstanceUID=series.study_uid, SeriesInstanceUID=series.uid)
            except RequestRefusedError as error:
                matches = list(error.matches)
            by_uid = {_text(match, "SOPInstanceUID"): match for match in matches if _text(match, "SOPInstanceUID")}
            series.images = sorted(by_uid.values(), key=lambda image: _text(image, "InstanceNumber").zfill(12))
        return series.images

    def _needed(self, series: _ListedSeries) -> list[str]:
        """The listed objects, less those that are known to be neither images nor plans."""
        images = [each for each in self._images(series) if _text(each, "SOPClassUID") in ("", *NEEDED_CLASSES)]
        return [_text(image, "SOPInstanceUID") for image in images]

    def _count(self, series: _ListedSeries) -> int:
        return series.stated_count or len(self._images(series))

    def _contoured(self) -> _ListedSeries | None:
        """The series that needs no sample, since the study knows it."""
        earlier = self._wanted.earlier
        if earlier is None or not earlier.ct.frame_of_reference_uid:
            return None
        return next(
            (each for each in self._series.values() if self._alias.uid(each.uid) == earlier.ct.series_uid), None
        )

    def _choose(self, headers: list[Header], contoured: _ListedSeries | None) -> CourseChoice | None:
        """One image of a CT says what it is. Those that no structure set names are looked at only if need be."""
        wanted = self._wanted
        for uid in sorted(self._named_cts - self._series.keys()):
            for study in self._studies:
                self._add_series(study, SeriesInstanceUID=uid)
        if wanted.earlier and contoured:
            headers.append(header_of(wanted.earlier.ct, Person(self._alias.label)))
        cts = [each for each in self._series.values() if each.modality == "CT" and each is not contoured]
        headers += [header for each in cts if each.uid in self._named_cts for header in self._sample(each)]
        with suppress(RecordError):
            choice = choose(headers, wanted.earlier, add_plans=wanted.add_plans)
            if choice is None or (choice.is_linked and choice.ct_uid in map(self._alias.uid, self._series)):
                return choice
        headers += [header for each in cts if each.uid not in self._named_cts for header in self._sample(each)]
        try:
            return choose(headers, wanted.earlier, add_plans=wanted.add_plans)
        except RecordError:
            if self._has_gaps:
                raise UnavailableError(
                    f"The PACS did not send some of the patient's series; {_WHY_NOT_SENT}."
                ) from None
            raise

    def _sample(self, series: _ListedSeries) -> list[Header]:
        needed = self._needed(series)
        # A localizer or a report comes first or last, unless it has no number.
        for uid in needed[len(needed) // 2 :][:2]:
            if not _headers(series):
                with suppress(RequestRefusedError):
                    self._ask(series, uid)
        if not series.files and (needed or not self._images(series)):
            try:
                self._retrieve(series)
            except UnavailableError:
                self._has_gaps |= self._count(series) > 1  # one object that it cannot send is raw data or a report
        images = [header for header in _headers(series) if isinstance(header, CtHeader)]
        return [replace(image, slices=image.slices * max(self._count(series), len(images))) for image in images[:1]]

    def _with_ct(self, choice: CourseChoice) -> CourseChoice:
        series = next((each for each in self._series.values() if self._alias.uid(each.uid) == choice.ct_uid), None)
        if series is None:
            return choice
        earlier, images = self._wanted.earlier, self._count(series)
        if not (earlier and is_contoured(earlier, KeptCt(choice.ct_uid, images=images), self._hidden)):
            self._retrieve(series)
        return replace(choice, ct_files=[path for path in series.files.values() if path], ct_images=images)

    def _retrieve(self, series: _ListedSeries) -> None:
        """All that is needed of it. Raises UnavailableError unless that is known to have come."""
        needed, listed = self._needed(series), len(self._images(series))
        is_whole = is_mixed = len(needed) < listed >= series.stated_count > 0
        # Some archives give up a whole series at the first object that is not accepted.
        if not is_mixed and (needed or not listed):
            with suppress(RequestRefusedError):
                self._ask(series, None)
                is_whole = bool(series.files)
        with suppress(RequestRefusedError):
            for uid in (uid for uid in needed if uid not in series.files):
                self._ask(series, uid)
        accounted = {*series.files, *(_text(image, "SOPInstanceUID") for image in self._images(series))}
        missing = sum(uid not in series.files for uid in needed) + max(series.stated_count - len(accounted), 0)
        # With no count, a list that lacks an object which came is cut short, and says nothing of the rest.
        is_whole |= bool(series.stated_count) or len(accounted) == listed > len(needed) or listed == len(accounted) == 1
        if missing or not is_whole:
            kind = "the CT" if series.modality == "CT" else f"a series of {series.modality}"
            raise UnavailableError(
                f"The PACS did not send {missing or 'some'} of the files of {kind}; {_WHY_NOT_SENT}."
            )

    def _ask(self, series: _ListedSeries, instance_uid: str | None) -> None:
        try:
            self._archive.retrieve(series.study_uid, series.uid, instance_uid, lambda each: self._receive(series, each))
        finally:
            self._check_one_person()

    def _receive(self, series: _ListedSeries, dataset: Dataset) -> None:
        """An object that cannot be read counts as not sent."""
        uid, path = _text(dataset, "SOPInstanceUID"), self._folder / f"{next(self._numbers)}.dcm"
        if _text(dataset, "SeriesInstanceUID") != series.uid or uid in series.files:
            return
        if optional(dataset, "SOPClassUID") not in NEEDED_CLASSES:
            series.files[uid] = None
            return
        self._people.add(_whose(dataset))
        try:
            self._named_cts |= set(drawn_on_series(dataset))
            keep_only_targets(dataset)
            write_object(path, remove_identifiers(dataset, self._alias), is_lasting=False)
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise
        else:
            series.files[uid] = path

    def _check_one_person(self) -> None:
        if len(people(self._people)) > 1:
            raise RecordError(RecordNote(RecordReason.TWO_PEOPLE))


def _headers(series: _ListedSeries) -> list[Header]:
    try:
        return [header for path in series.files.values() if path and (header := read_object(path))]
    except ContournodeError as error:
        raise UnavailableError(str(error)) from None


def _whose(dataset: Dataset) -> CtHeader:
    """As much as the record needs to tell two people apart."""
    study_uid, frame_uid = (_text(dataset, key) for key in ("StudyInstanceUID", "FrameOfReferenceUID"))
    return CtHeader(
        path=Path(), uid="", person=person_of(dataset), study_uid=study_uid, frame_of_reference_uid=frame_uid
    )


def _text(dataset: Dataset, keyword: str) -> str:
    return str(optional(dataset, keyword) or "").strip()
