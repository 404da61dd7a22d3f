from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from contournode.datasets.identity import has_seen
from contournode.errors import ConfigError
from contournode.model.folder import load_model, read_manifest
from contournode.model.network import Network
from contournode.training.transfer import transfer_weights
from tests.training.toys import CPU, LABELS, LEVELS, STILL, make_case, make_recipe, run, stage_keys

CARD = {"licence": "Not for commercial use.", "credit": "The toy makers.", "limits": "Toys only."}
HU = torch.randn(1, 1, 8, 8, 8, generator=torch.Generator().manual_seed(0)) * 200


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    stages = [stage_keys(name=name, learning_rate=0.3) for name in ("first", "second")]
    cases = [make_case("old"), make_case("checked")]
    return run(make_recipe(*stages, validation=["checked"], card=CARD), cases, tmp_path_factory.mktemp("earlier"))[0]


def started_from(folder, index, labels):
    stage = read_manifest(folder).stages[index]
    network = Network(stage, len(labels), has_prior=index > 0)
    transfer_weights(f"{folder}/{stage.name}", network, labels)
    return network.eval()


def test_shared_structures_start_as_trained_whatever_their_order_and_company(earlier, monkeypatch):
    monkeypatch.setattr("contournode.model.arithmetic.has_fast_bfloat16", lambda: False)
    prior = torch.rand(1, 3, 8, 8, 8)
    trained = load_model(earlier, CPU).networks[1](HU, prior[:, [2, 0]])
    started = started_from(earlier, 1, ["SpinalCord", "Trachea", "Heart"])(HU, prior)
    assert torch.allclose(started[:, [0, 3, 1]], trained, atol=1e-4)


def test_other_structures_take_every_layer_but_the_heads(earlier):
    trained, started = load_file(earlier / "first.safetensors"), started_from(earlier, 0, ["A", "B"]).state_dict()
    changed = {name for name in trained if not torch.equal(trained[name].float(), started[name].float())}
    assert changed == {"unet.heads.0.weight", "unet.heads.0.bias"}


def test_a_fine_tuned_model_keeps_its_ancestors_name_patients_licence_and_limits(earlier, tmp_path):
    stage = stage_keys(start_from=f"{earlier}/first")
    manifest = read_manifest(run(make_recipe(stage), [make_case("new")], tmp_path)[0])
    assert (manifest.patients.training, manifest.patients.validation) == (("new", "old"), ("checked",))
    assert manifest.card.model_dump(include=set(CARD)) == CARD
    assert f"started from the model {read_manifest(earlier).name}" in manifest.card.data
    with pytest.raises(ConfigError, match="have seen the test patient checked"):
        run(make_recipe(stage, test=["checked"]), [make_case("new")], tmp_path / "other")


def test_a_patient_whom_the_parent_lists_by_name_is_counted_once(tmp_path):
    parent = run(make_recipe(), [replace(make_case("public"), scan="s01")], tmp_path / "parent")[0]
    cases = [replace(make_case(f"p{number}+s{number}"), scan=f"s{number}") for number in ("01", "02")]
    stage = stage_keys(start_from=f"{parent}/{read_manifest(parent).stages[0].name}")
    manifest = read_manifest(run(make_recipe(stage), cases, tmp_path / "child")[0])
    assert manifest.patients.training == ("p02+s02", "public")
    assert has_seen(manifest, ["p01+another"])


def test_a_structure_that_was_not_learnt_is_recorded_as_failed(tmp_path):
    recipe = make_recipe(stage_keys(steps=1, learning_rate=1e-9), validation=["checked"])
    manifest = read_manifest(run(recipe, [make_case("old"), make_case("checked")], tmp_path)[0])
    assert manifest.failed.keys() == manifest.validation_dice.keys() == set(LABELS)


def test_weights_of_another_network_are_refused(earlier):
    wider = make_recipe(stage_keys(architecture={"levels": [LEVELS[0], {"filters": 9}]})).stages[0].as_stage()
    with pytest.raises(ConfigError, match="is another network"):
        transfer_weights(f"{earlier}/first", Network(wider, 2, has_prior=False), LABELS)
    with pytest.raises(ConfigError, match="is another network"):
        transfer_weights(f"{earlier}/second", started_from(earlier, 0, LABELS), LABELS)


def test_vgg16_is_read_from_a_file_and_training_leaves_it_as_it_was(tmp_path):
    architecture = {"encoder": "vgg16", "decoder_filters": [4] * 5, "decoder_convolutions": [1] * 5}
    keys = {"architecture": architecture, "patch": (1, 32, 32), "windows_hu": [(-500, 500)], "augmentation": STILL}
    recipe = make_recipe(stage_keys(**keys, encoder_weights=str(tmp_path / "vgg.safetensors")))
    with pytest.raises(ConfigError, match="does not hold VGG16's weights"):
        run(recipe, [make_case()], tmp_path)
    torch.manual_seed(recipe.seed)
    untrained = Network(recipe.stages[0].as_stage(), 2, has_prior=False).unet.state_dict()
    published = {name: (2 * value).half().contiguous() for name, value in untrained.items() if "features" in name}
    save_file(published, tmp_path / "vgg.safetensors")
    trained = load_file(run(recipe, [make_case()], tmp_path)[0] / "only.safetensors")
    assert all(torch.equal(trained[f"unet.{name}"].half(), value) for name, value in published.items())
    assert not torch.equal(trained["unet.decoder.4.0.weight"], untrained["decoder.4.0.weight"].half())
