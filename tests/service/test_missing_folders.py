"""A folder that may be a lost mount is never made, so no result is called delivered where nobody sees it."""

import shutil

from contournode.service.checks.folders import check_folders
from contournode.service.missing_folders import make_missing_folders
from tests.service.peers import send, series, wait_for
from tests.service.rigs import Bench, NodeProcess


def verdicts(config):
    return [finding.verdict for finding in check_folders(config)]


def test_nothing_is_made_below_an_empty_mount_point(tmp_path, caplog):
    toml = """
        [[destinations]]
        folder = "exports/new"
        [[destinations]]
        folder = "share/rt/import"
        [[watched_folders]]
        folder = "share/ct"
    """
    (tmp_path / "share").mkdir()
    with Bench(tmp_path, toml) as bench:
        assert verdicts(bench.config) == ["warning", "failed", "failed"]
        make_missing_folders(bench.config, bench.job_log)
    assert (tmp_path / "exports/new").is_dir() and not list((tmp_path / "share").iterdir())
    assert "share is empty, as a mount point is" in caplog.text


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
        assert node.state(second) == "sending" and not out.exists() and "has had results before" in node.log
        out.mkdir()
        node.wait_for(second, "done")
    assert len(list(out.iterdir())) == 1
