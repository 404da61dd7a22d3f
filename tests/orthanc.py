"""Debian's Orthanc, a real PACS, set up as docs/connect.md says."""

import json
import subprocess
from base64 import b64encode
from contextlib import closing
from http.client import HTTPConnection

from tests.needs import debian_file, debian_tool
from tests.service.peers import DCMTK_ENVIRONMENT, free_port, wait_for


class Orthanc:
    """With `dicomweb` it serves that at `url` too. With `login`, a name and a password, HTTP needs those."""

    def __init__(self, folder, node_port=11112, *, dicomweb=False, login=None, **settings):
        self._folder = folder
        self.dicom_port, self._http_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self._http_port}/dicom-web"
        self._headers = {"Authorization": f"Basic {b64encode(':'.join(login).encode()).decode()}"} if login else {}
        self._settings = {
            "StorageDirectory": str(folder),
            "HttpPort": self._http_port,
            "RemoteAccessAllowed": False,
            "DicomAet": "ORTHANC",
            "DicomPort": self.dicom_port,
            "DicomModalities": {"contournode": ["CONTOURNODE", "127.0.0.1", node_port]},
            # As strict as a clinic's: it talks only to those it knows, under its own title.
            "DicomCheckCalledAet": True,
            "DicomCheckModalityHost": True,
            "DicomAlwaysAllowEcho": False,
            "DicomAlwaysAllowStore": False,
            "SyncStorageArea": False,
            "Plugins": [debian_file("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")] if dicomweb else [],
            "AuthenticationEnabled": bool(login),
            "RegisteredUsers": dict([login] if login else []),
            **settings,
        }

    def __enter__(self):
        self._folder.mkdir()
        settings, log = self._folder / "orthanc.json", self._folder / "log"
        settings.write_text(json.dumps(self._settings))
        log.touch()
        command = [debian_tool("/usr/sbin/Orthanc"), f"--logfile={log}", settings]
        self._process = subprocess.Popen(command, env=DCMTK_ENVIRONMENT)
        try:
            wait_for(lambda: self._process.poll() is not None or "Orthanc has started" in log.read_text())
            assert self._process.poll() is None, log.read_text()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def fetch(self, path, body=None, method=None):
        with closing(HTTPConnection("127.0.0.1", self._http_port, timeout=120)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, body, self._headers)
            response = connection.getresponse()
            content = response.read()
        assert response.status == 200, content
        return content

    def ask(self, path, body=None):
        return json.loads(self.fetch(path, body))
