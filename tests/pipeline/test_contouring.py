"""The whole pipeline with the bundled weights, on a held-out patient without contrast."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy import ndimage

from contournode.anatomy.catalogue import CATALOGUE
from contournode.anatomy.structures import CARDIAC, CORONARIES, THORACIC, standard_name
from contournode.api import Contourer
from contournode.config import Config, ContouringConfig
from contournode.config.models import BUNDLED_NAMES
from contournode.errors import ConfigError, NotOurScanError, UnsafeScanError
from contournode.evaluation.metrics import within_reference_ends
from contournode.formats.dicom.rtstruct_reader import read_masks
from contournode.formats.dicom.series import files_in, read_scan
from contournode.geometry.contours import rasterise, volume_ml
from contournode.geometry.grids import SliceStack
from contournode.geometry.volume import Volume
from contournode.model.folder import BUNDLED, read_manifest
from contournode.phantoms.thorax import write_phantom
from contournode.pipeline.contouring import Pipeline
from contournode.results import NoteKind
from contournode.service.work.tasks import SeriesTask
from tests.ct_files import make_stack, store_again, voxel_centres_mm
from tests.evaluation.exports import dice
from tests.needs import shared_data
from tests.pipeline.pretend_gpu import GPU, OnGpu, PretendGpu, autocast

pytestmark = pytest.mark.slow
ORGANS = [structure.name for structure in THORACIC]


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline(ContouringConfig(device="cpu"))


@pytest.fixture(scope="module")
def organs_only():
    return Pipeline(ContouringConfig(device="cpu", cardiac_substructures=False))


@pytest.fixture(scope="module")
def scan():
    return read_scan(files_in(shared_data("contoured/LUNG1-007/ct")))


@pytest.fixture(scope="module")
def drawing(pipeline, scan):
    return pipeline.contour(scan.hu, scan.stack)


@pytest.fixture(scope="module")
def masks(drawing):
    return masks_of(drawing)


def masks_of(drawing):
    return {roi.structure.name: rasterise(roi.contours, drawing.stack) for roi in drawing.rois}


def agreement(drawing, masks, stack, names=ORGANS):
    """Dice on `stack` between its masks and a drawing of the same patient on other voxels."""
    rois = {roi.structure.name: roi for roi in drawing.rois}
    scores = {}
    for name in names:
        other = Volume(torch.from_numpy(rasterise(rois[name].contours, drawing.stack))[None], drawing.stack)
        box = ndimage.find_objects(ndimage.maximum_filter(masks[name][:, ::4, ::4], 5).view(np.uint8))[0]
        box = (box[0], *(slice(4 * axis.start, 4 * axis.stop) for axis in box[1:]))
        scores[name] = dice(other.resample(stack, box=box, outside=0)[0].numpy() > 0.5, masks[name][box])
    return scores


def extent_mm(roi, stack):
    """Across the slices, since a speck more or less moves an end by a whole slice."""
    points_mm = stack.to_patient(np.vstack([contour.indices for contour in roi.contours]))[:, :2]
    return np.array([points_mm.min(axis=0), points_mm.max(axis=0)])


def some_slices(scan, chosen):
    stack = scan.stack
    return scan.hu[chosen], SliceStack(
        stack.origins_mm[chosen], stack.row_step_mm, stack.column_step_mm, stack.rows, stack.columns
    )


def test_all_that_the_bundled_models_allow_is_drawn_in_the_catalogues_order(drawing):
    labels = {label for name in BUNDLED_NAMES for label in read_manifest(BUNDLED / name).labels}
    expected = [name for name, entry in CATALOGUE.items() if name in labels or entry.needs or name == "Body"]
    outside = [note.structure for note in drawing.notes if note.kind is NoteKind.OUTSIDE_SCAN]
    outside += ["Breast_L", "Breast_R"]  # the sex is not given, but this is a man
    assert list(drawing) == [name for name in expected if name not in outside and CATALOGUE[name].by_default]
    assert not drawing.is_partial


def test_the_organs_agree_with_the_clinicians(scan, masks):
    drawn = read_masks(shared_data("contoured/LUNG1-007/rtstruct.dcm"), scan)
    reference = {standard_name(name): mask for name, mask in drawn.items()}
    for name, least in {"Lung_L": 0.965, "Lung_R": 0.963, "Heart": 0.82}.items():
        assert dice(reference[name], masks[name]) > least, name
    for name, least in {"Esophagus": 0.83, "SpinalCord": 0.885}.items():
        assert dice(*within_reference_ends(reference[name], masks[name], scan.stack, inset_mm=10)) > least, name


def test_the_body_holds_every_organ(masks):
    assert all(masks["Body"][masks[name]].all() for name in ORGANS)


def test_substructures_do_not_overlap_and_say_what_they_are(drawing, masks):
    names = [structure.name for structure in CARDIAC if structure.name in masks]
    assert np.count_nonzero(np.logical_or.reduce([masks[name] for name in names])) == sum(
        np.count_nonzero(masks[name]) for name in names
    )
    assert all("model-labelled" in roi.description for roi in drawing.rois if roi.structure.name in names)


def test_each_coronary_is_one_tube_from_its_parent(masks):
    for name in [name for name in read_manifest(BUNDLED / "cardiac").labels if name in CORONARIES]:
        parent = CATALOGUE[name].course.origin
        found = ndimage.find_objects(masks[name].view(np.uint8))[0]
        box = tuple(slice(axis.start - 1, axis.stop + 1) for axis in found)
        assert ndimage.label(masks[name][box], np.ones((3, 3, 3)))[1] == 1, name
        assert (ndimage.maximum_filter(masks[name][box], 3) & masks[parent][box]).any(), name


@pytest.mark.parametrize("orientation", ["FFP", "HFDL"])
def test_another_orientation_gives_the_same_organs(pipeline, scan, masks, tmp_path, orientation):
    again = read_scan(store_again(tmp_path, scan, orientation=orientation))
    scores = agreement(pipeline.contour(again.hu, again.stack, only=ORGANS), masks, scan.stack)
    assert min(scores.values()) >= 0.97, scores


@pytest.mark.parametrize(
    "options",
    [
        {"orientation": "tilted", "spacing_mm": (1.2, 1.4)},
        {"spacing_mm": (1.3, 0.9), "pitches_mm": (1.5, 5)},
    ],
    ids=["tilted", "changing pitch"],
)
def test_other_voxels_give_nearly_the_same_organs(organs_only, scan, masks, tmp_path, options):
    low_mm, high_mm = scan.stack.positions_mm[[0, -1]]
    fine_mm, thick_mm = options.pop("pitches_mm", (3, 3))
    lower = np.arange(low_mm, (low_mm + high_mm) / 2, thick_mm)
    z_mm = [*lower, *np.arange(lower[-1] + fine_mm, high_mm, fine_mm)]
    again = read_scan(store_again(tmp_path, scan, z_mm=z_mm, **options))
    scores = agreement(organs_only.contour(again.hu, again.stack, only=ORGANS), masks, scan.stack)
    assert min(scores[name] for name in ORGANS[:3]) >= 0.95, scores
    assert min(scores.values()) >= 0.8, scores


def test_a_1024_matrix_gives_the_same_structures(pipeline, scan, drawing):
    coarse = scan.stack
    origins_mm = coarse.to_patient([(index, -0.25, -0.25) for index in range(len(scan.hu))])
    fine = SliceStack(origins_mm, coarse.row_step_mm / 2, coarse.column_step_mm / 2, 1024, 1024)
    again = pipeline.contour(scan.hu.repeat(2, axis=1).repeat(2, axis=2), fine)
    for first, second in zip(drawing.rois, again.rois, strict=True):
        name = first.structure.name
        leeway_mm = 0.01 if name == "Body" else 0.5  # the body is traced on the same 2 mm pixels in both
        assert volume_ml(second, fine) == pytest.approx(volume_ml(first, coarse), rel=0.05), name
        assert extent_mm(second, fine) == pytest.approx(extent_mm(first, coarse), abs=leeway_mm), name
    assert again.notes == drawing.notes


def test_metal_and_extended_hu_leave_the_organs_in_place(organs_only, scan, masks):
    hu = scan.hu.copy()
    index, row, column = np.argwhere(masks["Heart"]).mean(axis=0).astype(int)
    hu[index + 20 : index + 30, row - 75 : row - 65, column + 40 : column + 75] = 30000
    scores = agreement(organs_only.contour(hu, scan.stack, only=ORGANS), masks, scan.stack)
    assert min(scores.values()) >= 0.95, scores


def test_a_scan_that_ends_in_the_heart_has_partial_organs_and_no_substructures(pipeline, scan, masks):
    middle = int(np.argwhere(masks["Heart"])[:, 0].mean())
    cut = pipeline.contour(*some_slices(scan, slice(middle, None)))
    assert list(cut)[:6] == ["Body", *ORGANS]
    for name in ("Lung_L", "Lung_R", "Heart"):
        assert [note.kind for note in cut[name].notes] == [NoteKind.PARTIAL]
        assert "lower end" in cut[name].notes[0].text
    assert {note.structure: note.kind for note in cut.set_notes}["Ventricle_L"] is NoteKind.LEFT_OUT
    assert cut.is_partial


@pytest.mark.parametrize("part", [slice(0, 40), slice(30, 72), slice(124, None)], ids=["pelvis", "abdomen", "neck"])
def test_a_scan_without_a_thorax_is_refused(pipeline, part):
    long_scan = read_scan(files_in(shared_data("uncontoured/interobs5/ct")))
    with pytest.raises(NotOurScanError, match="No thorax"):
        pipeline.contour(*some_slices(long_scan, part))


@pytest.mark.parametrize("kind", ["air", "water", "lung inserts", "head"])
def test_a_qa_phantom_is_refused(pipeline, kind):
    stack = make_stack(np.arange(-100, 100, 4), rows=128, columns=128, spacing_mm=(3, 3))
    x, y, z = np.moveaxis(voxel_centres_mm(stack), -1, 0)
    hu = np.random.default_rng(0).normal(-1000, 8, stack.shape)
    if kind == "head":
        radius = np.sqrt((x / 78) ** 2 + (y / 98) ** 2 + (z / 105) ** 2)
        hu += 1030 * (radius < 1) + 900 * (np.abs(radius - 0.9) < 0.04)
        hu[np.sqrt((np.abs(x) - 22) ** 2 + (y + 55) ** 2 + (z + 35) ** 2) < 17] = -1000
    elif kind != "air":
        hu += 1000 * (np.hypot(x / 150, y / 100) < 1)
    if kind == "lung inserts":
        hu += 800 * (np.hypot(x, y - 65) < 18) - 780 * (np.hypot((np.abs(x) - 75) / 48, y / 65) < 1)
    with pytest.raises(NotOurScanError, match="No thorax"):
        pipeline.contour(hu.astype(np.int16), stack)


@pytest.mark.parametrize("axes", [(1, 2), (0, 2), (0, 1)], ids=["prone", "feet first", "both"])
def test_a_wrong_patient_position_is_refused(pipeline, scan, axes):
    with pytest.raises(UnsafeScanError, match=r"anatomy is turned.*patient position"):
        pipeline.contour(np.flip(scan.hu, axes), scan.stack)


def test_a_short_scan_upside_down_is_refused(pipeline, scan, masks):
    middle = int(np.argwhere(masks["Heart"])[:, 0].mean())
    hu, stack = some_slices(scan, slice(middle - 22, middle + 20))
    with pytest.raises(UnsafeScanError, match=r"anatomy is turned.*patient position"):
        pipeline.contour(np.flip(hu, (0, 2)), stack)


def test_a_lung_cut_by_a_round_field_of_view_is_partial(organs_only, scan, masks):
    _, row, column = np.argwhere(masks["Lung_L"][:, ::4, ::4]).mean(axis=0).astype(int) * 4
    top, left = row - 120, column - 170
    hu = scan.hu[:, top : top + 240, left : left + 240].copy()
    hu[:, np.hypot(*np.indices((240, 240)) - 119.5) > 120] = -1000
    origins_mm = scan.stack.to_patient([(index, top, left) for index in range(len(hu))])
    stack = SliceStack(origins_mm, scan.stack.row_step_mm, scan.stack.column_step_mm, 240, 240)
    notes = organs_only.contour(hu, stack, only=ORGANS)["Lung_R"].notes
    assert any(note.kind is NoteKind.PARTIAL and "field of view" in note.text for note in notes)


def test_two_models_may_not_draw_the_same_structure(tmp_path):
    copies = [shutil.copytree(BUNDLED / "cardiac", tmp_path / name) for name in "ab"]
    with pytest.raises(ConfigError, match="Ventricle_L would be drawn twice"):
        Pipeline(ContouringConfig(extra_models=copies))


def test_the_drawn_phantom_is_contoured_into_a_file(tmp_path):
    files = write_phantom(tmp_path / "ct")
    outcome = SeriesTask(files, tmp_path / "result.dcm").run(Contourer())
    masks = read_masks(tmp_path / "result.dcm", read_scan(files))
    assert set(masks) == set(outcome.volumes_ml) >= {"Body", *ORGANS}
    assert SliceStack.from_json(outcome.stack).shape == masks["Body"].shape
    assert 1500 < outcome.volumes_ml["Lung_L"] < outcome.volumes_ml["Lung_R"] < 3000


def test_an_answer_that_is_not_a_number_fails_the_job(tmp_path):
    folder = shutil.copytree(BUNDLED / "thoracic", tmp_path / "model")
    weights = load_file(BUNDLED / "thoracic" / "refine.safetensors")
    weights["unet.heads.0.bias"][3] = torch.nan
    save_file(weights, folder / "refine.safetensors")
    files = write_phantom(tmp_path / "ct", shape=(52, 100, 100))
    with pytest.raises(UnsafeScanError, match="not numbers"):
        Contourer(Config(contouring=ContouringConfig(thoracic_model=folder, cardiac_substructures=False))).contour(
            files
        )


def test_a_fault_in_the_bodys_thread_fails_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr("contournode.pipeline.contouring.body_field", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        contourer = Contourer(Config(contouring=ContouringConfig(cardiac_substructures=False)))
        SeriesTask(write_phantom(tmp_path / "ct", shape=(52, 100, 100)), tmp_path / "rs.dcm").run(contourer)
    assert not (tmp_path / "rs.dcm").exists()


def test_the_callers_torch_modes_do_not_reach_a_job(tmp_path, monkeypatch):
    monkeypatch.setattr("contournode.cores.thread_count", lambda: 2)
    phantom = read_scan(write_phantom(tmp_path / "ct", shape=(52, 100, 100)))

    def points():
        pipeline = Pipeline(ContouringConfig(device="cpu", cardiac_substructures=False))
        (lung,) = pipeline.contour(phantom.hu, phantom.stack, only=["Lung_L"]).rois
        return np.vstack([contour.points for contour in lung.contours])

    with torch.inference_mode(), torch.autocast("cpu"):
        in_modes = points()
    assert np.array_equal(in_modes, points())


def assert_same_contours(drawing, masks):
    drawn = masks_of(drawing)
    for name, mask in masks.items():
        assert dice(drawn[name], mask) >= (0.95 if name in CORONARIES else 0.99), name


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_gives_the_cpus_contours(scan, masks):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert_same_contours(Pipeline(ContouringConfig(device="cuda")).contour(scan.hu, scan.stack), masks)
    assert torch.cuda.max_memory_reserved() < 4 * 2**30


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU is tested")
def test_a_pretend_gpu_in_mixed_precision_gives_the_cpus_contours(scan, masks, monkeypatch):
    monkeypatch.setattr("contournode.pipeline.contouring.choose_device", lambda _: GPU)
    monkeypatch.setattr(torch, "autocast", autocast)
    threads = partial(ThreadPoolExecutor, initializer=lambda: PretendGpu().__enter__())  # a mode is one thread's
    monkeypatch.setattr("contournode.pipeline.contouring.ThreadPoolExecutor", threads)
    monkeypatch.setattr("contournode.cores._helpers", cache(threads))
    with PretendGpu():
        drawing = Pipeline(ContouringConfig()).contour(scan.hu, scan.stack)
        with pytest.raises(RuntimeError, match="mixes tensors"):
            torch.ones(2, device=GPU) + torch.ones(2)
    assert OnGpu.halved_convolutions
    assert_same_contours(drawing, masks)
