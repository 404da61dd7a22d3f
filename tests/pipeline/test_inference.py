"""The chest model's last stage looks only near what its first one found."""

import numpy as np
import pytest
import torch

from contournode.config import ContouringConfig
from contournode.formats.reading import read_image
from contournode.geometry.volume import planning_volume
from contournode.model import folder
from contournode.model.registry import ModelRegistry
from contournode.pipeline.inference import Inference
from contournode.pipeline.locate import find_thorax
from contournode.pipeline.shapes.findings import Findings
from tests.needs import shared_data


@pytest.mark.slow
def test_a_structure_that_the_narrowed_view_cuts_is_sought_again_in_the_whole_trunk(monkeypatch):
    scan = read_image(shared_data("varied/LCTSC-Test-S1-202/ct"))
    image, cpu = planning_volume(scan.hu, scan.stack), torch.device("cpu")
    thorax = find_thorax(folder.load_model(folder.BUNDLED / "thoracic", cpu), image)
    corners_mm = thorax.trunk_corners_mm
    corners_mm[:, 2] = (
        thorax.rough_organs["Heart"].centre_mm[2] + np.sign(corners_mm[:, 2] - corners_mm[:, 2].mean()) * 15
    )
    (chest,) = (member for member in ModelRegistry(ContouringConfig()).members if member.manifest.name == "chest")
    model = folder.load_model(chest.folder, cpu)

    def width_of_ribs_mm():
        inference = Inference(chest, model, Findings(image, scan.stack), thorax)
        inference.refine()
        prediction = inference.shapes(None)
        return np.ptp(prediction.regions["Ribs"].points_mm[:, 0])

    usual_mm = width_of_ribs_mm()
    monkeypatch.setattr(folder, "box_around", lambda grid, _: np.s_[:, 0 : grid.shape[1], 0 : grid.shape[2] // 2])
    assert width_of_ribs_mm() == pytest.approx(usual_mm, abs=4)
    assert usual_mm > 200
