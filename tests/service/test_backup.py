"""A backup of a node at work, and its restore."""

import gzip
import io
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest

from contournode.storage.backup import CONFIG_COPY, restore_backup, write_backup
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from tests.cli.running import run
from tests.service.peers import associate, send, series, store, with_other_pixels
from tests.service.rigs import LONG, QUIET, Bench, NodeProcess, is_made_from

COMMAND = Path(sys.executable).with_name("contournode")


@pytest.mark.slow
def test_a_busy_node_is_backed_up_without_a_refusal_and_goes_on_from_the_restore(tmp_path):
    done, lots, is_over = series(), [], threading.Event()
    with NodeProcess(tmp_path, listener="quiet_seconds = 0.2") as node:
        send(node.port, done)
        before = node.wait_for(done, "done")
        result = Path(before["rtstruct_file"]).read_bytes()

        def keep_sending():
            while not is_over.wait(0.1):
                lots.append((images := series(), send(node.port, images)))

        (sender := threading.Thread(target=keep_sending)).start()
        backup = subprocess.run([COMMAND, "backup", "-", "-c", node.config_file], capture_output=True, check=False)
        is_over.set()
        sender.join()
        assert backup.returncode == 0 and lots and all(set(statuses) == {0} for _, statuses in lots)
        node.kill()
        shutil.rmtree(node.data.root)
        subprocess.run(
            [COMMAND, "restore", "-", "-c", node.config_file], input=gzip.compress(backup.stdout), check=True
        )
        node.start()
        assert node.job(done) == before and Path(before["rtstruct_file"]).read_bytes() == result
        jobs = [(node.wait_for(images, "done", "failed"), images) for images, _ in lots if node.job(images)]
        assert sum(job["state"] == "failed" for job, _ in jobs) <= 1  # the one that was arriving
        assert all(is_made_from(job, images) for job, images in jobs if job["state"] == "done")


@pytest.mark.slow
def test_what_happens_while_the_archive_is_written_is_not_in_it(tmp_path):
    old, arriving = series(), series()

    class Slow(io.BytesIO):
        def write(self, content):
            if not self.tell():
                send(bench.port, list(map(with_other_pixels, old[:4])))
                store(association, arriving[4:])
            return super().write(content)

    with Bench(tmp_path) as bench:
        bench.send(old)
        bench.pass_time(QUIET)
        (bench.data.root / "a large first member").write_bytes(bytes(2**21))
        store(association := associate(bench.port), arriving[:4])
        write_backup(bench.data, None, archive := Slow())
        association.release()
        assert not list(bench.data.scratch.iterdir())
    shutil.rmtree(bench.data.root)
    restore_backup(io.BytesIO(archive.getvalue()), bench.data)
    with Bench(tmp_path) as bench:
        bench.finish(LONG)
        assert is_made_from(bench.job(old), old) and bench.state(arriving) == "failed"


@pytest.fixture
def backup(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("contournode.toml").write_text("data_dir = 'data'")
    with DataFolder(tmp_path / "data").claimed():
        JobLog.upgraded(Path("data/jobs.sqlite")).close()
    Path("data/rtstructs/one.dcm").write_bytes(b"the contours")
    run(capsys, "backup", ".")
    return next(tmp_path.glob("contournode-*.tar"))


def test_a_restore_is_private_has_the_config_and_overwrites_nothing(backup, capsys):
    run(capsys, "restore", backup, status=2)
    run(capsys, "restore", backup, "--to", "other")
    assert {each.name for each in Path("other").iterdir()} == {"jobs.sqlite", "rtstructs", CONFIG_COPY}
    assert Path("other/rtstructs/one.dcm").read_bytes() == b"the contours"
    assert not any(each.stat().st_mode & 0o077 for each in (backup, Path("other"), *Path("other").rglob("*")))


def test_a_file_that_changes_while_it_is_read_spoils_no_backup(backup, tmp_path):
    (log := Path("data/node.log")).write_bytes(bytes(3 * 2**20))

    class Meddling(io.BytesIO):
        def write(self, content):
            with log.open("r+b") as file:
                file.seek(-1, 2)
                file.write(b"more")
            return super().write(content)

    write_backup(DataFolder(tmp_path / "data"), None, archive := Meddling())
    assert restore_backup(io.BytesIO(archive.getvalue()), DataFolder(tmp_path / "other")) == 3


def escaping(_content):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo("../../escaped"))
    return archive.getvalue()


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content.replace(b"the contours", b"the cantours"),
        lambda content: content[: content.index(b"rtstructs/one.dcm")],
        lambda content: content[:5000],
        lambda content: gzip.compress(content)[:900],
        lambda _: b"",
        escaping,
    ],
)
def test_a_damaged_backup_restores_nothing(backup, capsys, damage):
    backup.write_bytes(damage(backup.read_bytes()))
    assert "damaged" in run(capsys, "restore", backup, "--to", "other", status=1).err
    assert not list(Path("other").iterdir()) and not Path("escaped").exists()


@pytest.mark.parametrize("file", ["contournode.toml", "data/backup.tar", "share/backup.tar"])
def test_a_backup_is_not_written_over_a_file_into_the_data_folder_or_to_a_lost_share(backup, capsys, file):
    run(capsys, "backup", file, status=2)
    assert Path("contournode.toml").read_text() == "data_dir = 'data'"
