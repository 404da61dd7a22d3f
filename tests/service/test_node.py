"""The whole node in its own process: killed, stopped, doubled and watched."""

import json
import os
import resource
import shutil
import signal
import sqlite3
import stat
import subprocess
import time
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import pytest

from contournode.errors import ConfigError, ContournodeError
from contournode.service.node import Node
from tests.ct_files import another_instance
from tests.service.faulty import FaultyContourer
from tests.service.peers import PlanningSystem, associate, free_port, send, series, store, wait_for
from tests.service.rigs import NodeProcess, Rig, destination

pytestmark = pytest.mark.slow

QUICK = "quiet_seconds = 0.2"
UNHURRIED = "timeout_seconds = 120"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_after_kill_9_a_restart_finishes_a_job_in_every_state(tmp_path):
    sending, contouring, queued, arriving = series(), series(SeriesDescription="hold"), series(), series()
    with PlanningSystem() as tps, NodeProcess(tmp_path, destination(tps.port, keys=UNHURRIED), QUICK) as node:
        tps.answering.clear()
        send(node.port, sending)
        wait_for(lambda: tps.raw)
        send(node.port, contouring)
        wait_for((tmp_path / "holding").exists)
        send(node.port, queued)
        node.wait_for(queued, "queued")
        association = associate(node.port)
        assert store(association, arriving[:6]) == [0] * 6

        node.kill()
        wait_for(lambda: not is_running(node.worker_pid), 10)
        assert node.data.running_node() is None
        (tmp_path / "go").touch()
        tps.answering.set()
        node.start()

        for images in (sending, contouring, queued):
            node.wait_for(images, "done")
        assert len(tps.raw) == 4 and tps.raw[1] == tps.raw[0]
        assert node.wait_for(arriving, "failed")["cause"] == "cut_off"
        assert "stopped during the transfer" in node.job(arriving)["reason"]
        send(node.port, arriving[6:])
        assert node.wait_for(arriving, "done")["images"] == 8


def test_a_series_that_was_released_before_kill_9_needs_no_resend(tmp_path):
    images = series()
    with NodeProcess(tmp_path) as node:
        send(node.port, images)
        node.kill()
        assert node.state(images) == "receiving"
        node.configure(listener=QUICK)
        node.start().wait_for(images, "done")


def test_sigterm_stops_the_node_cleanly_in_the_midst_of_everything(tmp_path):
    sending, contouring, arriving = series(), series(SeriesDescription="hold"), series()
    with PlanningSystem() as tps, NodeProcess(tmp_path, destination(tps.port, keys=UNHURRIED), QUICK) as node:
        tps.answering.clear()
        send(node.port, sending + contouring)
        wait_for(lambda: tps.raw and (tmp_path / "holding").exists())
        store(associate(node.port), arriving[:6])
        os.kill(node.worker_pid, signal.SIGTERM)  # systemd signals every process of the service
        node.process.terminate()
        assert node.process.wait(20) == 0
    assert not is_running(node.worker_pid)
    assert [node.state(each) for each in (sending, contouring, arriving)] == ["sending", "queued", "receiving"]
    assert node.job(contouring)["cause"] == "node_stopped"
    assert "Traceback" not in node.log and "ERROR" not in node.log


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with PlanningSystem() as slow, PlanningSystem() as tps:
        slow.answering.clear()
        toml = destination(free_port(), "down") + destination(slow.port, "slow", UNHURRIED) + destination(tps.port)
        with NodeProcess(tmp_path_factory.mktemp("node"), f"{toml}[web]\nport = {free_port()}", QUICK) as node:
            for _ in range(3):
                send(node.port, series(PatientName="Secret^Name", PatientID="SECRET42"))
            yield node, tps


def test_destinations_that_are_down_or_slow_hold_up_no_other(running):
    node, tps = running
    wait_for(lambda: len(tps.raw) == 3)
    wait_for(lambda: "not delivered to down" in node.log)
    assert "delivered to slow" not in node.log  # its first attempt has yet to end


