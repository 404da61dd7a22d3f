"""A patient's outlines and DVHs as arrays, from which new metrics are read in a moment.

The file is only a short cut: one that is stale or damaged is made again from the kept DICOM files.
"""

import json
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from contournode import durable
from contournode.anatomy.structures import Structure
from contournode.cohort.flags import PatientFlag
from contournode.dose.caveats import Caveat, CaveatKind
from contournode.dose.dosimeter import DoseSample
from contournode.dose.dvh import Dvh
from contournode.dose.matching import RoiMatch
from contournode.dose.outlines import Outlines
from contournode.dose.slabs import Slabs
from contournode.geometry.grids import Floats


@dataclass(frozen=True)
class PatientSamples:
    set_key: str  # tells which structure set they are of
    outlines: list[Outlines]
    origins: dict[str, str]  # whose each structure is
    volumes_ml: dict[str, float]
    flags: list[PatientFlag]
    doses: dict[str, DoseSample]

    def doses_of_unchanged(self, outlines: Sequence[Outlines]) -> dict[str, DoseSample]:
        """A correction leaves most structures as they were."""
        earlier = {own.name: own for own in self.outlines}
        same = tuple(
            RoiMatch((own,)).key for own in outlines if own.name in earlier and _are_alike(own, earlier[own.name])
        )
        return {key: sample for key, sample in self.doses.items() if key.endswith(same)}


def _are_alike(one: Outlines, other: Outlines) -> bool:
    ours, theirs = (
        [own.axes, own.slabs.bottoms_mm, own.slabs.tops_mm, *own.cut_faces_mm, *chain.from_iterable(own.rings)]
        for own in (one, other)
    )
    is_laid_out_alike = len(ours) == len(theirs) and [*map(len, one.rings)] == [*map(len, other.rings)]
    return is_laid_out_alike and one.standard_name == other.standard_name and all(map(np.array_equal, ours, theirs))


_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (PatientSamples, Outlines, Structure, Slabs, Caveat, CaveatKind, PatientFlag, DoseSample, Dvh)
}


def save_samples(path: Path, key: str, samples: PatientSamples) -> None:
    arrays: list[Floats] = [np.empty(0)]
    ends = [0]

    def encoded(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays.append(value.ravel())
            ends.append(ends[-1] + value.size)
            return ["array", [ends[-2], ends[-1], value.shape]]
        if isinstance(value, Enum):
            return [type(value).__name__, [value.value]]
        if is_dataclass(value):
            return [type(value).__name__, {each.name: encoded(getattr(value, each.name)) for each in fields(value)}]
        if isinstance(value, dict):
            return {name: encoded(each) for name, each in value.items()}
        return [type(value).__name__, list(map(encoded, value))] if isinstance(value, list | tuple) else value

    tree = np.frombuffer(json.dumps(encoded(samples), default=float).encode(), np.uint8)
    with durable.replacing(path) as file:
        np.savez(file, key=key, tree=tree, numbers=np.concatenate(arrays))


def load_samples(path: Path, key: str) -> PatientSamples | None:
    def decoded(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: decoded(each) for name, each in value.items()}
        if not isinstance(value, list):
            return value
        kind, content = value
        if kind == "array":
            return numbers[content[0] : content[1]].reshape(content[2])
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(decoded, content))
        return _CLASSES[kind](**decoded(content)) if isinstance(content, dict) else _CLASSES[kind](*content)

    with suppress(OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
        if stored["key"] == key:
            numbers = stored["numbers"]
            samples: PatientSamples = decoded(json.loads(stored["tree"].tobytes()))
            return samples
    return None
