"""The structure sets that the user has saved in corrected/. They are only ever read."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydicom.uid import RTStructureSetStorage

from contournode.anatomy.structures import Structure
from contournode.cohort.identifiers import Alias, name_remover
from contournode.cohort.kept import KeptCt
from contournode.dose.caveats import Caveat, CaveatKind
from contournode.dose.outlines import Outlines, read_structures
from contournode.errors import ContournodeError
from contournode.folders import files_under
from contournode.formats.dicom.files import is_dicom, optional, read_header
from contournode.geometry.grids import SliceStack
from contournode.record.headers import read_object
from contournode.record.objects import StructureSetHeader


@dataclass(frozen=True)
class CorrectedSet:
    path: Path = field(repr=False)
    digest: str
    series_uids: tuple[str, ...]
    frame_of_reference_uid: str

    def is_drawn_on(self, ct: KeptCt, alias: Alias) -> bool:
        """It may have the CT's own UIDs or the study's. One that names no series goes by its frame of reference."""
        own = ct.series_uid if self.series_uids else ct.frame_of_reference_uid
        return any(own in (uid, alias.uid(uid)) for uid in self.series_uids or [self.frame_of_reference_uid] if uid)

    def outlines(self, ct: KeptCt, stack: SliceStack | None, alias: Alias, known_as: dict[str, str]) -> list[Outlines]:
        """Raises ContournodeError. Neither its words nor the ROIs' names hold the patient's."""
        without_names = name_remover(read_header(self.path), alias)
        try:
            found = read_structures(self.path, stack, known_as)
        except ContournodeError as error:
            raise ContournodeError(f"The set in corrected/ cannot be used: {without_names(str(error))}") from None
        return [
            replace(
                own,
                structure=_renamed(own.structure, own.name if own.name in known_as else without_names(own.name)),
                frame_of_reference_uid=_frame(own.frame_of_reference_uid, ct, alias),
                caveats=tuple(
                    Caveat(each.kind, tuple(without_names(str(value)) for value in each.values))
                    if each.kind is CaveatKind.AS_READ
                    else each
                    for each in own.caveats
                    if each.kind is not CaveatKind.FLAGGED
                ),
            )
            for own in found
        ]


def _renamed(structure: Structure, name: str) -> Structure:
    return replace(structure, name=name, meaning=name)


def _frame(uid: str | None, ct: KeptCt, alias: Alias) -> str | None:
    return uid if uid in (None, ct.frame_of_reference_uid) else alias.uid(uid or "")


def read_corrected(folder: Path) -> tuple[list[CorrectedSet], list[Path]]:
    """The structure sets, and the files that are damaged. Images and the like, saved along with a set, are neither."""
    sets, damaged = [], []
    for path in files_under(folder) if folder.is_dir() else ():
        try:
            if not is_dicom(path):
                damaged += [path] * (path.suffix.lower() == ".dcm")
            elif optional(dataset := read_header(path), "SOPClassUID") == RTStructureSetStorage:
                header = read_object(path, dataset)
                assert isinstance(header, StructureSetHeader)
                digest = hashlib.sha256(path.read_bytes()).hexdigest()
                sets.append(CorrectedSet(path, digest, header.ct_series_uids, header.frame_of_reference_uid))
        except ContournodeError:
            damaged.append(path)
    return sets, damaged


def drawn_on(sets: Iterable[CorrectedSet], ct: KeptCt, alias: Alias) -> Sequence[CorrectedSet]:
    """Copies of one file count once."""
    return list({each.digest: each for each in sets if each.is_drawn_on(ct, alias)}.values())
