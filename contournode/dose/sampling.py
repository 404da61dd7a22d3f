"""Points spread evenly through a structure, straight from its polygons.

Each polygon stands for its slab, so the volume is the usual one. Within the slabs the volume is shared out as a smooth
curve through the planes' areas has it, so that a tip is thin and a waist is narrow. No point lies outside the slabs.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from contournode.dose.outlines import Outlines
from contournode.errors import ContournodeError
from contournode.formats.dicom.files import printable
from contournode.geometry.grids import Floats
from contournode.geometry.polygons import shape_of

Ints = NDArray[np.intp]

_ROWS_ACROSS = 64  # over the square root of a plane's area
_ROW_PITCH_MM = (1e-4, 1.0)
_MAX_CROSSINGS = 20_000_000
_LAYERS = 16
_STEEP = 3  # a ratio of areas
# The multiples of these, modulo 1, spread evenly together.
_IRRATIONALS = np.array([0.8191725133961645, 0.6710436067037893, 0.5497004779019703])


def spread(count: int) -> Floats:
    """(3, count) points that fill the unit cube evenly."""
    multiples = np.outer(_IRRATIONALS, np.arange(count, dtype=float)) + 0.5
    return np.asarray(multiples - np.floor(multiples))  # several times faster than %


@dataclass(frozen=True, eq=False)
class ScanLines:
    """A structure cut into thin strips along the planes' first axis."""

    outlines: Outlines
    vertices: Floats  # (n, 3) along the outlines' axes
    row_pitch_mm: Floats  # for each plane
    layer_edges_mm: Floats  # (planes, layers + 1): heights that divide each slab
    layers_mm: Floats  # (planes, layers): the thickness for which each layer counts, at its plane's area
    planes: Ints  # for each strip
    rows_mm: Floats
    starts_mm: Floats
    stops_mm: Floats

    @property
    def _strips_mm3(self) -> Floats:
        return np.asarray((self.stops_mm - self.starts_mm) * (self.row_pitch_mm * self.layers_mm.sum(1))[self.planes])

    @property
    def volume_ml(self) -> float:
        return float(self._strips_mm3.sum()) / 1000

    def points(self, count: int) -> tuple[Floats, Ints]:
        """Points along the outlines' axes that each stand for the same volume, and the plane of each."""
        along, across, up = spread(count)
        volumes = self._strips_mm3
        ends = np.cumsum(volumes)
        marks = (np.arange(count) + along) * (ends[-1] / count)
        strips = np.minimum(np.searchsorted(ends, marks), len(ends) - 1)
        planes = self.planes[strips]
        x = self.stops_mm[strips] - (ends[strips] - marks) / volumes[strips] * (self.stops_mm - self.starts_mm)[strips]
        y = self.rows_mm[strips] + (across - 0.5) * self.row_pitch_mm[planes]
        return np.column_stack([x, y, self._heights_mm(planes, up)]), planes

    def _heights_mm(self, planes: Ints, shares: Floats) -> Floats:
        """The height under which each share of a slab's volume lies."""
        under = np.cumsum(np.pad(self.layers_mm, ((0, 0), (1, 0))), axis=1)
        under = under / under[:, -1:] + np.arange(len(under))[:, None]
        return np.asarray(np.interp(planes + shares, under.ravel(), self.layer_edges_mm.ravel()))

    def within(self, low_mm: Floats, high_mm: Floats) -> Self:
        """The part inside a rectangle on each plane. Both corners are (planes, 2)."""
        starts_mm = np.maximum(self.starts_mm, low_mm[self.planes, 0])
        stops_mm = np.minimum(self.stops_mm, high_mm[self.planes, 0])
        rows_mm = self.rows_mm
        kept = (stops_mm > starts_mm) & (rows_mm >= low_mm[self.planes, 1]) & (rows_mm <= high_mm[self.planes, 1])
        return replace(
            self, planes=self.planes[kept], rows_mm=rows_mm[kept], starts_mm=starts_mm[kept], stops_mm=stops_mm[kept]
        )


