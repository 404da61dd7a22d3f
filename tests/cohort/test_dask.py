import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from contournode.cohort.workers import DaskWorkers
from tests.cohort.stand_in import hearts, patient, problems, run, tries
from tests.needs import python_module
from tests.service.peers import wait_for


@pytest.mark.slow
def test_a_worker_that_is_killed_in_mid_run_loses_no_row(tmp_path):
    python_module("distributed")
    import dask
    from distributed import LocalCluster

    export, output = tmp_path / "export", tmp_path / "out"
    for patient_id in ("a", "b", "bug", "crash", "slow", "z"):
        patient(export, patient_id, 10)
    with (
        dask.config.set({"temporary-directory": str(tmp_path)}),
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        ThreadPoolExecutor(1) as aside,
    ):
        running = aside.submit(run, export, output, workers=DaskWorkers(cluster.scheduler_address))
        wait_for(lambda: running.done() or "slow" in dict(tries(output)), seconds=300)
        os.kill(int(dict(tries(output))["slow"]), signal.SIGKILL)
        (tmp_path / "go").touch()
        running.result(300)
    assert (list(hearts(output)), list(problems(output))) == (["a", "b", "slow", "z"], ["bug", "crash"])
    tried = [patient_id for patient_id, _ in tries(output)]
    assert [tried.count(patient_id) for patient_id in ("slow", "bug", "crash")] == [2, 2, 2]
    # After an error that may last, as CUDA's do, no other patient is given to that process.
    order = [pid for _, pid in tries(output)]
    assert not any(pid in order[at + 1 :] for at, pid in enumerate(order) if tried[at] == "bug")
