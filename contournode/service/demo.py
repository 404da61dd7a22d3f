"""A round trip on loopback: a stand-in scanner sends to a real node, which delivers to a stand-in planning system."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydicom.uid import RTStructureSetStorage
from pynetdicom import AE, build_context, evt

from contournode import durable, own_files
from contournode.config import Config, DestinationConfig, ListenerConfig, StorageConfig
from contournode.errors import ContournodeError
from contournode.formats.dicom.completeness import why_not_a_slice
from contournode.formats.dicom.files import is_dicom, read_header
from contournode.formats.dicom.rtstruct_reader import read_rois
from contournode.formats.dicom.series import files_in, read_scan
from contournode.phantoms.thorax import write_phantom
from contournode.render.preview import save_preview
from contournode.service.deliver.destinations import DicomDestination
from contournode.service.deliver.protocol import DeliveryError
from contournode.service.logs import logging_to_stderr
from contournode.service.node import Node
from contournode.service.work.worker import ContourerFactory
from contournode.storage import reports
from contournode.storage.states import JobState
from contournode.storage.tables import Job


@dataclass(frozen=True)
class Demonstration:
    rtstruct: Path
    picture: Path
    volumes_ml: dict[str, float]
    notes: list[str]


@logging_to_stderr(logging.ERROR)
def run_demo(
    ct_folder: Path | None, output: Path, factory: ContourerFactory, *, say: Callable[[str], None]
) -> Demonstration:
    rtstruct, picture = output / "rtstruct.dcm", output / "contours.png"
    own_files.check(rtstruct, picture)
    if ct_folder is None:
        say(f"Drawing a thorax phantom in {output / 'phantom'}")
        with tempfile.TemporaryDirectory() as folder:
            phantom = {file.name: file.read_bytes() for file in write_phantom(Path(folder))}
        own_files.write_all(output / "phantom", phantom)
    files = files_in(ct_folder) if ct_folder else [output / "phantom" / name for name in phantom]
    scan = read_scan(files)  # for the picture, and to refuse a folder that does not hold exactly one series
    images = [file for file in files if is_dicom(file) and why_not_a_slice(read_header(file)) is None]
    durable.make_folder(output)

    with tempfile.TemporaryDirectory(prefix=".node-", dir=output) as data_dir, _planning_system(rtstruct) as port:
        config = Config(
            data_dir=Path(data_dir),
            listener=ListenerConfig(port=0, quiet_seconds=0.5),
            destinations=(DestinationConfig(ae_title="TPS", port=port, give_up_seconds=5),),
            storage=StorageConfig(min_free_mb=50),
        )
        with Node(config, factory) as node:
            say(f"Sending {len(images)} images by C-STORE to the node on port {node.report.port}")
            try:
                address = DestinationConfig(ae_title=node.report.ae_title, port=node.report.port)
                DicomDestination(address, "CTSIM").send(images)
            except DeliveryError as error:
                raise ContournodeError(
                    f"The node did not take the CT ({error}); check the disk and the files."
                ) from None
            say("Contouring")
            result = _wait_for_result(node)
            say(f"The planning system on port {port} has the structure set")
    with own_files.replacing(picture) as draft:
        save_preview(draft, scan, read_rois(rtstruct, scan))
    return Demonstration(rtstruct, picture, result["volumes_ml"], result["notes"])


@contextmanager
def _planning_system(rtstruct: Path) -> Iterator[int]:
    def keep(event: evt.Event) -> int:
        own_files.write(rtstruct, event.encoded_dataset())
        return 0

    ae = AE("TPS")
    contexts = [build_context(RTStructureSetStorage)]
    server = ae.start_server(("127.0.0.1", 0), False, evt_handlers=[(evt.EVT_C_STORE, keep)], contexts=contexts)
    assert server
    try:
        yield server.server_address[1]
    finally:
        ae.shutdown()


def _wait_for_result(node: Node) -> reports.Report:
    while True:  # the node's own deadlines end every job
        node.raise_startup_error()
        with node.job_log.read() as session:
            job = session.get_one(Job, 1)
            if job.state == JobState.DONE and job.result:
                return reports.describe(session, job, node.data)
            if job.state in (JobState.FAILED, JobState.SKIPPED):
                raise ContournodeError(job.reason_in_words())
        time.sleep(0.1)
