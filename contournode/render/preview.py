"""A picture of contours over their CT, as a radiologist would hang it. It says nothing of who the patient is."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from contournode import durable
from contournode.cores import side_by_side
from contournode.geometry.contours import Roi, volume_ml
from contournode.geometry.grids import Floats, SliceStack
from contournode.geometry.image import CtImage
from contournode.render.painting import paint
from contournode.render.slices import PLANES, Slices

_HEIGHT = 520  # pixels, of each view
_GAP = 14
_LEGEND_ROW, _LEGEND_COLUMN = 28, 240
_MARGIN_MM = 15
_REACH_MM = 230  # above and below the centre, so that a long scan does not shrink the thorax
_BACKGROUND, _INK, _FAINT_INK = (18, 20, 24), (235, 235, 235), (160, 165, 175)


def save_preview(path: Path, scan: CtImage, rois: Sequence[Roi]) -> None:
    """Save a PNG of three views through the heart or, with no heart, through the middle of the structures."""
    stack = scan.stack
    points_mm = {roi.structure.name: _points_mm(roi, stack) for roi in rois if roi.contours}
    everything_mm = np.concatenate(list(points_mm.values()) or [stack.corners_mm()])
    centre_mm = points_mm.get("Heart", everything_mm).mean(axis=0)
    low_mm, high_mm = _extent_mm(points_mm.get("Body", stack.corners_mm()), centre_mm)
    pixel_mm = (high_mm - low_mm)[1:].max() / _HEIGHT
    slices = Slices(scan, rois[::-1])  # so that Lungs does not hide which lung is which

    def view(name: str) -> Image.Image:
        size = round((high_mm - low_mm)[PLANES[name].across] / pixel_mm), _HEIGHT
        picture = paint(slices, PLANES[name], centre_mm, (low_mm + high_mm) / 2, pixel_mm, size)
        ImageDraw.Draw(picture).text((10, 8), name.capitalize(), fill=_INK, font=ImageFont.load_default(16))
        return picture

    with durable.replacing(path) as file:
        _page(side_by_side(view, PLANES), rois, stack).save(file, format="PNG", compress_level=3)


def _points_mm(roi: Roi, stack: SliceStack) -> Floats:
    return stack.to_patient(np.concatenate([contour.indices for contour in roi.contours]))


def _extent_mm(points_mm: Floats, centre_mm: Floats) -> tuple[Floats, Floats]:
    low_mm, high_mm = points_mm.min(axis=0) - _MARGIN_MM, points_mm.max(axis=0) + _MARGIN_MM
    low_mm[2], high_mm[2] = max(low_mm[2], centre_mm[2] - _REACH_MM), min(high_mm[2], centre_mm[2] + _REACH_MM)
    return low_mm, high_mm


def _page(views: Sequence[Image.Image], rois: Sequence[Roi], stack: SliceStack) -> Image.Image:
    width = _GAP + sum(view.width + _GAP for view in views)
    columns = max(1, width // _LEGEND_COLUMN)
    legend_top = _HEIGHT + 2 * _GAP
    legend_bottom = legend_top + -(-len(rois) // columns) * _LEGEND_ROW
    page = Image.new("RGB", (width, legend_bottom + _LEGEND_ROW + _GAP), _BACKGROUND)
    left = _GAP
    for view in views:
        page.paste(view, (left, _GAP))
        left += view.width + _GAP
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(16)
    for number, roi in enumerate(rois):
        x, y = _GAP + number % columns * _LEGEND_COLUMN, legend_top + number // columns * _LEGEND_ROW
        pen.rounded_rectangle((x, y + 3, x + 14, y + 17), radius=3, fill=roi.structure.color)
        name = roi.structure.name[:16]
        pen.text((x + 22, y), name, fill=_INK, font=font)
        volume = f"{volume_ml(roi, stack):,.1f} ml" if roi.contours else "empty"
        pen.text((x + 32 + pen.textlength(name, font), y), volume, fill=_FAINT_INK, font=font)
    pen.text((_GAP, legend_bottom + 6), "Automatic contours, not approved.", fill=_FAINT_INK, font=font)
    return page
