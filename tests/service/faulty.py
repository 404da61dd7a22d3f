"""A contourer that misbehaves as a series' description asks: `python -m tests.service.faulty CONFIG` serves with it."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

from contournode.config import load_config
from contournode.errors import ConfigError, NotOurScanError
from tests.service.stand_in import StandInContourer


class OutOfMemoryError(RuntimeError):
    """Named and derived as torch's is."""


class FaultyContourer(StandInContourer):
    """Talks to the test through files in a folder."""

    def __init__(self, folder):
        self._folder = folder
        if (folder / "bad-model").exists():
            raise ConfigError("The model folder has no manifest; correct thoracic_model.")
        if (folder / "crash-once").exists():
            (folder / "crash-once").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        (folder / "worker.pid").write_text(str(os.getpid()))

    def think(self, scan):
        with (self._folder / "runs").open("a") as runs:
            print(scan.header.SeriesInstanceUID, file=runs)
        match scan.header.get("SeriesDescription"):
            case "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(120)
            case "out of memory":
                raise OutOfMemoryError("CUDA out of memory.")
            case "bug":
                raise KeyError(str(scan.header.PatientName))
            case "pelvis":
                raise NotOurScanError("The scan shows no thorax.")
            case "hold":
                (self._folder / "holding").touch()
                for _ in range(6000):
                    if (self._folder / "go").exists():
                        break
                    time.sleep(0.02)


if __name__ == "__main__":
    from contournode.service.node import serve

    path = Path(sys.argv[1])
    serve(load_config(path), partial(FaultyContourer, path.parent))
