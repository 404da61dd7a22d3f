"""Pictures and outlines, against parts whose places in the patient are known."""

import base64
from io import BytesIO

import numpy as np
import pytest
import shapely
from PIL import Image

from contournode.errors import ContournodeError
from contournode.formats.dicom.rtstruct_reader import read_rois
from contournode.formats.dicom.series import read_scan
from contournode.render.slices import MAX_PICTURE_PIXELS, WINDOWS, Slices
from tests.ct_files import ORIENTATIONS, make_scan, make_stack, save_images
from tests.service.web.scene import BALL_MM, BALL_RADIUS_MM, PIPE_MM, PIPE_RADII_MM, SceneContourer, scene_images

X, Y, Z = BALL_MM
BALL_ON_SCREEN_MM = {"axial": (X, Y), "coronal": (X, -Z), "sagittal": (Y, -Z)}  # to the right, and down


def slices_of(folder, images):
    files = save_images(folder, images)
    SceneContourer(folder).contour(files, allow_gaps=True).write_rtstruct(folder / "rtstruct")
    scan = read_scan(files, allow_gaps=True)
    return Slices(scan, read_rois(folder / "rtstruct", scan))


def look(slices, plane_name, point_mm, window="soft"):
    """The grey values of the slice through a point, each pixel's place, and each structure's lines."""
    layout = slices.layout()
    plane = layout["planes"][plane_name]
    places_mm = plane["positions_mm"]
    if plane_name == "axial":
        places_mm = np.add(layout["heights_mm"], np.dot(layout["slopes"], point_mm[:2]))
    index = np.abs(np.subtract(places_mm, point_mm[plane["through"]])).argmin()
    grey = np.array(Image.open(BytesIO(base64.b64decode(slices.png(plane_name, index, WINDOWS[window])))))
    left, top, width, height = plane["box_mm"]
    pixels_mm = (np.indices(grey.shape).T[..., ::-1].swapaxes(0, 1) + 0.5) / grey.shape[::-1] * (width, height)
    paths = slices.paths(plane_name, index)
    lines = [[np.array(line.split(), float).reshape(-1, 2) for line in path.split("M")[1:]] for path in paths]
    return grey, pixels_mm + np.array([left, top]), lines


@pytest.mark.slow
@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_image_and_outline_hang_radiologically_however_the_patient_lay(tmp_path, orientation):
    slices = slices_of(tmp_path, scene_images(orientation))
    for plane, expected_mm in BALL_ON_SCREEN_MM.items():
        grey, pixels_mm, ([outline], _, empty) = look(slices, plane, BALL_MM)
        assert pixels_mm[grey > 150].mean(axis=0) == pytest.approx(expected_mm, abs=0.4)
        shape = shapely.Polygon(outline)
        assert shape.centroid.coords[0] == pytest.approx(expected_mm, abs=0.4)
        assert shape.area == pytest.approx(np.pi * BALL_RADIUS_MM**2, rel=0.12)
        assert empty == []


@pytest.mark.slow
def test_slices_of_uneven_pitch_keep_their_true_heights(tmp_path):
    slices = slices_of(tmp_path, scene_images(z_mm=[*range(-36, 0, 6), *range(0, 30, 2)]))
    grey, pixels_mm, ([outline], *_) = look(slices, "coronal", BALL_MM)
    assert pixels_mm[grey > 150].mean(axis=0) == pytest.approx((X, -Z), abs=0.4)
    assert shapely.Polygon(outline).centroid.coords[0] == pytest.approx((X, -Z), abs=0.4)


@pytest.fixture(scope="module")
def slices(tmp_path_factory):
    return slices_of(tmp_path_factory.mktemp("scene"), scene_images())


@pytest.mark.slow
def test_a_keyhole_is_drawn_as_a_hole_without_its_channel(slices):
    _, _, (_, lines, _) = look(slices, "axial", (*PIPE_MM, -15))
    radii_mm = [np.linalg.norm(line - PIPE_MM, axis=1) for line in lines]
    assert all(np.ptp(each) < 2 for each in radii_mm)
    assert {min(PIPE_RADII_MM, key=lambda known: abs(known - each.mean())) for each in radii_mm} == set(PIPE_RADII_MM)


@pytest.mark.parametrize(("plane", "axis_mm"), [("coronal", PIPE_MM[0]), ("sagittal", PIPE_MM[1])])
def test_a_cut_through_a_pipe_shows_two_walls_that_end_half_a_slice_past_the_last(slices, plane, axis_mm):
    _, _, (ball, walls, _) = look(slices, plane, (*PIPE_MM, 0))
    bounds_mm = np.array(sorted(shapely.Polygon(wall).bounds for wall in walls)) - (axis_mm, 0, axis_mm, 0)
    assert bounds_mm == pytest.approx(np.array([(-11, 1.5, -5, 28.5), (5, 1.5, 11, 28.5)]), abs=0.7)
    assert ball == []


@pytest.mark.parametrize(("window", "expected"), [("soft", 191), ("lung", 253), ("bone", 91), ("heart", 230)])
def test_a_window_maps_hu_to_grey(slices, window, expected):
    assert look(slices, "axial", BALL_MM, window)[0].max() == pytest.approx(expected, abs=1)


def test_there_is_no_slice_past_the_last(slices):
    assert slices.paths("axial", 24) == ["", "", ""]
    with pytest.raises(ContournodeError, match="no such slice"):
        slices.png("axial", 25, WINDOWS["soft"])


@pytest.mark.slow
def test_a_long_scan_of_fine_pixels_gives_a_picture_of_bounded_size(tmp_path):
    scan = make_scan(tmp_path, make_stack(range(0, 400, 5), spacing_mm=(0.1, 0.1)))
    assert max(look(Slices(scan, []), "coronal", (0, 0, 0))[0].shape) == MAX_PICTURE_PIXELS
