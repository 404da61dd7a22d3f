"""Templates: which structures a set holds, and what the set is called."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from importlib.resources import files
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from contournode.anatomy.catalogue import CATALOGUE, UNIONS
from contournode.anatomy.structures import Structure, is_misnomer, spelling_key, standard_name, structure_named
from contournode.anatomy.targets import TARGET_KINDS
from contournode.config.template_entries import Names, TemplateEntry
from contournode.config.values import nearest

MOST_STRUCTURES = 100
TITLE_FIELD = re.compile(r"\{(template|scan|series_description|date)\}")


def _title_up_to(length: int) -> AfterValidator:
    def checked(pattern: str) -> str:
        fixed = TITLE_FIELD.sub("x", pattern.strip())
        if "{" in fixed or "}" in fixed:
            raise ValueError("the fields are {template}, {scan}, {series_description} and {date}")
        if not re.fullmatch(rf"[ -\[\]-~]{{1,{length}}}", fixed):
            raise ValueError(f"use 1 to {length} ASCII characters, without accents or a backslash")
        return pattern.strip()

    return AfterValidator(checked)


class Template(BaseModel):
    """Which structures a set holds, and what the set is called. If you give your template a shipped template's name,
    yours is used instead."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    structures: tuple[TemplateEntry, ...] = ()
    """Up to 100 entries, written in this order. A name alone is short for `{ name = "..." }`."""
    extra_structures: Names = ()
    """The structures that only your own model draws. List them here so that entries can use them."""
    extends: str | None = None
    """A template to start from. Your entries replace its entries of the same name, and your others are added at the
    end."""
    without: Names = ()
    """The entries to take out of that template."""
    label: Annotated[str, _title_up_to(16)] | None = None
    """The structure set's label, of up to 16 ASCII characters. It may use the fields `{template}`, `{scan}`,
    `{series_description}` and `{date}`. `{scan}` gives any phase or breath hold, and the series number. The default
    looks like `Avg_S7_lung_sbrt`."""
    name: Annotated[str, _title_up_to(64)] | None = None
    """The set's name and series description, of up to 64 characters, with the same fields. The default looks like
    `Auto lung_sbrt, Avg S7 Average CT`."""
    description: Annotated[str, _title_up_to(256)] | None = None
    """Text to add to the set's description, of up to 256 characters, with the same fields. The description always
    gives the template, series and date."""
    called: str = ""  # its name in the config, which fills this in

    @field_validator("structures", mode="before")
    @classmethod
    def _not_too_many(cls, entries: Any) -> Any:
        return entries[: MOST_STRUCTURES + 1] if isinstance(entries, list | tuple) else entries

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        """One that extends another is checked once the two are joined."""
        if len(self.structures) > MOST_STRUCTURES:
            raise ValueError(f"it lists more than {MOST_STRUCTURES} structures, so split it")
        names = [entry.name.casefold() for entry in self.structures]
        if twice := [entry.name for place, entry in enumerate(self.structures) if names[place] in names[:place]]:
            raise ValueError(f"two structures are called {twice[0]}, so rename one")
        if self.extends is None:
            if self.without:
                raise ValueError("without takes structures out of another template, so name that one in extends")
            self._check_inputs()
            self._check_labels()
        return self

    def _check_inputs(self) -> None:
        known = [*CATALOGUE, *self.extra_structures]
        for entry in self.steps:
            if unknown := [name for name in entry.inputs if name not in known]:
                raise ValueError(self._unknown(unknown[0], entry, known))
            if not entry.margin_mm.grows and (both := set(entry.minus) & {*entry.united, *entry.within}):
                raise ValueError(f"{entry.name} is made from {min(both)} and also loses it, so check its minus")
            known.append(entry.name)

    def _unknown(self, name: str, entry: TemplateEntry, known: list[str]) -> str:
        keys = {spelling_key(other): other for other in known}
        alike = difflib.get_close_matches(spelling_key(name), keys, 1, cutoff=0.75)
        meant = standard_name(name) or (keys[alike[0]] if alike else None)
        hint = f" (the nearest name is {meant})" if meant else ""
        if name == entry.name and standard_name(name):
            return f'the node calls {name} {meant}, so give it source = "{meant}"'
        if name == entry.name:
            return f"no model draws {name}{hint}; for a placeholder set empty = true, or list it in extra_structures"
        if any(other.name == name for other in self.structures):
            return f"{entry.name} is made from {name}, so list {name} before it"
        return f"{entry.name} is made from {name}, which no model draws{hint}; check the name"

    def _check_labels(self) -> None:
        if not self.needs:
            raise ValueError("the template writes no contour, so list a structure in it")
        for written, drawn in self.roi_names.items():
            if is_misnomer(written, drawn):
                raise ValueError(f"{drawn} would be written as {written}, which is another organ, so check its source")
        labels = self.labels
        outlines = [e.name for e in self.structures if e.write and labels[e.name].interpreted_type == "EXTERNAL"]
        if len(outlines) > 1:
            raise ValueError(f"{outlines[0]} and {outlines[1]} are both of type EXTERNAL, so give one another type")

    @property
    def steps(self) -> tuple[TemplateEntry, ...]:
        """The entries, after an unwritten one for each union or kind of target that they use but do not list."""
        listed = {*(entry.name for entry in self.structures), *self.extra_structures}
        used = {name for entry in self.structures for name in entry.inputs} - listed
        unions = [TemplateEntry(name=name, write=False) for name in UNIONS if name in used]
        targets = [TemplateEntry(name=kind, empty=True, write=False) for kind in TARGET_KINDS if kind in used]
        return (*unions, *targets, *self.structures)

    @property
    def labels(self) -> dict[str, Structure]:
        labels: dict[str, Structure] = {}
        for entry in self.steps:
            labels[entry.name] = entry.labelled([labels.get(name) or structure_named(name) for name in entry.united])
        return labels

    @property
    def copies(self) -> dict[str, str | None]:
        """For each step, the model's structure of which it is an unchanged copy, or None."""
        copied: dict[str, str | None] = {}
        for entry in self.steps:
            copied[entry.name] = copied.get(entry.united[0], entry.united[0]) if entry.is_copy else None
        return copied

    @property
    def roi_names(self) -> dict[str, str]:
        """For each written ROI that is a model's structure unchanged, that structure's name."""
        copied = self.copies
        return {entry.name: drawn for entry in self.structures if entry.write and (drawn := copied[entry.name])}

    @property
    def needs(self) -> frozenset[str]:
        """The structures that the models must draw."""
        needed: set[str] = set()
        for entry in reversed(self.steps):
            if entry.write or entry.name in needed:
                needed = needed - {entry.name} | set(entry.inputs)
        return frozenset(needed)

    def upon(self, base: "Template") -> "Template":
        """Its entries take the place of the base's of the same name, and the others follow."""
        names = [entry.name for entry in base.structures]
        if unknown := [name for name in self.without if name not in names]:
            raise ValueError(f"without names {unknown[0]}, which is not in {base.called}")
        # What is taken out can still be an input of what stays.
        entries = [e.model_copy(update={"write": False}) if e.name in self.without else e for e in base.structures]
        added: list[TemplateEntry] = []
        for entry in self.structures:
            place = next((n for n, old in enumerate(entries) if old.name.casefold() == entry.name.casefold()), None)
            if place is None:
                added.append(entry)
            elif any(other.name in entry.inputs for other in added):
                entries[place : place + 1], added = [*added, entry], []
            else:
                entries[place] = entry
        titles = {key: getattr(self, key) or getattr(base, key) for key in ("label", "name", "description")}
        extras = (*base.extra_structures, *self.extra_structures)
        try:
            return Template(structures=(*entries, *added), extra_structures=extras, called=self.called, **titles)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


