"""`contournode check`, against real ports, peers, folders and models."""

import json
import shutil
import socket
from pathlib import Path

import pytest
import torch
from pydicom.uid import CTImageStorage, RTStructureSetStorage

from contournode.config import load_config
from contournode.model.folder import BUNDLED
from contournode.service.checks import folders, models
from contournode.service.checks.logins import check_logins
from contournode.service.checks.peers import check_destinations, check_sources
from contournode.service.checks.ports import check_ports
from contournode.storage.data_folder import DataFolder
from tests.cli.running import run
from tests.service.peers import PlanningSystem, free_port, series, storescp, wait_for
from tests.service.peers import send as send_images
from tests.service.rigs import NodeProcess, destination

VERIFICATION = "1.2.840.10008.1.1"
ANY_PORT = "[listener]\nport = 0\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config_of(toml):
    Path("node.toml").write_text(toml)
    return load_config(Path("node.toml"))


def check(capsys, toml=None, *, status):
    if toml is not None:
        Path("node.toml").write_text(toml)
    findings = json.loads(run(capsys, "check", "--json", "-c", "node.toml", status=status).out)
    return {finding["subject"]: f"{finding['verdict']}: {finding['detail']}" for finding in findings}


def failures(findings):
    return {subject for subject, line in findings.items() if line.startswith("failed")}


def test_a_sound_node_passes_and_nothing_is_left_behind(capsys, tmp_path):
    (tmp_path / "in").mkdir()
    with storescp(tmp_path / "out") as port:
        folders = '[[destinations]]\nfolder = "out"\n[[watched_folders]]\nfolder = "in"\n'
        config_of(ANY_PORT + "[web]\nport = 0\n" + destination(port, keys="forward_ct = true") + folders)
        lines = run(capsys, "check", "-c", "node.toml").out.splitlines()
    for subject in ("DICOM port", "status page", "destination tps", "destination out", "watched in", "model cardiac"):
        assert any(line.startswith(f"ok       {subject} ") for line in lines), subject
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["in", "node.toml", "out"]


def test_every_fault_is_reported_in_one_run_with_its_remedy(capsys):
    Path("file").touch()
    shutil.copytree(BUNDLED / "thoracic", "mine")
    next(Path("mine").glob("*.safetensors")).write_bytes(b"cut short")
    with socket.create_server(("127.0.0.1", 0)) as other:
        findings = check(
            capsys,
            f"""
            listener.port = {other.getsockname()[1]}
            storage.min_free_mb = 1_000_000_000
            web = {{ port = 0, certificate = "absent.crt" }}
            watched_folders = [{{ folder = "file/in" }}]
            destinations = [{{ ae_title = "TPS", port = {free_port()} }}, {{ folder = "file" }}, {{ folder = "new" }}]
            contouring.cardiac_substructures = false
            templates.lad.structures = ["Heart", "A_LAD"]
            rules = [{{ sender = "A", thoracic_model = "mine" }}, {{ name = "lad", template = "lad" }}]
            """,
            status=1,
        )
    remedies = {
        "disk": "keep_images_days",
        "DICOM port": "change port under [listener]",
        "status page": "absent.crt",
        "destination TPS": "start its DICOM service",
        "destination file": "Not a directory",
        "watched in": "make or mount it",
        "model mine": "damaged",
        "rule lad": "needs A_LAD,",
    }
    assert failures(findings) == set(remedies)
    assert findings["destination new"].startswith("warning") and not Path("new").exists()
    for subject, remedy in remedies.items():
        assert remedy in findings[subject]


def test_a_wrong_config_is_the_only_thing_reported(capsys):
    Path("node.toml").write_text("[listener]\nprot = 1")
    printed = run(capsys, "check", "-c", "node.toml", status=2)
    assert (printed.out, "listener.port" in printed.err) == ("", True)


def test_a_data_folder_that_cannot_be_used_fails(capsys):
    Path("file").touch()
    assert failures(check(capsys, f'data_dir = "file/data"\n{ANY_PORT}', status=1)) == {"data folder"}
    Path("jobs.sqlite").write_text("no database" * 100)
    assert "job log" in check(capsys, f'data_dir = "."\n{ANY_PORT}', status=1)["data folder"]


