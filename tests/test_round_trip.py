"""The product as a clinic meets it, with the bundled models."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from pydicom import dcmread

from contournode.anatomy.structures import standard_name
from contournode.formats.dicom.rtstruct_reader import read_masks
from contournode.formats.dicom.series import files_in, read_scan
from tests.needs import shared_data
from tests.service.peers import dcmtk, storescp
from tests.service.rigs import RealNode, destination

pytestmark = pytest.mark.slow

CONTOURNODE = Path(sys.executable).with_name("contournode")
# Floors that a mirrored, shifted or mislabelled contour cannot reach. Whole organs are compared, ends and all.
LEAST_DICE = {"Lung_L": 0.9, "Lung_R": 0.9, "Heart": 0.8, "SpinalCord": 0.6, "Esophagus": 0.4}


def contournode(*arguments, **options):
    return subprocess.run([CONTOURNODE, *arguments], capture_output=True, text=True, timeout=600, **options)


def test_dcmtk_sends_a_patient_and_receives_its_organs(tmp_path):
    (tmp_path / "ct").mkdir()
    for number, path in enumerate(files_in(shared_data("contoured/LUNG1-007"))):
        dataset = dcmread(path)
        if dataset.Modality == "RTSTRUCT":
            clinicians = path
        else:
            dataset.decompress(generate_instance_uid=False)
            dataset.save_as(tmp_path / "ct" / f"{number}.dcm")
    files = files_in(tmp_path / "ct")
    scan = read_scan(files)

    with storescp(tmp_path / "tps") as port, RealNode(tmp_path, destination(port), "quiet_seconds = 1") as node:
        assert dcmtk("storescu", node.port, *files).returncode == 0
        node.wait_for([scan.header], "done", "failed", "skipped", seconds=600)
        listed = contournode("jobs", "--json", "--config", node.config_file)
        assert (listed.returncode, listed.stderr) == (0, "")
        (job,) = json.loads(listed.stdout)
        assert (job["state"], job["images"]) == ("done", len(files)), job["reason"]
        assert json.loads(contournode("status", "--json", "--config", node.config_file).stdout)["running"]

    (received,) = (tmp_path / "tps").iterdir()
    assert dcmread(received).SOPInstanceUID == job["rtstruct_uid"]
    ours = read_masks(received, scan)
    theirs = {standard_name(name): mask for name, mask in read_masks(clinicians, scan).items()}
    for name, least in LEAST_DICE.items():
        assert 2 * (ours[name] & theirs[name]).sum() / (ours[name].sum() + theirs[name].sum()) > least, name


def test_the_demo_leaves_a_structure_set_and_its_picture(tmp_path):
    done = contournode("demo", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    output = tmp_path / "contournode-demo"
    assert sorted(path.name for path in output.iterdir()) == ["contours.png", "phantom", "rtstruct.dcm"]
    masks = read_masks(output / "rtstruct.dcm", read_scan(files_in(output / "phantom")))
    assert all(masks[name].any() for name in ("Body", "Lung_L", "Lung_R", "Heart"))
    with Image.open(output / "contours.png") as picture:
        assert picture.format == "PNG"
