"""Sessions, roles, the lockout and what the audit trail has of them."""

import csv
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from contournode.service.logins import authenticator
from contournode.service.logins.accounts import Accounts, shared_password
from contournode.service.logins.authenticator import SHARED, UNKNOWN
from contournode.service.logins.identity import Role
from tests.service.web.served import basic
from tests.service.web.site import Site, add_account, cheap_hash

ANN, BOB = ("Dr Ann", "her password"), ("bob", "his password")
MINUTE = 60


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr("contournode.service.logins.accounts.generate_password_hash", cheap_hash)
    monkeypatch.setattr(authenticator, "generate_password_hash", cheap_hash)
    site = Site(tmp_path)
    add_account(site.config, *ANN)
    add_account(site.config, *BOB, "view")
    return site


def test_a_person_is_led_through_the_sign_in_page_to_where_they_were_going(site):
    browser = site.browser("dr. ann", "a slip")
    assert browser.signed_in.status_code == 401 and 'value="dr. ann"' in browser.signed_in.text
    assert "WWW-Authenticate" not in browser.signed_in.headers and "a slip" not in browser.signed_in.text
    form = browser.open("/audit?kind=job").location
    assert browser.open(form).status_code == 200
    assert browser.post(form, username="dr. ann", password=ANN[1]).location == "/audit?kind=job"
    assert browser.open(form).location == "/audit?kind=job"
    assert site.trail() == [("Dr Ann", "refusal"), ("Dr Ann", "sign-in")]


@pytest.mark.parametrize("address", ["//other.example", "/\\other.example", "http://other.example", "/%09/x", ""])
def test_signing_in_leads_only_to_the_node(site, address):
    assert site.browser(*ANN).open(f"/sign-in?next={address}").location == "/"


def test_every_address_but_these_needs_a_login(site):
    client = site.app.test_client()
    open_to_all = set()
    for rule in site.app.url_map.iter_rules():
        path = re.sub("<path:filename>", "page.css", rule.rule)
        path = re.sub(r"<int:\w+>", "1", re.sub(r"<any\((\w+).*?>", r"\1", path))
        assert "<" not in path
        for method in rule.methods:
            if client.open(path, method=method, headers={"Origin": "http://localhost"}).status_code != 401:
                open_to_all.add(path)
    assert open_to_all == {"/sign-in", "/sign-out", "/healthz", "/metrics", "/static/page.css"}


def test_signing_out_ends_the_session_at_the_node(site):
    browser, elsewhere = site.browser(*ANN), site.browser(*ANN)
    cookie = browser.client.get_cookie("contournode-")
    browser.post("/sign-out")
    browser.client.set_cookie(cookie.key, cookie.value)
    assert not browser.is_in and elsewhere.is_in
    assert browser.open(Authorization=basic(*ANN[::-1])).status_code == 303


def test_polling_and_reloading_do_not_put_off_the_idle_time_but_a_person_does(site):
    idle, busy = site.browser(*ANN), site.browser(*BOB)
    assert idle.is_in and busy.is_in
    site.now = 14 * MINUTE
    assert idle.fetch("/").status_code == idle.open(**{"Sec-Fetch-User": None}).status_code == 200
    assert idle.fetch("/session").json["seconds_left"] == MINUTE
    assert busy.fetch("/session", "POST").json["seconds_left"] == 15 * MINUTE
    site.now = 15 * MINUTE
    assert (idle.fetch("/").status_code, idle.is_in, busy.is_in) == (401, False, True)
    while busy.fetch("/session", "POST").status_code == 200:
        site.now += 10 * MINUTE
    assert site.now == 12 * 60 * MINUTE + 5 * MINUTE
    assert [who for who, _ in site.trail(kind="sign-in")] == ["Dr Ann", "bob", "Dr Ann", "bob"]


def test_a_page_does_nothing_in_the_name_of_the_next_person(site):
    browser = site.browser(*BOB)
    browser.open()
    browser.post("/sign-in", username=BOB[0], password=BOB[1])
    assert browser.fetch("/").status_code == 200
    browser.post("/sign-in", username=ANN[0], password=ANN[1])
    assert browser.fetch("/").status_code == 401
    assert browser.post("/jobs/1/retry", session=browser.tag).location == "/sign-in"


def test_a_change_to_an_account_reaches_its_open_sessions(site):
    ann, bob, accounts = site.browser(*ANN), site.browser(*BOB), Accounts(site.config)
    accounts.save(accounts.named("Dr Ann").model_copy(update={"role": Role.REVIEW}))
    assert ann.open("/audit").status_code == 403 and site.script(*ANN).status_code == 200
    add_account(site.config, "Dr Ann", "a new password")
    accounts.remove(accounts.named("bob"))
    assert not ann.is_in and not bob.is_in
    assert site.script(*ANN).status_code == site.script(*BOB).status_code == 401


