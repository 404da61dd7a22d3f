"""A patient's drawing: the text file from which a label map is built."""

import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from contournode.errors import ConfigError
from contournode.geometry.grids import Floats

CORONARIES = ("A_Coronary_R", "A_Coronary_L", "A_LAD", "A_LCX")
CORONARY_RADIUS_MM = 2.0


@dataclass
class Figure:
    """One structure's lofts and tubes, by the names of its parts."""

    lofts: dict[str, dict[int, Floats]] = field(default_factory=dict)  # a slice's outline is (row, column) points
    tubes: dict[str, Floats] = field(default_factory=dict)  # (slice, row, column, radius_mm) points
    keep: slice = field(default_factory=lambda: slice(None))  # of the slices
    drop: Floats | None = None  # a (slice, row, column) in each piece that does not belong
    fresh: bool = False  # the proposal is not used


@dataclass(frozen=True)
class Drawing:
    scan: str  # the patient's folder, below the data folder
    centre: tuple[int, int, int] | None  # (slice, row, column)
    figures: dict[str, Figure]
    bright_veins: bool = False  # contrast fills the veins of an arm


def read_drawing(path: Path, names: Collection[str]) -> Drawing:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8"))
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"Cannot read {path}: {error}.") from error
    scan, centre = tables.pop("scan", None), tables.pop("centre", None)
    bright_veins = bool(tables.pop("bright_veins", False))
    if scan is None:
        raise ConfigError(f'{path} must start with a line such as scan = "contoured/LUNG1-002".')
    if unknown := tables.keys() - set(names):
        raise ConfigError(f"{path} names {', '.join(sorted(unknown))}; use only {', '.join(names)}.")
    figures = {name: _figure(name, table) for name, table in tables.items() if table}
    return Drawing(scan, parse_centre(centre) if centre else None, figures, bright_veins)


def parse_centre(text: str) -> tuple[int, int, int]:
    slice_index, x, y = _points(text, "slice,x,y", "The centre")[0]
    return int(slice_index), int(y), int(x)


def _figure(name: str, table: dict[str, str]) -> Figure:
    figure = Figure(fresh=bool(table.pop("fresh", False)))
    for key, text in table.items():
        where = f"{name}.{key}"
        part, _, slice_index = key.rpartition("-")
        if key == "keep":
            first, last = _points(text.replace(":", ","), "first,last", where)[0]
            figure.keep = slice(int(first), int(last) + 1)
        elif key == "drop":
            figure.drop = _points(text, "slice,x,y", where)[:, [0, 2, 1]]
        elif slice_index.isdigit():
            figure.lofts.setdefault(part, {})[int(slice_index)] = _points(text, "x,y", where, at_least=3)[:, ::-1]
        elif name in CORONARIES:
            points = _points(text, "slice,x,y", where, at_least=2)[:, [0, 2, 1]]
            figure.tubes[key] = np.column_stack([points, np.full(len(points), CORONARY_RADIUS_MM)])
        else:
            figure.tubes[key] = _points(text, "slice,x,y,radius", where, at_least=2)[:, [0, 2, 1, 3]]
    if any(len(loft) < 2 for loft in figure.lofts.values()):
        raise ConfigError(f"Each part of {name} needs outlines on two or more slices.")
    return figure


def _points(text: str, form: str, where: str, at_least: int = 1) -> Floats:
    refusal = ConfigError(f"{where} must be {at_least} or more points written {form}, with spaces between them.")
    try:
        points = np.array([point.split(",") for point in text.split()], dtype=float)
    except ValueError as error:
        raise refusal from error
    if len(points) < at_least or points.shape[1] != len(form.split(",")):
        raise refusal
    return points
