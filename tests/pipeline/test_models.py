"""Models beyond the bundled ones, on the drawn phantom."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from contournode.anatomy.catalogue import CATALOGUE
from contournode.config import ContouringConfig, load_config
from contournode.config.models import BUNDLED
from contournode.errors import ConfigError, UnsafeScanError
from contournode.geometry.grids import Grid
from contournode.model import network
from contournode.model.folder import read_manifest
from contournode.model.manifest import Accuracy
from contournode.model.registry import ModelRegistry
from contournode.phantoms.thorax_anatomy import draw_thorax
from contournode.pipeline.contouring import Pipeline
from contournode.pipeline.locate import find_thorax
from contournode.results import NoteKind
from contournode.service.checks.models import check_models
from tests.ct_files import voxel_centres_mm
from tests.model.by_density import write_density_model

GRID = Grid.centred((0, 15, -36), (4, 3, 3), (78, 128, 136))
STACK, POINTS_MM = GRID.as_stack(), voxel_centres_mm(GRID)
COILS_HU, SEEDS_HU = (1700, 2300), (2300, 4000)


def ball(centre_mm, radius_mm):
    return np.linalg.norm(POINTS_MM - centre_mm, axis=-1) < radius_mm


# In both lungs, and one of them a twentieth of the largest.
COILS = ball((80, 30, 0), 13) | ball((-80, 30, 0), 9) | ball((-80, 30, -50), 5)
SEEDS = ball((80, 30, 24), 6)


@pytest.fixture(scope="module")
def hu():
    return np.select([COILS, SEEDS], [2000, 2600], draw_thorax(GRID)).astype(np.int16)


def contour(hu, only, **keys):
    return Pipeline(ContouringConfig(device="cpu", cardiac_substructures=False, **keys)).contour(hu, STACK, only=only)


@pytest.mark.slow
def test_a_third_model_adds_structures_in_several_pieces_that_overlap_others(hu, tmp_path):
    write_density_model(tmp_path / "implants", {"Coils": COILS_HU, "Seeds": SEEDS_HU})
    write_density_model(tmp_path / "around", {"Metal": (1700, 4000)}, region="needs", needs=["Seeds"])
    (tmp_path / "node.toml").write_text('[contouring]\nextra_models = ["around", "implants"]\n')
    result = Pipeline(load_config(tmp_path / "node.toml").contouring).contour(hu, STACK)
    assert list(result)[:3] == ["Body", "Lung_L", "Lung_R"] and list(result)[-3:] == ["Metal", "Coils", "Seeds"]
    assert np.array_equal(result["Coils"].mask, COILS) and ndimage.label(COILS)[1] == 3
    assert np.array_equal(result["Seeds"].mask, SEEDS)
    # It ran after the model that it needs, and its region was widened to hold the coil that the first edge cut.
    assert result["Metal"].mask[SEEDS | ball((80, 30, 0), 13)].all() and not result["Metal"].notes
    assert result["Body"].mask[COILS].all()
    assert [part.split("-")[0] for part in result.model_version.split("+")][-2:] == ["implants", "around"]


@pytest.mark.slow
def test_only_the_models_that_are_needed_run_and_tiles_change_nothing(hu, tmp_path, monkeypatch):
    folder = write_density_model(tmp_path / "implants", {"Coils": COILS_HU})
    monkeypatch.setattr(network, "_BYTES_AT_ONCE", 6_000_000)
    passes, one_pass = [], network.Network._in_one_pass
    monkeypatch.setattr(network.Network, "_in_one_pass", lambda *args: passes.append(args[0]) or one_pass(*args))
    result = contour(hu, ["Coils"], extra_models=[folder])
    assert sum(each.stage.name == "only" for each in passes) > 2
    assert result.model_version.startswith("implants-") and "+" not in result.model_version
    assert np.array_equal(result["Coils"].mask, COILS)


@pytest.mark.slow
def test_what_failed_validation_is_withheld_and_an_unevaluated_model_is_named(hu, tmp_path):
    bands_hu, scores = {"Coils": COILS_HU, "GTVp": SEEDS_HU}, {"Coils": 0.9, "GTVp": 0.02}
    folder = write_density_model(tmp_path / "tuned", bands_hu, validation_dice=scores)
    result = contour(hu, bands_hu, extra_models=[folder])
    assert list(result) == ["Coils"] and "failed validation for it, with a Dice of 0.02" in result.left_out["GTVp"]
    assert result.summary == (f"The model {result.model_version} has not been evaluated.", "Withheld: GTVp.")
    (tmp_path / "node.toml").write_text('[contouring]\nextra_models = "tuned"\n')
    finding = next(f for f in check_models(load_config(tmp_path / "node.toml")) if "tuned" in f.subject)
    assert finding.verdict == "warning"
    assert "failed validation for GTVp" in finding.detail and "unevaluated" in finding.detail


@pytest.mark.slow
def test_an_evaluated_model_is_not_named_and_its_test_scores_decide(hu, tmp_path):
    rows = [
        Accuracy(cohort="test", structure=name, patients=5, dice=dice, hd95_mm=1, mda_mm=1)
        for name, dice in {"Coils": 0.8, "Seeds": 0.1}.items()
    ]
    bands_hu = {"Coils": COILS_HU, "Seeds": SEEDS_HU}
    folder = write_density_model(tmp_path / "tested", bands_hu, accuracy=rows, validation_dice={"Seeds": 0.9})
    result = contour(hu, bands_hu, extra_models=[folder])
    assert [(note.structure, note.kind) for note in result.notes] == [("Seeds", NoteKind.WITHHELD)]


@pytest.mark.parametrize(("dice", "mda_mm", "is_withheld"), [(0.02, 2.5, False), (0.02, 14, True), (0, None, True)])
def test_a_coronary_is_judged_by_its_distance(dice, mda_mm, is_withheld):
    row = Accuracy(cohort="test", structure="A_Coronary_L", patients=9, dice=dice, hd95_mm=mda_mm, mda_mm=mda_mm)
    manifest = read_manifest(BUNDLED / "cardiac").model_copy(update={"accuracy": (row,)})
    assert ("A_Coronary_L" in manifest.failed) == is_withheld


@pytest.mark.parametrize("role", ["thoracic", "cardiac", "chest"])
def test_a_copy_of_a_bundled_model_is_treated_as_the_bundled_one_is(tmp_path, role):
    copy = shutil.copytree(BUNDLED / role, tmp_path / "copy")
    usual, moved = ModelRegistry(ContouringConfig()), ModelRegistry(ContouringConfig(**{f"{role}_model": copy}))
    for name in usual.names:
        assert moved.adjustments(name) == usual.adjustments(name)
        assert moved.is_drawn_by_default(name) == usual.is_drawn_by_default(name)


@pytest.mark.parametrize(
    ("labels", "kinds"), [(["Trachea", "Bronchus_Prox", "Breast_L"], ["run_to_carina"]), (["Trachea", "Breast_L"], [])]
)
def test_a_clinics_model_keeps_its_conventions_but_gets_back_the_tracheas_end(tmp_path, labels, kinds):
    folder = write_density_model(tmp_path / "ours", dict.fromkeys(labels, COILS_HU))
    registry = ModelRegistry(ContouringConfig(chest_model=folder))
    assert [step.kind for name in labels for step in registry.adjustments(name)] == kinds


def test_a_model_of_one_valve_replaces_that_valve_alone(tmp_path):
    folder = write_density_model(tmp_path / "valves", {"Valve_Mitral": COILS_HU})
    usual, registry = ModelRegistry(ContouringConfig()), ModelRegistry(ContouringConfig(extra_models=[folder]))
    assert registry.names == usual.names
    assert registry.drawn_by["Valve_Mitral"].needs == ("Heart",) and registry.drawn_by["Valve_Mitral"].folder == folder
    assert set(usual.derived) - set(registry.derived) == {"Valve_Mitral"}


def test_a_thoracic_model_without_a_heart_does_without_the_substructures(tmp_path):
    registry = ModelRegistry(
        ContouringConfig(thoracic_model=write_density_model(tmp_path / "lungs", {"Lung_L": (-900, -500)}))
    )
    assert "Lung_L" in registry.names and not {"Heart", "Ventricle_L", "Valve_Mitral"} & set(registry.names)


@pytest.mark.parametrize(
    ("needs", "words"), [({"a": ["B"], "b": ["A"]}, "run in a circle"), ({"a": ["Tail"]}, "needs Tail, which no model")]
)
def test_needs_that_cannot_be_met_are_refused(tmp_path, needs, words):
    folders = [write_density_model(tmp_path / name, {name.upper(): COILS_HU}, needs=needs[name]) for name in needs]
    with pytest.raises(ConfigError, match=words):
        ModelRegistry(ContouringConfig(extra_models=folders))


def test_a_template_cannot_change_the_heart():
    assert "Atrium_L" in ModelRegistry(ContouringConfig()).needed_for(["Heart"])


@pytest.mark.slow
def test_stages_that_disagree_raise_a_flag(hu, tmp_path):
    folder = shutil.copytree(BUNDLED / "thoracic", tmp_path / "strict")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest |= {"doubt_limits": {}, "least_stage_dice": {"Lung_L": 1, "Lung_R": 0.8}}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    result = contour(hu, ["Lung_L", "Lung_R"], thoracic_model=folder)
    assert all(0.8 < lung.stage_dice < 1 and 0 < lung.doubt < 0.5 for lung in result.values())
    assert [flag.structure for flag in result.flags if "disagree" in flag.message] == ["Lung_L"]


@pytest.mark.slow
def test_a_model_folder_of_the_first_release_gives_what_it_gave(hu):
    result = contour(hu, ["Seeds"], thoracic_model=Path(__file__).parents[1] / "model" / "first_release")
    assert result.model_version.split("+")[0] == "first_release-7a287d53"
    assert result["Seeds"].volume_ml == pytest.approx(0.7204, abs=0.001)


@pytest.mark.slow
def test_what_a_chest_model_draws_by_default_depends_on_the_sex_the_scan_and_the_catalogue(tmp_path, monkeypatch):
    bands_hu = {"Breast_L": (200, 240), "Humerus_L": (5000, 5100), "Breast_R": (5200, 5300), "Ribs": (5400, 5500)}
    folders = {"chest": write_density_model(tmp_path / "chest", bands_hu, conventions="catalogue")}
    monkeypatch.setattr("contournode.model.registry.models_in_service", lambda _: folders)
    monkeypatch.setitem(CATALOGUE, "Ribs", CATALOGUE["Ribs"].model_copy(update={"by_default": False}))
    pipeline, hu = (
        Pipeline(ContouringConfig()),
        np.where(ball((70, -60, 0), 18), 220, draw_thorax(GRID)).astype(np.int16),
    )
    man, listed = pipeline.contour(hu, STACK, sex="M"), pipeline.contour(hu, STACK, sex="M", only=["Breast_L", "Ribs"])
    assert list(man) == ["Body"] and not man.is_partial
    assert {note.structure: note.kind for note in man.notes if note.structure} == {
        "Humerus_L": NoteKind.OUTSIDE_SCAN,
        "Breast_R": NoteKind.NOT_APPLICABLE,
        "Breast_L": NoteKind.NOT_APPLICABLE,
    }
    assert list(listed) == ["Breast_L"] and listed.left_out == {"Ribs": "it was not found"}
    woman, unstated = pipeline.contour(hu, STACK, sex="F"), pipeline.contour(hu, STACK)
    assert list(woman) == ["Body", "Breast_L"] and 12 < woman["Breast_L"].volume_ml < 80
    assert list(unstated) == ["Body"], "so small a breast is a man's"
    assert not woman.is_partial and not unstated.is_partial


@pytest.mark.slow
def test_a_region_that_cuts_the_heart_is_widened_until_the_heart_is_whole(hu, monkeypatch):
    whole = contour(hu, ["Heart"])["Heart"]
    heart_mm = POINTS_MM[whole.mask]

    def as_with_an_airless_right_lung(model, image):
        thorax = find_thorax(model, image)
        return replace(thorax, corners_mm=np.maximum(thorax.corners_mm, [heart_mm[:, 0].min() + 12, -999, -999]))

    monkeypatch.setattr("contournode.pipeline.contouring.find_thorax", as_with_an_airless_right_lung)
    heart = contour(hu, ["Heart"])["Heart"]
    assert not heart.is_cut and POINTS_MM[heart.mask][:, 0].min() == pytest.approx(heart_mm[:, 0].min(), abs=3)


def test_slices_that_span_2400_mm_are_refused_at_once():
    stack = Grid.centred((0, 0, 0), (10, 19, 19), (240, 128, 128)).as_stack()
    with pytest.raises(UnsafeScanError, match="2432 mm wide"):
        Pipeline(ContouringConfig()).contour(np.zeros(stack.shape, np.int16), stack)
