"""Contours each folder named on its standard input, and prints the times. `pipeline` runs it on any checkout.

With --replaying, the networks run for the first job only, and later jobs on the same scan are handed those answers.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from contournode.cli.process import tune_libraries


def main() -> None:
    tune_libraries()
    import torch

    from contournode import Contourer
    from contournode.model.network import Network

    predict, networks_seconds = Network.predict, list[float]()
    answers: list[Any] = []

    def timed(*arguments: Any, **options: Any) -> Any:
        started, turn = time.perf_counter(), len(networks_seconds)
        logits = answers[turn] if turn < len(answers) else predict(*arguments, **options)
        if "--replaying" in sys.argv and turn == len(answers):
            answers.append(logits)
        if logits.values.is_cuda:
            torch.cuda.synchronize()
        networks_seconds.append(time.perf_counter() - started)
        return logits

    Network.predict = timed  # type: ignore[method-assign]
    contourer = Contourer()
    for line in sys.stdin:
        networks_seconds.clear()
        with tempfile.TemporaryDirectory() as folder:
            started, cpu_started = time.perf_counter(), time.process_time()
            contourer.contour(line.rstrip("\n")).write_rtstruct(Path(folder) / "out.dcm")
            seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        figures = {
            "warm job, s": seconds,
            "outside the networks, s": seconds - sum(networks_seconds),
            "CPU time, s": cpu_seconds,
            "warm peak, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        }
        print(json.dumps([contourer.device_name, figures]), flush=True)


if __name__ == "__main__":
    main()
