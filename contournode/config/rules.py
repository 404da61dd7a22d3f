"""Rules: which series each one matches, and what it chooses for them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from contournode.config.models import ModelChoice
from contournode.config.values import AeTitle, Duration, Name, OneOrMore, ProtocolName, Section, nearest

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_COMPARISON = re.compile(rf"([<>]=?|=)\s*({_NUMBER})")
_UNMATCHABLE_VRS = {"SQ", "OB", "OD", "OF", "OL", "OV", "OW", "UN", "NONE"}
_NUMBER_VRS = {"DS", "FD", "FL", "IS", "SL", "SS", "SV", "UL", "US", "UV"}


@dataclass(frozen=True)
class Origin:
    """What rules know of a series."""

    sender: str  # the calling AE title, or the name of the watched folder
    called_ae_title: str  # empty for a watched folder
    values_of: Callable[[str], Sequence[str]]  # of a DICOM keyword, in the series' first image


def _pattern(value: object) -> object:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("give text in quotes, or a number")
    if not isinstance(value, str):
        return f"={value}"
    if value.strip().startswith(("<", ">")) and not _COMPARISON.fullmatch(value.strip()):
        raise ValueError('a comparison has one sign and one number, as in "<= 3"')
    return value.strip()


Patterns = Annotated[tuple[Annotated[str, BeforeValidator(_pattern)], ...], Field(min_length=1), OneOrMore]


def _number_pattern(keyword: str, pattern: str) -> str:
    """As text, "3" would miss a scanner's 3.0, and "2,5" would quietly match nothing."""
    if re.fullmatch(_NUMBER, pattern):
        return f"={pattern}"
    if pattern and not _COMPARISON.fullmatch(pattern) and not {"*", "?"} & set(pattern):
        raise ValueError(f'{keyword} holds a number, and {pattern!r} is not one; write it as 2.5 or "<= 2.5"')
    return pattern


