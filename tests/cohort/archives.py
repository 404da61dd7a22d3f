"""Archives other than Orthanc: DCMTK's, and one that behaves as badly as PS3.4 lets it."""

import subprocess
import time
from contextlib import contextmanager

from pydicom import dcmread, uid
from pynetdicom import AE, evt, sop_class
from pynetdicom.dimse_primitives import C_MOVE

from contournode.config import PacsConfig
from tests.dose.files import item
from tests.needs import debian_tool
from tests.service.peers import DCMTK_ENVIRONMENT, _is_listening, free_port, wait_for

_LEVELS = {"STUDY": "StudyInstanceUID", "SERIES": "SeriesInstanceUID", "IMAGE": "SOPInstanceUID"}
_REQUIRED_KEYS = ("PatientID", "PatientName", "Modality", "InstanceNumber", *_LEVELS.values())


@contextmanager
def dcmqrscp(folder, files, move_port):
    """Yields its port."""
    folder.mkdir()
    port = free_port()
    (config := folder / "config").write_text(
        f"MaxPDUSize = 16384\nMaxAssociations = 16\n"
        f"HostTable BEGIN\ncohort = (CONTOURNODE, localhost, {move_port})\nHostTable END\n"
        f"VendorTable BEGIN\nVendorTable END\nAETable BEGIN\nARCHIVE {folder} R (200, 1024mb) ANY\nAETable END\n"
    )
    subprocess.run([debian_tool("dcmqridx"), folder, *files], check=True, env=DCMTK_ENVIRONMENT)
    command = [debian_tool("dcmqrscp"), "--quiet", "--config", config, str(port)]
    with subprocess.Popen(command, env=DCMTK_ENVIRONMENT) as process:
        try:
            wait_for(lambda: _is_listening(port))
            yield port
        finally:
            process.kill()


class SparingArchive:
    """It gives only the required keys, cuts every list short, and reports no progress during a C-MOVE."""

    def __init__(self, folder, *, most_matches=3, seconds_per_image=0.0):
        self._folder, self._most_matches, self._seconds = folder, most_matches, seconds_per_image
        self.sent, self.withheld, self.hang_ups = [], set(), 0
        self.port, self.move_port = free_port(), free_port()

    def settings(self, *, move=False, **keys):
        return PacsConfig(ae_title="ARCHIVE", port=self.port, move_port=self.move_port if move else None, **keys)

    def __enter__(self):
        self._ae = AE("ARCHIVE")
        for kind in ("Find", "Get", "Move"):
            self._ae.add_supported_context(getattr(sop_class, f"StudyRootQueryRetrieveInformationModel{kind}"))
        for kind in {uid.RTDoseStorage, *(each.SOPClassUID for each in self._matching(item()))}:
            self._ae.add_supported_context(kind, scu_role=True, scp_role=True)
            self._ae.add_requested_context(kind, "1.2.840.10008.1.2")
        handlers = [(evt.EVT_C_FIND, self._find), (evt.EVT_C_GET, self._get), (evt.EVT_C_MOVE, self._move)]
        self._ae.start_server(("127.0.0.1", self.port), block=False, evt_handlers=handlers)
        return self

    def __exit__(self, *_):
        self._ae.shutdown()

    def _matching(self, query):
        keys = [key for key in _REQUIRED_KEYS if query.get(key)]
        held = map(dcmread, sorted(self._folder.iterdir()))
        return [each for each in held if all(each.get(key) == query.get(key) for key in keys)]

    def _find(self, event):
        unique = _LEVELS[event.identifier.QueryRetrieveLevel]
        matches = {each.get(unique): each for each in self._matching(event.identifier)}
        for each in list(matches.values())[: self._most_matches]:
            yield 0xFF00, item(**{key: each.get(key) for key in _REQUIRED_KEYS if key in event.identifier})

    def _get(self, event):
        yield len(found := self._matching(event.identifier))
        for each in found:
            time.sleep(self._seconds)
            if self.hang_ups and len(found) > 1:
                self.hang_ups -= 1
                event.assoc.abort()
            if each.SOPInstanceUID in self.withheld:
                each.SOPClassUID = "1.2.9"  # which nobody accepts
            self.sent.append(each.Modality)
            yield 0xFF00, each

    def _move(self, event):
        dimse, send = event.assoc.dimse, event.assoc.dimse.send_msg
        dimse.send_msg = lambda message, context: (
            None if isinstance(message, C_MOVE) and message.Status == 0xFF00 else send(message, context)
        )
        yield "127.0.0.1", self.move_port
        yield from self._get(event)
