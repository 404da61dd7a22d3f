"""Two ways to run the node in a test: by hand on a clock that the test moves, and whole in a process of its own."""

import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from pydicom import dcmread
from sqlalchemy import select

from contournode.config import load_config
from contournode.formats.dicom.series import read_scan
from contournode.service.deliver.destinations import destinations_of
from contournode.service.deliver.sender import Sender
from contournode.service.receive.completion import PATIENCE, Completion
from contournode.service.receive.intake import Intake
from contournode.service.receive.storage_scp import StorageScp
from contournode.service.work.dispatcher import Dispatcher
from contournode.service.work.worker import Models
from contournode.storage import actions, reports
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.spool import SeriesFolder
from contournode.storage.states import Action
from contournode.storage.tables import Job
from tests.service import peers
from tests.service.faulty import FaultyContourer
from tests.service.stand_in import checksum

QUIET = 30
LONG = PATIENCE * QUIET


def destination(port, name="tps", keys=""):
    return f'[[destinations]]\nname = "{name}"\nae_title = "TPS"\nport = {port}\n{keys}\n'


def is_made_from(job, images):
    """Whether a job's result is of exactly these uncompressed images, which are in order."""
    hu = np.stack([image.pixel_array * image.RescaleSlope + image.RescaleIntercept for image in images])
    return checksum(hu) in dcmread(job["rtstruct_file"]).StructureSetROISequence[0].ROIDescription


class Rig:
    def __init__(self, folder, toml="", listener=""):
        self.folder = folder
        self.config_file = folder / "node.toml"
        self.configure(toml, listener)
        self.data = DataFolder(self.config.data_dir)

    def configure(self, toml="", listener=""):
        self.config_file.write_text(f"[listener]\nport = 0\n{listener}\n{toml}")
        self.config = load_config(self.config_file)

    @contextmanager
    def row(self, images):
        job_log = JobLog.existing(self.data.database)
        with job_log.write() as session:
            yield (
                session,
                session.scalar(select(Job).where(Job.series_uid == images[0].SeriesInstanceUID).order_by(Job.id)),
            )
        job_log.close()

    def job(self, images):
        with self.row(images) as (session, job):
            return job and reports.describe(session, job, self.data)

    def state(self, images):
        return self.job(images)["state"]

    def why(self, images, *facts):
        """The job's state, its cause, and those of the cause's facts."""
        with self.row(images) as (_, job):
            return job.state, job.reason.cause, *(job.reason.facts.get(name) for name in facts)

    def wait_for(self, images, *states, seconds=60):
        return peers.wait_for(lambda: (job := self.job(images)) and job["state"] in states and job, seconds)

    def spooled(self, images):
        with self.row(images) as (_, job):
            return SeriesFolder(self.data, job).files()

    def act(self, images, action):
        with self.row(images) as (_, job):
            actions.perform(job, action, self.config)

    def possible(self, images):
        with self.row(images) as (_, job):
            return set(actions.possible(job, self.config))

    def retry(self, images, allow_gaps=False):
        self.act(images, Action.RETRY_WITH_GAPS if allow_gaps else Action.RETRY)

    def resend(self, images):
        self.act(images, Action.RESEND)

    def cancel(self, images):
        self.act(images, Action.CANCEL)

    def runs(self, images):
        log = self.folder / "runs"
        return log.read_text().split().count(images[0].SeriesInstanceUID) if log.exists() else 0

    def jobs(self, images):
        """One for each patient under whom the series came."""
        with self.row(images) as (session, _):
            found = session.scalars(select(Job).where(Job.series_uid == images[0].SeriesInstanceUID).order_by(Job.id))
            return [reports.describe(session, job, self.data) for job in found.all()]

    def assert_done_with_its_present_images(self, images):
        job = self.job(images)
        assert (job["state"], job["earlier_rtstruct_uids"], job["replaces_uid"]) == ("done", [], None)
        rtstruct = dcmread(job["rtstruct_file"])
        assert rtstruct.StructureSetROISequence[0].ROIDescription == checksum(read_scan(self.spooled(images)).hu)
        assert "PredecessorStructureSetSequence" not in rtstruct
        assert not list(self.data.scratch.iterdir())

    @property
    def worker_pid(self):
        return int((self.folder / "worker.pid").read_text())


