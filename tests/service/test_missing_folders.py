"""A folder that has vanished is not made again, so no result is called delivered where nobody sees it."""

import json
import shutil

import pytest

from contournode.service import missing_folders
from contournode.service.checks.folders import check_folders
from contournode.service.deliver.destinations import destinations_of
from contournode.service.deliver.protocol import DeliveryError
from contournode.service.missing_folders import MARKER, make_missing_folders
from tests.service.peers import send, series, wait_for
from tests.service.rigs import Bench, NodeProcess, Rig


def verdicts(config):
    return [finding.verdict for finding in check_folders(config)]


def start(rig):
    with rig.data.claimed():
        make_missing_folders(rig.config, rig.data)


def test_folders_are_made_at_the_first_start_but_not_once_their_share_is_away(tmp_path, caplog):
    toml = '[[destinations]]\nfolder = "share/rt/import"\n[[watched_folders]]\nfolder = "share/ct"'
    rig, share = Rig(tmp_path, toml), tmp_path / "share"
    share.mkdir()
    assert verdicts(rig.config) == ["warning", "warning"]
    start(rig)
    assert verdicts(rig.config) == ["ok", "ok"]
    share.rename(tmp_path / "away")
    share.mkdir()
    for _ in range(2):
        start(rig)
        assert verdicts(rig.config) == ["failed", "failed"] and not list(share.iterdir())
    assert str(share / "ct") in caplog.text


def test_a_folder_that_could_not_be_made_is_tried_again(tmp_path):
    rig = Rig(tmp_path, '[[destinations]]\nfolder = "obstacle/out"')
    (tmp_path / "obstacle").touch()
    start(rig)
    (tmp_path / "obstacle").unlink()
    start(rig)
    assert (tmp_path / "obstacle/out").is_dir()


@pytest.mark.slow
def test_a_new_folder_is_made_for_a_destination_whose_name_has_had_results(tmp_path):
    images = series()
    with Bench(tmp_path) as bench:
        bench.send(images)
        bench.finish()
        assert [each["destination"] for each in bench.job(images)["deliveries"]] == ["results"]
    bench.configure('[[destinations]]\nfolder = "exports/results"')
    start(bench)
    assert (tmp_path / "exports/results").is_dir()


@pytest.mark.slow
def test_a_destination_that_had_results_is_waited_for_after_a_restart(tmp_path):
    first, second, out = series(), series(), tmp_path / "out"
    with NodeProcess(tmp_path, '[[destinations]]\nfolder = "out"', "quiet_seconds = 0.2") as node:
        send(node.port, first)
        node.wait_for(first, "done")
        node.kill()
        shutil.rmtree(out)
        assert verdicts(node.config) == ["failed"]
        send(node.start().port, second)
        wait_for(lambda: "cannot write to" in node.job(second)["reason"])
        assert node.state(second) == "sending" and not out.exists() and str(out) in node.log
        out.mkdir()
        node.wait_for(second, "done")
    assert len(list(out.glob("*.dcm"))) == 1


class MountPoint:
    """A destination where one of two directories stands at a time: the share's, or the bare one."""

    def __init__(self, folder):
        self.rig = Rig(folder, '[[destinations]]\nfolder = "tps"')
        self.path, self.hidden, self.result = folder / "tps", folder / "hidden", folder / "result.dcm"
        self.path.mkdir()
        self.hidden.mkdir()
        self.result.write_bytes(b"contours")

    def swap(self):
        self.path.rename(self.path.with_name("moving"))
        self.hidden.rename(self.path)
        self.path.with_name("moving").rename(self.hidden)

    def assert_delivers(self):
        assert verdicts(self.rig.config) == ["ok"]
        destinations_of(self.rig.config)[0].send([self.result])
        (self.path / self.result.name).unlink()

    def assert_waits(self):
        start(self.rig)
        assert verdicts(self.rig.config) == ["failed"]
        with pytest.raises(DeliveryError, match="not to be mounted"):
            destinations_of(self.rig.config)[0].send([self.result])
        assert not list(self.path.glob("*.dcm"))


def test_a_mount_point_of_the_released_version_is_marked_and_then_waited_for(tmp_path):
    mount = MountPoint(tmp_path)
    mount.rig.data.root.mkdir()
    mount.rig.data.known_folders.write_text(json.dumps([str(mount.path)]))
    start(mount.rig)
    mount.swap()
    mount.assert_waits()
    mount.swap()
    mount.assert_delivers()


def test_an_importer_that_empties_the_folder_stops_nothing(tmp_path):
    mount = MountPoint(tmp_path)
    start(mount.rig)
    (mount.path / MARKER).unlink()
    mount.assert_delivers()
    mount.swap()
    mount.assert_waits()


def test_an_empty_marker_names_the_right_folder_and_disowns_the_one_marked_before(tmp_path):
    mount = MountPoint(tmp_path)
    start(mount.rig)
    mount.swap()
    mount.assert_waits()
    (mount.path / MARKER).touch()
    mount.assert_delivers()
    mount.swap()
    mount.assert_waits()


def test_a_share_that_fstab_names_is_waited_for_from_the_first_start(tmp_path, monkeypatch):
    mount = MountPoint(tmp_path)
    monkeypatch.setattr(missing_folders, "FSTAB", tmp_path / "fstab")
    missing_folders.FSTAB.write_text(
        f"# a note on it\n/dev/a / ext4 rw 0 0\n//tps/import {mount.path} cifs defaults 0 0\n"
    )
    mount.assert_waits()
    inside = Rig(tmp_path, '[[destinations]]\nfolder = "tps/inside"')
    start(inside)
    assert not list(mount.path.iterdir())
    mount.swap()
    monkeypatch.setattr("os.path.ismount", lambda _: True)
    mount.assert_delivers()
