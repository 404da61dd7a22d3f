import pytest
from pydicom import dcmread

from contournode.api import Contourer
from contournode.config.templates import Template
from contournode.phantoms.thorax import write_phantom
from contournode.service.work.tasks import SeriesTask
from tests.cli.running import run

SIX_MM_SLICES = (52, 128, 128)
CONFIG = """
[templates.lung]
structures = [
    "Lungs",
    { name = "Cord", source = "SpinalCord" },
    { name = "Cord_PRV05", source = "Cord", margin_mm = 5 },
    { name = "GTV", empty = true },
]
"""


@pytest.mark.slow
def test_a_template_shapes_the_file_and_flags_reach_it_and_the_terminal(tmp_path, capsys):
    write_phantom(tmp_path / "ct", shape=SIX_MM_SLICES)
    (config := tmp_path / "node.toml").write_text(CONFIG)
    output = tmp_path / "rs.dcm"
    printed = run(capsys, "contour", tmp_path / "ct", "-o", output, "--config", config, "--template", "lung").out
    written = dcmread(output)
    lungs, cord, prv, gtv = written.StructureSetROISequence
    assert [roi.ROIName for roi in (lungs, cord, prv, gtv)] == ["Lungs", "Cord", "Cord_PRV05", "GTV"]
    assert 2 < prv.ROIVolume / cord.ROIVolume < 5
    assert "Routine notes, as on many scans:\n- The scan: The slices are up to 6 mm apart" in printed
    assert "6 mm apart" in written.StructureSetDescription
    assert "6 mm apart" in prv.ROIDescription
    assert "cardiac-" not in written.StructureSetDescription


@pytest.mark.slow
def test_the_outcome_maps_written_names_to_the_models(tmp_path):
    files = write_phantom(tmp_path / "ct", shape=SIX_MM_SLICES)
    template = Template(structures=["Lungs", {"name": "Cor", "source": "Heart"}, {"name": "GTV", "empty": True}])
    outcome = SeriesTask(files, tmp_path / "rs.dcm", template=template).run(Contourer())
    assert list(outcome.volumes_ml) == ["Lungs", "Cor", "GTV"]
    assert outcome.roi_names == {"Cor": "Heart"}
    assert (outcome.flags[0]["structure"], outcome.flags[0]["kind"]) == (None, "thick_slices")


def test_an_unknown_template_is_refused_with_the_known_ones(tmp_path, capsys):
    (config := tmp_path / "node.toml").write_text(CONFIG)
    printed = run(capsys, "contour", tmp_path, "-o", "rs.dcm", "--config", config, "--template", "lugn", status=2)
    assert printed.err.startswith("There is no template called 'lugn'; choose from lung, lung_sbrt, ")
