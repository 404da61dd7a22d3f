"""A destination whose sends a test holds open, so that anything can happen while a delivery is in flight."""

import queue
import threading
from contextlib import suppress

from pydicom import dcmread

from contournode.service.deliver.protocol import DeliveryError
from contournode.service.deliver.sender import Sender

ENDINGS = ("stored", "refused", "stored without an answer")


class Killed(BaseException):
    """The node dies before it can record the attempt."""


class GatedDestination:
    formats, forward_ct, give_up_seconds = ("rtstruct",), False, 100

    def __init__(self, bench, name):
        self.name, self.held, self.in_flight = name, {}, None  # held: Patient ID by RTSTRUCT UID
        self._sender = Sender(self, bench.data, bench.job_log, bench.stopping, lambda: bench.now)
        self._reports, self._endings = queue.Queue(), queue.Queue()

    def begin(self):
        """Return once a set is on its way, and say whether one was due."""
        threading.Thread(target=self._step, daemon=True).start()
        self.in_flight = self._next_report()
        return self.in_flight is not None

    def end(self, ending="stored"):
        if ending != "refused":
            self.held[self.in_flight.SOPInstanceUID] = self.in_flight.PatientID
        self._endings.put(ending)
        self.in_flight = self._next_report()

    def take_all(self):
        while self.in_flight or self.begin():
            self.end()

    def send(self, files):
        self._reports.put(dcmread(files[0]))
        ending = self._endings.get(timeout=120)
        if ending == "killed":
            raise Killed
        if ending != "stored":
            raise DeliveryError(ending)

    def _step(self):
        try:
            with suppress(Killed):
                self._sender.step()
            self._reports.put(None)
        except Exception as error:
            self._reports.put(error)

    def _next_report(self):
        if isinstance(report := self._reports.get(timeout=120), Exception):
            raise report
        return report