def scan_lines_of(outlines: Outlines) -> ScanLines:
    """The outlines have one ring or more on each plane."""
    rings = [ring for own in outlines.rings for ring in own]
    sizes = np.array([len(ring) for ring in rings])
    ring_planes = np.repeat(np.arange(len(outlines.rings)), [len(own) for own in outlines.rings])
    planes, firsts = np.repeat(ring_planes, sizes), np.cumsum(sizes) - sizes
    x, y = np.concatenate(rings).T
    following = np.arange(len(x)) + 1
    following[firsts + sizes - 1] = firsts

    plane_firsts = np.searchsorted(planes, np.arange(len(outlines.rings)))
    low_mm, high_mm = np.minimum.reduceat(y, plane_firsts), np.maximum.reduceat(y, plane_firsts)
    ring_areas = np.abs(np.add.reduceat((x + x[following]) * (y[following] - y), firsts)) / 2
    wanted_mm = np.sqrt(np.bincount(ring_planes, ring_areas)) / _ROWS_ACROSS
    rows = np.clip(np.ceil((high_mm - low_mm) / wanted_mm.clip(*_ROW_PITCH_MM)), 1, 4096).astype(int)
    pitch_mm = np.maximum(high_mm - low_mm, 1e-9) / rows

    levels = (y - low_mm[planes]) / pitch_mm[planes] - 0.5
    # Every edge is taken upwards, so that the two sides of a keyhole's channel cancel exactly.
    rises = levels < levels[following]
    bottoms, tops = np.where(rises, np.arange(len(x)), following), np.where(rises, following, np.arange(len(x)))
    first_rows = np.ceil(levels[bottoms]).astype(int)
    counts = np.ceil(levels[tops]).astype(int) - first_rows
    if counts.sum() > _MAX_CROSSINGS:
        raise ContournodeError(
            f"The contours of {printable(outlines.structure.name)} are too intricate to measure; smooth them."
        )
    edges = np.repeat(np.arange(len(x)), counts)
    row = np.arange(len(edges)) + (first_rows - (np.cumsum(counts) - counts))[edges]
    bottoms, tops, plane = bottoms[edges], tops[edges], planes[edges]
    crossings_mm = x[bottoms] + (row - levels[bottoms]) * (x[tops] - x[bottoms]) / (levels[tops] - levels[bottoms])
    order = np.argsort((row + (np.cumsum(rows) - rows)[plane]) * (np.ptp(x) + 1) + crossings_mm)
    entries, exits = order[::2], order[1::2]
    has_length = crossings_mm[exits] - crossings_mm[entries] > 1e-7
    entries, exits = entries[has_length], exits[has_length]

    plane, starts_mm, stops_mm = plane[entries], crossings_mm[entries], crossings_mm[exits]
    areas = np.bincount(plane, stops_mm - starts_mm, minlength=len(rows)) * pitch_mm
    rows_mm = low_mm[plane] + (row[entries] + 0.5) * pitch_mm[plane]
    vertices = _with_ends(outlines, np.column_stack([x, y])[areas[planes] > 0], planes[areas[planes] > 0])
    return ScanLines(outlines, vertices, pitch_mm, *_layers(outlines, areas), plane, rows_mm, starts_mm, stops_mm)


def _with_ends(outlines: Outlines, corners: Floats, planes: Ints) -> Floats:
    """The corners on their planes and, where a piece ends, on its last slab's outer face too."""
    slabs = outlines.slabs
    is_gap = slabs.bottoms_mm[1:] > slabs.tops_mm[:-1] + 1e-3
    levels = (
        (slabs.heights_mm, np.ones(len(planes), dtype=bool)),
        (slabs.bottoms_mm, np.append(True, is_gap)[planes]),
        (slabs.tops_mm, np.append(is_gap, True)[planes]),
    )
    return np.concatenate([np.column_stack([corners[has], heights_mm[planes[has]]]) for heights_mm, has in levels])


def _layers(outlines: Outlines, areas: Floats) -> tuple[Floats, Floats]:
    from scipy.interpolate import PchipInterpolator  # slow to import, and kept samples do not need it

    slabs, heights_mm, steps = outlines.slabs, outlines.slabs.heights_mm, np.linspace(-1, 1, _LAYERS + 1)
    edges_mm = heights_mm[:, None] + np.where(steps < 0, slabs.below_mm[:, None], slabs.above_mm[:, None]) * steps
    middles_mm, layers_mm = (edges_mm[:, 1:] + edges_mm[:, :-1]) / 2, np.diff(edges_mm)
    breaks = [upper for upper in range(1, len(areas)) if not _goes_on(outlines, areas, upper)]
    for run in np.split(np.arange(len(areas)), breaks):
        if len(run) > 1:
            curve = PchipInterpolator(heights_mm[run], areas[run])
            shaped_mm3 = layers_mm[run] * curve(middles_mm[run].clip(*heights_mm[run[[0, -1]]]))
            slabs_mm3 = areas[run] @ layers_mm[run].sum(axis=1)
            layers_mm[run] = shaped_mm3 * (slabs_mm3 / shaped_mm3.sum()) / areas[run, None]
    return edges_mm, layers_mm


def _goes_on(outlines: Outlines, areas: Floats, upper: int) -> bool:
    """Whether a plane's contours continue those of the plane below it."""
    lower = upper - 1
    small, large = (lower, upper) if areas[lower] < areas[upper] else (upper, lower)
    if not areas[small] or outlines.slabs.bottoms_mm[upper] > outlines.slabs.tops_mm[lower] + 1e-3:
        return False
    if areas[large] < _STEEP * areas[small]:
        return True
    # A stray speck beside an organ's last slice is no tip of it, and must take none of its volume.
    corners = np.concatenate(outlines.rings[small])
    probes = shapely.points(corners[:: len(corners) // 16 + 1])
    return bool(shapely.dwithin(shape_of(outlines.rings[large]), probes, 0.5).mean() >= 0.5)
