"""The page alone, with no node behind it, on a clock that the test moves."""

import re

from werkzeug.security import generate_password_hash

from contournode.config import load_config
from contournode.service.logins.accounts import Account, Accounts
from contournode.service.web.access import TAG_HEADER
from contournode.service.web.app import create_app
from contournode.service.web.node_view import Health, NodeView
from contournode.service.web.viewers import Viewers
from contournode.storage import audit
from contournode.storage.data_folder import DataFolder
from contournode.storage.job_log import JobLog


def cheap_hash(password):
    return generate_password_hash(password, "pbkdf2:sha256:1")


def add_account(config, name, password, role="operate"):
    Accounts(config).save(Account(name=name, role=role, hash=cheap_hash(password)))


class Site:
    def __init__(self, folder, toml=""):
        (folder / "node.toml").write_text(f"[web]\n{toml}")
        self.config, self.now = load_config(folder / "node.toml"), 0
        self.data = DataFolder(self.config.data_dir)
        self.data.root.mkdir(exist_ok=True)
        self.job_log = JobLog.upgraded(self.data.database)
        health = Health("ready", True, (), None, None)
        view = NodeView(self.config, self.data, self.job_log, lambda: health, Viewers())
        self.app = create_app(view, lambda: self.now)

    def script(self, name, password, path="/", method="GET"):
        headers = {"Origin": "http://localhost"}
        return self.app.test_client().open(path, method=method, auth=(name, password), headers=headers)

    def browser(self, name, password):
        browser = Browser(self.app.test_client())
        browser.signed_in = browser.post("/sign-in", username=name, password=password)
        return browser

    def trail(self, **wanted):
        with self.job_log.read() as session:
            entries = audit.list_entries(session, audit.AuditFilter(**wanted), limit=None)
        return [(each["who"], each["kind"]) for each in entries]


class Browser:
    """Sends the headers that a browser does."""

    def __init__(self, client):
        self.client, self.tag = client, "none yet"

    def open(self, path="/", **headers):
        headers = {"Accept": "text/html", "Sec-Fetch-Dest": "document", "Sec-Fetch-User": "?1", **headers}
        answer = self.client.get(path, headers={name: value for name, value in headers.items() if value})
        if found := re.search(r'data-session="(.*?)"', answer.text):
            self.tag = found[1]
        return answer

    def post(self, path, **form):
        headers = {"Accept": "text/html", "Sec-Fetch-Dest": "document", "Origin": "http://localhost"}
        return self.client.post(path, data=form, headers=headers)

    def fetch(self, path, method="GET"):
        headers = {"Sec-Fetch-Dest": "empty", "Origin": "http://localhost", TAG_HEADER: self.tag}
        return self.client.open(path, method=method, headers=headers)

    @property
    def is_in(self):
        return self.open().status_code == 200
