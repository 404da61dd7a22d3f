"""A thorax drawn from tubes, ellipsoids and profiles, in mm from the carina, with the sizes and HU of an adult."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.interpolate import PchipInterpolator
from scipy.ndimage import gaussian_filter

from contournode.geometry.grids import Grid, Triple

Field = NDArray[np.float32]
Size = NDArray[np.floating] | float
Mask = NDArray[np.bool_]
Knot = tuple[float, float, float, float]  # x, y, z and radius

_AIR, _LUNG, _FAT, _FLUID, _GUT, _MUSCLE, _BLOOD, _LIVER = -1000, -820, -100, 12, 28, 45, 42, 58
_CARTILAGE, _MARROW, _CORTEX = 110, 190, 650
_NOISE_HU = 14
_VERTEBRA_MM = 24
_COUCH_TOP_MM = 113


def draw_thorax(grid: Grid, *, seed: int = 0, tumour: tuple[Triple, float] | None = None) -> NDArray[np.int16]:
    """The phantom's HU on a grid, with a scanner's blur and noise."""
    thorax = _ThoraxPainter(grid, np.random.default_rng(seed))
    thorax.draw()
    if tumour:
        thorax.ellipsoid(_MUSCLE, tumour[0], [tumour[1]] * 3)
    blurred = gaussian_filter(thorax.hu, np.divide(0.8, grid.spacing_mm))
    noise = thorax.random.standard_normal(grid.shape, dtype=np.float32) * _NOISE_HU
    noise[blurred < _AIR + 10] *= 0.3
    return np.asarray(np.maximum(blurred + noise, -1024).round(), dtype=np.int16)


class _Canvas:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.hu = np.full(grid.shape, _AIR, dtype=np.float32)
        axes = zip(np.indices(grid.shape, sparse=True), grid.spacing_mm, grid.origin_mm[::-1], strict=True)
        self.z, self.y, self.x = ((index * step + origin).astype(np.float32) for index, step, origin in axes)

    def profile(self, values_by_z: dict[int, float]) -> Field:
        """A smooth function of height."""
        heights = list(values_by_z)
        curve = PchipInterpolator(heights, list(values_by_z.values()))
        return np.asarray(curve(np.clip(self.z, heights[0], heights[-1])), dtype=np.float32)

    def column(self, x: Size, y: Size, half_x: Size, half_y: Size, power: float = 2) -> Field:
        """Below 1 inside a stack of ellipses, whose sizes may be profiles. A higher power makes them squarer."""
        across = np.abs((self.x - x) / np.maximum(half_x, 0.01)) ** power
        return np.asarray(across + np.abs((self.y - y) / np.maximum(half_y, 0.01)) ** power, dtype=np.float32)

    def window(self, low_mm: ArrayLike, high_mm: ArrayLike) -> tuple[tuple[slice, ...], Field, Field, Field]:
        """The block between two corners, and its x, y and z."""
        low, high = np.ceil(self.grid.to_index(np.array([low_mm, high_mm]))).clip(0).astype(int)
        box = tuple(slice(*ends) for ends in zip(low, high, strict=True))
        return box, self.x[:, :, box[2]], self.y[:, box[1]], self.z[box[0]]

    def ellipsoid(self, hu: float, centre: ArrayLike, radii: ArrayLike, *, turn_degrees: float = 0) -> None:
        """`turn_degrees` swings its first axis from the patient's left towards the front."""
        centre, radii = np.asarray(centre), np.asarray(radii)
        box, x, y, z = self.window(centre - radii.max(), centre + radii.max())
        x, y, z = x - centre[0], y - centre[1], z - centre[2]
        cos, sin = np.cos(np.radians(turn_degrees)), np.sin(np.radians(turn_degrees))
        across = ((x * cos - y * sin) / radii[0]) ** 2 + ((x * sin + y * cos) / radii[1]) ** 2
        self.hu[box][across + (z / radii[2]) ** 2 < 1] = hu

    def tube(self, hu: float, knots: Sequence[Knot], *, grow_mm: float = 0, within: Mask | None = None) -> None:
        for start, end in pairwise(np.array(knots, dtype=np.float32)):
            reach = max(start[3], end[3]) + grow_mm
            box, x, y, z = self.window(np.minimum(start, end)[:3] - reach, np.maximum(start, end)[:3] + reach)
            x, y, z, run = x - start[0], y - start[1], z - start[2], end - start
            along = np.clip((x * run[0] + y * run[1] + z * run[2]) / (run[:3] @ run[:3]), 0, 1)
            distance = np.sqrt((x - along * run[0]) ** 2 + (y - along * run[1]) ** 2 + (z - along * run[2]) ** 2)
            inside = distance < start[3] + along * run[3] + grow_mm
            self.hu[box][inside if within is None else inside & within[box]] = hu


