"""Our structures beside a clinic's own."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from contournode.anatomy.structures import organ_name, spelling_key
from contournode.geometry.contours import Roi
from contournode.results import Note, NoteKind, StructureSet

_LONGEST_NAME = 64


def kept_apart(result: StructureSet, clinic_rois: Sequence[Roi]) -> StructureSet:
    """Ours give way: one that the clinic has under any name gains a suffix, and theirs stays the only external."""
    theirs = {roi.structure.name.strip().casefold() for roi in clinic_rois}
    meanings = {_meaning(roi.structure.name) for roi in clinic_rois}
    taken = theirs | {name.casefold() for name in result}
    has_external = any(roi.structure.interpreted_type == "EXTERNAL" for roi in clinic_rois)
    structures = []
    for drawn in result.structures:
        label = drawn.structure
        if has_external and label.interpreted_type == "EXTERNAL":
            label = replace(label, interpreted_type="ORGAN")
        if _meaning(label.name) in meanings:
            if not drawn.contours:
                continue
            suffixes = (f"_auto{number if number > 1 else ''}" for number in count(1))
            names = (drawn.name[: _LONGEST_NAME - len(suffix)] + suffix for suffix in suffixes)
            label = replace(label, name=next(name for name in names if name.casefold() not in taken))
            taken.add(label.name.casefold())
        structures.append(drawn.renamed(label))
    sentences = [remark for roi in clinic_rois for remark in roi.remarks]
    scope = "The clinic's own ROIs are copied unchanged, so this affects only the structures derived from them."
    notes = (Note(None, NoteKind.CLINIC_SET, f"{each} {scope}") for each in sentences)
    return replace(result, structures=structures, set_notes=(*result.set_notes, *notes))


def _meaning(name: str) -> str:
    return organ_name(name) or spelling_key(name)
