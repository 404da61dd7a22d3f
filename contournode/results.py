"""What contouring a scan gives. It belongs to no file format, and needs no torch."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from contournode.agatston import CalciumScore
from contournode.anatomy.structures import Structure
from contournode.codes import WordedCode
from contournode.geometry.contours import Contour, Roi, rasterise, volume_ml
from contournode.geometry.grids import SliceStack
from contournode.geometry.image import CtImage

FLAGGED = "flagged"
_DESCRIPTION_CHARACTERS = 1024  # what DICOM's short text holds
_LEAST_ROOM_FOR_WARNINGS = 400
_Remark = TypeVar("_Remark", "Flag", "Note")


class Severity(StrEnum):
    """How urgently a note or a flag should be read."""

    SERIOUS = auto()  # a structure is missing, incomplete or may be wrong
    ROUTINE = auto()  # true of many ordinary scans


class FlagKind(WordedCode):
    """Why something should be checked first. The last five are about the scan."""

    VOLUME = auto(), "The structure's volume is unusual."
    POSITION = auto(), "The structure's position is unusual."
    SPREAD = auto(), "The structure spreads further than is usual."
    PIECES = auto(), "The structure has more pieces than it should, or a sizeable piece was dropped."
    UNSURE = auto(), "The model is unsure of the structure."
    GUESSED = auto(), "The CT does not show the structure, so its position is mostly a guess."
    THICK_SLICES = auto(), "The CT's slices are thick."
    METAL = auto(), "The CT shows metal."
    NOISE = auto(), "The CT is noisy."
    COLLAPSED_LUNG = auto(), "A lung may be collapsed."
    FIELD_OF_VIEW = auto(), "The patient reaches past the CT's field of view."


def flag_severity(kind: str) -> Severity:
    """It takes a stored kind too. The quality of the image is routine: a clinic's protocol gives it on every scan."""
    return Severity.ROUTINE if kind in (FlagKind.THICK_SLICES, FlagKind.METAL, FlagKind.NOISE) else Severity.SERIOUS


@dataclass(frozen=True)
class Flag:
    """A reason to trust a structure, or the whole scan, less than usual. A set has one flag for each cause.

    Attributes:
        structure: The structure's name as written, or None for the scan.
        kind: What was found.
        finding: A sentence that names the slices but not the structure, which a template may rename.
        z_mm: The slices to check first, as the z of each one's centre in DICOM patient coordinates.
        source: What it was found in, if the structure was made from that and the set does not hold it.
    """

    structure: str | None
    kind: FlagKind
    finding: str
    z_mm: tuple[float, ...] = ()
    source: str | None = None

    @property
    def message(self) -> str:
        """The finding, with its source."""
        return f"In {self.source}: {self.finding}" if self.source else self.finding

    @property
    def severity(self) -> Severity:
        """Thick slices, metal and noise are routine, and the rest are serious."""
        return flag_severity(self.kind)

    def as_json(self) -> dict[str, Any]:
        """As the job log keeps it."""
        return {"structure": self.structure, "kind": self.kind, "message": self.message, "z_mm": list(self.z_mm)}


class NoteKind(StrEnum):
    """What a note says. The first two make a set partial."""

    PARTIAL = auto()  # drawn, but cut off where it should be whole
    LEFT_OUT = auto()  # it should be there, and is not
    CUT = auto()  # drawn as far as the scan shows it, as is usual for a liver or the cord
    OUTSIDE_SCAN = auto()
    WITHHELD = auto()  # its model failed validation for it
    NOT_APPLICABLE = auto()  # as a man's breasts, or the overlap of two structures that do not meet
    INTERPOLATED = auto()
    GUESSED = auto()
    PIECES_DROPPED = auto()
    UNEVALUATED_MODEL = auto()
    SCAN = auto()  # how the scan was read
    CLINIC_SET = auto()  # what was done with the clinic's own ROIs

    @property
    def is_absence(self) -> bool:
        return self in (NoteKind.LEFT_OUT, NoteKind.OUTSIDE_SCAN, NoteKind.WITHHELD, NoteKind.NOT_APPLICABLE)


_ROUTINE_NOTES = (
    NoteKind.CUT,
    NoteKind.OUTSIDE_SCAN,
    NoteKind.NOT_APPLICABLE,
    NoteKind.GUESSED,  # a coronary that is mostly a guess has a flag
    NoteKind.PIECES_DROPPED,  # and so has a sizeable piece
)