def _resolved(own: Mapping[str, Template], shipped: Mapping[str, Template]) -> dict[str, Template]:
    def resolve(name: str, heirs: tuple[str, ...] = ()) -> Template:
        if name not in own or (heirs[-1:] == (name,) and name in shipped):
            return shipped[name]
        template = own[name].model_copy(update={"called": name})
        if template.extends is None:
            return template
        if name in heirs:
            raise ValueError(f"{name} extends itself in a circle, so change its extends")
        if template.extends not in (valid := [*own, *shipped]):
            remedy = f"the nearest valid one is {nearest(template.extends, valid)!r}"
            raise ValueError(f"{name} extends {template.extends!r}, which is unknown; {remedy}")
        base = resolve(template.extends, (*heirs, name))
        try:
            return template.upon(base)
        except ValueError as error:
            raise ValueError(f"in {name}, {error}") from None

    return {name: resolve(name) for name in {**shipped, **own}}


_FILE = tomllib.loads((files(__package__) / "templates.toml").read_text(encoding="utf-8"))
_FILE["all"] = {"description": "Every structure that the node draws.", "structures": list(CATALOGUE)}
SHIPPED = _resolved({name: Template.model_validate(keys) for name, keys in _FILE.items()}, {})


def with_shipped(own: Mapping[str, Template]) -> dict[str, Template]:
    """One of a shipped template's name wins, and may extend it. Raises ValueError."""
    return _resolved(own, SHIPPED)
