"""A whole node in the test's own process, and a plain client for its page."""

import base64
import re
from dataclasses import dataclass
from email.message import Message
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlencode

from pydicom import uid
from pynetdicom import build_context

from contournode.service.logins.accounts import shared_password
from contournode.service.node import Node
from tests.service import peers
from tests.service.rigs import Rig
from tests.service.web.scene import SceneContourer

PASSWORD = "größer: als zwölf"


@dataclass
class Answer:
    status: int
    headers: Message
    text: str


def basic(password, name="anyone"):
    return "Basic " + base64.b64encode(f"{name}:{password}".encode()).decode()


def ask(connection, path, form=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items() if value is not None}
    if form:
        headers["Content-Type"] = "application/x-www-form-urlencoded"
    try:
        connection.request("GET" if form is None else "POST", path, urlencode(form or {}) or None, headers)
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode(errors="surrogateescape"))
    finally:
        connection.close()


class Served(Rig):
    def __init__(self, folder, toml="", port=0):
        super().__init__(folder, f"[web]\nport = {port}\n{toml}", "quiet_seconds = 0.1")

    def __enter__(self):
        self.node = Node(self.config, partial(SceneContourer, self.folder)).__enter__()
        self.port = self.node.web.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.password = shared_password(self.config)
        self.login = basic(self.password)
        return self

    def __exit__(self, *_):
        self.node.__exit__()

    def get(self, path, form=None, **headers):
        headers = {"Authorization": self.login, **headers}
        return ask(HTTPConnection("127.0.0.1", self.port, timeout=60), path, form, **headers)

    def press(self, job, button, **fields):
        return self.get(f"/jobs/{job['id']}/{button}", {"edition": self.edition(job), **fields}, Origin=self.url)

    def edition(self, job):
        return re.search(r'data-edition="(.*?)"', self.get(f"/jobs/{job['id']}").text)[1]

    def submit(self, images, state="done"):
        assert set(peers.send(self.node.report.port, images)) == {0}
        return self.wait_for(images, state)

    def send_back(self, rtstruct):
        contexts = [build_context(uid.RTStructureSetStorage, peers.UNCOMPRESSED)]
        assert peers.send(self.node.report.port, [rtstruct], contexts=contexts) == [0]
