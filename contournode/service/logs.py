"""The node's log, which names jobs and peers but no patient."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from pynetdicom import _config

from contournode.errors import explain
from contournode.formats.dicom.files import printable


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record).rstrip(), length=2000)


@contextmanager
def logging_to_stderr(level: int) -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("contournode")
    earlier_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    # The libraries' logs have no handler, and their warnings are dropped: both quote values from data sets.
    warnings.filterwarnings("ignore", module="pydicom|pynetdicom")
    _config.LOG_HANDLER_LEVEL = "none"
    threading.excepthook = lambda death: logger.error("A thread failed: %s", explain(death.exc_value or Exception()))
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier_level)
