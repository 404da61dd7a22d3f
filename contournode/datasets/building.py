"""An export becomes a data set: names are mapped, every patient is read and checked, and some are held out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os.path import commonpath
from pathlib import Path

import numpy as np

from contournode.anatomy.catalogue import CATALOGUE
from contournode.datasets.export import FoundPairs, Pair, Skipped
from contournode.datasets.identity import identify, scan_digest
from contournode.datasets.index import DatasetIndex, DatasetPatient, Split
from contournode.datasets.patient_files import ContouredCt, PatientData
from contournode.datasets.splitting import assign_splits
from contournode.datasets.synonyms import Synonyms
from contournode.errors import ConfigError, ContournodeError
from contournode.formats.nifti import is_nifti
from contournode.geometry.grids import some_points_mm

_LEFTWARDS = {"Lung_L": 1, "Lung_R": -1}
_PAST_MIDLINE_MM = 20
_TISSUE_HU = -200
_SAMPLES = 5000


@dataclass
class ExportSummary:
    patients: list[DatasetPatient] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # on outlines that were not taken as they stand
    matched: dict[str, str] = field(default_factory=dict)  # ROI name to structure
    unmatched: Counter[str] = field(default_factory=Counter)  # ROI name or label value, and in how many files


def read_export(
    export: FoundPairs, synonyms: Synonyms, labels: Mapping[str, str], report: Callable[[str], None]
) -> ExportSummary:
    """Keep one scan of each patient: approved before unapproved, then the most structures, then the newest."""
    if not all(label.isdecimal() and int(label) > 0 for label in labels):
        raise ConfigError("--labels needs values from 1 up; write it as in 1=Lung_L,2=Lung_R.")
    summary = ExportSummary(skipped=list(export.skipped))
    for names in export.roi_names.values():
        summary.matched |= {name: meaning for name in names if (meaning := synonyms.meaning(name))}
        summary.unmatched.update(set(names) - summary.matched.keys())

    def merit(pair: Pair) -> tuple[bool, int, int]:
        return pair.is_approved, len(summary.matched.keys() & export.roi_names.get(pair.contours, ())), -pair.rank

    reader = _PairReader(
        synonyms, {int(value): synonyms.meaning(name) or name for value, name in labels.items()}, summary
    )
    kept: dict[str, DatasetPatient] = {}
    for pair in sorted(sorted(export.pairs, key=merit, reverse=True), key=lambda pair: pair.patient):
        try:
            if other := kept.get(pair.patient.casefold()):
                raise ContournodeError(f"{other.files[-1]} is used for this patient; remove it to use this one.")
            report(pair.patient)
            kept[pair.patient.casefold()] = reader.read(pair, export.roi_names.get(pair.contours, ()))
        except ContournodeError as error:
            summary.skipped.append(Skipped(pair.contours, str(error)))
    summary.patients += kept.values()
    return summary


def split_patients(
    patients: Sequence[DatasetPatient],
    synonyms: Synonyms,
    earlier: DatasetIndex | None,
    named: Mapping[Split, Sequence[str]],
) -> DatasetIndex:
    known = earlier.former_patients | {old.identity: old.split for old in earlier.patients} if earlier else {}
    identities = {patient.name: patient.identity for patient in patients}
    splits = assign_splits(identities, known, named)
    present = sorted({name for patient in patients for name in patient.structures})
    return DatasetIndex(
        structures=tuple(
            name for name in dict.fromkeys([*CATALOGUE, *synonyms.structures, *present]) if name in present
        ),
        open_ended=tuple(filter(synonyms.is_open_ended, present)),
        patients=tuple(patient.model_copy(update={"split": splits[patient.name]}) for patient in patients),
        former_patients={identity: split for identity, split in known.items() if identity not in identities.values()},
    )


class _PairReader:
    def __init__(self, synonyms: Synonyms, labels: Mapping[int, str], summary: ExportSummary) -> None:
        self._synonyms, self._labels, self._summary = synonyms, labels, summary
        self._patient_by_scan: dict[str, str] = {}

    def read(self, pair: Pair, roi_names: Sequence[str]) -> DatasetPatient:
        paths = *pair.ct, pair.contours
        if not all(str(path).encode(errors="replace").decode() == str(path) for path in (*paths, *pair.doses)):
            raise ContournodeError("The name of one of its files or folders is not UTF-8; rename it.")
        if is_nifti(pair.contours) and not self._labels:
            raise ContournodeError("A label map does not name its values; give --labels, as in 1=Lung_L,2=Lung_R.")
        files = ContouredCt(pair.ct, pair.contours)
        matched = self._match_values(files.label_values) | self._match_names(files.roi_names, pair.contours)
        known = (roi for name, roi in files.rois.items() if self._synonyms.meaning(name) or name not in roi_names)
        self._summary.remarks += [f"{pair.contours}: {remark}" for roi in known for remark in roi.remarks]
        data = files.data(matched)
        if not data.masks:
            raise ContournodeError("No drawn structure has a known name; add its names to the synonym list.")
        _check_placement(data)
        # One scan under two names could land on both sides of the split.
        if (first := self._patient_by_scan.setdefault(scan_digest(data.hu), pair.patient)) != pair.patient:
            raise ContournodeError(f"Its CT is the same as that of {first}; remove one of the two.")
        folder = Path(commonpath([path.parent for path in paths]))
        return DatasetPatient(
            name=pair.patient,
            identity=identify(pair.patient, data.hu),
            split="training",
            folder=folder,
            ct=tuple(path.relative_to(folder) for path in pair.ct),
            contours=pair.contours.relative_to(folder),
            structures={name: matched[name] for name in data.masks},
            doses=pair.doses,
        )

    def _match_values(self, values: Sequence[int]) -> dict[str, tuple[int, ...]]:
        self._summary.unmatched.update(f"label value {value}" for value in values if value not in self._labels)
        names = dict.fromkeys(self._labels[value] for value in values if value in self._labels)
        return {name: tuple(value for value in values if self._labels.get(value) == name) for name in names}

    def _match_names(self, roi_names: Iterable[str], path: Path) -> dict[str, str]:
        claims = defaultdict(list)
        for roi_name in (names := list(roi_names)):
            if name := self._synonyms.meaning(roi_name, among=names):
                claims[name].append(roi_name)
        for name, rivals in claims.items():
            if len(rivals) > 1:
                reason = f"Only its {name} is left out, since {' and '.join(rivals)} both mean that; rename one."
                self._summary.skipped.append(Skipped(path, reason))
        return {name: rivals[0] for name, rivals in claims.items() if len(rivals) == 1}


def _check_placement(data: PatientData) -> None:
    """Catch swapped sides, and a label map that was flipped or belongs to another scan."""
    hu, stack = data.hu, data.stack
    points_mm = {name: some_points_mm(mask, data.mask_stack, at_most=_SAMPLES) for name, mask in data.masks.items()}
    under = {}
    for name, points in points_mm.items():
        indices = stack.to_index(points).round().astype(int)
        under[name] = hu[tuple(indices[np.all((indices >= 0) & (indices < stack.shape), axis=1)].T)]
        if not under[name].size:
            raise ContournodeError(f"Its {name} lies outside the CT; give the CT that it was drawn on.")
    lungs = [name for name in _LEFTWARDS if name in points_mm]
    if not lungs:
        return
    if all(np.median(under[name]) > _TISSUE_HU for name in lungs):
        raise ContournodeError("Its lungs do not lie on air in the CT; check the labels and the orientation.")
    x_mm = {name: points_mm[name][:, 0].mean() for name in lungs}
    if len(lungs) == 2:
        midline_mm = np.mean(list(x_mm.values()))
    else:
        midline_mm = some_points_mm(hu > _TISSUE_HU, stack, at_most=_SAMPLES)[:, 0].mean()
    for name in lungs:
        if (x_mm[name] - midline_mm) * _LEFTWARDS[name] < -_PAST_MIDLINE_MM:
            raise ContournodeError(f"Its {name} lies on the patient's other side; check the names and the orientation.")
