"""Time `status` and `jobs` with a long job log: python -m benchmarks.service_commands"""

import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from sqlalchemy import insert

from contournode.anatomy.structures import STRUCTURES
from contournode.config import RESULTS_FOLDER, load_config
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.states import DeliveryState, JobState
from contournode.storage.tables import Delivery, Job, JobResult

JOBS = 100_000
RUNS = 5
COMMAND = (str(Path(sys.executable).with_name("contournode")),)


def fill(data: DataFolder) -> None:
    """Finished jobs, each with a result and its delivery."""
    now, uid = time.time(), f"2.25.{10**38}"
    job = {"state": JobState.DONE, "changed_at": now, "study_uid": uid, "patient_id": "1", "series_description": "CT"}
    job |= {"source_ae_title": "CTSIM", "source_host": "127.0.0.1", "images_kept": False}
    result = {"revision": 0, "file_name": "1.dcm", "rtstruct_uid": uid, "images_digest": "0" * 64, "model_version": "1"}
    result |= {"volumes_ml": dict.fromkeys(STRUCTURES, 123.45), "notes": [], "stage_seconds": {}}
    delivery = {"destination": RESULTS_FOLDER, "state": DeliveryState.DELIVERED, "attempts": 1, "error": ""}
    delivery |= {"ct_forwarded": False, "delivered_at": now}
    numbers = range(1, JOBS + 1)
    data.root.mkdir()
    with closing(JobLog.upgraded(data.database)) as job_log, job_log.write() as session:
        connection = session.connection()
        connection.execute(insert(Job).values(job), [{"series_uid": f"{uid}.{number}"} for number in numbers])
        connection.execute(insert(JobResult).values(result), [{"job_id": number} for number in numbers])
        connection.execute(insert(Delivery).values(delivery), [{"result_id": number} for number in numbers])


def time_commands() -> None:
    print(f"With {JOBS:,} jobs in the log, median of {RUNS}")
    with tempfile.TemporaryDirectory() as name:
        config_file = Path(name) / "node.toml"
        config_file.touch()
        fill(DataFolder(load_config(config_file).data_dir))
        for subcommand in ("status", "jobs"):
            command = [*COMMAND, subcommand, "--config", str(config_file)]
            traced = subprocess.run([sys.executable, "-X", "importtime", *command], capture_output=True, text=True)
            imported = {line.rpartition("|")[2].strip() for line in traced.stderr.splitlines()}
            assert str(JOBS) in traced.stdout and "sqlalchemy" in imported and "torch" not in imported
            seconds = []
            for _ in range(RUNS):
                started = time.perf_counter()
                subprocess.run(command, check=True, capture_output=True)
                seconds.append(time.perf_counter() - started)
            print(f"  {subcommand:12} {median(seconds):5.2f} s, without torch")


if __name__ == "__main__":
    time_commands()