class _ThoraxPainter(_Canvas):
    def __init__(self, grid: Grid, random: np.random.Generator) -> None:
        super().__init__(grid)
        self.random = random
        self.canal_y = self.profile({-200: 50, -120: 60, -45: 64, 0: 59, 50: 41, 90: 20, 130: 4})
        self.front_y = self.profile({-200: -98, -100: -96, -40: -86, 10: -68, 50: -44, 75: -26, 95: -8})
        self.back_y = self.profile({-200: 78, -120: 88, -45: 90, 0: 82, 50: 60, 75: 42, 95: 22})
        self.half_width = self.profile({-200: 128, -110: 132, -40: 124, 10: 109, 50: 84, 75: 58, 95: 25})

    def draw(self) -> None:
        self.couch()
        self.chest_wall()
        self.abdomen_and_lungs()
        self.heart()
        self.great_vessels()
        self.airways_and_esophagus()
        self.spine()

    def cavity(self, grow_mm: float) -> Mask:
        middle, half_depth = (self.back_y + self.front_y) / 2, (self.back_y - self.front_y) / 2
        return (self.column(0, middle, self.half_width + grow_mm, half_depth + grow_mm, 2.4) < 1) & (self.z < 92)

    def couch(self) -> None:
        for depth_mm, half_width, hu in ((22, 195, 150), (19.5, 192, -930)):
            slab = (np.abs(self.y - _COUCH_TOP_MM - 22) < depth_mm) & (np.abs(self.x) < half_width)
            self.hu[:, slab[0]] = hu

    def chest_wall(self) -> None:
        front = self.profile({-200: -122, -100: -122, -40: -115, 10: -97, 50: -73, 80: -62, 130: -74})
        back = self.profile({-200: 110, -120: 114, 0: 114, 50: 104, 90: 84, 130: 62})
        half_width = self.profile({-200: 156, -110: 162, -30: 166, 30: 178, 70: 184, 95: 168, 115: 84, 130: 62})
        middle, half_depth = (back + front) / 2, (back - front) / 2
        for depth_mm, hu in ((0, 10), (2, _FAT), (10, _MUSCLE)):
            self.hu[self.column(0, middle, half_width - 1.3 * depth_mm, half_depth - depth_mm, 2.5) < 1] = hu
        self.hu[self.cavity(15) & (self.y < self.canal_y) & (np.abs(self.x) > 45)] = _FAT
        for side in (-1, 1):
            self.tube(_FAT, [(side * 138, -5, -20, 8), (side * 120, -5, 35, 22), (side * 60, -2, 88, 14)])
            blade = [(side * (88 + 6 * step), 88 - 6 * step, 2.6) for step in range(8)]
            for x, y, radius in blade:
                self.tube(_CORTEX - 150, [(side * 108, 88, -45, radius), (x, y - 8, 55, radius + 1.5)])
            self.bone([(side * 18, -50, 52, 10), (side * 70, -38, 70, 7), (side * 128, 8, 90, 7)])
            self.bone([(side * 146, 18, 66, 21), (side * 146, 18, 68, 21)])
        self.hu[self.cavity(10)] = _MUSCLE - 15
        # Ribs fall from the spine towards the front, where they end in cartilage.
        level = (self.z + 0.42 * (self.back_y - self.y)) % _VERTEBRA_MM - _VERTEBRA_MM / 2
        is_rib = self.cavity(8) & (np.abs(level) < 6) & (np.abs(self.x) > 22)
        is_cartilage = (self.y < 0) & (np.abs(self.x) < 50 - 0.25 * self.z)
        self.hu[is_rib] = np.where(is_cartilage, _CARTILAGE, _CORTEX)[is_rib]
        self.hu[is_rib & self.cavity(6) & ~self.cavity(2.5) & (np.abs(level) < 4) & ~is_cartilage] = _MARROW
        half_sternum = self.profile({-125: 0, -105: 13, 10: 14, 35: 25, 48: 20, 54: 0})
        for inset_mm, hu in ((0, _CORTEX - 150), (2, _MARROW)):
            self.hu[self.column(0, self.front_y - 6, half_sternum - inset_mm, 6.5 - inset_mm, 3) < 1] = hu

    def bone(self, knots: Sequence[Knot]) -> None:
        self.tube(_CORTEX, knots)
        self.tube(_MARROW, knots, grow_mm=-2.5)

    def abdomen_and_lungs(self) -> None:
        cavity = self.cavity(0)
        right_dome = -112 - (self.x + 58) ** 2 / 135 - (self.y + 15) ** 2 / 170
        left_dome = -132 - (self.x - 58) ** 2 / 160 - (self.y + 15) ** 2 / 230
        diaphragm = np.maximum(np.maximum(right_dome, left_dome), -137 - (self.x / 12) ** 2 - ((self.y + 30) / 12) ** 2)
        self.hu[cavity] = _FAT
        self.hu[cavity & (self.z < diaphragm) & (self.z > diaphragm - 5)] = _MUSCLE
        liver_edge = self.profile({-200: 5, -140: 45}) - 0.9 * (self.y + 55).clip(0, 75)
        self.hu[cavity & (self.z < diaphragm) & (self.x < liver_edge)] = _LIVER
        self.ellipsoid(_BLOOD, (88, 38, -182), (38, 24, 34), turn_degrees=50)  # spleen
        self.ellipsoid(_GUT, (58, -18, -176), (42, 32, 36), turn_degrees=30)  # stomach, with its gas
        self.ellipsoid(_AIR, (62, -32, -170), (22, 12, 16), turn_degrees=10)

        half_mediastinum = self.profile({-200: 30, -100: 26, 0: 27, 40: 29, 70: 27, 92: 30})
        # The lungs nearly meet behind the sternum, and wrap around the vertebrae.
        taper = np.clip((self.y - self.front_y) / 45, 0.15, 1) * np.clip((self.canal_y - self.y + 20) / 90, 0.6, 1)
        is_central = np.abs(self.x - 3) < half_mediastinum * taper
        is_beside_spine = self.column(0, self.canal_y + 22, 25, 62) < 1
        self.hu[cavity & is_beside_spine & (self.y > self.canal_y)] = _MUSCLE
        apex = 86 - (np.abs(self.x) - 42) ** 2 / 60 - (self.y - 14) ** 2 / 60
        lungs = cavity & (self.z >= diaphragm) & (self.z < apex.clip(60)) & ~is_central & ~is_beside_spine
        texture = gaussian_filter(self.random.standard_normal(self.grid.shape, dtype=np.float32), (0.5, 1, 1))
        self.hu[lungs] = (_LUNG + 0.5 * self.y + 160 * texture)[lungs]
        for side in (-1, 1):
            for direction in ((5, -2, 9), (8, -6, 1), (9, 1, -3), (5, 6, 2), (5, 4, -9), (7, -1, -9), (3, 7, -7)):
                hilum = np.array([side * 44, 6, -24])
                self.vessel_tree(hilum, np.multiply(direction, (side, 1, 1)), 4.8, lungs)

    def vessel_tree(self, start: NDArray[np.floating], direction: ArrayLike, radius: float, lungs: Mask) -> None:
        heading = np.divide(direction, np.linalg.norm(np.asarray(direction)))
        end = start + heading * (14 + 4.5 * radius)
        knots = [(start[0], start[1], start[2], radius), (end[0], end[1], end[2], radius * 0.7)]
        self.tube(_BLOOD if radius > 2 else -300, knots, within=lungs)
        if radius > 1.5:
            for _ in range(2):
                self.vessel_tree(end, heading + self.random.normal(0, 0.42, 3), radius * 0.68, lungs)

    def heart(self) -> None:
        chambers = (
            ((42, -38, -102), (52, 35, 35), 38),  # left ventricle
            ((10, -58, -101), (48, 25, 35), 20),  # right ventricle
            ((-26, -28, -92), (24, 28, 36), 0),  # right atrium
            ((6, -2, -62), (35, 20, 25), 0),  # left atrium
            ((14, -40, -70), (38, 33, 34), 0),  # outflow tracts
            ((16, -33, -92), (58, 42, 42), 25),  # the walls and grooves between them
        )
        # The pericardium, the fat beneath it, and the muscle and blood, which look alike without contrast.
        for grow_mm, hu in ((5.5, 0), (4, _FAT + 20), (0, _BLOOD)):
            for centre, radii, turn_degrees in chambers:
                self.ellipsoid(hu, centre, np.add(radii, grow_mm), turn_degrees=turn_degrees)

    def great_vessels(self) -> None:
        aorta = [
            (4, -30, -66, 16), (-7, -38, -36, 16), (-7, -35, -4, 15.5), (3, -22, 20, 14), (17, 2, 26, 13),
            (26, 27, 15, 12.5), (29, 38, -15, 12), (27, 37, -70, 12), (19, 27, -130, 11), (10, 13, -210, 10.5),
        ]  # fmt: skip
        vessels: tuple[Sequence[Knot], ...] = (
            [(-30, -24, -70, 11), (-31, -20, -10, 10), (-26, -22, 35, 9), (-30, -24, 70, 7), (-32, -26, 140, 6)],
            [(-26, -24, 30, 6), (0, -38, 42, 6), (30, -26, 64, 6), (33, -26, 140, 6)],  # left brachiocephalic vein
            [(-26, -4, -110, 13), (-27, 2, -210, 12)],  # inferior vena cava
            [(22, -58, -66, 14), (25, -42, -30, 14), (22, -18, -16, 12.5), (44, 6, -12, 10)],  # pulmonary trunk
            [(20, -18, -18, 11), (-10, -9, -24, 10), (-46, -2, -28, 8.5)],  # right pulmonary artery
            [(0, -24, 28, 6), (-14, -22, 60, 5), (-21, -22, 140, 4)],  # carotids and left subclavian
            [(12, -12, 32, 4.5), (19, -16, 70, 4), (22, -22, 140, 4)],
            [(19, 6, 34, 5), (26, 2, 72, 4.5)],
            aorta,
        )
        for grow_mm, hu in ((2, _FAT + 20), (0, _BLOOD)):
            for vessel in vessels:
                self.tube(hu, vessel, grow_mm=grow_mm, within=self.hu < -200 if grow_mm else None)
        for side in (-1, 1):  # pulmonary veins
            self.tube(_BLOOD, [(side * 50, -6, -42, 6), (6 + side * 24, 0, -58, 8), (side * 52, 22, -74, 5)])

    def airways_and_esophagus(self) -> None:
        esophagus = [
            (3, -28, 112, 6), (4, -10, 85, 6.5), (5, 7, 55, 7), (3, 20, 20, 7), (3, 27, -15, 7),
            (3, 26, -60, 7), (3, 20, -100, 7.5), (8, 5, -132, 8.5), (26, -6, -156, 10),
        ]  # fmt: skip
        self.tube(_FAT + 20, esophagus, grow_mm=2.5)
        self.tube(_GUT, esophagus)
        for swallowed_air in (esophagus[2:4], [(3, 26.5, -30, 7), (3, 26, -48, 7)]):
            self.tube(-600, swallowed_air, grow_mm=-4.6)
        airways: tuple[Sequence[Knot], ...] = (
            [(0, -50, 140, 8), (0, -28, 88, 8.5), (-2, -9, 52, 9), (-4, 4, 18, 9), (-4, 9, 0, 9)],
            [(-4, 9, 0, 8), (-26, 13, -18, 6.5), (-42, 18, -50, 4)],
            [(-4, 9, 0, 7), (22, 12, -24, 6), (46, 16, -40, 4.5)],
        )
        for grow_mm, hu in ((2, _MUSCLE), (0, _AIR + 20)):
            for airway in airways:
                self.tube(hu, airway, grow_mm=grow_mm)

    def spine(self) -> None:
        level = self.z % _VERTEBRA_MM
        size = self.profile({-200: 1.2, -60: 1, 40: 0.85, 130: 0.72})
        body_y = self.canal_y - 8 - 14 * size
        is_disc, has_pedicles = level < 5, level > 12
        lamina = (self.column(0, self.canal_y + 1, 15, 14) < 1) & (has_pedicles | (self.y > self.canal_y + 4))
        transverse = (np.abs(self.y - self.canal_y - 4 - 0.4 * np.abs(self.x)) < 4.5) & (np.abs(self.x) < 31)
        spinous = self.column(0, self.canal_y + 23, 3.5, 15) < 1
        self.hu[lamina | (transverse & has_pedicles) | (spinous & (level < 16))] = _CORTEX - 200
        body = self.column(0, body_y, 17 * size, 14.5 * size, 2.3)
        for edge, hu in ((1, _CORTEX - 100), (0.72, _MARROW)):
            self.hu[body < edge] = np.broadcast_to(np.where(is_disc, 85, hu), body.shape)[body < edge]
        self.hu[self.column(0, self.canal_y, 8.8, 8.2) < 1] = _FLUID
        self.hu[self.column(0, self.canal_y, 4.5, 3.8) < 1] = _MUSCLE - 10
