"""How a structure is labelled in a file, and the one vocabulary of names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from contournode.anatomy.catalogue import CATALOGUE, OTHER_ORGANS, UNIONS, Entry, Extent, Group, entry_for

AIR_HU = -1000


@dataclass(frozen=True)
class Structure:
    name: str
    meaning: str
    code: str
    color: tuple[int, int, int]
    synonyms: tuple[str, ...] = ()
    interpreted_type: str = "ORGAN"
    code_scheme: str = "FMA"


def _labelled(entry: Entry) -> Structure:
    return Structure(
        entry.name, entry.meaning, entry.code, entry.color, entry.synonyms, entry.interpreted_type, entry.code_scheme
    )


def structure_named(name: str) -> Structure:
    """A structure beyond the catalogue has no code."""
    return _labelled(entry_for(name))


STRUCTURES = {name: structure_named(name) for name in CATALOGUE}
BODY = STRUCTURES["Body"]
LUNGS = _labelled(UNIONS["Lungs"])
THORACIC, CARDIAC = (
    tuple(STRUCTURES[name] for name, entry in CATALOGUE.items() if entry.group is group and not entry.needs)
    for group in (Group.THORACIC, Group.CARDIAC)
)
AORTA = "A_Aorta_Asc"
CHAMBERS = tuple(name for name, entry in CATALOGUE.items() if entry.neighbours.inside == "Heart")
CORONARIES = tuple(name for name, entry in CATALOGUE.items() if entry.course)
OPENS_INTO = {name: entry.neighbours.reaches for name, entry in CATALOGUE.items() if entry.neighbours.reaches}
OPEN_ENDED = tuple(name for name, entry in CATALOGUE.items() if entry.extent is Extent.OPEN_ENDED)


def spelling_key(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name).casefold()


def _words(name: str) -> frozenset[str]:
    """TG-263 also lists each name in reverse, as L_Lung, and clinics spell a side in many ways."""
    words = re.findall(r"[^\s_.,()-]+", re.sub("(?<=[a-z])(?=(L|R|Lt|Rt|Left|Right)$)", " ", name.strip()).casefold())
    return frozenset(_SIDES.get(word, word) for word in words)


def _index(spellings: Iterable[tuple[str, str]]) -> dict[str | frozenset[str], str]:
    return {key: name for name, spelling in spellings for key in (spelling_key(spelling), _words(spelling))}


_SIDES = {"left": "l", "lt": "l", "right": "r", "rt": "r"}
_ENTRIES = (*CATALOGUE.values(), *UNIONS.values())
_NEAR = _index((entry.name, spelling) for entry in _ENTRIES for spelling in entry.near_synonyms)
_TRUE = _index(
    (entry.name, spelling)
    for entry in _ENTRIES
    for spelling in (entry.name, entry.meaning, *entry.synonyms)
    if spelling not in entry.near_synonyms
)


def _look_up(index: dict[str | frozenset[str], str], roi_name: str) -> str | None:
    return index.get(spelling_key(roi_name)) or index.get(_words(roi_name))


def organ_name(roi_name: str, among: Iterable[str] = ()) -> str | None:
    """The node's name for a clinic's ROI, unions such as Lungs included, or None when it is not a known spelling.

    A near synonym, as SpinalCanal is for SpinalCord, gives way to a true one `among` the names of its set.
    """
    near = _look_up(_NEAR, roi_name)
    is_outranked = near and any(_look_up(_TRUE, other) == near for other in among)
    return _look_up(_TRUE, roi_name) or (None if is_outranked else near)


def standard_name(roi_name: str, among: Iterable[str] = ()) -> str | None:
    """Likewise, but only of the structures that are drawn by themselves."""
    return name if (name := organ_name(roi_name, among)) in CATALOGUE else None


def is_misnomer(written: str, drawn: str) -> bool:
    """Whether a structure would pass for another organ under this name, or under the words that it starts with."""
    own = standard_name(drawn)
    starts = [written[: word.end()] for word in re.finditer(r"[^\W_]+", written)]
    meant = next(filter(None, map(standard_name, reversed(starts))), None)
    if own is None or (meant and meant in (own, CATALOGUE[own].part_of)):
        return False
    if meant == "Heart" and not standard_name(written):  # as in Heart_LAD
        return CATALOGUE[own].group is not Group.CARDIAC
    return meant is not None or spelling_key(written).startswith(tuple(map(spelling_key, OTHER_ORGANS)))


def are_substructures(labels: Iterable[str]) -> bool:
    """Whether a model with these labels is about the heart alone, and not the whole chest."""
    groups = {entry_for(label).group for label in labels}
    return Group.CARDIAC in groups and Group.THORACIC not in groups


def can_fit_coronaries(labels: Iterable[str]) -> bool:
    """Tubes are fitted from the aortic root along the grooves, which takes all of these."""
    return {"A_Coronary_R", "A_Coronary_L", "A_LAD", *CHAMBERS, AORTA} <= set(labels)
