"""Which series of a 4DCT an image is of. Few scanners fill the standard's attribute, so their words are read too."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise

from pydicom import Dataset

from contournode.formats.dicom.files import FileFaultError, optional
from contournode.formats.dicom.frames import frame_value

AVERAGE = "average"

# As in Ave-IP(10), AveIP, AvgIP, AIP, t-Avg, Average CT and Mean.
_AVERAGE = re.compile(r"(?<![a-z])(4?d?ct|4?d)?(av[eg]?[ _-]?ip|aip|avg|ave|averaged?|mean)(ct)?(?![a-z])", re.I)
_MEAN_TYPES = re.compile(r"\b(MEAN|AVERAGE|AVG|AIP)\b|AVERAGE ?INTENSITY")
_REFORMAT = re.compile(r"\b(REFORMATTED|MPR)\b")  # GE's AVERAGE then means over a slab, and not over the breath
_AVERAGED_COUNT = re.compile(r"IP ?\((\d{1,2})\)", re.I)  # as in Ave-IP(10)
_FEWEST_PHASES = 4  # two hold the ends of the breath, but not the way between them
_LEAST_AMPLITUDE_PERCENT = 85
# As in "T=50%,PR=44% -> 54%", "Gated, 50.0%A", "50% Amplitude", "25% Ex" and "Ex 25%", but not the range "0-90%".
_PERCENT = re.compile(r"(?:(?<![a-z])(in|ex)[ _]*)?(?<![\d.])(\d{1,3}(?:\.\d+)?) ?%(?:[ _]*(in|ex)(?![a-z]))?", re.I)
_DECIMAL_COMMA = re.compile(r"(?<![\w.])(\d{1,3}),(?=(\d|00) ?%)")  # as in "50,0%", but not "I10349,0%" or "3,50%"
_NO_PHASE = re.compile(
    r"(?<![a-z\d.])\d+ ?%? ?(-|to) ?\d+ ?%|(asir(-?v)?|dose|blend)\W*\d+ ?%|\d+ ?% ?(asir|dose)", re.I
)
_WORDED = re.compile(r"(?<![a-z])(?:phase[ _]?(\d?0)|ct_?(\d0))(?![\da-z])", re.I)


def phase_of(header: Dataset) -> str | None:
    """ "average", or a phase such as "50%" or "25% Ex". None for what is not marked as either."""
    description = str(optional(header, "SeriesDescription") or "")
    types = f"{optional(header, 'ImageType')} {optional(header, 'DerivationDescription')}".upper()
    if _AVERAGE.search(description) or "AVERAGEINTENSITY" in description.upper():
        return AVERAGE
    if _MEAN_TYPES.search(types) and not _REFORMAT.search(types):
        return AVERAGE
    with suppress(FileFaultError, TypeError, ValueError):
        if 0 <= (percent := float(frame_value(header, "NominalPercentageOfRespiratoryPhase"))) <= 100:
            return f"{percent:g}%"
    if worded := _WORDED.search(description) if "%" not in description else None:
        return f"{int(worded[1] or worded[2])}%"
    return phase_in(description) or phase_in(str(optional(header, "ImageComments") or "")[:200])


def percent_of(phase: str) -> float:
    return float(phase.partition("%")[0])


def phases_averaged(header: Dataset) -> int:
    """How many phases an average says that it was made from, or else 0."""
    description = str(optional(header, "SeriesDescription") or "")
    if phase_of(header) != AVERAGE:
        return 0
    stated = _AVERAGED_COUNT.search(description)
    return int(stated[1]) if stated else len(_PERCENT.findall(_NO_PHASE.sub(" ", description)))


def why_not_a_cycle(phases: Collection[str], expected: int = 0) -> str | None:
    """Phases in time lie evenly round the breath. Those by amplitude, which say In or Ex, must span it both ways."""
    if len(phases) < expected:
        return f"only {len(phases)} of the 4DCT's {expected} phases came"
    if ways := {phase.partition("% ")[2] for phase in phases} - {""}:
        has_both_ends = max(map(percent_of, phases)) - min(map(percent_of, phases)) >= _LEAST_AMPLITUDE_PERCENT
        is_whole = len(ways) == 2 and has_both_ends and len(phases) >= _FEWEST_PHASES
    else:
        percents = sorted({percent_of(phase) % 100 for phase in phases})
        steps = [later - earlier for earlier, later in pairwise([*percents, *(first + 100 for first in percents[:1])])]
        is_whole = len(percents) >= _FEWEST_PHASES and max(steps) < 1.5 * min(steps)
    return None if is_whole else "the phases do not cover the whole breath"


def phase_in(text: str) -> str | None:
    """The phase that some words name, in the one spelling that the node uses."""
    found = _PERCENT.search(_NO_PHASE.sub(" ", _DECIMAL_COMMA.sub(r"\1.", text)))
    if found is None or float(found[2]) > 100:
        return None
    return f"{float(found[2]):g}% {(found[3] or found[1] or '').capitalize()}".strip()