def test_files_are_private_and_the_log_names_no_patient(running):
    node, tps = running
    wait_for(lambda: len(tps.raw) == 3)
    paths = [node.data.root, *node.data.root.rglob("*")]
    assert len(paths) > 24
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    assert "Job 3" in node.log and "secret" not in node.log.lower()


def test_a_second_node_on_the_same_folder_refuses_to_start(running):
    node, _ = running
    with pytest.raises(ContournodeError, match="Another node"), Node(node.config, FaultyContourer):
        pass
    assert node.data.running_node().pid == node.process.pid


def test_a_port_in_use_is_named(running, tmp_path):
    config = Rig(tmp_path).config
    taken = config.model_copy(update={"listener": config.listener.model_copy(update={"port": running[0].port})})
    with pytest.raises(ContournodeError, match=f"port {running[0].port} .*in use"), Node(taken, FaultyContourer):
        pass


def test_a_write_that_fails_half_way_answers_a700_and_leaves_nothing(running):
    node, _ = running
    images = series()
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (8_000_000, resource.RLIM_INFINITY))
    assert send(node.port, [another_instance(images[0], PixelData=bytes(9_000_000))]) == [0xA700]
    assert not node.spooled(images)
    assert not [path for path in node.data.scratch.iterdir() if path.stat().st_size > 1_000_000]


def health(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=10)
    connection.request("GET", "/healthz")
    response = connection.getresponse()
    return response.status, json.load(response)["problems"]


def test_healthz_is_ok_for_a_working_node(running):
    assert health(running[0].config.web.port) == (200, [])


def moved_back(data, backup):
    data.root.rename(data.root.with_name("set aside"))
    backup.rename(data.root)


def log_restored_by_sqlite(data, backup):
    with closing(sqlite3.connect(backup / "jobs.sqlite")) as old, closing(sqlite3.connect(data.database)) as new:
        old.backup(new)


def log_replaced(data, backup):
    (backup / "jobs.sqlite").replace(data.database)


def copied_over(data, backup):
    """In another process, as closing a file would drop this one's locks on it."""
    subprocess.run(["cp", "-a", f"{backup}/.", data.root], check=True)


def deleted(data, _):
    shutil.rmtree(data.root, ignore_errors=True)


def copy_unless_gone(source, target):
    with suppress(FileNotFoundError):  # a running node makes and removes files of its own
        shutil.copy2(source, target)


@pytest.mark.parametrize("mishap", [deleted, moved_back, copied_over, log_replaced, log_restored_by_sqlite])
def test_a_node_whose_data_folder_is_restored_or_deleted_takes_no_more_scans(tmp_path, mishap):
    with NodeProcess(tmp_path, f"[web]\nport = {free_port()}") as node:
        shutil.copytree(node.data.root, tmp_path / "backup", copy_function=copy_unless_gone)
        images, association, lock = series(), associate(node.port), node.data.root / "node.lock"
        assert store(association, images[:4]) == [0] * 4
        for _ in range(2):  # so that the node has looked since it made the job
            then = lock.stat().st_mtime_ns
            wait_for(lambda then=then: lock.stat().st_mtime_ns != then)
        mishap(node.data, tmp_path / "backup")
        wait_for(lambda: "takes no more scans" in node.log)
        assert store(association, images[4:5]) == [0xA700]
        association.release()
        assert associate(node.port).is_rejected
        status, problems = health(node.config.web.port)
        assert status == 503 and "the data folder was replaced or deleted, so restart the node" in problems
        node.process.terminate()
        assert node.process.wait(20) == 0


def test_a_bad_model_stops_the_start_and_a_full_disk_shows_in_healthz(tmp_path):
    (tmp_path / "bad-model").touch()
    config = Rig(tmp_path, "[web]\nport = 0\n[storage]\nmin_free_mb = 1_000_000_000").config
    with Node(config, partial(FaultyContourer, tmp_path)) as node:
        assert health(node.web.server_port) == (503, ["the disk is full"])
        with pytest.raises(ConfigError, match="no manifest"):
            for _ in range(600):
                node.raise_startup_error()
                time.sleep(0.1)