def test_a_data_folder_on_a_network_share_fails(monkeypatch):
    monkeypatch.setattr(folders, "_NETWORK_FILE_SYSTEMS", {"proc"})  # the one other kind that every machine has
    assert [folders._check_job_log(DataFolder(Path(each, "data"))).verdict for each in (".", "/proc")] == [
        "ok",
        "failed",
    ]


@pytest.mark.slow
def test_a_running_node_is_recognised_and_not_disturbed(capsys, tmp_path):
    port, web = free_port(), f"[web]\nport = {free_port()}\n"
    node = NodeProcess(tmp_path)
    node.config_file.write_text(f"{web}[listener]\nport = {port}\nquiet_seconds = 0.1")
    with node:
        wait_for(lambda: node.data.running_node().worker == "ready")
        findings = check(capsys, status=0)
        assert f"process {node.process.pid}" in findings["node"]
        assert findings["DICOM port"].startswith("ok") and findings["status page"].startswith("ok")
        assert "Refused" not in node.log
        images = series()
        send_images(port, images)
        node.wait_for(images, "done")

        with socket.create_server(("127.0.0.1", 0)) as other:
            for web_port, verdict in ((free_port(), "warning"), (other.getsockname()[1], "failed")):
                _, *ports = check_ports(config_of(f"web.port = {web_port}\nlistener.port = {free_port()}"))
                assert "restart" in ports[0].detail
                assert [finding.verdict for finding in ports] == ["warning", verdict]


def test_the_two_ports_may_not_be_the_same():
    port = free_port()
    listener, page = check_ports(config_of(f"listener.port = {port}\nweb.port = {port}"))
    assert (listener.verdict, page.verdict) == ("ok", "failed")


def test_the_pages_password_is_read():
    config = config_of(ANY_PORT + '[web]\nport = 0\npassword_file = "password"')
    for password, verdict in (("short", "failed"), ("long enough", "ok")):
        Path("password").write_text(password)
        assert [each.verdict for each in check_logins(config)] == [verdict]


def test_a_source_that_cannot_reach_the_listener_fails():
    sources = 'sources = [{ ae_title = "HERE" }, { ae_title = "THERE", host = "192.0.2.0/24" }]\n'
    assert [finding.verdict for finding in check_sources(config_of(sources))] == ["ok", "failed"]
    assert [finding.verdict for finding in check_sources(config_of(sources + 'listener.host = "::"'))] == ["ok", "ok"]


@pytest.mark.parametrize(
    ("classes", "keys", "verdict", "words"),
    [
        ((VERIFICATION, RTStructureSetStorage), "", "ok", "answers C-ECHO"),
        ((VERIFICATION, RTStructureSetStorage), "forward_ct = true", "failed", "does not accept CT Image Storage"),
        ((VERIFICATION, CTImageStorage), "", "failed", "does not accept RT Structure Set Storage"),
        ((RTStructureSetStorage,), "", "warning", "offers no C-ECHO"),
    ],
)
def test_a_destination_must_accept_what_it_will_be_sent(classes, keys, verdict, words):
    with PlanningSystem(classes=classes) as tps:
        (finding,) = check_destinations(config_of(destination(tps.port, keys=keys)))
    assert (finding.verdict, tps.raw) == (verdict, [])
    assert words in finding.detail


def test_a_destination_that_does_not_know_the_node_or_says_nothing_fails():
    with PlanningSystem() as tps, socket.create_server(("127.0.0.1", 0)) as silent:
        tps.ae.require_calling_aet = ["SOMEONE"]
        toml = destination(tps.port) + destination(silent.getsockname()[1], "silent", "timeout_seconds = 0.3")
        stranger, unanswered = check_destinations(config_of(toml))
    assert (stranger.verdict, unanswered.verdict) == ("failed", "failed")
    assert "calling ae title not recognised" in stranger.detail and "register CONTOURNODE" in stranger.detail


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_torch_cannot_use_is_noticed(monkeypatch):
    monkeypatch.setattr(models, "_NVIDIA_DEVICE", Path("nvidiactl"))
    assert [models.check_device(wanted).verdict for wanted in ("auto", "cpu", "cuda")] == ["ok", "ok", "failed"]
    Path("nvidiactl").touch()
    assert [models.check_device(wanted).verdict for wanted in ("auto", "cpu", "cuda")] == ["warning", "ok", "failed"]
