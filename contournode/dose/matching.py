"""From a protocol's name for a structure to the ROIs of a set. Where the match is in doubt there is none."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from contournode.anatomy.structures import organ_name, spelling_key
from contournode.anatomy.targets import TARGET_KINDS, fills
from contournode.dose.caveats import Caveat, CaveatKind
from contournode.dose.combining import combined
from contournode.dose.outlines import Outlines

# What stands for each of these where the set has no ROI for the whole, and the whole's other names.
_UNIONS = {
    "Lungs": (("Lung_L", "Lung_R"), ()),
    "GreatVes": (("A_Aorta", "A_Pulmonary", "V_Venacava_S", "V_Venacava_I"), ("Great vessels",)),
    "Chestwall": (("Chestwall_L", "Chestwall_R"), ()),
    "Ventricles": (("Ventricle_L", "Ventricle_R"), ()),
    "Kidneys": (("Kidney_L", "Kidney_R"), ("Both kidneys", "Kidney total")),
    "BrachialPlexs": (("BrachialPlex_L", "BrachialPlex_R"), ()),
}
_UNION_BY_KEY = {spelling_key(each): name for name, (_, others) in _UNIONS.items() for each in (name, *others)}
_OPERATOR = re.compile(r"([+-])")


@dataclass(frozen=True, eq=False)
class RoiMatch:
    """One ROI, or a union less some others."""

    united: tuple[Outlines, ...]
    removed: tuple[Outlines, ...] = ()
    doubts: tuple[Caveat, ...] = ()  # on the match itself

    @property
    def is_built(self) -> bool:
        return len(self.united) > 1 or bool(self.removed)

    @cached_property
    def outlines(self) -> Outlines:
        return combined(self.united, self.removed) if self.is_built else self.united[0]

    @property
    def recipe(self) -> str:
        """The ROIs' names in the set, as in `Lung L + Lung R - GTV-1`."""
        return " - ".join([" + ".join(own.name for own in self.united), *(own.name for own in self.removed)])

    @property
    def key(self) -> str:
        """Like the recipe, but no ROI's name can pass for it."""
        return json.dumps([[own.name for own in part] for part in (self.united, self.removed)])

    @property
    def is_automatic(self) -> bool:
        return any(own.is_automatic for own in (*self.united, *self.removed))

    @property
    def is_cut(self) -> bool:
        return any(own.is_cut for own in self.united)

    @property
    def caveats(self) -> tuple[Caveat, ...]:
        found = (caveat for own in self.united for caveat in own.caveats)
        return tuple(dict.fromkeys(each for each in found if not (self.is_built and each.kind is CaveatKind.OVERLAPS)))


class _NoMatchError(Exception):
    def __init__(self, kind: CaveatKind, *values: object) -> None:
        self.caveat = Caveat(kind, values)


def _key(name: str) -> str:
    """A sign before a word is an operator, so PTV-GTV is not PTV_GTV. GTV-1 is still GTV1."""
    return re.sub(r"[\s_]|-(?=[\s_]*\d)", "", name).casefold()


def _meaning(name: str, among: Sequence[str] = ()) -> str | None:
    return _UNION_BY_KEY.get(spelling_key(name)) or organ_name(name, among)


def _formula(name: str) -> list[str]:
    """Alike for Lungs-GTV, Total lung - GTV and Lungs minus GTV."""
    terms = re.split(r"(?i)-|[\s_](?:minus|sub)[\s_]", name)
    return [_meaning(term.strip(" _")) or _key(term) for term in terms] if len(terms) > 1 else [name]


def _spelt(own: Outlines) -> str:
    """Without the ROI number that is added to a name that repeats."""
    return re.sub(r" \(\d+\)$", "", own.plain_name)


