"""The titles of a result, made from its scan and its template."""

import hashlib
import re
from collections.abc import Collection, Iterator

from contournode.config.templates import TITLE_FIELD, Template
from contournode.formats.dicom.files import optional
from contournode.formats.dicom.phases import AVERAGE, phase_of
from contournode.formats.dicom.scan import Scan
from contournode.formats.titles import LABEL_CHARACTERS, Titles, with_first_that_fits
from contournode.geometry.image import CtImage

_BREATHING = {
    "DIBH": "dibh|deep.?insp[a-z]*",
    "EEBH": "d?e?ebh",
    "BH": "bh|breath.?hold|abc",
    "FB": "fb|free.?breath[a-z]*",
    "MIP": "mip|maxip",
}


def titles_for(image: CtImage, template: Template | None, all_templates: Collection[str] = ()) -> Titles:
    """They say which scan and which template. A name is never shortened to what another template's could be."""
    values = dict.fromkeys(("scan", "series_description", "date"), "") | {
        "template": template.called if template else ""
    }
    if isinstance(image, Scan):
        values |= _about(image)
    label, name = (template.label, template.name) if template else (None, None)
    label = label or ("{scan}_{template}" if values["template"] else "{scan}_Auto" if values["scan"] else Titles.label)
    name = name or f"Auto {'{template}' if values['template'] else 'contours'}, {{scan}} {{series_description}}"
    facts = {"Template": "template", "Scan": "scan", "Series": "series_description", "Date": "date"}
    description = " ".join(f"{words}: {{{key}}}." for words, key in facts.items() if values[key])
    description = f"{description} {template.description or ''}" if template else description
    compact = {key: re.sub(r"[^A-Za-z0-9%+-]+", "_", value) for key, value in values.items()}
    labels = list(_labels(label, compact, set(all_templates) - {values["template"]})) if template else []
    return with_first_that_fits(
        labels or [_filled(label, compact)], _filled(name, values), _filled(description, values)
    )


def _labels(pattern: str, values: dict[str, str], rivals: set[str]) -> Iterator[str]:
    """Ever shorter: the template loses letters, the scan keeps only its number, and at last a code ends the label."""
    taken = {each for rival in rivals for each in _abbreviations(rival)}
    whole, *shorter = _abbreviations(values["template"])
    names = [whole, *(each for each in shorter if each not in taken)]
    for scan, least in ((values["scan"], min(4, len(whole))), (values["scan"].rpartition("_")[2], 0)):
        yield from (_filled(pattern, values | {"scan": scan, "template": each}) for each in names if len(each) >= least)
    label = _filled(pattern, values)
    code = hashlib.sha256(label.encode()).hexdigest()[:3].upper()
    yield from (label[:length] + code for length in range(LABEL_CHARACTERS - 3, 0, -1))


def _about(scan: Scan) -> dict[str, str]:
    words, number = str(optional(scan.header, "SeriesDescription") or "").strip(), optional(scan.header, "SeriesNumber")
    phase = phase_of(scan.header)
    marks = (mark for mark, pattern in _BREATHING.items() if re.search(f"(?<![a-z])({pattern})(?![a-z])", words, re.I))
    mark = "Avg" if phase == AVERAGE else (phase or next(marks, "")).replace(" ", "")
    date = str(optional(scan.header, "SeriesDate") or optional(scan.header, "StudyDate") or "")
    series = "" if number in (None, "") else f"S{str(number)[-6:]}"
    return {"scan": f"{mark} {series}".strip(), "series_description": words[:64], "date": date[:8]}


def _filled(pattern: str, values: dict[str, str]) -> str:
    return " ".join(TITLE_FIELD.sub(lambda field: values[field[1]], pattern).split()).strip("_, ")


def _abbreviations(name: str) -> Iterator[str]:
    """The name, and then a letter fewer each time, from its longest word, so that each word keeps its first."""
    words = name.split("_")
    yield name
    while len(longest := max(words, key=len)) > 1:
        words[words.index(longest)] = longest[:-1]
        yield "_".join(words)
