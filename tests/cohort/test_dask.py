import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from contournode.cohort.workers import DaskWorkers
from tests.cohort.stand_in import hearts, patient, problems, run, tries
from tests.needs import debian_tool, python_module
from tests.service.peers import free_port, wait_for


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


ASKING_FOR_THREADS = """
import os, sys
from contournode.cohort.workers import DaskWorkers, answers
asked = answers(DaskWorkers(sys.argv[-1]), os.getenv, ["OMP_NUM_THREADS", "MKL_NUM_THREADS"], 120)
print(*(threads for _, threads in asked), file=open(os.environ["HOME"] + "/threads", "w"))
"""


@pytest.mark.slow
def test_the_manuals_cluster_lines_give_workers_over_tls_with_their_threads(tmp_path):
    """SLURM is a script that starts one worker, and the host is loopback."""
    python_module("distributed")
    debian_tool("openssl")
    root = Path(__file__).parents[2]
    lines = re.search(r"## On a cluster.*?```sh\n(.*?)```", (root / "docs/study.md").read_text(), re.DOTALL)[1]
    scripts = {
        "hostname": "#!/bin/sh\necho 127.0.0.1",
        "sbatch": '#!/bin/bash\nsh -c "${@: -1}" &',
        "contournode": f"#!{sys.executable}{ASKING_FOR_THREADS}",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o700)
    path = os.pathsep.join(map(str, (tmp_path, Path(sys.executable).parent, os.defpath)))
    lines = lines.replace("8786", str(free_port())).replace("8787", str(free_port()))
    environment = {"PATH": path, "HOME": tmp_path, "PYTHONPATH": root, "TMPDIR": tmp_path}
    with subprocess.Popen(["bash", "-ec", lines], cwd=tmp_path, env=environment, start_new_session=True) as shell:
        try:
            assert shell.wait(300) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert (tmp_path / "threads").read_text().split() == ["4", "4"]
