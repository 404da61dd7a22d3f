"""Taking out of a DICOM object whatever names its patient, before any of it is written to the study's folder.

Numbers, standard terms and references stay, since they are what is measured. Other text goes unless it is listed here.
"""

import hashlib
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, timedelta

from pydicom import Dataset
from pydicom.datadict import dictionary_VR, keyword_for_tag
from pydicom.multival import MultiValue

from contournode.anatomy.structures import organ_name
from contournode.formats.dicom.completeness import is_projection
from contournode.formats.dicom.files import attribute, optional
from contournode.formats.dicom.phases import phase_of
from contournode.record.headers import RT_CLASSES

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
DATE_OR_UID = re.compile(
    r"\d+(?:\.\d+){3,}|\d{1,4}([-/.])\d\d?\1\d{2,4}|\d{4}([-/.])\d\d?\2\d|(?:19|20)\d\d[01]\d[0-3]\d"
    rf"|\d\d?[\W_]?{_MONTH}[\W_]?\d{{2,4}}|\b{_MONTH}\W+\d\d?\W+\d{{2,4}}",
    re.IGNORECASE,
)

_NUMBERS_AND_TERMS = {"AT", "CS", "DS", "FD", "FL", "IS", "SL", "SS", "SV", "UL", "US", "US or SS", "UV"}
_AS_THEY_ARE = {
    "PatientAge", "PatientSex", "PixelData", "ExtendedOffsetTable", "ExtendedOffsetTableLengths", "RescaleType",
    "ConvolutionKernel", "Manufacturer", "CodeValue", "CodingSchemeDesignator", "StackID",
}  # fmt: skip
_LABELS = {"RTPlanLabel", "RTPlanName", "StructureSetLabel"}
# They tell a MIP, a phase or a scan with contrast from the others, and are not needed once the CT is contoured.
_DESCRIPTIONS = {"SeriesDescription", "DerivationDescription", "ImageComments", "ContrastBolusAgent"}
_NOT_NEEDED = {
    "ControlPointSequence", "IonControlPointSequence", "DVHSequence", "IconImageSequence", "PatientSize",
    "PatientWeight", "OriginalAttributesSequence", "EncryptedAttributesSequence", "OtherPatientIDsSequence",
    "RequestAttributesSequence", "PersonIdentificationCodeSequence", "ReferencedPatientSequence",
}  # fmt: skip
_PATIENT_GROUP = 0x0010
_LETTERS_THAT_TELL = 5  # of a name that is cut short to fit a label


@dataclass(frozen=True)
class Alias:
    """How a patient appears in the folder: under their own ID, or under a pseudonym with other UIDs and dates."""

    label: str
    patient_id: str = field(repr=False)
    secret: str = field(default="", repr=False)  # from the key file, so that no guess of an ID can be tested
    is_applied: bool = False  # to the objects in hand, whose UIDs and dates must not change again

    @property
    def is_pseudonym(self) -> bool:
        return self.label != self.patient_id

    @property
    def disguises(self) -> bool:
        return self.is_pseudonym and not self.is_applied

    def uid(self, original: str) -> str:
        return f"2.25.{int.from_bytes(self._digest(original)[:16])}" if self.disguises and original else original

    def plan_label(self, original: str) -> str:
        """Labels often hold a date. Those that differ must still differ."""
        return original and "plan_" + "".join(chr(ord("a") + byte % 26) for byte in self._digest(original)[:5])

    def shifted(self, day: str, *, back: bool = False) -> str:
        """A DICOM date or date and time, moved by some years that only the key file tells. Empty if it is none."""
        days = 1000 + int.from_bytes(self._digest("dates")[:4]) % 20_000 if self.is_pseudonym else 0
        with suppress(ValueError, OverflowError):
            moved = date.fromisoformat(day[:8]) + timedelta(days if back else -days)
            return moved.isoformat().replace("-", "") + day[8:]
        return ""

    def _digest(self, text: str) -> bytes:
        return hashlib.sha256("\0".join((self.secret, text)).encode(errors="replace")).digest()


def remove_identifiers(dataset: Dataset, alias: Alias, *, for_good: bool = False) -> Dataset:
    """In place. `for_good` also takes out descriptions and, under a pseudonym, all dates. Raises FileFaultError."""
    if (years := age_years(dataset)) is not None:
        dataset.PatientAge = f"{years:03}Y"
    is_image = optional(dataset, "SOPClassUID") not in RT_CLASSES
    is_mip, phase = (is_projection(dataset), phase_of(dataset)) if is_image and not for_good else (False, None)
    _Remover(alias, name_remover(dataset, alias), for_good, is_image).clean(dataset)
    dataset.PatientID = alias.label
    if (is_mip and not is_projection(dataset)) or (phase and phase != phase_of(dataset)):  # as for a patient called Max
        dataset.SeriesDescription = "MIP" if is_mip else phase
    return dataset


