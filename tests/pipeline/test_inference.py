"""What a model's first stage finds decides where its last one looks."""

import numpy as np
import pytest
import torch

from contournode.config import ContouringConfig
from contournode.formats.reading import read_image
from contournode.geometry.volume import planning_volume
from contournode.model import folder
from contournode.model.network import Network
from contournode.model.registry import ModelRegistry
from contournode.pipeline.contouring import Pipeline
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


@pytest.mark.slow
def test_a_vein_that_leaves_the_hearts_first_box_is_drawn_whole_in_one_run_of_the_fine_stage(monkeypatch):
    scan, predict, tops_mm = read_image(shared_data("varied/LIDC-IDRI-0002/ct")), Network.predict, []

    def noting(network, image, grid, *rest, **options):
        tops_mm.append((network.stage.name, grid.heights_mm[-1]))
        return predict(network, image, grid, *rest, **options)

    monkeypatch.setattr(Network, "predict", noting)
    vein = Pipeline(ContouringConfig(device="cpu")).contour(scan.hu, scan.stack, only=["V_Venacava_S"])["V_Venacava_S"]
    names, (first_mm, second_mm, _) = zip(*tops_mm[-3:], strict=True)
    assert names == ("layout", "layout", "refine") and second_mm - first_mm == pytest.approx(25, abs=6)
    assert not vein.notes
