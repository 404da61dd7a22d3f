import io
import json

import pytest
from werkzeug.security import check_password_hash

from tests.cli.running import run


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_account_is_made_changed_and_removed_and_only_its_hash_is_kept(capsys, monkeypatch, tmp_path):
    file = tmp_path / "contournode-data" / "accounts.json"
    monkeypatch.setattr("sys.stdin", io.StringIO("her password\r\n"))
    run(capsys, "accounts", "add", "Dr Zoë")
    assert "her password" not in file.read_text() and file.stat().st_mode & 0o777 == 0o600
    assert check_password_hash(json.loads(file.read_text())[0]["hash"], "her password")
    assert "has an account" in run(capsys, "accounts", "add", "dr. zoë", status=1).err
    (tmp_path / "new").write_text("größer als acht\r\n", "utf-16")
    run(capsys, "accounts", "password", "dr zoë", "--password-file", "new")
    assert check_password_hash(json.loads(file.read_text())[0]["hash"], "größer als acht")
    assert json.loads(run(capsys, "accounts", "--json").out) == ["Dr Zoë"]
    assert "operate" in run(capsys, "accounts").out
    run(capsys, "accounts", "role", "dr zoë", "view")
    listed = [json.loads(run(capsys, "accounts", "--json", "--role", role).out) for role in ("view", "operate")]
    assert listed == [["Dr Zoë"], []]
    run(capsys, "accounts", "remove", "DR ZOË")
    assert "no account" in run(capsys, "accounts", "remove", "Dr Zoë", status=1).err
    trail = json.loads(run(capsys, "audit", "--json", "--kind", "account", "--since", "2001-01-01").out)
    assert [each["action"].split()[0] for each in trail] == ["made", "changed", "changed", "removed"]
    assert {(each["from"], each["job"]) for each in trail} == {("command line", None)}
    for other in (("--kind", "sign-in"), ("--until", "2001-01-01"), ("--who", "nobody at all"), ("--job", "1")):
        assert json.loads(run(capsys, "audit", "--json", *other).out) == []


@pytest.mark.parametrize(
    ("name", "password"),
    [("a:b", "long enough"), ("(shared password)", "long enough"), ("", "long enough"), ("a", "short")],
)
def test_a_name_or_a_password_that_could_not_sign_in_is_refused(capsys, monkeypatch, tmp_path, name, password):
    monkeypatch.setattr("sys.stdin", io.StringIO(password))
    run(capsys, "accounts", "add", name, status=2)
    assert not list(tmp_path.iterdir())