def age_years(dataset: Dataset) -> int | None:
    """On the day of the study."""
    born, day = str(optional(dataset, "PatientBirthDate") or ""), day_of(dataset)
    is_made_up = born.endswith("0101") and born[:4] <= "1901"
    if re.fullmatch(r"\d{8}", born) and day and not is_made_up and 0 < int(day) - int(born) < 120 * 10_000:
        return (int(day) - int(born)) // 10_000
    stated = re.fullmatch(r"(\d{1,3})([YMWD])", str(optional(dataset, "PatientAge") or ""))
    return int(stated[1]) // {"Y": 1, "M": 12, "W": 52, "D": 365}[stated[2]] if stated and int(stated[1]) else None


def day_of(dataset: Dataset) -> str:
    days = (str(optional(dataset, f"{kind}Date") or "") for kind in ("Series", "Acquisition", "Study", "Content"))
    return next((day for day in days if re.fullmatch(r"\d{8}", day)), "")


def name_remover(dataset: Dataset, alias: Alias) -> Callable[[str], str]:
    """Gives text with an X in place of the patient's names and birth date and, for a pseudonym, any ID or date."""
    names = " ".join(str(optional(dataset, key) or "") for key in ("PatientName", "OtherPatientNames"))
    unaccented = "".join(each for each in unicodedata.normalize("NFKD", names) if not unicodedata.combining(each))
    words = set(re.findall(r"[^\W_]{2,}", f"{names} {unaccented}"))
    words |= {str(optional(dataset, "PatientBirthDate") or ""), alias.patient_id if alias.is_pseudonym else ""} - {""}
    patterns = [_pattern_of(word) for word in sorted(words, key=lambda word: (-len(word), word))]
    pattern = re.compile("|".join([*[DATE_OR_UID.pattern] * alias.is_pseudonym, *patterns]) or "(?!)", re.IGNORECASE)
    return lambda text: text if organ_name(text) else pattern.sub("X", text)


def _pattern_of(word: str) -> str:
    if len(word) <= 3 and word.isascii():
        return rf"(?<![^\W_]){re.escape(word)}(?![^\W_])"
    lengths = range(len(word), min(len(word), _LETTERS_THAT_TELL) - 1, -1) if word.isalpha() else [len(word)]
    return "|".join(re.escape(word[:length]) for length in lengths)


@dataclass(frozen=True)
class _Remover:
    alias: Alias
    without_names: Callable[[str], str]
    for_good: bool
    is_image: bool  # which can do without a damaged sequence, as a plan cannot

    def clean(self, dataset: Dataset) -> None:
        alias = self.alias
        for tag in list(dataset.keys()):
            keyword = "" if tag.is_private else keyword_for_tag(tag)
            kind = keyword and dictionary_VR(tag)
            if keyword in _AS_THEY_ARE:
                continue
            is_hidden_date = self.for_good and alias.is_pseudonym and kind in ("DA", "DT", "TM")
            if keyword in _NOT_NEEDED or tag.group < 8 or tag.group == _PATIENT_GROUP or is_hidden_date:
                del dataset[tag]
            elif kind in _NUMBERS_AND_TERMS or kind == "TM" or "ClassUID" in keyword:
                continue
            elif kind in ("UI", "DA", "DT"):
                if alias.disguises:
                    _change(dataset, keyword, alias.uid if kind == "UI" else alias.shifted)
            elif keyword in _LABELS:
                _change(dataset, keyword, alias.plan_label if alias.disguises else self.without_names)
            elif keyword == "ROIName" or (keyword in _DESCRIPTIONS and not self.for_good):
                _change(dataset, keyword, self.without_names)
            elif kind == "SQ" and (items := (optional if self.is_image else attribute)(dataset, keyword)) is not None:
                for item in items:
                    self.clean(item)
            else:
                del dataset[tag]


def _change(dataset: Dataset, keyword: str, change: Callable[[str], str]) -> None:
    if not (value := optional(dataset, keyword)):
        del dataset[keyword]
    else:
        dataset[keyword].value = [*map(change, value)] if isinstance(value, MultiValue) else change(str(value))
