from pathlib import Path

import pytest
from typer.testing import CliRunner

from contournode.cli.main import app
from contournode.errors import ConfigError
from contournode.model.folder import BUNDLED, read_manifest
from contournode.training.recipe import load_recipe
from contournode.training.recipe_files import shipped_names

REBUILDING = sorted((Path(__file__).parents[2] / "recipes").glob("*/*.toml"))
SMALLEST = """
name = "toy"
labels = ["Heart"]
[[stages]]
name = "only"
spacing_mm = [3, 3, 3]
patch = [8, 8, 8]
steps = 5
architecture.levels = [{ filters = 4, stride = [1, 1, 1] }, { filters = 8 }]
"""


def written(tmp_path, text, name="recipe.toml"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / name


@pytest.mark.parametrize("model", ["thoracic", "cardiac", "chest"])
def test_shipped_recipes_have_the_bundled_networks_and_only_fine_tuning_has_their_weights(model):
    manifest, fresh, tuned = read_manifest(BUNDLED / model), load_recipe(model), load_recipe(f"{model}-finetune")
    for recipe in (fresh, tuned):
        assert (recipe.labels, tuple(stage.as_stage() for stage in recipe.stages)) == (manifest.labels, manifest.stages)
    assert not any(stage.start_from for stage in fresh.stages)
    assert [stage.start_from for stage in tuned.stages] == [f"{model}/{stage.name}" for stage in manifest.stages]
    rebuilding = load_recipe(Path(__file__).parents[2] / "recipes" / model / "recipe.toml")
    assert tuple(stage.as_stage() for stage in rebuilding.stages) == manifest.stages
    assert (rebuilding.conventions, rebuilding.card) == (manifest.conventions, manifest.card)
    assert tuned.thicken_mm == rebuilding.thicken_mm and tuned.conventions == "own"


def test_the_help_names_every_shipped_recipe():
    words = CliRunner().invoke(app, ["train", "--help"], terminal_width=400).output.replace(",", " ").replace(".", " ")
    assert len(shipped_names()) == 8 and set(shipped_names()) <= set(words.split())


def test_the_two_thoracic_networks_are_rebuilt_from_the_same_patients():
    recipes = {path.parent.name: load_recipe(path) for path in REBUILDING}
    shared = {"labels": True, "validation": True, "test": True, "sources": {0, 1}}  # the others are not real chests
    assert recipes["vgg16"].model_dump(include=shared) == recipes["thoracic"].model_dump(include=shared)


def test_extending_changes_only_the_keys_that_are_given(tmp_path):
    written(tmp_path, 'extends = "cardiac-paper"\n[[stages]]\nname = "heart"\nepochs.count = 9', "base.toml")
    recipe = load_recipe(written(tmp_path, 'extends = "base.toml"\nseed = 4'))
    expected = load_recipe("cardiac-paper").model_dump() | {"seed": 4}
    expected["stages"][0]["epochs"]["count"] = 9
    assert recipe.model_dump() == expected


def test_a_recipe_saved_by_notepad_reads_the_same(tmp_path):
    (tmp_path / "windows.toml").write_bytes(SMALLEST.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_recipe(tmp_path / "windows.toml") == load_recipe(written(tmp_path, SMALLEST))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("patch =", "pacth =", r"stages\.0\.pacth \(no such key\)"),
        ("steps = 5", "", "needs steps or epochs"),
        ("steps = 5", "steps = 0", r"stages\.0\.steps"),
        ("[8, 8, 8]", "[8, 7, 8]", r"multiples of \(2, 2, 2\)"),
        ("[3, 3, 3]", "[3, inf, 3]", "finite"),
        ("steps = 5", "steps = 5\nfocus = { Hart = 2 }", "Hart is not among the labels"),
        ("steps = 5", "steps = 5\nsource_shares = { ours = 2 }", "ours is not among the sources"),
        ("steps = 5", "steps = 5\nwindows_hu = [[200, 200]]", "from low to high"),
        ("steps = 5", "steps = 5\naugmentation.mr_dropout_probability = 0", "mr_dropout_probability"),
        ('["Heart"]', '["Heart", "Heart"]', "two labels are called Heart"),
        ('["Heart"]', '["Heart"]\ntest = ["p"]\nvalidation = ["p"]', "two held-out patients are called p"),
        ('"toy"', "toy", "is not valid TOML"),
        ('name = "toy"', 'extends = "recipe.toml"', "extends itself"),
        ('name = "toy"', 'extends = "thorax"', "name a file or one of cardiac, "),
        ("architecture.levels", 'start_from = "thoracic/find"\n#', "no stage called find; choose locate"),
        ("architecture.levels", 'start_from = "thoracic"\n#', "MODEL/STAGE"),
        ("architecture.levels", 'architecture.encoder = "vgg16"\n#', "VGG16 takes one window"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, cause):
    with pytest.raises(ConfigError, match=cause):
        load_recipe(written(tmp_path, SMALLEST.replace(old, new)))
