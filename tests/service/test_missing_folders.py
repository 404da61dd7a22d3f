"""A folder that has vanished is not made again, so no result is called delivered where nobody sees it."""

import shutil

from contournode.service.checks.folders import check_folders
from contournode.service.missing_folders import make_missing_folders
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
    assert "was not made (it was there at an earlier start)" in caplog.text


def test_a_folder_that_could_not_be_made_is_tried_again(tmp_path):
    rig = Rig(tmp_path, '[[destinations]]\nfolder = "obstacle/out"')
    (tmp_path / "obstacle").touch()
    start(rig)
    (tmp_path / "obstacle").unlink()
    start(rig)
    assert (tmp_path / "obstacle/out").is_dir()


def test_a_new_folder_is_made_for_a_destination_whose_name_has_had_results(tmp_path):
    images = series()
    with Bench(tmp_path) as bench:
        bench.send(images)
        bench.finish()
        assert [each["destination"] for each in bench.job(images)["deliveries"]] == ["results"]
    bench.configure('[[destinations]]\nfolder = "exports/results"')
    start(bench)
    assert (tmp_path / "exports/results").is_dir()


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
        assert node.state(second) == "sending" and not out.exists() and "was not made" in node.log
        out.mkdir()
        node.wait_for(second, "done")
    assert len(list(out.iterdir())) == 1
