"""The node: its parts wired together, started and stopped in order."""

import logging
import os
import signal
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Self

from sqlalchemy import func, select

from contournode.config import Config
from contournode.errors import ContournodeError
from contournode.service.deliver.destinations import destinations_of
from contournode.service.deliver.sender import Sender, resume_deliveries
from contournode.service.deliver.webhook import Webhook
from contournode.service.doses.measuring import Doses
from contournode.service.logins.accounts import Accounts, password_file
from contournode.service.logs import logging_to_stderr
from contournode.service.loop import Loop
from contournode.service.missing_folders import make_missing_folders
from contournode.service.receive.completion import Completion
from contournode.service.receive.intake import Intake
from contournode.service.receive.storage_scp import StorageScp
from contournode.service.receive.watcher import Watcher
from contournode.service.retention import Erasure, delete_expired_images
from contournode.service.review.corrections import Corrections
from contournode.service.routing import model_choices
from contournode.service.rt_objects import delete_expired_doses, delete_expired_returns
from contournode.service.web.app import create_app
from contournode.service.web.node_view import Health, NodeView
from contournode.service.web.server import WebServer
from contournode.service.web.viewers import Viewers
from contournode.service.work.dispatcher import Dispatcher
from contournode.service.work.worker import ContourerFactory, Models, Worker
from contournode.storage.data_folder import DataFolder, NodeReport
from contournode.storage.job_log import JobLog
from contournode.storage.tables import JobEvent

log = logging.getLogger(__name__)

GRACE_SECONDS = 3  # at a stop, for transfers in either direction to end by themselves


