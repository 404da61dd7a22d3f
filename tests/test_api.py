"""`contournode.contour`, and the same through the command."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import nibabel
import numpy as np
import pytest
import SimpleITK
from pydicom import dcmread

import contournode
from contournode import own_files
from contournode.formats.dicom.series import read_scan
from contournode.formats.nifti import RAS_TO_DICOM
from contournode.phantoms.example_plan import write_example_plan
from contournode.phantoms.thorax import write_phantom
from tests.cli.running import run
from tests.cli.test_contour_with import clinics_file, roi
from tests.ct_files import voxel_centres_mm
from tests.evaluation.exports import dice
from tests.formats.shapes import square
from tests.pipeline.stand_in import StandInPipeline

DOCS = Path(__file__).parents[1] / "docs"
PIPELINE = "contournode.pipeline.contouring.Pipeline"
LUNGS = '[contouring]\ncardiac_substructures = false\n[templates.t]\nstructures = ["Lung_L", "Lung_R", "Heart"]'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    scan = read_scan(write_phantom(folder / "ct", shape=(52, 100, 100)))
    clinics_file(folder / "physician.dcm", scan, [roi("GTV", "GTV", square(55, 60), range(28, 32))])
    stack, affine = scan.stack, np.eye(4)
    steps_mm = [stack.column_step_mm, stack.row_step_mm, stack.origins_mm[1] - stack.origins_mm[0]]
    affine[:3] = np.column_stack([*steps_mm, stack.origins_mm[0]])
    in_dicom_order = nibabel.Nifti1Image(scan.hu.T, RAS_TO_DICOM @ affine)
    nibabel.save(nibabel.as_closest_canonical(in_dicom_order), folder / "ct.nii.gz")
    (folder / "lungs.toml").write_text(LUNGS)
    return folder


@pytest.fixture(scope="module")
def contourer():
    with patch(PIPELINE, StandInPipeline):
        return contournode.Contourer()


@pytest.fixture(scope="module")
def from_dicom(contourer, folder):
    return contourer.contour(folder / "ct", structures=["Lung_L"])


@pytest.mark.slow
def test_importing_changes_no_variable_and_loads_no_torch():
    program = """if True:
        import os, sys
        before = dict(os.environ)
        from contournode import Contourer, contour
        import contournode.cli.main
        assert dict(os.environ) == before
        from contournode import *  # dose needs pydicom, whose GDCM sets a variable of its own
        assert os.environ.keys() - before.keys() <= {"GDCM_RESOURCES_PATH"} and "torch" not in sys.modules
    """
    kept = {key: value for key, value in os.environ.items() if key in ("PATH", "PYTHONPATH")}
    subprocess.run([sys.executable, "-c", program], env=kept, check=True)


def test_every_public_name_is_documented():
    for name in contournode.__all__:
        public = getattr(contournode, name)
        members = [member for key, member in vars(public).items() if key[0] != "_" and callable(member)]
        assert all(each.__doc__ for each in (public, *members)), name


@pytest.mark.slow
def test_the_manuals_examples_run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {}
    write_example_plan(folder / "example")
    for example in re.findall(r"```python\n(.*?)```", (DOCS / "reference/python.md").read_text(encoding="utf-8"), re.S):
        exec(example, names)
    assert names["heart"].mask.shape == (52, 100, 100) and 300 < names["heart"].volume_ml < 1200
    assert [dcmread(name).Modality for name in ("contours.dcm", "contours-seg.dcm")] == ["RTSTRUCT", "SEG"]
    assert dcmread("sbrt.dcm").StructureSetROISequence[0].ROIName == "GTV"
    assert 0 < names["sbrt"]["Lungs-GTV"].volume_ml <= names["sbrt"]["Lungs"].volume_ml
    assert 50 < names["table"]["PTV"].values["D95%[Gy]"] < 56 and not names["table"].passes


@pytest.mark.slow
def test_an_array_gets_its_mask_in_its_own_order(contourer, from_dicom):
    hu, stack = from_dicom.image.hu, from_dicom.stack
    assert voxel_centres_mm(stack)[from_dicom["Lung_L"].mask][:, 0].mean() > 50
    # Sagittal planes, with the slices from the head.
    turned, spacing_mm = hu[::-1].transpose(2, 1, 0).astype(float), (stack.thicknesses_mm[0], *stack.pixel_spacing_mm)
    geometry = contournode.Geometry(spacing_mm, stack.origins_mm[-1], [(0, 0, 1), (0, 1, 0), (-1, 0, 0)])
    mask = contourer.contour(turned, geometry, structures=["Lung_L"])["Lung_L"].mask
    assert dice(mask, from_dicom["Lung_L"].mask[::-1].transpose(2, 1, 0)) > 0.995


@patch(PIPELINE, StandInPipeline)
def test_a_nifti_file_gives_masks_on_its_own_grid(folder, from_dicom, tmp_path, capsys):
    run(
        capsys,
        "contour",
        folder / "ct.nii.gz",
        "-o",
        tmp_path / "masks",
        "-c",
        folder / "lungs.toml",
        "--template",
        "t",
    )
    ct, mask = (SimpleITK.ReadImage(path) for path in (folder / "ct.nii.gz", tmp_path / "masks" / "Lung_L.nii.gz"))
    assert (mask.GetOrigin(), mask.GetDirection()) == (ct.GetOrigin(), ct.GetDirection())
    in_dicom_order = SimpleITK.GetArrayFromImage(SimpleITK.DICOMOrient(mask, "LPS")) > 0
    assert dice(in_dicom_order, from_dicom["Lung_L"].mask) > 0.995


@pytest.mark.parametrize(
    ("source", "output", "options", "status", "words"),
    [
        ("ct", "masks.nii.gz", [], 2, "--format nifti"),
        ("ct", "masks.nii.gz", ["--format", "nifti"], 2, "give a folder's name"),
        ("ct", "out", ["--format", "stl"], 2, "choose from rtstruct, seg, nifti"),
        ("ct.nii.gz", "out.dcm", ["--format", "seg"], 1, "must refer to DICOM images"),
        ("ct.nii.gz", "out.dcm", [], 1, "--format nifti"),
    ],
)
def test_a_format_that_cannot_be_written_is_refused(folder, tmp_path, capsys, source, output, options, status, words):
    assert words in run(capsys, "contour", folder / source, "-o", tmp_path / output, *options, status=status).err
    assert not list(tmp_path.iterdir())


def test_an_unknown_format_is_named(from_dicom, tmp_path):
    with pytest.raises(contournode.ConfigError, match="choose from rtstruct"):
        from_dicom.write(tmp_path / "mesh", "stl")


@pytest.mark.slow
def test_a_set_that_lacks_a_structure_says_partial_at_a_glance(contourer, folder, tmp_path):
    result = contourer.contour(sorted((folder / "ct").iterdir()), structures=["Lung_L", "Ventricle_L"])
    result.write_rtstruct(tmp_path / "half.dcm")
    written = dcmread(tmp_path / "half.dcm")
    for keyword in ("StructureSetLabel", "StructureSetName", "SeriesDescription", "StructureSetDescription"):
        assert "PARTIAL" in written.get(keyword)[:20]
    assert "Missing: Ventricle_L" in written.StructureSetDescription


@pytest.mark.parametrize(
    ("arguments", "keys", "words"),
    [
        ([np.zeros((9, 9, 9))], {}, "needs its geometry"),
        (["ct", contournode.Geometry((1, 1, 1))], {}, "files take none"),
        ([np.zeros((9, 9)), contournode.Geometry((1, 1, 1))], {}, "not a CT"),
        ([np.zeros((9, 9, 9)), contournode.Geometry((1, 1))], {}, "malformed"),
        ([np.zeros((9, 9, 9)), contournode.Geometry((1, -1, 1))], {}, "not possible"),
        (["ct"], {"structures": ["Hart"]}, "nearest name is Heart"),
        (["ct"], {"template": "lugn"}, "choose from lung"),
        (["ct"], {"sex": "male"}, '"M"'),
    ],
)
def test_a_wrong_argument_is_named(contourer, arguments, keys, words):
    with pytest.raises(contournode.ConfigError, match=words):
        contourer.contour(*arguments, **keys)


@pytest.mark.slow
def test_a_preview_replaces_an_earlier_one_and_is_private(from_dicom, tmp_path):
    own_files.write(path := tmp_path / "view.png", b"another patient")
    from_dicom.save_preview(path)
    assert path.read_bytes().startswith(b"\x89PNG") and path.stat().st_mode & 0o077 == 0
