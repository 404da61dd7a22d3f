"""`status` and `jobs`, as an operator types them."""

import json
import shutil
import subprocess
import sys
from io import StringIO

import pytest
from rich.cells import cell_len

from contournode.cli.main import main
from contournode.storage.job_log import JobLog
from contournode.storage.tables import Job, ReturnedSet
from tests.service.peers import series
from tests.service.rigs import LONG, Bench

ESCAPE = "\x1b]0;title\x07\x1b[2J"
WIDE = {"SpecificCharacterSet": "ISO_IR 192", "PatientName": "Muñoz^Ana", "SeriesDescription": "胸部" * 16}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """A node that has stopped, with job 1 done, 2 failed for a gap, and 3 skipped."""
    with Bench(tmp_path_factory.mktemp("node")) as bench:
        gappy = series(12, PatientID=f"P2{ESCAPE}", SeriesDescription="two\nlines")
        bench.send(series(PatientID="P1", **WIDE) + gappy[:5] + gappy[6:] + series(SeriesDescription="pelvis"))
        bench.finish(LONG)
    return bench


@pytest.fixture
def run(node, capsys, monkeypatch, tmp_path):
    """Run a command line, in which FILE stands for the config file of a copy of the node's folder."""
    shutil.copytree(node.folder, tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["contournode", *line.replace("FILE", "copy/node.toml").split()])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        assert exit.value.code == status, printed
        return printed.err if status else json.loads(printed.out) if "--json" in line else printed.out

    return run


def test_jobs_are_listed_as_json_and_can_be_filtered(run):
    jobs = run("jobs --json --config FILE")
    assert [(job["id"], job["state"]) for job in jobs] == [(1, "done"), (2, "failed"), (3, "skipped")]
    assert "15.0 mm" in jobs[1]["reason"]
    assert [job["id"] for job in run("jobs --json --config FILE --state failed")] == [2]
    assert [job["id"] for job in run("jobs --json --config FILE --limit 2")] == [2, 3]
    assert len(run("jobs --json --config FILE --limit 0")) == 3


def test_jobs_finds_a_patient(run):
    assert [job["id"] for job in run("jobs --json --config FILE --patient p2")] == [2]
    assert [job["id"] for job in run("jobs --json --config FILE --patient munoz")] == [1]


