"""Whatever is doubtful in a structure stays with those that are made from it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from contournode.results import DrawnStructure, Note, NoteKind


def derived_from(
    made: DrawnStructure, sources: Sequence[DrawnStructure], recipe: str, kinds: Collection[NoteKind] = tuple(NoteKind)
) -> DrawnStructure:
    """It takes on its sources' flags, their provenance, and their notes of these kinds."""
    notes = [
        Note(made.name, note.kind, f"made from {source.name}, which is {note.text}")
        for source in sources
        for note in source.notes
        if note.kind in kinds
    ]
    flags = [
        replace(flag, structure=made.name, message=f"In {source.name}: {flag.message}")
        for source in sources
        for flag in source.flags
    ]
    is_explained = any(note.kind in (NoteKind.PARTIAL, NoteKind.CUT) for note in notes)
    provenance = " ".join(dict.fromkeys([*(source.provenance for source in sources if source.provenance), recipe]))
    own_notes = () if is_explained else made.notes
    return replace(made, notes=(*own_notes, *notes), flags=(*made.flags, *flags), provenance=provenance)