@pytest.mark.parametrize(
    ("role", "allowed"),
    [("view", 3), ("review", 4), ("operate", 9)],
)
def test_each_role_may_do_its_part_and_that_of_those_below(site, role, allowed):
    add_account(site.config, "cy", "a password", role)
    requests = ["GET /", "GET /jobs/1", "POST /search", "POST /jobs/1/score", "GET /audit", "GET /audit.csv"]
    requests += [f"POST /jobs/1/{action}" for action in ("retry", "resend", "cancel")]
    refused = [site.script("cy", "a password", *each.split()[::-1]).status_code == 403 for each in requests]
    assert refused == [False] * allowed + [True] * (len(requests) - allowed)
    assert site.trail() == [("cy", "sign-in"), *[("cy", "refusal")] * sum(refused)]


def test_accounts_from_before_there_were_roles_may_do_everything(site):
    (site.data.root / "accounts.json").write_text(json.dumps({"old": cheap_hash("old password")}))
    assert site.script("old", "old password", "/audit").status_code == 200
    add_account(site.config, *BOB, "view")
    assert site.script("old", "old password", "/audit").status_code == 200


def test_the_first_account_ends_the_shared_password_for_good(tmp_path):
    site = Site(tmp_path)
    shared, accounts = ("anyone", shared_password(site.config)), Accounts(site.config)
    browser = site.browser(*shared)
    assert browser.is_in and site.script(*shared).status_code == 200
    add_account(site.config, *ANN)
    assert not browser.is_in and site.script(*shared).status_code == 401
    accounts.remove(accounts.named("Dr Ann"))
    assert site.script(*shared).status_code == 401


@pytest.mark.parametrize("name", ["bob", "nobody"])
def test_wrong_passwords_make_that_name_wait_and_nobody_else(site, name):
    at_work = site.browser(*BOB)
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda spelt: site.script(spelt, "a guess").status_code, [name, name.upper()] * 8)
    assert sorted(answers) == [401] * 10 + [429] * 6
    assert site.browser(name, BOB[1]).signed_in.status_code == 429
    assert site.script(*ANN).status_code == 200 and at_work.is_in
    assert site.trail(kind="refusal") == [("bob" if name == "bob" else UNKNOWN, "refusal")] * 10
    site.now += 5 * MINUTE
    assert site.script(*BOB).status_code == 200


def test_people_change_their_own_password_if_they_know_it_and_stay_signed_in_only_there(site):
    here, elsewhere = site.browser(*BOB), site.browser(*BOB)
    mistakes = [("a slip", "a new one", "a new one"), (BOB[1], "a new one", "a new two"), (BOB[1], "short", "short")]
    for old, new, again in mistakes:
        assert here.post("/password", old=old, new=new, again=again).status_code == 400
    assert elsewhere.is_in
    assert here.post("/password", old=BOB[1], new="a new one", again="a new one").status_code == 200
    assert here.is_in and not elsewhere.is_in
    assert (site.script(*BOB).status_code, site.script("bob", "a new one").status_code) == (401, 200)
    assert site.trail(kind="account") == [("bob", "account")] and Accounts(site.config).named("bob").role == "view"


def test_a_new_password_ends_the_wait(site):
    for _ in range(10):
        site.script("bob", "a guess")
    add_account(site.config, "bob", "a new password")
    assert site.script("bob", "a new password").status_code == 200


def test_the_shared_password_cannot_be_guessed_under_ever_new_names(tmp_path):
    site = Site(tmp_path, "lockout_attempts = 2")
    assert [site.script("bob", "a guess").status_code for _ in range(3)] == [401, 401, 429]
    assert site.script("ann", shared_password(site.config)).status_code == 200
    assert [site.script(f"name {n}", "a guess").status_code for n in range(19)] == [401] * 18 + [429]
    assert set(site.trail(kind="refusal")) == {(SHARED, "refusal")}


def test_the_audit_trail_is_filtered_on_the_page_and_in_its_download(site):
    site.script("bob", "a guess")
    site.script(*BOB)
    ann = site.browser(*ANN)
    page = ann.open("/audit?who=BO&kind=refusal&since=2001-01-01").text
    assert page.count('<td class="time">') == 1 and "wrong password" in page
    rows = csv.DictReader(ann.open("/audit.csv?kind=sign-in").data.decode("utf-8-sig").splitlines())
    assert [(row["who"], row["from"]) for row in rows] == [("bob", "127.0.0.1"), ("Dr Ann", "127.0.0.1")]
    assert '<td class="time">' not in ann.open("/audit?until=2001-01-01").text