@pytest.mark.parametrize("width", [60, 80, 200])
def test_the_list_fits_the_terminal_and_keeps_each_state_and_its_cause(run, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    table = run("jobs --config FILE")
    assert max(map(cell_len, table.splitlines())) <= width
    assert all(words in table for words in ("done", "skipped", "failed\n    Slices are missing: 1 at 15.0 mm"))


@pytest.mark.slow
def test_a_partial_result_shows_beside_its_state(run, tmp_path):
    run("jobs retry 2 --allow-gaps --config FILE")
    with Bench(tmp_path / "copy") as bench:
        bench.finish()
    assert [job["partial"] for job in run("jobs --json --config FILE")] == [False, True, False]
    assert ["done, partial" in line for line in run("jobs --config FILE").splitlines()[1:]] == [False, True, False]


def test_actions_take_several_ids_or_a_state_and_a_refusal_stops_no_other(run):
    assert "no job 9" in run("jobs retry 1 9 2 --allow-gaps --config FILE", status=1)
    assert [job["state"] for job in run("jobs --json --config FILE")] == ["queued", "queued", "skipped"]
    assert [job["id"] for job in run("jobs cancel --state queued --json --config FILE")] == [1, 2]
    assert [job["id"] for job in run("jobs --state done resend --json --config FILE")] == [1]
    assert run("jobs cancel --state receiving --config FILE") == "No job is receiving.\n"


def test_a_skipped_phase_is_retried_only_by_its_id(run, tmp_path):
    with JobLog.existing(tmp_path / "copy/contournode-data/jobs.sqlite").write() as session:
        job = session.get_one(Job, 3)
        job.phase, job.refused_under = "50%", None
    assert "one phase of a 4DCT" in run("jobs retry --state skipped --config FILE", status=1)
    assert "is queued" in run("jobs retry 3 --config FILE")


@pytest.mark.slow
def test_retrying_a_job_whose_approved_set_has_come_back_asks_first(run, monkeypatch, tmp_path):
    with JobLog.existing(tmp_path / "copy/contournode-data/jobs.sqlite").write() as session:
        session.add(
            ReturnedSet(digest="d", source="", patient_id="P1", rtstruct_uid="1", is_approved=True, result_id=1)
        )
    for answer in ("", "n\n"):
        monkeypatch.setattr(sys, "stdin", StringIO(answer))
        assert "--yes" in run("jobs retry 1 --config FILE", status=1)
    monkeypatch.setattr(sys, "stdin", StringIO("y\n"))
    assert "is queued" in run("jobs retry 1 --config FILE")
    run("jobs cancel 1 --config FILE")
    assert "is queued" in run("jobs retry 1 --yes --config FILE")


def test_no_dicom_value_steers_the_terminal(run):
    table = run("jobs --config FILE")
    assert len(table.splitlines()) == 4
    assert all(line.isprintable() for line in (table + run("jobs show 2 --config FILE")).split("\n"))


@pytest.mark.parametrize(
    "line",
    [
        "jobs show 1 --config FILE --json",
        "jobs --config FILE --json show 1",
        "jobs --json show --config FILE 1",
        "--config FILE --json jobs show 1",
    ],
)
def test_options_work_wherever_they_are_put(run, line):
    job = run(line)
    assert (job["id"], job["model_version"], list(job["volumes_ml"])) == (1, "light", ["Body"])


def test_show_has_the_timeline_and_the_deliveries(run):
    shown = run("jobs show 1 --config FILE")
    assert all(word in shown for word in ("P1", "CTSIM at 127.0.0.1", "contouring", "delivered", "Body"))


def test_actions_work_while_the_node_is_down(run):
    assert "when the node is started" in run("jobs retry 2 --allow-gaps --config FILE")
    assert "still queued" in run("jobs retry 2 --config FILE", status=1)
    assert run("jobs cancel 2 --config FILE --json")["state"] == "cancelled"
    assert run("jobs resend 1 --config FILE --json")["deliveries"][0]["state"] == "pending"
    assert run("status --config FILE --json")["destinations"][0]["waiting"] == 1


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("jobs show 9 --config FILE", 1, "no job 9"),
        (f"jobs show {10**30} --config FILE", 1, "no job"),
        ("jobs resend 2 --config FILE", 1, "no result"),
        ("jobs cancel 1 --config FILE", 1, "already done"),
        ("jobs cancel --config FILE", 2, "No job is named"),
        ("jobs show 1", 1, "--config"),
        ("jobs --config absent.toml", 2, "absent.toml"),
        ("serve --config absent.toml", 2, "absent.toml"),
    ],
)
def test_a_refusal_is_one_sentence(run, line, status, words):
    message = run(line, status)
    assert words in message and message.count("\n") == 1


def test_scores_need_a_reviewer_only_from_a_user_without_a_name(run, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ann")
    assert run("jobs score 1 Body=4 --json --config FILE")[0]["reviewer"] == "ann"
    for variable in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("os.getuid", lambda: 2_000_000_001)  # as in a container that runs with --user
    assert "--reviewer" in run("jobs score 1 Body=5 --config FILE", status=2)
    assert "Bo" in run("jobs score 1 Body=5 --reviewer Bo --config FILE")


def test_status_counts_jobs_and_sees_that_the_node_is_down(run):
    report = run("status --json --config FILE")
    assert (report["running"], report["jobs"]["done"], report["jobs"]["queued"]) == (False, 1, 0)
    assert "1 done, 1 skipped, 1 failed" in run("--config FILE status")


def test_before_any_node_has_run_there_is_nothing_and_nothing_is_made(run, tmp_path):
    assert run("jobs --json") == []
    assert "not running" in run("status")
    assert not (tmp_path / "contournode-data").exists()


@pytest.mark.slow
def test_status_and_jobs_import_nothing_heavy(node):
    script = (
        "import sys; from contournode.cli.main import app\n"
        "for name in ('status', 'jobs'): app([name, '--config', sys.argv[1]], standalone_mode=False)\n"
        "sys.exit(', '.join({'torch', 'numpy', 'pydicom', 'alembic'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script, node.config_file], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