class Bench(Rig):
    """The real listener on a socket. The other parts move only when the test steps them."""

    def __enter__(self):
        self.now = 1e10
        self.stopping = threading.Event()
        self._stack = ExitStack()
        self._stack.enter_context(self.data.claimed())
        self.job_log = JobLog.upgraded(self.data.database)
        self._stack.callback(self.job_log.close)
        self.workers, self.dispatcher, self.intake = [], None, None
        self.restart()
        self._stack.callback(self.intake.comparer.close)
        self.listener = StorageScp(self.config, self.data, self.intake)
        self.listener.thread.start()
        self._stack.callback(self.listener.stop, 0)
        self.port = self.listener.port
        self._stack.callback(lambda: self.dispatcher.close())
        return self

    def restart(self):
        """Lose all that is only in memory, as a kill does. The children, which are slow to start, hold no state."""
        intake, dispatcher = self.intake, self.dispatcher
        self.intake = Intake(self.data, self.job_log, lambda: self.now)
        parts = (self.config, self.data, self.job_log, self.intake)
        self.completion = Completion(*parts, quiet_seconds=QUIET, on_queued=lambda: None, clock=lambda: self.now)
        self.dispatcher = Dispatcher(
            *parts,
            self.models(),
            stopping=self.stopping,
            on_worker=self.workers.append,
            on_result=lambda: None,
        )
        if intake:
            self.listener._intake, self.intake.comparer = self.intake, intake.comparer
            self.dispatcher._worker = dispatcher._worker

    def __exit__(self, *_):
        self._stack.close()

    def models(self):
        return Models(partial(FaultyContourer, self.folder))

    def send(self, images, **options):
        statuses = peers.send(self.port, images, **options)
        self.wait_until_alone()
        return statuses

    @contextmanager
    def full_disk(self):
        self.data.free_mb = lambda: 0
        try:
            yield
        finally:
            del self.data.free_mb

    def wait_until_alone(self, but=0):
        peers.wait_for(lambda: len(self.listener._open) <= but)

    def pass_time(self, seconds):
        self.completion.step()
        self.now += seconds
        self.completion.step()

    def contour(self):
        assert not all(self.dispatcher.step() for _ in range(100))

    def senders(self):
        places = destinations_of(self.config)
        return [Sender(place, self.data, self.job_log, self.stopping, lambda: self.now) for place in places]

    def deliver(self):
        for sender in self.senders():
            assert not all(sender.step() for _ in range(100))

    def finish(self, seconds=QUIET):
        self.pass_time(seconds)
        self.contour()
        self.deliver()

    @contextmanager
    def contouring(self):
        """Hold the worker in the middle of a series described as "hold" for the length of the block."""
        for name in ("holding", "go"):
            (self.folder / name).unlink(missing_ok=True)
        while not self.workers or not self.workers[-1].is_alive:
            self.dispatcher.step()  # the worker dies with the thread that starts it, so that must be this one
        thread = threading.Thread(target=self.dispatcher.step)
        thread.start()
        try:
            peers.wait_for((self.folder / "holding").exists)
            yield thread
        finally:
            (self.folder / "go").touch()
            thread.join()


class NodeProcess(Rig):
    command = (sys.executable, "-m", "tests.service.faulty")

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with (self.folder / "log").open("a") as log:
            root = Path(__file__).parents[2]
            self.process = subprocess.Popen([*self.command, self.config_file], cwd=root, stderr=log, umask=0o022)

        def has_reported():  # for an instant after it takes the lock, a killed node's report is still there
            return (report := self.data.running_node()) and report.pid == self.process.pid

        peers.wait_for(lambda: self.process.poll() is not None or has_reported())
        assert self.process.poll() is None, self.log
        self.port = self.data.running_node().port
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return (self.folder / "log").read_text()


class RealNode(NodeProcess):
    """With the real command and the bundled models."""

    command = (Path(sys.executable).with_name("contournode"), "serve", "--config")
