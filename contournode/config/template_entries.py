"""One entry of a template: how an ROI is made, and how it is labelled."""

import colorsys
import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from contournode.anatomy.catalogue import UNIONS
from contournode.anatomy.structures import LUNGS, Structure, structure_named
from contournode.anatomy.targets import TARGET_KINDS, leading_target, target_in

LARGEST_MARGIN_MM = 50
_TARGET_COLOR = (255, 0, 0)
_LESS_A_TARGET = re.compile(rf"(.+)-({'|'.join(TARGET_KINDS)})")

# The defined terms of RT ROI Interpreted Type that stand for a volume in external-beam planning.
RoiType = Literal[
    "ORGAN", "AVOIDANCE", "EXTERNAL", "GTV", "CTV", "PTV", "TREATED_VOLUME", "IRRAD_VOLUME", "BOLUS", "CAVITY",
    "CONTRAST_AGENT", "CONTROL", "DOSE_REGION", "FIXATION", "MARKER", "REGISTRATION", "SUPPORT",
]  # fmt: skip


def _ascii_up_to(length: int, *, least: int = 1) -> AfterValidator:
    def checked(text: str) -> str:
        if not re.fullmatch(rf"[ -\[\]-~]{{{least},{length}}}", text.strip()):
            raise ValueError(f"use 1 to {length} ASCII characters, without accents or a backslash")
        return text.strip()

    return AfterValidator(checked)


def _one_or_more(names: object) -> object:
    if not isinstance(names, str | list | tuple):
        raise ValueError("give a name in quotes, or a list of names")
    return (names,) if isinstance(names, str) else names


def _color(color: object) -> object:
    if isinstance(color, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", color):
        return tuple(bytes.fromhex(color[1:]))
    if isinstance(color, list | tuple) and len(color) == 3 and all(type(n) is int and 0 <= n <= 255 for n in color):
        return color
    raise ValueError('give red, green and blue from 0 to 255, as [255, 128, 0] or "#ff8000"')


def _margin(margin_mm: object) -> object:
    if isinstance(margin_mm, bool) or not isinstance(margin_mm, int | float) or not abs(margin_mm) <= LARGEST_MARGIN_MM:
        raise ValueError(f"give a number from -{LARGEST_MARGIN_MM} to {LARGEST_MARGIN_MM}, without quotes")
    return margin_mm


Name = Annotated[str, _ascii_up_to(64)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_one_or_more)]
Margin = Annotated[float, BeforeValidator(_margin)]


class Margins(BaseModel):
    """In millimetres, towards each of the patient's sides."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    left: Margin = 0
    right: Margin = 0
    anterior: Margin = 0
    posterior: Margin = 0
    superior: Margin = 0
    inferior: Margin = 0

    @property
    def by_axis(self) -> tuple[tuple[float, float], ...]:
        """Against and along each of DICOM's x, y and z."""
        return (self.right, self.left), (self.anterior, self.posterior), (self.inferior, self.superior)

    @property
    def grows(self) -> bool:
        return any(mm > 0 for _, mm in self)

    def __bool__(self) -> bool:
        return any(mm for _, mm in self)

    def __str__(self) -> str:
        if len({mm for _, mm in self}) == 1:
            return f"{self.left:g} mm"
        return ", ".join(f"{mm:g} mm {side}" for side, mm in self if mm)


def _alike_on_all_sides(margin_mm: object) -> object:
    is_by_side = isinstance(margin_mm, dict | Margins)
    return margin_mm if is_by_side else dict.fromkeys(Margins.model_fields, _margin(margin_mm))


def _type_of(target: str | None) -> str | None:
    return "CTV" if target == "ITV" else target  # planning systems do not all know a type for it


def _another_shade(color: tuple[int, int, int], margins: Margins) -> tuple[int, int, int]:
    """Near enough to tell whose margin it is, and far enough to tell it from the organ and from another margin."""
    hue, saturation, value = colorsys.rgb_to_hsv(*(part / 255 for part in color))
    turn = 0.04 + 0.012 * min(max(mm for _, mm in margins), 20)
    shade = colorsys.hsv_to_rgb((hue + turn) % 1, max(saturation, 0.5), 0.7 if value > 0.82 else 1)
    red, green, blue = (round(255 * part) for part in shade)
    return red, green, blue


