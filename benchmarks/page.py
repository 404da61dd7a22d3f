"""CPU time of a job's page and its viewer: `python -m benchmarks.page CONFIG JOB...`, on a node that has done them."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from contournode.config import load_config
from contournode.render.slices import WINDOWS
from contournode.service.logins.accounts import shared_password
from contournode.service.web.app import create_app
from contournode.service.web.node_view import Health, NodeView
from contournode.service.web.viewer_process import layout, picture
from contournode.service.web.viewers import Viewers
from contournode.storage import actions
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog
from contournode.storage.spool import SeriesFolder

REPEATS = 10


def cpu_ms(*calls: Callable[[], object]) -> str:
    start = time.process_time()
    for call in calls:
        call()
    return f"{1000 * (time.process_time() - start) / len(calls):.0f} ms"


def main(config_file: Path, job_ids: list[int]) -> None:
    """It signs in with the shared password, so the node must have no accounts."""
    config = load_config(config_file)
    data = DataFolder(config.data_dir)
    job_log = JobLog.existing(data.database)
    assert job_log
    view = NodeView(config, data, job_log, lambda: Health("ready", True, (), None, None), Viewers())
    get = partial(create_app(view).test_client().get, auth=("", shared_password(config)))
    for job_id in job_ids:
        with job_log.read() as session:
            job = actions.find(session, job_id)
            assert job.result
            images, rtstruct = tuple(SeriesFolder(data, job).images()), data.rtstructs / job.result.file_name
        assert get(f"/jobs/{job_id}").status_code == 200
        print(f"Job {job_id}, {len(images)} slices\n  page", cpu_ms(*[partial(get, f"/jobs/{job_id}")] * REPEATS))
        print("  reading the scan", cpu_ms(partial(layout, None, images)))
        print("  reading the contours", cpu_ms(partial(layout, rtstruct, images)))
        for name, plane in json.loads(layout(rtstruct, images))["planes"].items():
            first = len(plane["positions_mm"]) // 2
            asked = [
                partial(picture, (rtstruct,), name, first + step, WINDOWS["soft"], images) for step in range(REPEATS)
            ]
            print(f"  one {name} slice", cpu_ms(*asked))


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(each) for each in sys.argv[2:]])
