"""All that the node knows of each structure, read from catalogue.toml."""

import tomllib
from enum import StrEnum, auto
from importlib.resources import files
from math import inf
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Range = tuple[float, float]


class Group(StrEnum):
    """It says where a model of such structures looks."""

    BODY = auto()
    THORACIC = auto()
    CARDIAC = auto()
    CHEST = auto()  # anywhere in the trunk


class ShapeKind(StrEnum):
    """The first five shape what a model or the image gives. The others derive a structure from those it `needs`."""

    SKIN = auto()
    SOLID = auto()  # holes within a slice are closed
    POROUS = auto()  # holes are kept
    TUBE = auto()  # one piece on every slice between its ends
    CORONARY = auto()
    CHEST_WALL = auto()
    ARTERY_VALVE = auto()
    DISC_BETWEEN = auto()
    SINOATRIAL_NODE = auto()
    ATRIOVENTRICULAR_NODE = auto()
    HEART_BASE = auto()
    VENTRICLE_SECTOR = auto()
    VENTRICLE_APEX = auto()


class AdjustmentKind(StrEnum):
    HOLD_CHAMBERS = auto()
    FLAT_TOP = auto()
    KEEP_TO_CHAMBERS = auto()  # lose a tumour or a collapsed lobe beside the heart
    END_AT_DOME = auto()  # likewise, on the liver
    KEEP_OUT_OF = auto()
    END_WITH = auto()  # go no lower than the other structure
    UNDER_SKIN = auto()
    KEEP_TO_SOFT_TISSUE = auto()  # out of bone, lung and what it `avoids`; with `mm`, gaps up to that are bridged
    RUN_TO_CARINA = auto()
    TAKE_TRACHEAS_END = auto()


class Conventions(StrEnum):
    """Whose rules a model's training labels followed, as to where each structure starts and ends."""

    CATALOGUE = auto()
    OWN = auto()  # a clinic's, which the node leaves as they are


class Extent(StrEnum):
    WHOLE = auto()  # a set in which the scan cuts it is partial
    MAY_BE_CUT = auto()  # a chest scan often shows only part of it
    OPEN_ENDED = auto()  # likewise, and it is also ended by convention, above and below the trunk


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class PieceRules(_Table):
    """Which pieces of a network's answer are the structure."""

    least_share: float = 0  # of the largest piece
    joined_mm: float = 0  # a smaller one stays if it lies this near the largest, as past a tumour or a scar
    speck_ml: float = 0.03
    reach_mm: float | None = None  # small pieces go that lie further than this outside the box around the large ones
    least_whole_ml: float = 0  # a smaller piece is a stray, unless the scan's lower end cuts it
    least_total_ml: float = 0  # with less than this, it was not found


class Possible(_Table):
    volume_ml: Range = (0, inf)
    median_hu: Range | None = None


class Usual(_Table):
    volume_ml: Range = (0, inf)
    ends_below: str | None = None  # a tube passes the middle of this structure, or else the bottom of the lungs


class Neighbours(_Table):
    """A structure that breaks one of these is left out. Directions compare centres."""

    inside: str | None = None
    reaches: str | None = None
    left_of: tuple[str, ...] = ()
    behind: tuple[str, ...] = ()
    above: tuple[str, ...] = ()


class Course(_Table):
    """A coronary's way from its origin, along the groove between two chambers."""

    origin: str
    groove: tuple[str, str] | None = None
    length_mm: Range


class Adjustment(_Table):
    """A convention, applied once every model has run."""

    kind: AdjustmentKind
    by: str | None = None  # its model is run too, where it is in service
    mm: float = 0
    conventions: tuple[Conventions, ...] = (Conventions.CATALOGUE,)  # of the models to which it applies


class Tolerance(_Table):
    """How closely it must agree with a clinician's contour: the least for an overlap, the most for a distance."""

    dice: float | None = Field(default=None, ge=0, le=1)
    surface_dice: float | None = Field(default=None, ge=0, le=1)
    hd95_mm: float | None = Field(default=None, ge=0, le=1000)
    hd_mm: float | None = Field(default=None, ge=0, le=1000)
    mda_mm: float | None = Field(default=None, ge=0, le=1000)


