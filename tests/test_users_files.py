"""The commands that make and measure models, the demo and the node delete and overwrite nothing of the user's."""

import logging
import shutil
from pathlib import Path

import pytest

from contournode.errors import ContournodeError
from contournode.model.card import CARD, write_card
from contournode.model.folder import read_manifest, update_manifest
from contournode.storage.data_folder import DataFolder
from tests.cli.running import run


def users_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"the user's")
    return path


def is_intact(path):
    return path.read_bytes() == b"the user's"


def test_a_start_clears_only_the_nodes_own_scratch_files(tmp_path):
    data = DataFolder(tmp_path)
    theirs = [users_file(data.scratch / name) for name in ("notes.txt", "export/CT1.dcm")]
    ours = [users_file(data.scratch_path()), users_file(data.scratch_path() / "image")]
    with data.claimed():
        assert all(map(is_intact, theirs)) and not any(map(Path.exists, ours))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rtstruct.dcm", "contours.png", "phantom/CT0007.dcm"])
def test_the_demo_refuses_to_write_over_a_file(capsys, tmp_path, name):
    theirs = users_file(tmp_path / name)
    run(capsys, "demo", "-o", tmp_path, status=2)
    assert is_intact(theirs)


def test_the_demo_leaves_the_log_of_its_process_as_it_was(capsys, caplog, tmp_path):
    users_file(tmp_path / "rtstruct.dcm")
    run(capsys, "demo", "-o", tmp_path, status=2)
    logger = logging.getLogger("contournode")
    logger.warning("Still heard")
    assert "Still heard" in caplog.text and not logger.handlers


@pytest.mark.parametrize("name", ["cache/scans/a.npz", "cache/recipe.json", "model/manifest.json", "history.jsonl"])
def test_training_refuses_a_folder_where_its_names_are_taken(capsys, tmp_path, name):
    theirs = users_file(tmp_path / name)
    said = run(capsys, "train", "thoracic", "-o", tmp_path, "--data", tmp_path, status=2)
    assert is_intact(theirs) and str(tmp_path / Path(name).parts[0]) in said.err


def test_recording_in_a_model_loses_no_edit(tmp_path):
    folder = Path(shutil.copytree(Path(__file__).parent / "model/first_release", tmp_path / "model"))
    first = read_manifest(folder)
    second, third = (first.model_copy(update={"name": name}) for name in ("second", "third"))
    write_card(folder, first)
    update_manifest(folder, first, second)
    assert "second" in (folder / CARD).read_text()
    with pytest.raises(ContournodeError):
        update_manifest(folder, first, third)
    users_file(folder / CARD)
    update_manifest(folder, second, third)
    assert is_intact(folder / CARD) and "third" in (folder / "MODEL_CARD.new.md").read_text()
    assert read_manifest(folder) == third