class RoiFinder:
    """Each name is looked up once."""

    def __init__(self, rois: Sequence[Outlines]) -> None:
        self._rois = rois
        self._found: dict[str, RoiMatch | Caveat] = {}

    def find(self, name: str) -> RoiMatch | Caveat:
        """The ROI of this name or a synonym, or else the union or difference that the name spells out.

        One that we derived is built again where its parts are there, since a physician may have edited those.
        """
        if name not in self._found:
            try:
                self._found[name] = self._match(name)
            except _NoMatchError as error:
                made = [own for own in self._rois if own.rings and _formula(_spelt(own)) == _formula(name)]
                made = [own for own in made if not own.is_automatic] or self._candidates(name)
                is_ready_made = len(made) == 1 and error.caveat.kind is CaveatKind.MISSING
                self._found[name] = RoiMatch((made[0],)) if is_ready_made else error.caveat
        return self._found[name]

    def _match(self, name: str) -> RoiMatch:
        terms = self._terms(name)
        united = tuple(dict.fromkeys(own for sign, term in terms if sign == "+" for own in self._parts(term)))
        removed = tuple(dict.fromkeys(own for sign, term in terms if sign == "-" for own in self._removed(term)))
        operands = (*united, *removed)
        if not all(own.is_parallel_to(united[0].axes[2]) for own in operands):
            raise _NoMatchError(CaveatKind.OTHER_PLANES, " and ".join(own.name for own in operands))
        if len(operands) > 1 and not all(own.slabs.length_mm for own in operands):
            raise _NoMatchError(CaveatKind.NO_THICKNESS)
        return RoiMatch(united, removed, self._sides(united))

    def _terms(self, name: str) -> list[tuple[str, str]]:
        """Each with its sign. Names may hold signs too, as GTV-1 does, so the longest that is known is taken."""
        pieces, terms = ["+", *_OPERATOR.split(name)], []
        while pieces:
            spans = ((stop, "".join(pieces[1:stop]).strip()) for stop in range(len(pieces), 1, -2))
            stop, term = next(
                (stop, term) for stop, term in spans if stop == 2 or _meaning(term) or self._clinics(term)
            )
            if re.fullmatch(r"[\d.]*( ?[cm]m)?", term):  # a margin, or the number of an ROI that is absent
                raise _NoMatchError(CaveatKind.MISSING, name)
            terms.append((pieces[0], term))
            pieces = pieces[stop:]
        return terms

    def _candidates(self, name: str) -> list[Outlines]:
        """Those with contours. The clinic's canal may stand for its cord, but its cord never for the larger canal."""
        meaning, drawn = _meaning(name), [own for own in self._rois if own.rings]
        is_wider = meaning is not None and _meaning(name, [meaning]) is None
        clinics = [_spelt(own) for own in drawn if not own.is_automatic]

        def is_synonym(own: Outlines) -> bool:
            means = own.known_as or _meaning(_spelt(own), clinics)
            return meaning is not None and means == meaning and (own.is_automatic or not is_wider)

        return [own for own in drawn if _key(name) in (_key(_spelt(own)), _key(own.name)) or is_synonym(own)]

    def _clinics(self, name: str) -> list[Outlines]:
        return [own for own in self._candidates(name) if not own.is_automatic]

    def _parts(self, name: str) -> Sequence[Outlines]:
        found = self._candidates(name)
        if not found and name.upper() in TARGET_KINDS:
            found = self._targets(name)
        clinics = [own for own in found if not own.is_automatic]
        parts, _ = _UNIONS.get(_meaning(name) or "", ((), ()))
        if parts and not clinics and (not found or all(map(self._candidates, parts))):
            return [own for part in parts for own in self._parts(part)]
        found = clinics or found
        if len(found) > 1 and not any(own.name.startswith(f"{name} (") for own in found):
            found = [own for own in found if own.name == name] or found
        if len(found) > 1:
            raise _NoMatchError(CaveatKind.AMBIGUOUS, name, ", ".join(own.name for own in found))
        if not found:
            is_listed = any(_key(own.name) == _key(name) for own in self._rois)
            raise _NoMatchError(CaveatKind.EMPTY if is_listed else CaveatKind.MISSING, name)
        return found

    def _removed(self, name: str) -> Sequence[Outlines]:
        """A kind of target stands for every target of that kind."""
        return (name.upper() in TARGET_KINDS and self._targets(name)) or self._parts(name)

    def _targets(self, kind: str) -> list[Outlines]:
        return [own for own in self._rois if own.rings and fills(own.structure, kind.upper())]

    def _sides(self, used: Sequence[Outlines]) -> tuple[Caveat, ...]:
        """DICOM's x runs to the patient's left, in every position."""
        for own in used:
            if pair := re.fullmatch(r"(.+)_[LR]", own.standard_name or ""):
                lefts, rights = (self._candidates(f"{pair[1]}_{side}") for side in "LR")
                if lefts and rights and _middle_x_mm(lefts[0]) < _middle_x_mm(rights[0]):
                    return (Caveat(CaveatKind.SIDES_SWAPPED, (lefts[0].name, rights[0].name)),)
        return ()


def _middle_x_mm(own: Outlines) -> float:
    corners = np.concatenate([ring for rings in own.rings for ring in rings])
    return float(np.append(corners.mean(axis=0), own.slabs.heights_mm.mean()) @ own.axes[:, 0])