class Entry(_Table):
    """The defaults suit a structure of which nothing is known, and keep all of it."""

    name: str
    meaning: str
    limits: str = ""  # where it starts and ends, as the manual gives it
    synonyms: tuple[str, ...] = ()
    # Names that may mean another extent. They stand for it only in a set that has nothing under a true synonym.
    near_synonyms: tuple[str, ...] = ()
    holds: str = ""  # a sentence for the ROI's description, where the name would mislead
    part_of: str | None = None  # a template may write it under that name
    code: str = ""  # of what is drawn, whatever the name
    code_scheme: str = "FMA"
    color: tuple[int, int, int] = (200, 200, 200)
    interpreted_type: str = "ORGAN"
    group: Group = Group.CHEST
    side: Literal["left", "right"] | None = None  # of the spine
    shape: ShapeKind = ShapeKind.POROUS
    needs: tuple[str, ...] = ()  # the structures from which it is derived, in the order that its shape takes them
    avoids: tuple[str, ...] = ()  # those that it keeps out of, where they were drawn
    parameters: dict[str, float] = {}  # of its shape
    course: Course | None = None
    pieces: PieceRules = PieceRules()
    adjust: tuple[Adjustment, ...] = ()
    extent: Extent = Extent.WHOLE
    # It may lie outside a scan that reaches less than this far above the lungs or, if negative, below them.
    expected_past_lungs_mm: float | None = None
    needs_past_lungs_mm: float | None = None  # a scan that reaches less far above them does not get it
    may_be_absent: str = ""  # why; not finding it then leaves the set whole
    by_default: bool = True  # otherwise it is drawn only for a template that lists it
    not_for_sex: Literal["M", "F"] | None = None  # likewise, for a patient who is stated to be of this sex
    that_sex_has_ml: float = 0  # or whose sex is not stated, if it is smaller than this
    least_dice: float = 0.5  # a model that scored less has failed validation for it
    most_mda_mm: float | None = None  # on test patients this decides instead, where it is too thin for Dice
    position_error_mm: float | None = None  # its dose is also given as a range under shifts of this size
    tolerance: Tolerance = Tolerance(dice=0.7, mda_mm=3)  # for `evaluate`
    possible: Possible = Possible()
    usual: Usual = Usual()
    neighbours: Neighbours = Neighbours()

    @property
    def mentions(self) -> set[str]:
        near, course = self.neighbours, self.course
        named = [*self.needs, *self.avoids, *(step.by for step in self.adjust), self.usual.ends_below, self.part_of]
        named += [near.inside, near.reaches, *near.left_of, *near.behind, *near.above]
        named += [course.origin, *(course.groove or ())] if course else []
        return {name for name in named if name}


class _Catalogue(_Table):
    other_organs: tuple[str, ...]
    unions: dict[str, Entry]
    structures: dict[str, Entry]

    @model_validator(mode="before")
    @classmethod
    def _entries_know_their_names(cls, keys: Any) -> Any:
        tables = ("unions", "structures")
        return keys | {table: {name: {"name": name, **its} for name, its in keys[table].items()} for table in tables}

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        for entry in (*self.unions.values(), *self.structures.values()):
            if unknown := entry.mentions - self.structures.keys():
                raise ValueError(f"{entry.name} mentions {min(unknown)}, which has no entry")
        return self


_FILE = _Catalogue.model_validate(tomllib.loads((files(__package__) / "catalogue.toml").read_text(encoding="utf-8")))
CATALOGUE = _FILE.structures
UNIONS = _FILE.unions  # no model draws these, but a template may list them
OTHER_ORGANS = _FILE.other_organs


def entry_for(name: str) -> Entry:
    """A model may draw structures beyond the catalogue."""
    return CATALOGUE.get(name) or Entry(name=name, meaning=name, least_dice=0.3)
