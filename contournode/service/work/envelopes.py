"""A structure's union over the phases of a 4DCT, on the slices of the series that stands for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from contournode.anatomy.structures import Structure, structure_named
from contournode.formats.dicom.phases import percent_of, why_not_a_cycle
from contournode.geometry.contours import Contour
from contournode.geometry.grids import SliceStack
from contournode.results import DrawnStructure, Flag, FlagKind, Note, NoteKind, StructureSet

_OFF_PLANE_SLICES = 0.25


@dataclass(frozen=True, eq=False)
class DrawnPhase:
    phase: str
    structures: Mapping[str, DrawnStructure] = field(default_factory=dict)  # none if it could not be contoured


def with_envelopes(
    result: StructureSet, names: Sequence[str], phases: Sequence[DrawnPhase], expected_phases: int = 0
) -> StructureSet:
    """Adds NAME_4D for each name. One that lacks a phase is partial, and one with under two is left out."""
    phases = sorted(phases, key=lambda each: percent_of(each.phase))
    made = [_envelope(name, phases, result.stack, expected_phases) for name in names]
    return replace(
        result,
        structures=[*result.structures, *(each for each in made if isinstance(each, DrawnStructure))],
        set_notes=(*result.set_notes, *(each for each in made if isinstance(each, Note))),
    )


def _envelope(name: str, phases: Sequence[DrawnPhase], stack: SliceStack, expected: int) -> DrawnStructure | Note:
    from contournode.pipeline.shapes.solids import SlicePolygons  # the node itself has no use for shapely

    own = structure_named(name)
    label = Structure(f"{name}_4D", f"{name} over the breath", "", own.color, interpreted_type="AVOIDANCE")
    found = {each.phase: each.structures[name] for each in phases if name in each.structures}
    placed = {phase: contours for phase, drawn in found.items() if (contours := _on(stack, drawn))}
    if len({each.phase for each in phases}) < len(phases):
        return Note(
            label.name, NoteKind.LEFT_OUT, "the study has two series of one phase; cancel the other 4DCT's jobs"
        )
    if len(placed) < 2:
        return Note(label.name, NoteKind.LEFT_OUT, "it was drawn on fewer than two phases with this scan's slices")
    lacking = [each.phase for each in phases if each.phase not in placed]
    why = f"without the phases {', '.join(lacking)}" if lacking else why_not_a_cycle(placed, expected)
    partial = Note(label.name, NoteKind.PARTIAL, f"partial, {'' if lacking else 'since '}{why}")
    notes = {NoteKind.PARTIAL: partial} if why else {}
    flags: dict[FlagKind, Flag] = {}
    for phase in placed:  # of each kind the first, or ten phases would bury the rest
        for note in found[phase].notes:
            notes.setdefault(note.kind, replace(note, structure=label.name, source=f"phase {phase}"))
        for flag in found[phase].flags:
            flags.setdefault(flag.kind, replace(flag, structure=label.name, source=f"phase {phase}"))
    return DrawnStructure(
        label,
        SlicePolygons.union([SlicePolygons.from_contours(contours, stack) for contours in placed.values()]).contours(),
        stack,
        tuple(flags.values()),
        tuple(notes.values()),
        f"{next(iter(found.values())).provenance} The union of {name} over the phases {', '.join(placed)}.".strip(),
    )


def _on(stack: SliceStack, drawn: DrawnStructure) -> list[Contour]:
    """None at all unless every one lies on a slice of the stack."""
    contours = []
    for contour in drawn.contours:
        indices = stack.to_index(drawn.stack.to_patient(contour.indices))
        index = round(float(indices[0, 0]))
        if not 0 <= index < stack.shape[0] or np.abs(indices[:, 0] - index).max() > _OFF_PLANE_SLICES:
            return []
        contours.append(Contour(index, indices[:, 1:]))
    return contours
