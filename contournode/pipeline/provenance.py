"""What a structure takes over from those that it is made from."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from contournode.results import DrawnStructure, NoteKind


def derived_from(
    made: DrawnStructure, sources: Sequence[DrawnStructure], recipe: str, kinds: Collection[NoteKind] = tuple(NoteKind)
) -> DrawnStructure:
    """It takes on its sources' provenance and their notes of these kinds. Their flags stay their own."""
    notes = dict.fromkeys(
        note.passed_to(made.name) for source in sources for note in source.notes if note.kind in kinds
    )
    flags = dict.fromkeys(flag for source in sources for flag in (*source.flags, *source.source_flags))
    is_explained = any(note.kind in (NoteKind.PARTIAL, NoteKind.CUT) for note in notes)
    provenance = " ".join(dict.fromkeys([*(source.provenance for source in sources if source.provenance), recipe]))
    own_notes = () if is_explained else made.notes
    return replace(made, notes=(*own_notes, *notes), source_flags=tuple(flags), provenance=provenance)


def with_every_cause_flagged(structures: Sequence[DrawnStructure]) -> list[DrawnStructure]:
    """The flag of a source that is not among them goes to the first structure that is made from it."""
    names, passed, flagged = {drawn.drawn_as for drawn in structures}, set(), []
    for drawn in structures:
        orphans = [flag for flag in drawn.source_flags if flag.structure not in names and flag not in passed]
        passed.update(orphans)
        taken = (replace(flag, structure=drawn.name, source=flag.structure) for flag in orphans)
        others = tuple(flag for flag in drawn.source_flags if flag not in orphans)
        flagged.append(replace(drawn, flags=(*drawn.flags, *taken), source_flags=others) if orphans else drawn)
    return flagged