@dataclass(frozen=True)
class Note:
    """A fact about how a structure or the set was made. `str(note)` is a whole sentence.

    Attributes:
        structure: The structure's name as written, or None for the set.
        kind: What it says.
        fact: For the set, a sentence. For a structure, the reason why it is absent, or words that end "It is ...".
        source: What the fact is true of, if the structure is made from that.
    """

    structure: str | None
    kind: NoteKind
    fact: str
    source: str | None = None

    @property
    def text(self) -> str:
        """The fact, with its source."""
        if self.source is None:
            return self.fact
        if self.kind.is_absence:
            return f"it needs {self.source}, which was left out: {self.fact}"
        return f"made from {self.source}, which is {self.fact}"

    @property
    def severity(self) -> Severity:
        """A liver that the scan cuts is routine, and a lung that it cuts is serious."""
        return Severity.ROUTINE if self.kind in _ROUTINE_NOTES else Severity.SERIOUS

    @property
    def without_name(self) -> str:
        """The sentence for a place that already names the structure, such as its row in a table."""
        return f"This contour is {self.text}."

    def passed_to(self, name: str) -> "Note":
        """The same note for a structure that is made from this one. It names the first cause, not each step."""
        return replace(self, structure=name, source=self.source or self.structure)

    def as_json(self) -> dict[str, Any]:
        """As the job log keeps it."""
        return {"structure": self.structure, "kind": self.kind, "message": str(self), "severity": self.severity}

    def __str__(self) -> str:
        if self.structure is None:
            return self.text
        return f"{self.structure} {'was left out:' if self.kind.is_absence else 'is'} {self.text}."


def serious_first(remarks: Iterable[_Remark]) -> tuple[_Remark, ...]:
    return tuple(sorted(remarks, key=lambda remark: remark.severity is Severity.ROUTINE))


@dataclass(frozen=True, eq=False)
class DrawnStructure:
    """One structure on one scan.

    Attributes:
        structure: Its name, colour, type and code.
        contours: Its polygons on the scan's slices. A template's placeholder has none.
        stack: Where those slices lie in the patient.
        flags: Reasons to check it first.
        notes: Facts about how it was made.
        provenance: Sentences on where it comes from.
        drawn_as: The node's own name for it; None when a template made it.
        doubt: The share of it that its network expects to have wrong; None when no network drew it.
        stage_dice: The Dice between its model's last two stages; None without two.
        image: The input, in whose order `mask` is given. Without it, that is the order of `stack`.
        source_flags: The flags of the structures from which it was made.
    """

    structure: Structure
    contours: Sequence[Contour] = field(repr=False)
    stack: SliceStack = field(repr=False)
    flags: tuple[Flag, ...] = ()
    notes: tuple[Note, ...] = ()
    provenance: str = ""
    drawn_as: str | None = None
    doubt: float | None = None
    stage_dice: float | None = None
    image: CtImage | None = field(default=None, repr=False)
    source_flags: tuple[Flag, ...] = ()

    @property
    def name(self) -> str:
        """The name under which it is written."""
        return self.structure.name

    @property
    def mask(self) -> NDArray[np.bool_]:
        """The voxels whose centres lie inside it, as (slice, row, column). Each use makes a new array."""
        mask = rasterise(self.contours, self.stack)
        return np.ascontiguousarray(self.image.as_stored(mask)) if self.image else mask

    def renamed(self, structure: Structure) -> "DrawnStructure":
        """The same contours, flags and notes under another label."""
        flags = tuple(replace(flag, structure=structure.name) for flag in self.flags)
        notes = tuple(replace(note, structure=structure.name) for note in self.notes)
        return replace(self, structure=structure, flags=flags, notes=notes)

    @cached_property
    def volume_ml(self) -> float:
        """The polygons' area on each slice, times the slab that the slice stands for."""
        return volume_ml(Roi(self.structure, self.contours), self.stack)

    @property
    def codes(self) -> tuple[str, ...]:
        """The kinds of its notes, and FLAGGED if it has a flag. An RTSTRUCT keeps them."""
        return (*dict.fromkeys(note.kind.value for note in self.notes), *[FLAGGED] * bool(self.flags))

    @property
    def is_cut(self) -> bool:
        """Whether it goes on past what was drawn, so that its volume and mean dose are not the organ's."""
        return any(note.kind in (NoteKind.PARTIAL, NoteKind.CUT) for note in self.notes)