def _fit_for_keywords(attributes: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    for keyword, patterns in attributes.items():
        from pydicom.datadict import dictionary_VR, keyword_dict  # slow to import, so only for a rule that needs it

        if not keyword or keyword not in keyword_dict:
            raise ValueError(
                f"{keyword} is no DICOM keyword; the nearest valid one is {nearest(keyword, keyword_dict)}"
            )
        kinds = set(dictionary_VR(keyword).split())
        if kinds & _UNMATCHABLE_VRS:
            raise ValueError(f"{keyword} holds neither text nor a number; match on another attribute")
        if kinds & _NUMBER_VRS:
            attributes[keyword] = tuple(_number_pattern(keyword, pattern) for pattern in patterns)
    return attributes


def _fits(value: str, pattern: str) -> bool:
    if comparison := _COMPARISON.fullmatch(pattern):
        if not re.fullmatch(_NUMBER, value):
            return False
        found, wanted = float(value), float(comparison[2])
        return ("=" if abs(found - wanted) < 1e-6 else "<" if found < wanted else ">") in comparison[1]
    return fnmatchcase(_folded(value), _folded(pattern).replace("[", "[[]"))  # only * and ? are special


def _folded(text: str) -> str:
    return text.casefold().replace("\N{NO-BREAK SPACE}", " ")  # which comes with text copied from a page


def _any_fits(values: Sequence[str], patterns: Sequence[str]) -> bool:
    return any(_fits(value.strip(), pattern) for value in values or [""] for pattern in patterns)


def _phase(value: object) -> str:
    """In the spelling that a job has."""
    words = f"{value}%" if type(value) in (int, float) else str(value).strip().casefold()
    if found := re.fullmatch(r"(100|\d?\d(?:\.\d+)?) ?% ?(in|ex)?", words):
        return f"{float(found[1]):g}% {(found[2] or '').capitalize()}".strip()
    if words != "average":
        raise ValueError('give "average", or a phase as in "50%" or "0% In"')
    return words


class Handling(Section):
    """Which series of a study are contoured, and what else goes into their sets."""

    projections: bool = False
    """Contour a MIP or the like, which is otherwise skipped."""
    phase: Annotated[tuple[Annotated[str, BeforeValidator(_phase)], ...], OneOrMore] = ()
    """Which series of a 4DCT to contour, in order of preference, as in `["average", "50%"]`. The node contours one and
    skips the rest. If the first choice has not come within four quiet times, it takes the next that has, or else the
    nearest phase. Without this key, every series is contoured."""
    envelopes: Annotated[tuple[Name, ...], OneOrMore] = ()
    """For each of these structures, the node adds `NAME_4D`, its union over the phases. The job waits up to four quiet
    times for the phases. If one is still missing, the envelope is marked as partial, and is made again when that phase
    comes."""
    with_clinic_set: bool = False
    """Add the contours to the clinic's own RTSTRUCT, as `contour --with` does. That set may come before or after the
    CT. If the clinic sends a newer set, the node makes a new result, unless its earlier result has already come back
    approved."""
    clinic_set_wait_seconds: Duration = 0
    """How long the job waits for the clinic's set. After that it goes on, and structures that need a target are left
    empty."""

    @model_validator(mode="after")
    def _waits_only_for_what_it_takes(self) -> Self:
        if self.clinic_set_wait_seconds and not self.with_clinic_set:
            raise ValueError("clinic_set_wait_seconds needs with_clinic_set = true")
        return self


class RuleConfig(ModelChoice, Handling):
    """Each series is handled by the first rule that matches it. A rule matches if all of its conditions hold. A
    condition may be a list, and then any one of its values is enough. A rule with no condition matches every series, so
    it must be the last."""

    name: Name
    """The name by which jobs refer to the rule. Without it, they say `rule 1` and so on."""
    sender: Patterns | None = None
    """Condition: the calling AE title, or the name of a watched folder. It may have the wildcards `*` and `?`."""
    called_ae_title: Annotated[tuple[AeTitle, ...], Field(min_length=1), OneOrMore] | None = None
    """Condition: the title that the sender called. The node answers to every title that a rule names."""
    attributes: Annotated[dict[str, Patterns], AfterValidator(_fit_for_keywords)] = Field(default_factory=dict)
    """Condition: DICOM attributes by keyword, which are read from one image of the series. Text must match the whole
    value, in upper or lower case, and may have the wildcards `*` and `?`. A number may be compared, as in `"<= 2"`.
    `""` matches an attribute that is empty or absent."""

    template: Name | None = None
    """A shipped template, or one of the config's. Without it, all the default structures."""
    protocol: ProtocolName | None = None
    """A shipped protocol, or a CSV file, against which the job's plan is checked. Without it, that of `[dose]`."""
    add_plans: bool = False
    """Add up the plans on the job's CT, as `dose --sum` does, leaving out drafts. Do not use it where a plan may be a
    replan, which would be added to the plan that it replaced."""
    destinations: Annotated[tuple[Name, ...], Field(min_length=1), OneOrMore] | None = None
    """The names of the destinations that get the result. Without it, all of them do."""
    skip: bool = False
    """The job ends as `skipped`, even if its series is incomplete."""

    @model_validator(mode="after")
    def _skips_or_chooses(self) -> Self:
        for key in (
            "template",
            "protocol",
            "add_plans",
            *ModelChoice.model_fields,
            *Handling.model_fields,
            "destinations",
        ):
            if self.skip and getattr(self, key):
                raise ValueError(f"a rule that skips has no use for {key}, so remove one of the two keys")
        return self

    @property
    def matches_everything(self) -> bool:
        return not (self.sender or self.called_ae_title or self.attributes)

    def matches(self, origin: Origin) -> bool:
        """Every condition must hold, and any one of a condition's values may."""
        return (
            (self.sender is None or _any_fits([origin.sender], self.sender))
            and (self.called_ae_title is None or origin.called_ae_title in self.called_ae_title)
            and all(_any_fits(origin.values_of(keyword), patterns) for keyword, patterns in self.attributes.items())
        )
