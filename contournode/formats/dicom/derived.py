"""What the objects that are made from a scan share: the scan's patient and study, and plain text."""

import unicodedata
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from pydicom import Dataset, FileMetaDataset, dcmwrite
from pydicom.charset import convert_encodings, default_encoding
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.uid import ImplicitVRLittleEndian, generate_uid

from contournode import __version__, durable
from contournode.errors import ContournodeError
from contournode.formats.dicom.elements import item, padded
from contournode.formats.dicom.scan import ImageReference, Scan
from contournode.formats.titles import Titles
from contournode.geometry.contours import Roi

MAKER = "contournode"
OWN_SCHEME = "99CONTOURNODE"  # a private coding scheme starts with 99
ALWAYS_COPIED = (  # Types 1 and 2
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex",
    "StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName",
    "FrameOfReferenceUID", "PositionReferenceIndicator",
)  # fmt: skip
_COPIED_IF_PRESENT = (
    "IssuerOfPatientID", "PatientBirthTime", "PatientAge", "PatientSize", "PatientWeight", "StudyDescription",
)  # fmt: skip
SHORT_TEXT = 1024  # characters in the VR ST


def check_names(rois: Sequence[Roi]) -> None:
    names = [line(roi.structure.name).strip().casefold() for roi in rois]
    if not names:
        raise ContournodeError("There is no structure to write; check that the scan shows the thorax.")
    if not all(names) or len(set(names)) < len(names):
        raise ContournodeError("Structure names must differ whatever their case; rename them in the model.")


def new_instance(sop_class: str, modality: str, series_number: int, titles: Titles) -> dict[str, Any]:
    """The attributes of an object that is made now, in a series of its own."""
    date, time = datetime.now().strftime("%Y%m%d %H%M%S").split()
    return {
        "SOPClassUID": sop_class,
        "SOPInstanceUID": generate_uid(prefix=None),
        "InstanceCreationDate": date,
        "InstanceCreationTime": time,
        "InstanceNumber": 1,
        "Modality": modality,
        "SeriesInstanceUID": generate_uid(prefix=None),
        "SeriesNumber": series_number,
        "SeriesDate": date,
        "SeriesTime": time,
        "SeriesDescription": line(titles.name),
        "Manufacturer": MAKER,
        "ManufacturerModelName": MAKER,
    }


def image_item(image: ImageReference, **more: bytes | str) -> bytes:
    return item(
        ReferencedSOPClassUID=image.sop_class_uid,
        ReferencedSOPInstanceUID=image.sop_instance_uid,
        ReferencedFrameNumber=image.frame_number,
        **more,
    )


def code_item(value: str, scheme: str, meaning: str) -> bytes:
    return item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=line(meaning))


def reference(sop_class: str, uid: str) -> Dataset:
    return dataset_of(ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=uid)


def save(path: Path, dataset: Dataset, scan: Scan) -> str:
    """Give it the scan's patient and study byte for byte, write it whole or not at all, and return its UID."""
    for keyword in (*ALWAYS_COPIED, *_COPIED_IF_PRESENT):
        value = scan.stored_text.get(keyword, b"")
        if value or keyword in ALWAYS_COPIED:
            set_encoded(dataset, keyword, padded(value, b"\0" if keyword.endswith("UID") else b" "))
    dataset.pop("SpecificCharacterSet", None)
    if character_set := scan.header.get("SpecificCharacterSet"):
        dataset.SpecificCharacterSet = character_set
    # pydicom writes encoded values untouched only if it is told that they are already in the file's encoding.
    dataset.set_original_encoding(True, True, convert_encodings(character_set) if character_set else default_encoding)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    with durable.replacing(path) as file:
        dcmwrite(file, dataset, enforce_file_format=True)
    return str(dataset.SOPInstanceUID)


def set_encoded(dataset: Dataset, keyword: str, value: bytes) -> None:
    dataset[keyword] = RawDataElement(Tag(keyword), dictionary_VR(keyword), len(value), value, 0, True, True)


def dataset_of(**attributes: object) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def description(titles: Titles, scan: Scan, model_version: str) -> str:
    sentences = [
        titles.description,
        *(note for note in scan.notes if note not in titles.description),
        "Automatic contours: review every structure before use.",
        f"Made by {MAKER} {__version__} with model {model_version}.",
    ]
    return text(" ".join(sentences).strip())


def text(words: str, length: int = SHORT_TEXT) -> str:
    """Printable ASCII, which reads the same in the CT's character set whatever that is."""
    if words.isascii() and words.isprintable():
        return words[:length]
    letters = (letter for letter in unicodedata.normalize("NFKD", words) if not unicodedata.combining(letter))
    return "".join(letter if " " <= letter <= "~" else "?" for letter in letters)[:length]


def line(words: str, length: int = 64) -> str:
    return text(words, length).replace("\\", "/")  # a backslash would split the value in two
