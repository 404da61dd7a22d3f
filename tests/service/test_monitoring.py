"""The whole node's health, and what a long job log costs it."""

import json
import threading
import time
from functools import partial
from urllib.request import urlopen

import pytest
from sqlalchemy import event, insert

from contournode.service.node import Node
from contournode.storage.tables import Delivery, Job, JobEvent, JobResult
from tests.service.faulty import FaultyContourer
from tests.service.peers import free_port, send, series, wait_for
from tests.service.rigs import Rig

pytestmark = pytest.mark.slow
JOBS = 3000


@pytest.fixture
def running(tmp_path):
    toml = f'[web]\nport = 0\n[webhook]\nurl = "http://127.0.0.1:{free_port()}"'
    rig = Rig(tmp_path, toml, "quiet_seconds = 0.1")
    with Node(rig.config, partial(FaultyContourer, tmp_path)) as node:
        wait_for(lambda: node.health().worker == "ready")
        yield rig, node


def get(node, path):
    with urlopen(f"http://127.0.0.1:{node.web.server_port}{path}", timeout=60) as answer:
        return answer.read().decode()


def test_cancelling_a_running_job_raises_no_alarm(running):
    rig, node = running
    send(node.report.port, images := series(3, SeriesDescription="hold"))
    wait_for((rig.folder / "holding").exists)
    first_pid, seen = rig.worker_pid, set()
    rig.cancel(images)

    def has_a_new_worker():
        health = json.loads(get(node, "/healthz"))  # which raises for 503
        seen.add(health["worker"])
        return "starting" in seen and health["worker"] == "ready"

    wait_for(has_a_new_worker)
    assert rig.worker_pid != first_pid


def fill(job_log):
    """Jobs that ended in each way, whose images are gone."""
    now, numbers = time.time(), range(1, JOBS + 1)
    job = dict.fromkeys(("study_uid", "series_description", "source_ae_title", "source_host"), "")
    result = dict.fromkeys(("file_name", "rtstruct_uid", "images_digest", "model_version"), "")
    result |= {"revision": 0, "volumes_ml": {}, "notes": [], "stage_seconds": {"read": 0.5, "draw": 1.5}}
    delivery = {"destination": "results", "attempts": 1, "error": "", "ct_forwarded": False}
    states = [{"state": ("done", "cancelled", "skipped")[number % 3]} for number in numbers]
    ends = [{"state": "withdrawn", "delivered_at": None}, {"state": "delivered", "delivered_at": now}]
    with job_log.write() as session:
        run = session.connection().execute
        run(
            insert(Job).values(**job, changed_at=now, images_kept=False),
            [{"series_uid": str(n), "patient_id": str(n), **state} for n, state in zip(numbers, states, strict=True)],
        )
        run(insert(JobEvent).values(at=now, state="done", reason=None), [{"job_id": n} for n in numbers])
        run(insert(JobResult).values(result), [{"job_id": n} for n in numbers])
        run(insert(Delivery).values(delivery), [{"result_id": n, **ends[n % 2]} for n in numbers])


def test_neither_the_idle_node_nor_its_metrics_read_through_the_log(running):
    _, node = running
    fill(node.job_log)
    steps = {}  # of SQLite's virtual machine, at the most, by statement

    def count_steps(_connection, cursor, statement, *_):
        counted = 0

        def count():
            nonlocal counted
            counted += 100
            steps[statement] = max(steps.get(statement, 0), counted)

        steps.setdefault(statement, 0)
        cursor.connection.set_progress_handler(count, 100)

    def step_every_loop():
        stepped = {loop: threading.Semaphore(0) for loop in node._loops}
        for loop, turns in stepped.items():
            loop._step = lambda step=loop._step, turns=turns: (step(), turns.release())[0]
        for loop, turns in stepped.items():
            loop.wake()
            assert turns.acquire(timeout=60)

    step_every_loop()  # in which they may catch up
    event.listen(node.job_log._engine, "before_cursor_execute", count_steps)
    step_every_loop()
    metrics = get(node, "/metrics")
    assert len(steps) > 10 and {statement: count for statement, count in steps.items() if count >= JOBS} == {}
    assert f'contournode_jobs{{state="done"}} {JOBS // 3}.0' in metrics
    assert f"contournode_contouring_seconds_total {2 * JOBS}.0" in metrics