class Node:
    """Runs for the length of a `with` block."""

    def __init__(self, config: Config, factory: ContourerFactory) -> None:
        self.config = config
        self.data = DataFolder(config.data_dir)
        self._models = Models(factory, model_choices(config))
        self._watchers: list[Watcher] = []
        self._stopping = threading.Event()
        self._publishing = threading.Lock()
        self._published: NodeReport | None = None
        self._startup_error: ContournodeError | None = None

    def __enter__(self) -> Self:
        config, data = self.config, self.data
        self._destinations = destinations_of(config)
        with ExitStack() as stack:
            stack.enter_context(data.claimed())
            self.job_log = JobLog.upgraded(data.database)
            stack.callback(self.job_log.close)
            resume_deliveries(self.job_log, config.destination_names)
            make_missing_folders(config, data)
            intake = Intake(data, self.job_log)
            stack.callback(intake.comparer.close)
            self._watch_data_folder()
            self._listener = StorageScp(config, data, intake)
            stack.callback(self._listener.server_close)
            self.web = None
            if config.web:
                viewers = stack.enter_context(closing(Viewers()))
                self.web = WebServer(config.web, create_app(NodeView(config, data, self.job_log, self.health, viewers)))
                stack.callback(self.web.stop)
            address = config.listener.ae_title, config.listener.host, self._listener.port
            self.report = NodeReport(os.getpid(), *address, web_port=self.web.server_port if self.web else None)
            data.publish(self.report)
            self._build_loops(intake)
            log.info("Listening as %s on %s port %d.", *address)
            for thread in (self._listener.thread, *(loop.thread for loop in self._loops)):
                thread.start()
            stack.callback(self._stop)
            if self.web:
                self.web.thread.start()
                log.info("The status page is at %s", self.web.url)
                if Accounts(config).takes_shared_password:
                    log.info("Its password is in %s", password_file(config))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def raise_startup_error(self) -> None:
        """The listener does not wait for the models, so a mistake in them shows only after the start."""
        if self._startup_error:
            raise self._startup_error

    def health(self) -> Health:
        report = self.report
        worker = report.worker
        if worker == "ready" and not self._dispatcher.has_worker:
            worker = "starting" if self._dispatcher.has_stopped_worker else "restarting"
        is_listening = self._listener.thread.is_alive()
        checks = {
            "the worker cannot load the models": worker == "failing",
            "the worker is restarting": worker == "restarting",
            "the data folder was replaced or deleted, so restart the node": self.data.is_lost,
            "senders are turned away, since every association is in use": self._listener.is_locked_out,
            "the disk is full": self.data.free_mb() < self.config.storage.min_free_mb,
            "the listener is not running": not is_listening,
            "a watched folder cannot be read": not all(watcher.is_readable for watcher in self._watchers),
            **{f"the task '{loop.thread.name}' is failing": loop.is_failing for loop in self._loops},
        }
        problems = tuple(problem for problem, is_present in checks.items() if is_present)
        return Health(worker, is_listening, problems, report.model_version, report.device)

    def _build_loops(self, intake: Intake) -> None:
        config, data, job_log, stopping = self.config, self.data, self.job_log, self._stopping
        # The loops wake each other. Their intervals are for retries, and for changes made from the command line.
        senders = [
            Loop(f"send to {destination.name}", Sender(destination, data, job_log, stopping).step, 0.25, stopping)
            for destination in self._destinations
        ]

        def wake_senders() -> None:
            for sender in senders:
                sender.wake()

        self._dispatcher = Dispatcher(
            config,
            data,
            job_log,
            intake,
            self._models,
            stopping=stopping,
            on_worker=self._note,
            on_result=wake_senders,
        )
        contouring = Loop("contour", self._dispatcher.step, 0.5, stopping)
        quiet_seconds = config.listener.quiet_seconds
        completion = Completion(config, data, job_log, intake, quiet_seconds=quiet_seconds, on_queued=contouring.wake)
        retention = partial(delete_expired_images, data, job_log, intake, config.storage.keep_files_days)
        old_returns = partial(delete_expired_returns, data, job_log, config.storage.keep_files_days)
        self._corrections = Corrections(config, data, job_log, stopping)
        old_doses = partial(delete_expired_doses, data, job_log, config.storage.keep_files_days)
        self._doses = Doses(config, data, job_log, stopping)
        self._watchers = [Watcher(each, config, data, job_log, intake, stopping) for each in config.watched_folders]
        self._loops = [
            contouring,
            Loop("watch the data folder", self._watch_data_folder, 0.2, stopping),
            Loop("report to status", self._publish, 1, stopping),
            Loop("complete series", completion.step, 0.2, stopping),
            Loop("delete old images", retention, 2, stopping),
            Loop("delete old structure sets", old_returns, 60, stopping),
            Loop("measure corrections", self._corrections.step, 0.5, stopping),
            Loop("delete old doses", old_doses, 60, stopping),
            Loop("measure doses", self._doses.step, 1, stopping),
            *(Loop("watch a folder", watcher.step, 0.5, stopping) for watcher in self._watchers),
            *senders,
        ]
        if days := config.storage.keep_records_days:
            erasure = Erasure(data, job_log, intake, days)
            self._loops.append(Loop("erase old records", erasure.step, erasure.interval_seconds, stopping))
        if config.webhook:
            webhook = Webhook(config.webhook.url, config.listener.ae_title, data, job_log)
            self._loops.append(Loop("call the webhook", webhook.step, 1, stopping))

    def _watch_data_folder(self) -> bool:
        """Once it is lost, all work stops: the node would write a job log that no later start could find."""
        if not self.data.is_lost:
            with self.job_log.read() as session:
                self.data.renew_claim(session.scalar(select(func.max(JobEvent.id))) or 0)
        if self.data.is_lost:
            log.error("%s was replaced or deleted, so the node takes no more scans; restart it.", self.data.root)
            self._stopping.set()
        return False

    def _note(self, worker: Worker | ContournodeError) -> None:
        if isinstance(worker, Worker):
            log.info("The worker is ready, with model %s on %s.", worker.model_version, worker.device_name)
            self.report = replace(
                self.report, worker="ready", model_version=worker.model_version, device=worker.device_name
            )
        elif self.report.worker == "starting":
            self._startup_error = worker
        else:
            log.error("%s", worker)  # the node goes on receiving, and trying
            self.report = replace(self.report, worker="failing")
        self._publish()

    def _publish(self) -> bool:
        """Keep `contournode status` up to date."""
        with self._publishing, suppress(OSError):  # a full disk must not keep a worker from starting
            report = replace(self.report, problems=list(self.health().problems))
            if report != self._published and not self.data.is_lost:
                self.data.publish(report)
                self._published = report
        return False

    def _stop(self) -> None:
        self._stopping.set()
        for loop in self._loops:
            loop.wake()
        deadline = time.monotonic() + GRACE_SECONDS
        self._listener.stop(GRACE_SECONDS)
        self._join_loops(deadline)
        for destination in self._destinations:
            destination.interrupt()
        self._join_loops(time.monotonic() + 2)
        self._dispatcher.close()
        self._corrections.close()
        self._doses.close()
        log.info("Stopped.")

    def _join_loops(self, deadline: float) -> None:
        for loop in self._loops:
            loop.thread.join(max(0, deadline - time.monotonic()))


@logging_to_stderr(logging.INFO)
def serve(config: Config, factory: ContourerFactory) -> None:
    """Run a node until SIGTERM or SIGINT."""
    signals: list[int] = []  # not an Event, whose lock a handler could find taken by the thread that it interrupts
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    with Node(config, factory) as node:
        while not signals:
            node.raise_startup_error()
            time.sleep(0.1)
