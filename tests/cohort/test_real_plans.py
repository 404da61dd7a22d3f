"""The command with the bundled models, from a PACS that holds two real plans."""

import numpy as np
import pytest
import SimpleITK
from pydicom import dcmread
from rt_utils import RTStructBuilder

from contournode.phantoms.thorax import write_phantom
from tests.cli.running import run
from tests.cohort.stand_in import problems, table
from tests.needs import shared_data
from tests.orthanc import Orthanc
from tests.service.peers import free_port

PLANNED = ("LUNG1-001", "LUNG1-002")
ORGANS = ("Heart", "Lung_L", "Lung_R")


def by_other_programs(patient_id, rtstruct):
    """Each organ's mean dose and V20Gy, from rt-utils' masks and ITK's resampling."""
    drawn = RTStructBuilder.create_from(str(shared_data(f"contoured/{patient_id}/ct")), str(rtstruct))
    (first, second), dose = drawn.series_data[:2], shared_data(f"dose/{patient_id}/rtdose.dcm")
    gy = SimpleITK.Resample(
        SimpleITK.ReadImage(dose, SimpleITK.sitkFloat32),
        size=(first.Columns, first.Rows, len(drawn.series_data)),
        outputOrigin=first.ImagePositionPatient,
        outputSpacing=(*first.PixelSpacing, second.ImagePositionPatient[2] - first.ImagePositionPatient[2]),
        outputDirection=np.eye(3).ravel(),
    )
    gy = np.moveaxis(SimpleITK.GetArrayFromImage(gy), 0, -1) * dcmread(dose).DoseGridScaling
    inside = {name: gy[drawn.get_roi_mask_by_name(name)] for name in ORGANS}
    return {name: (own.mean(), 100 * np.mean(own >= 20)) for name, own in inside.items()}


@pytest.mark.slow
def test_one_command_turns_ids_into_doses_that_other_programs_confirm(tmp_path, capsys):
    files = write_phantom(tmp_path / "phantom", shape=(52, 100, 100))
    for patient_id in PLANNED:
        files += [*shared_data(f"contoured/{patient_id}/ct").iterdir(), *shared_data(f"dose/{patient_id}").iterdir()]
    ids, config, output = tmp_path / "ids.csv", tmp_path / "config.toml", tmp_path / "out"
    ids.write_text("\n".join(["Patient ID", *PLANNED, "PHANTOM", "0012"]))
    with Orthanc(tmp_path / "orthanc", free_port()) as orthanc:
        for path in files:
            orthanc.fetch("/instances", path.read_bytes())
        config.write_text(
            f'[[pacs]]\nae_title = "ORTHANC"\nport = {orthanc.dicom_port}\ncalling_ae_title = "CONTOURNODE"'
        )
        options = ("--patients", ids, "-o", output, "-c", config, "--workers", 1)
        printed = run(capsys, "cohort", "--pacs", "ORTHANC", *options).out
    assert "3 patients, 2 of them with a dose" in printed
    assert list(problems(output)) == ["0012"]
    rows = {(row["patient_id"], row["structure"]): row for row in table(output / "results.csv")}
    assert (rows["PHANTOM", "Heart"]["Mean[Gy]"], float(rows["PHANTOM", "Heart"]["volume_ml"]) > 300) == ("", True)
    for patient_id in PLANNED:
        artery = rows[patient_id, "A_LAD"]
        assert float(artery["Mean[Gy] low"]) < float(artery["Mean[Gy]"]) < float(artery["Mean[Gy] high"])
        assert artery["dose_uid"] == dcmread(shared_data(f"dose/{patient_id}/rtdose.dcm")).SOPInstanceUID
        rtstruct = output / artery["folder"] / "rtstruct.dcm"
        for name, (mean_gy, v20_percent) in by_other_programs(patient_id, rtstruct).items():
            # rt-utils fills the pixels under an outline too, which widens each organ by half a pixel.
            assert float(rows[patient_id, name]["Mean[Gy]"]) == pytest.approx(mean_gy, rel=0.02)
            assert float(rows[patient_id, name]["V20Gy[%]"]) == pytest.approx(v20_percent, abs=1)
