"""The list that maps a clinic's ROI names to structures. A physicist edits it in the data set folder."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self

from pydantic import StringConstraints, model_validator

from contournode import durable
from contournode.anatomy.catalogue import CATALOGUE
from contournode.anatomy.structures import OPEN_ENDED, STRUCTURES, spelling_key, standard_name
from contournode.model.label_map import STRUCTURE_NAME
from contournode.model.stage import FrozenModel
from contournode.text_files import read_toml, validating

SYNONYMS = "synonyms.toml"
StructureName = Annotated[str, StringConstraints(pattern=STRUCTURE_NAME)]

_PREAMBLE = f"""\
# Edit this file, then run `contournode dataset` again. Case, spaces, dots, hyphens and underscores do not count.

# Above and below where these were drawn they are unknown, not absent.
open_ended = {json.dumps(OPEN_ENDED)}

# The ROI names that mean each structure. One that has no line here is known by the node's own spellings.
# Add a line for any other, such as: Sternum = ["Breastbone"]
[structures]
"""


class Synonyms(FrozenModel):
    open_ended: tuple[str, ...] = ()
    structures: dict[StructureName, tuple[str, ...]]

    @model_validator(mode="after")
    def _each_spelling_has_one_meaning(self) -> Self:
        meanings: dict[str, str] = {}
        for name, spellings in self.structures.items():
            if standard_name(name, among=self.structures) in self.structures.keys() - {name}:
                raise ValueError(f"the structure {name} must be named {standard_name(name)}")
            for spelling in (name, *spellings):
                if meanings.setdefault(spelling_key(spelling), name) != name:
                    raise ValueError(f"{spelling} means both {meanings[spelling_key(spelling)]} and {name}")
        return self

    def meaning(self, roi_name: str, among: Iterable[str] = ()) -> str | None:
        """Only a whole name matches, so `Lung` has no side and `Heart_PRV` is not the heart."""
        key = spelling_key(roi_name)
        listed = (name for name, more in self.structures.items() if key in map(spelling_key, (name, *more)))
        name, known = next(listed, None), standard_name(roi_name, among)
        is_outranked = known is None and name == standard_name(roi_name)
        return None if is_outranked else name or self._unlisted(known)

    def is_open_ended(self, name: str) -> bool:
        return name in (self.meaning(each) or each for each in self.open_ended) or self._unlisted(name) in OPEN_ENDED

    def _unlisted(self, name: str | None) -> str | None:
        return None if name in map(standard_name, self.structures) else name


def load_synonyms(folder: Path) -> Synonyms:
    """Read the folder's list, after writing the default one if it has none."""
    path = folder / SYNONYMS
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        lines = (_default_line(name) for name, each in STRUCTURES.items() if each.synonyms or name in OPEN_ENDED)
        durable.write(path, (_PREAMBLE + "".join(lines)).encode())
    with validating(path):
        return Synonyms.model_validate(read_toml(path))


def _default_line(name: str) -> str:
    structure = STRUCTURES[name]
    spellings = (name, *structure.synonyms, structure.meaning, *CATALOGUE[name].near_synonyms)
    distinct = {spelling_key(spelling): spelling for spelling in spellings}
    return f"{name} = {json.dumps(list(distinct.values())[1:])}\n"
