"""Finding the pairs of CT and contours in a folder tree, however a planning system laid it out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonpath
from pathlib import Path

from contournode.errors import ConfigError, ContournodeError
from contournode.folders import files_under
from contournode.formats.dicom.files import is_dicom
from contournode.formats.nifti import is_nifti, nifti_stem, read_nifti
from contournode.record.headers import read_object
from contournode.record.objects import DoseHeader, Header, StructureSetHeader, grouped
from contournode.record.patient import PatientRecord, patient_record
from contournode.record.reasons import RecordError
from contournode.record.scans import CtSeries

_AIR_BELOW_HU = -300


@dataclass(frozen=True)
class Pair:
    patient: str
    ct: tuple[Path, ...]
    contours: Path
    is_approved: bool = False
    rank: int = 0  # among the patient's structure sets, from the current one
    doses: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Skipped:
    path: Path
    reason: str


@dataclass
class FoundPairs:
    pairs: list[Pair] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    roi_names: dict[Path, tuple[str, ...]] = field(default_factory=dict)  # of every RTSTRUCT, paired or not


def find_pairs(folders: Sequence[Path], *, label_maps: Path | None = None) -> FoundPairs:
    """With `label_maps`, each DICOM CT takes PATIENT.nii.gz from that folder in place of an RTSTRUCT."""
    for folder in (*folders, *([label_maps] if label_maps else [])):
        if not folder.is_dir():
            raise ConfigError(f"{folder} is not a folder; give the folder that holds the exported patients.")
        if len(folders) > 1 and not any(folder.iterdir()):  # its patients would drop out of the data set
            raise ContournodeError(f"{folder} is empty; if it is a share, mount it, and otherwise leave it out.")
    files = sorted({path for folder in folders for path in files_under(folder.resolve()) if path.is_file()})
    export = FoundPairs()
    records = _read_records([path for path in files if not is_nifti(path)], export)
    if label_maps:
        _pair_label_maps(records, label_maps.resolve(), export)
        return export
    all_series = {ct.uid for record in records for ct in record.cts}
    for record in records:
        for rank, structures in enumerate(record.structure_sets):
            export.roi_names[structures.path] = structures.roi_names
            try:
                ct = _ct_of(structures, record, all_series)
            except ContournodeError as error:
                export.skipped.append(Skipped(structures.path, str(error)))
                continue
            name, is_approved = structures.person.patient_id or structures.path.parent.name, structures.is_approved
            export.pairs.append(Pair(name, tuple(ct.files), structures.path, is_approved, rank, _doses_on(ct, record)))
        for ct in () if record.structure_sets else record.cts:
            export.skipped.append(Skipped(ct.files[0].parent, "This CT has no RTSTRUCT; export its structure set too."))
    _pair_nifti([path for path in files if is_nifti(path)], export)
    return export


def _read_records(files: Sequence[Path], export: FoundPairs) -> list[PatientRecord]:
    headers: list[Header | None] = []
    for path in files:
        try:
            headers.append(read_object(path) if is_dicom(path) or path.suffix.lower() == ".dcm" else None)
        except ContournodeError as error:
            export.skipped.append(Skipped(path, str(error)))
    records = []
    # An anonymiser may leave every Patient ID empty.
    for own in grouped(filter(None, headers), lambda each: each.person.patient_id or each.frame_of_reference_uid):
        try:
            records.append(patient_record(own))
        except RecordError as error:
            export.skipped.append(Skipped(Path(commonpath([each.path for each in own])), str(error)))
    return records


def _ct_of(structures: StructureSetHeader, record: PatientRecord, all_series: set[str]) -> CtSeries:
    if structures.is_automatic:
        raise ContournodeError("These are contournode's own contours; export them from the planning system, reviewed.")
    if structures.approval == "REJECTED":
        raise ContournodeError("This RTSTRUCT was rejected; export the approved one.")
    uids = record.drawn_on(structures).uids
    cts = [ct for ct in record.cts if ct.uid in uids]
    if not cts and all_series.intersection(structures.ct_series_uids):
        raise ContournodeError("This RTSTRUCT and its CT have different Patient IDs; export both again.")
    if not cts:
        raise ContournodeError("The CT that this RTSTRUCT was drawn on is not in the export; export it too.")
    if len(cts) > 1:
        raise ContournodeError(f"This RTSTRUCT fits {len(cts)} CT series; export only the one that it was drawn on.")
    return cts[0]


def _doses_on(ct: CtSeries, record: PatientRecord) -> tuple[Path, ...]:
    """With their plans, and with those that cannot be used, so that an evaluation can say why it has no dose."""
    doses: list[DoseHeader] = [each for dose in record.doses if ct.uid in dose.ct_uids for each in dose.files]
    doses += [each.dose for each in record.unused if ct.is_in(each.dose.frame_of_reference_uid) and not doses]
    return tuple(dict.fromkeys(each.path for each in (*doses, *record.plans))) if doses else ()


def _pair_label_maps(records: Sequence[PatientRecord], folder: Path, export: FoundPairs) -> None:
    maps = {nifti_stem(path): path for path in folder.iterdir() if is_nifti(path)}
    claims = defaultdict(list)
    for record, ct in ((each, ct) for each in records for ct in each.cts):
        # Named for the Patient ID, or for a folder that holds the CT.
        names = [ct.images[0].person.patient_id, *(parent.name for parent in ct.files[0].parents)]
        if name := next((name for name in names if name in maps), None):
            claims[name].append(Pair(names[0] or name, tuple(ct.files), maps[name], doses=_doses_on(ct, record)))
        else:
            export.skipped.append(Skipped(ct.files[0].parent, f"This CT has no label map in {folder}; add one."))
    for name, pairs in claims.items():
        if len(pairs) == 1:
            export.pairs += pairs
        else:
            export.skipped.append(Skipped(maps[name], f"This label map fits {len(pairs)} CT series; export only one."))


def _pair_nifti(files: Sequence[Path], export: FoundPairs) -> None:
    """Two files in a folder named for the patient, or files of one name in the folders `images…` and `labels…`."""
    groups = defaultdict(list)
    for path in files:
        if path.parent.name.startswith(("images", "labels")):
            groups[path.parent.parent / nifti_stem(path).removesuffix("_0000")].append(path)
        else:
            groups[path.parent].append(path)
    for place, group in groups.items():
        try:
            cts = [path for path in group if len(group) == 2 and read_nifti(path)[0].min() < _AIR_BELOW_HU]
            if len(cts) != 1:
                raise ContournodeError("These NIfTI files are not one CT in HU and one label map; leave just those.")
            export.pairs.append(Pair(place.name, (cts[0],), next(path for path in group if path != cts[0])))
        except ContournodeError as error:
            export.skipped.append(Skipped(place, str(error)))