class TemplateEntry(BaseModel):
    """One ROI. The node unites the structures in `source`, applies the margin, keeps only what lies in `within`, and
    then takes away `minus`. A name refers to an earlier entry of the template or, if there is none, to the node's
    structure. Where the clinic's set has that organ, derived ROIs are built on the clinic's contour. `GTV`, `CTV`,
    `ITV` and `PTV` stand for all the targets of that kind in the clinic's set, which are found by name or else by type.
    Planning aids such as `zGTV` or `GTV+2cm` do not count, unless their type is GTV."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    name: Name
    """The ROI's name, of up to 64 ASCII characters; TG-263 advises 16. A name such as `Lungs-GTV` needs no other key,
    and means the first structure minus the second."""
    source: Names = ()
    """The structure to start from, or a list of them to unite. Without it, `name` is used. You may rename a structure
    in this way, but not as another organ."""
    margin_mm: Annotated[Margins, BeforeValidator(_alike_on_all_sides)] = Margins()
    """A margin from -50 to 50, or a table of margins for `left`, `right`, `anterior`, `posterior`, `superior` and
    `inferior`. It is applied in three dimensions, and a flat end moves by the nearest whole number of slices. A
    negative margin does not pull a structure away from the ends of the scan."""
    within: Names = ()
    """Keep only what lies in each of these."""
    minus: Names = ()
    """Take these away."""
    empty: bool = False
    """Write an empty ROI, for a person to draw. A later entry that uses it gets the clinic's ROI of that name."""
    write: bool = True
    """With `false`, the ROI is not written, and serves only to build later entries."""
    color: Annotated[tuple[int, int, int] | None, BeforeValidator(_color)] = None
    """The colour, as `[255, 128, 0]` or `"#ff8000"`. Without it, the ROI takes the colour of its first source, in
    another shade if the margin is positive."""
    type: RoiType | None = None
    """The RT ROI Interpreted Type. Without it, an unchanged structure keeps its type, and an ROI that is named as a
    target gets that target's type. Any other is `AVOIDANCE` if it has a positive margin, and otherwise `ORGAN`."""
    code: Annotated[str, _ascii_up_to(16, least=0)] | None = None
    """The ROI's identification code, or `""` for none. Without it, only unchanged structures and `Lungs` have a
    code."""
    code_scheme: Annotated[str, _ascii_up_to(16)] = "FMA"
    """That code's scheme."""
    code_meaning: Name | None = None
    """That code's meaning. Without it, the name."""

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_enough(cls, keys: Any) -> Any:
        keys = {"name": keys} if isinstance(keys, str) else keys
        is_bare = isinstance(keys, dict) and not keys.keys() & {"source", "minus", "empty"}
        if is_bare and (parts := _LESS_A_TARGET.fullmatch(str(keys.get("name")))):
            return keys | {"source": parts[1], "minus": parts[2]}
        return keys

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.empty and (self.source or self.margin_mm or self.within or self.minus):
            raise ValueError(f"{self.name} is empty, so it takes no source, margin_mm, within or minus")
        if not self.code and {"code_scheme", "code_meaning"} & self.model_fields_set:
            raise ValueError(f"{self.name} needs a code to go with its code_scheme or code_meaning")
        if self.code and self.code_scheme == "FMA" and not self.code.isdigit():
            raise ValueError(f"the code of {self.name} is not an FMA number, so give its code_scheme")
        return self

    @property
    def united(self) -> tuple[str, ...]:
        """The structures that it starts from. With no `source`, its name says."""
        if self.empty or self.source:
            return self.source
        return UNIONS[self.name].needs if self.name in UNIONS else (self.name,)

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.united, *self.within, *self.minus)))

    @property
    def is_copy(self) -> bool:
        return len(self.united) == 1 and not (self.margin_mm or self.within or self.minus)

    def labelled(self, sources: list[Structure]) -> Structure:
        """The name, colour, type and code to write. A code is inherited only where it still says what the ROI is."""
        if self.empty:
            target = target_in(self.name)
            color = _TARGET_COLOR if target else structure_named(self.name).color
            usual = Structure(self.name, self.name, "", color, (), _type_of(target) or "ORGAN")
        elif self.is_copy:
            usual = sources[0]
        elif {source.code for source in sources} == {"7309", "7310"} and not (self.margin_mm or self.minus):
            usual = LUNGS
        else:
            kind = _type_of(leading_target(self.name)) or ("AVOIDANCE" if self.margin_mm.grows else "ORGAN")
            is_set_apart = self.margin_mm.grows or _LESS_A_TARGET.fullmatch(self.name)
            color = _another_shade(sources[0].color, self.margin_mm) if is_set_apart else sources[0].color
            usual = Structure(self.name, self.name, "", color, (), kind)
        if self.code is not None:
            usual = replace(usual, code=self.code, code_scheme=self.code_scheme, meaning=self.code_meaning or self.name)
        kind = self.type or usual.interpreted_type
        return replace(usual, name=self.name, color=self.color or usual.color, synonyms=(), interpreted_type=kind)