@dataclass(frozen=True, eq=False, repr=False)
class StructureSet(Mapping[str, DrawnStructure]):
    """The structures of one scan by name, in the order in which they are written.

    Attributes:
        stack: Where the scan's slices lie in the patient.
        structures: What was drawn.
        model_version: The versions of the models that were run, joined by "+".
        set_notes: Notes on the scan, the models, and each structure that is absent.
        scan_flags: Reasons to trust the whole scan less than usual.
        stage_seconds: The time that each step took.
        frame_of_reference_uid: That of a DICOM scan, which a dose must share.
        calcium: The coronary calcium score; None if nothing that was asked for needs the cardiac model.
    """

    stack: SliceStack
    structures: Sequence[DrawnStructure]
    model_version: str = ""
    set_notes: tuple[Note, ...] = ()
    scan_flags: tuple[Flag, ...] = ()
    stage_seconds: Mapping[str, float] = field(default_factory=dict)
    frame_of_reference_uid: str | None = None
    calcium: CalciumScore | None = None

    def __getitem__(self, name: str) -> DrawnStructure:
        for drawn in self.structures:
            if drawn.name == name:
                return drawn
        raise KeyError(f"{name} was left out: {self.left_out[name]}" if name in self.left_out else name)

    def __iter__(self) -> Iterator[str]:
        return (drawn.name for drawn in self.structures)

    def __len__(self) -> int:
        return len(self.structures)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {', '.join(self)}>"

    @property
    def notes(self) -> tuple[Note, ...]:
        """The set's notes and each structure's, the serious ones first."""
        return serious_first([*self.set_notes, *(note for drawn in self.structures for note in drawn.notes)])

    @property
    def flags(self) -> tuple[Flag, ...]:
        """The scan's flags and each structure's, the serious ones first."""
        return serious_first([*self.scan_flags, *(flag for drawn in self.structures for flag in drawn.flags)])

    @property
    def left_out(self) -> dict[str, str]:
        """The reason for each structure that is absent."""
        return {note.structure: note.text for note in self.set_notes if note.structure and note.kind.is_absence}

    @property
    def is_partial(self) -> bool:
        """Whether a structure that should be there and whole is missing or cut off."""
        return any(note.kind in (NoteKind.PARTIAL, NoteKind.LEFT_OUT) for note in self.notes)

    @property
    def volumes_ml(self) -> dict[str, float]:
        """Each structure's volume, to a hundredth of a millilitre."""
        return {drawn.name: round(drawn.volume_ml, 2) for drawn in self.structures}

    @property
    def roi_names(self) -> dict[str, str]:
        """For each structure that a template at most renamed, the node's own name for it."""
        return {drawn.name: drawn.drawn_as for drawn in self.structures if drawn.drawn_as}

    @property
    def summary(self) -> tuple[str, ...]:
        """Sentences for a file's description, the most urgent first. Not every viewer shows a structure's own."""

        def named(words: str, names: Sequence[str | None]) -> list[str]:
            return [f"{words}: {', '.join(dict.fromkeys(filter(None, names)))}."] if names else []

        def of_kind(kind: NoteKind) -> list[str | None]:
            return [note.structure for note in self.notes if note.kind is kind and note.structure]

        return (
            *(["This set is PARTIAL."] if self.is_partial else []),
            *named("Cut off", of_kind(NoteKind.PARTIAL)),
            *(note.text for note in self.set_notes if note.structure is None),
            *named("Missing", of_kind(NoteKind.LEFT_OUT)),
            *named("Check first", [drawn.name for drawn in self.structures if drawn.flags]),
            *(flag.message for flag in self.scan_flags),
            *named("Withheld", of_kind(NoteKind.WITHHELD)),
        )

    @property
    def rois(self) -> list[Roi]:
        """Each structure's polygons, with all that a reviewer must know of it in one description."""
        return [
            Roi(drawn.structure, drawn.contours, self._description(drawn), codes=drawn.codes)
            for drawn in self.structures
        ]

    def _description(self, drawn: DrawnStructure) -> str:
        """If it is too long, warnings go and the provenance stays."""
        flagged = " and ".join(dict.fromkeys(filter(None, (flag.structure for flag in drawn.source_flags))))
        warnings = [
            *(note.without_name for note in serious_first(drawn.notes)),
            *(f"CHECK: {flag.message}" for flag in drawn.flags),
            *([f"It is made from {flagged}, which should be checked."] if flagged else []),
            *(f"SCAN: {flag.message}" for flag in self.scan_flags if drawn.contours),
        ]
        room = max(_DESCRIPTION_CHARACTERS - len(drawn.provenance) - 1, _LEAST_ROOM_FOR_WARNINGS)
        return f"{textwrap.shorten(' '.join(warnings), room)} {drawn.provenance}".strip()
