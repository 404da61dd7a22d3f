"""Values as the page writes them."""

from collections.abc import Callable, Iterable, Mapping

from contournode.anatomy.catalogue import CATALOGUE, Group, ShapeKind
from contournode.results import Severity, flag_severity

_ORGANS, _HEART, _CORONARIES, _VALVES, _SEGMENTS, _CHEST, _LEVELS, _OTHERS = _GROUPS = (
    "Body and thoracic organs",
    "Chambers and great vessels",
    "Coronary arteries",
    "Valves, nodes and heart base",
    "Segments of the left ventricle",
    "Airways, bones and other organs",
    "Nodal levels",
    "Derived and other structures",
)


def _grouped(written: Iterable[str], roi_names: Mapping[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {heading: [] for heading in _GROUPS}
    for name in written:
        groups[_heading(roi_names.get(name, ""))].append(name)
    return {heading: names for heading, names in groups.items() if names}


def _heading(drawn_as: str) -> str:
    entry = CATALOGUE.get(drawn_as)
    if entry is None:
        return _OTHERS
    if drawn_as.startswith(("LV_", "LN_")):
        return _SEGMENTS if entry.group == Group.CARDIAC else _LEVELS
    if entry.group == Group.CARDIAC:
        return _CORONARIES if entry.shape == ShapeKind.CORONARY else _VALVES if entry.needs else _HEART
    return _CHEST if entry.group == Group.CHEST else _ORGANS


def _person(name: str | None) -> str:
    family, *others = (name or "").strip("=").partition("=")[0].split("^")
    return ", ".join(filter(None, (family.strip(), " ".join(others).strip())))


def _time(iso_time: str | None) -> str:
    return iso_time[:19].replace("T", " ") if iso_time else "never"


def _figure(value: float | None, decimals: int) -> str:
    return "\N{EN DASH}" if value is None else f"{value:,.{decimals}f}"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s"


def is_serious(flag: Mapping[str, str]) -> bool:
    return flag_severity(flag["kind"]) == Severity.SERIOUS


FILTERS: dict[str, Callable[..., object]] = {
    "grouped": _grouped,
    "person": _person,
    "time": _time,
    "figure": _figure,
    "duration": _duration,
}
