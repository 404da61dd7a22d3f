"""The round trip with a real PACS, the real command and the bundled models."""

import re
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.uid import CTImageStorage, ImplicitVRLittleEndian, RTStructureSetStorage, generate_uid
from pynetdicom import build_context
from scipy import ndimage

from contournode.config import load_config
from contournode.formats.dicom.rtstruct_reader import read_masks
from contournode.formats.dicom.series import read_scan
from contournode.phantoms.thorax import ct_images, write_phantom
from contournode.service.checks.peers import check_destinations
from tests.orthanc import Orthanc
from tests.service.peers import free_port, send
from tests.service.rigs import RealNode
from tests.service.sketcher import physicians_set

pytestmark = pytest.mark.slow

CONFIG = """
listener = {{ port = {node_port}, quiet_seconds = 0.5 }}
sources = [{{ ae_title = "ORTHANC", host = "127.0.0.1" }}]
destinations = [{{ name = "pacs", ae_title = "ORTHANC", port = {pacs_port} }}]
rules = [{{ name = "from the PACS", sender = "ORTHANC", template = "lung" }}]
contouring.cardiac_substructures = false

[templates.lung]
structures = [
    {{ name = "External", source = "Body" }},
    {{ name = "Lungs", source = ["Lung_L", "Lung_R"] }},
    {{ name = "Heart", color = [255, 0, 0] }},
    {{ name = "Heart_PRV10", source = "Heart", margin_mm = 10 }},
    {{ name = "GTV", empty = true }},
]
"""


def test_orthanc_sends_the_ct_and_then_holds_its_templated_structure_set(tmp_path):
    files = write_phantom(tmp_path / "ct", shape=(64, 128, 128))
    scan, node_port = read_scan(files), free_port()
    node = RealNode(tmp_path)
    with Orthanc(tmp_path / "pacs", node_port) as pacs:
        node.config_file.write_text(CONFIG.format(node_port=node_port, pacs_port=pacs.dicom_port))
        with node:
            (study,) = {pacs.ask("/instances", file.read_bytes())["ParentStudy"] for file in files}
            assert [finding.verdict for finding in check_destinations(load_config(node.config_file))] == ["ok"]
            pacs.fetch("/modalities/contournode/echo", "{}")
            assert pacs.ask("/modalities/contournode/store", study)["InstancesCount"] == len(files)
            job = node.wait_for([scan.header], "done", "failed", "skipped", seconds=300)
            assert (job["state"], job["rule"]) == ("done", "from the PACS"), job["reason"]

            assert pacs.ask("/studies") == [study]
            series = {each["MainDicomTags"]["Modality"]: each for each in pacs.ask(f"/studies/{study}/series")}
            assert {modality: len(each["Instances"]) for modality, each in series.items()} == {"CT": 64, "RTSTRUCT": 1}
            held = tmp_path / "held.dcm"
            held.write_bytes(pacs.fetch(f"/instances/{series['RTSTRUCT']['Instances'][0]}/file"))

            # A PACS that forwards whatever it gains sends the study again, with the node's own result in it.
            pacs.fetch("/modalities/contournode/store", study)
            assert node.wait_for([scan.header], "done")["rtstruct_uid"] == job["rtstruct_uid"]
            assert pacs.ask("/statistics")["CountInstances"] == len(files) + 1

    rtstruct, masks = dcmread(held), read_masks(held, scan)
    assert rtstruct.SOPInstanceUID == job["rtstruct_uid"]
    assert list(masks) == ["External", "Lungs", "Heart", "Heart_PRV10", "GTV"]
    assert rtstruct.ROIContourSequence[2].ROIDisplayColor == [255, 0, 0]
    assert scan.hu[masks["Lungs"]].mean() < -600 < -100 < scan.hu[masks["Heart"]].mean()
    assert masks["Heart_PRV10"][masks["Heart"]].all() and masks["Heart_PRV10"].sum() > 1.3 * masks["Heart"].sum()
    assert not masks["GTV"].any()


def test_by_the_manual_a_4dct_and_a_gtv_give_one_set_and_the_next_patient_does_not_wait(tmp_path):
    scan = read_scan(write_phantom(tmp_path / "ct", shape=(52, 96, 96)))
    study = {"PatientID": "LUNG", "StudyInstanceUID": generate_uid(), "FrameOfReferenceUID": generate_uid()}
    descriptions = [*(f"T={percent}%,PR=44% -> 54%" for percent in range(0, 100, 10)), "MIP(10)", "Ave-IP(10)"]
    *others, average = four_d = [ct_images(scan.hu, scan.stack) for _ in descriptions]
    for number, (images, description) in enumerate(zip(four_d, descriptions, strict=True), 1):
        for image in images:
            image.update({**study, "SeriesDescription": description, "SeriesNumber": number})
    breast = ct_images(scan.hu, scan.stack)
    manual = (Path(__file__).parents[1] / "docs/templates.md").read_text()
    rules = re.search(r"## 4DCT\n.*?```toml\n(.*?)```", manual, re.S)[1]
    contexts = [build_context(each, ImplicitVRLittleEndian) for each in (CTImageStorage, RTStructureSetStorage)]

    def held_by(pacs):
        return [dcmread(BytesIO(pacs.fetch(f"/instances/{each}/file"))) for each in pacs.ask("/instances")]

    node, node_port = RealNode(tmp_path), free_port()
    with Orthanc(tmp_path / "pacs", node_port) as pacs:
        places = f'destinations = [{{ ae_title = "ORTHANC", port = {pacs.dicom_port} }}]'
        node.config_file.write_text(f"listener = {{ port = {node_port}, quiet_seconds = 0.5 }}\n{places}\n{rules}")
        with node:
            # The phases are not contoured, so their first slices serve.
            send(node_port, [image for images in others for image in images[:4]] + average, called="CN_SBRT")
            send(node_port, breast, called="CN_BREAST_L")
            assert node.wait_for(breast, "done", "failed", "skipped", seconds=900)["state"] == "done"
            assert {node.state(images) for images in others} == {"skipped"}
            assert [each.PatientID for each in held_by(pacs)] == ["PHANTOM"]

            in_lung = np.argwhere(
                ndimage.minimum_filter(scan.hu[26] < -600, 9) & ndimage.binary_fill_holes(scan.hu[26] > -300)
            )[0]
            gtv = physicians_set(tmp_path, average, "GTVp", slice_index=26, corner=in_lung - 2)
            assert send(node_port, [gtv], calling="TPS", called="CN_SBRT", contexts=contexts) == [0]
            job = node.wait_for(average, "done", "failed", "skipped", seconds=900)
            assert job["state"] == "done", job["reason"]
            (ours,) = (each for each in held_by(pacs) if each.PatientID == "LUNG")

    assert "Avg" in ours.StructureSetLabel and "lung_sbrt, Avg S12" in ours.SeriesDescription
    masks = read_masks(Path(job["rtstruct_file"]), read_scan(node.spooled(average)))
    assert ours.SOPInstanceUID == job["rtstruct_uid"] and (masks["Lungs"] & masks["GTVp"]).sum() > 5
    assert not (masks["Lungs-GTV"] & masks["GTVp"]).any() and masks["Lungs-GTV"].sum() > 0.98 * masks["Lungs"].sum()
