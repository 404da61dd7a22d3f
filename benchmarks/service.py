"""Time the node around its pipeline: python -m benchmarks.service CT_FOLDER

Delivery after the quiet time, receiving while a job runs, and the command line with a long job log. The CT is first
decompressed, as a scanner would send it. It needs DCMTK, sends on loopback only, and takes about two minutes.
Run it on an idle machine, with TMPDIR on a real disk.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

from pydicom import dcmread
from pydicom.uid import generate_uid
from sqlalchemy import select

from benchmarks.loopback import free_ports, job_counts, wait_until
from benchmarks.pipeline import spread, write_uncompressed
from benchmarks.service_commands import COMMAND, time_commands
from contournode.config import Config, load_config
from contournode.formats.dicom.series import files_in
from contournode.network.dimse import MAX_PDU_BYTES
from contournode.storage import lifecycle
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.spool import SeriesFolder
from contournode.storage.states import JobState
from contournode.storage.tables import Delivery, Job

ROUNDS = 9
PATIENCE_SECONDS = 180
DCMTK = Path("/usr/bin")  # pynetdicom installs programs of the same names
NO_DELAY = {**os.environ, "TCP_NODELAY": "1"}  # or DCMTK waits 40 ms for each image
CONFIG = """
listener.port = {node_port}
watched_folders = [{{ folder = "inbox" }}]
destinations = [{{ ae_title = "TPS", port = {tps_port} }}]
"""


def wait_for(condition: Callable[[], object]) -> None:
    wait_until(condition, time.monotonic() + PATIENCE_SECONDS)


@contextmanager
def listening(command: list[object], port: int) -> Iterator[None]:
    with subprocess.Popen(list(map(str, command)), env=NO_DELAY, stderr=subprocess.DEVNULL) as process:
        try:
            echo = [str(DCMTK / "echoscu"), "-aec", "CONTOURNODE", "127.0.0.1", str(port)]
            wait_for(lambda: subprocess.run(echo, capture_output=True, env=NO_DELAY).returncode == 0)
            yield
        finally:
            process.terminate()


def send(ct: Path, port: int) -> float:
    """Returns the seconds that it took. Fails unless every image is stored."""
    command = [DCMTK / "storescu", "-aec", "CONTOURNODE", "+sd", "127.0.0.1", port, ct]
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), env=NO_DELAY, check=True)
    return time.perf_counter() - started


def make_a_new_series(ct: Path) -> None:
    series_uid = generate_uid()
    for file in ct.iterdir():
        image = dcmread(file)
        image.SeriesInstanceUID = series_uid
        image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = generate_uid()
        image.save_as(file)


def time_delivery(ct: Path, port: int, config: Config, job_log: JobLog) -> None:
    """One series by C-STORE and, half a quiet time later, one through the watched folder."""
    data, quiet_seconds = DataFolder(config.data_dir), config.listener.quiet_seconds
    send(ct, port)
    time.sleep(quiet_seconds / 2)
    make_a_new_series(ct)
    shutil.copytree(ct, config.watched_folders[0].folder / "ct")
    wait_for(lambda: job_counts(job_log).get(JobState.DONE) == 2)
    print(f"From the end of the quiet time of {quiet_seconds:g} s to delivery")
    with job_log.read() as session:
        for delivery in session.scalars(select(Delivery)):
            job, contouring_seconds = delivery.result.job, sum(delivery.result.stage_seconds.values())
            # The quiet time begins a little after this, so the figure errs on the long side.
            last_image_at = max(file.stat().st_mtime for file in SeriesFolder(data, job).images())
            assert delivery.delivered_at
            late_seconds = delivery.delivered_at - last_image_at - quiet_seconds
            way = "C-STORE" if job.source_host else "folder"
            print(f"  {way:12} {late_seconds:5.2f} s; contouring took {contouring_seconds:.1f} s")
    shutil.rmtree(config.watched_folders[0].folder / "ct")


def keep_busy(data: DataFolder, job_log: JobLog) -> None:
    """Queue every job again, and return once the worker has one."""
    with job_log.write() as session:
        for job in session.scalars(select(Job).where(Job.state.in_((JobState.RECEIVING, JobState.DONE)))).all():
            lifecycle.apply(job, lifecycle.Event.RETRIED)
    wait_for(lambda: JobState.CONTOURING in job_counts(job_log))


def time_receiving(ct: Path, ports: dict[str, int], data: DataFolder, job_log: JobLog) -> dict[str, list[float]]:
    """The same sender and files for each receiver, in turns that rotate, while the node's worker contours."""
    seconds: dict[str, list[float]] = {name: [] for name in ports}
    turns = deque(ports)
    for _ in range(ROUNDS):
        make_a_new_series(ct)
        for name in turns:
            os.sync()  # or the node's durable writes would wait for what the peers left unwritten
            keep_busy(data, job_log)
            seconds[name].append(send(ct, ports[name]))
            assert job_counts(job_log).keys() & {JobState.QUEUED, JobState.CONTOURING}, "The worker ran out of jobs."
        turns.rotate()
    assert JobState.FAILED not in job_counts(job_log)
    return seconds


def time_node(folder: Path, ct: Path) -> None:
    node_port, python_port, dcmtk_port = free_ports(3)
    config_file, stored = folder / "node.toml", folder / "stored"
    config_file.write_text(CONFIG.format(node_port=node_port, tps_port=dcmtk_port))
    stored.mkdir()
    config = load_config(config_file)
    data = DataFolder(config.data_dir)
    peer_options = ["-od", stored, "--max-pdu", MAX_PDU_BYTES]  # the node's own PDU size
    pynetdicom: list[object] = [sys.executable, "-m", "pynetdicom", "storescp", "--bind-address", "127.0.0.1"]
    with (
        listening([*COMMAND, "serve", "--config", config_file], node_port),
        listening([*pynetdicom, *peer_options, python_port], python_port),
        listening([DCMTK / "storescp", *peer_options, dcmtk_port], dcmtk_port),
        closing(JobLog(data.database)) as job_log,
    ):
        wait_for(lambda: (node := data.running_node()) and node.worker == "ready")
        time_delivery(ct, node_port, config, job_log)
        ports = {"contournode": node_port, "pynetdicom": python_port, "DCMTK": dcmtk_port}
        seconds = time_receiving(ct, ports, data, job_log)
    print(f"Receiving while a job runs, median of {ROUNDS}; only contournode waits for the disk")
    for name, times in seconds.items():
        ratio = median(times) / median(seconds["pynetdicom"])
        print(f"  {name:12} {spread(times)}, {ratio:.2f} times pynetdicom's storescp")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ct", type=Path)
    files = files_in(parser.parse_args().ct)
    print(f"{len(files)} slices")
    with tempfile.TemporaryDirectory() as name:
        write_uncompressed(files, Path(name) / "ct")
        time_node(Path(name), Path(name) / "ct")
    time_commands()


if __name__ == "__main__":
    main()
