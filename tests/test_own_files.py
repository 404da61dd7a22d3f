import errno
import os
import shutil

import pytest

from contournode import own_files
from contournode.errors import ConfigError


@pytest.fixture(params=["with extended attributes", "without"], autouse=True)
def file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    if request.param == "without":
        monkeypatch.setattr(os, "setxattr", unsupported)


def test_our_own_file_is_replaced_and_removed(tmp_path):
    for content in (b"first", b"second", b"second"):
        own_files.write(path := tmp_path / "table.csv", content)
        assert path.read_bytes() == content
    assert own_files.remove(path)
    assert not any(tmp_path.iterdir())


def test_an_empty_file_that_reserves_a_name_is_written_but_never_removed(tmp_path):
    (path := tmp_path / "table.csv").touch()
    assert not own_files.remove(path)
    own_files.write(path, b"first")
    assert path.read_bytes() == b"first"


@pytest.mark.parametrize(
    "take_over",
    [
        lambda ours, other: ours.write_bytes(b"FIRST") and ours,
        lambda ours, other: shutil.copy2(ours, other),
        lambda ours, other: ours.rename(other),
        lambda ours, other: other.symlink_to(ours) or other,
        lambda ours, other: other.write_bytes(b"theirs") and other,
    ],
    ids=["edited", "copied", "renamed", "linked", "never ours"],
)
def test_the_users_file_stays(tmp_path, take_over):
    own_files.write(tmp_path / "table.csv", b"first")
    theirs = take_over(tmp_path / "table.csv", tmp_path / "other.csv")
    before = theirs.read_bytes()
    assert not own_files.remove(theirs)
    with pytest.raises(ConfigError):
        own_files.write_all(tmp_path, {"new.csv": b"new", theirs.name: b"second"})
    assert theirs.read_bytes() == before and not (tmp_path / "new.csv").exists()


def test_an_edit_made_while_the_next_file_is_written_stays(tmp_path):
    own_files.write(path := tmp_path / "table.csv", b"first")
    with pytest.raises(ConfigError), own_files.replacing(path) as draft:
        draft.write_bytes(b"second")
        path.write_bytes(b"edited")
    assert path.read_bytes() == b"edited" and not draft.exists()


def test_files_that_are_alike_have_a_mark_each(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        own_files.write(tmp_path / name / "table.csv", b"same", marks=tmp_path / "marks")
    assert all(own_files.remove(tmp_path / name / "table.csv", marks=tmp_path / "marks") for name in "ab")


def test_a_folder_with_its_own_marks_can_be_copied(tmp_path):
    (tmp_path / "a").mkdir()
    own_files.write(tmp_path / "a" / "table.csv", b"first", marks=tmp_path / "a" / "marks")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    assert own_files.is_ours(tmp_path / "b" / "table.csv", marks=tmp_path / "b" / "marks")
