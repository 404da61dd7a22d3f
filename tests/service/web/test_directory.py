"""Signing in with a real directory."""

import signal

import pytest

from contournode.service.checks.logins import check_logins
from contournode.service.logins import authenticator
from contournode.service.logins.authenticator import UNKNOWN
from contournode.service.logins.sessions import DIRECTORY_RECHECK_SECONDS
from tests.certificates import write_certificate
from tests.needs import python_module
from tests.service.peers import free_port
from tests.service.web.site import Site, add_account, cheap_hash
from tests.slapd import BASE, NODE_DN, NODE_PASSWORD, Slapd, password_of

pytestmark = pytest.mark.slow

ANN = "ann", password_of("ann")


@pytest.fixture(autouse=True)
def _has_the_client(monkeypatch):
    python_module("ldap")
    monkeypatch.setattr(authenticator, "generate_password_hash", cheap_hash)


@pytest.fixture(scope="module")
def slapd(tmp_path_factory):
    with Slapd(tmp_path_factory.mktemp("slapd")) as slapd:
        yield slapd


def verdicts(site):
    return [each.verdict for each in check_logins(site.config) if each.subject == "directory"]


def assert_lets_nobody_in(site, cause):
    browser, script = site.browser(*ANN), site.script(*ANN)
    assert (browser.signed_in.status_code, browser.is_in, script.status_code) == (503, False, 503)
    *_, finding = check_logins(site.config)
    assert finding.verdict == "failed" and all(cause in each for each in (browser.signed_in.text, finding.detail))


@pytest.mark.parametrize("url", ["url", "plain_url"])
def test_a_person_has_the_highest_role_of_their_groups(slapd, tmp_path, url):
    site = Site(tmp_path, slapd.toml(url=getattr(slapd, url)))
    for typed, name, role in [("HOSPITAL\\Ann", "ann", "operate"), ("ZOË ", "Zoë", "review"), ("bo", "bo", "view")]:
        page = site.browser(typed, password_of(name)).open().text
        assert f'<bdi>{name}</bdi> <span class="role">{role}<' in page
    assert site.script(*ANN, "/audit").status_code == 200 and verdicts(site) == ["ok"]
    assert not (site.data.root / "web-password.txt").exists()


@pytest.mark.parametrize(
    ("name", "password", "status", "audited_as"),
    [
        ("ann", "a slip", 401, "ann"),
        ("ann", "", 401, "ann"),
        ("ann", "\0", 401, UNKNOWN),
        ("an*", ANN[1], 401, UNKNOWN),
        ("nobody", ANN[1], 401, UNKNOWN),
        ("visitor", password_of("visitor"), 403, "visitor"),
        ("twin", password_of("twin"), 503, UNKNOWN),
    ],
)
def test_nobody_else_is_let_in(slapd, tmp_path, name, password, status, audited_as):
    site = Site(tmp_path, slapd.toml())
    browser = site.browser(name, password)
    assert (browser.signed_in.status_code, browser.is_in, site.trail()) == (status, False, [(audited_as, "refusal")])


def test_while_it_is_down_only_local_accounts_sign_in_and_nobody_is_locked_out(tmp_path):
    slapd = Slapd(tmp_path)
    site = Site(tmp_path, "lockout_attempts = 1\n" + slapd.toml())
    add_account(site.config, "spare", "for emergencies")
    with slapd:
        at_work = site.browser(*ANN)
        assert site.script(*ANN).status_code == 200
    assert_lets_nobody_in(site, "connection refused")
    assert site.browser("spare", "for emergencies").is_in and at_work.is_in
    site.now += DIRECTORY_RECHECK_SECONDS + 1
    assert at_work.open().status_code == 503
    with slapd:
        assert at_work.is_in and site.browser(*ANN).is_in


def test_a_person_who_leaves_the_group_is_signed_out(tmp_path):
    import ldap

    with Slapd(tmp_path) as slapd:
        site = Site(tmp_path, slapd.toml())
        bo, admin = site.browser("bo", password_of("bo")), ldap.initialize(slapd.plain_url)
        assert bo.is_in
        admin.simple_bind_s(NODE_DN, NODE_PASSWORD)
        admin.modify_s(f"cn=students,{BASE}", [(ldap.MOD_DELETE, "memberUid", None)])
        site.now += DIRECTORY_RECHECK_SECONDS + 1
        assert bo.open().status_code == 303


@pytest.mark.parametrize("url", ["url", "plain_url"])
def test_a_server_that_hangs_is_given_up(tmp_path, url):
    with Slapd(tmp_path) as slapd:
        slapd.process.send_signal(signal.SIGSTOP)
        assert_lets_nobody_in(Site(tmp_path, slapd.toml(url=getattr(slapd, url), timeout_seconds=0.2)), "timed out")


def test_the_next_server_is_used_when_one_is_down(slapd, tmp_path):
    site = Site(tmp_path, slapd.toml(url=[f"ldaps://127.0.0.1:{free_port()}", slapd.url]))
    assert site.browser(*ANN).is_in and verdicts(site) == ["failed", "ok"]


@pytest.mark.parametrize("url", ["url", "plain_url"])
def test_a_certificate_must_be_from_the_authority_and_for_the_server(slapd, tmp_path, url):
    for ca in (str(write_certificate(tmp_path / "other.pem")), None):
        assert_lets_nobody_in(Site(tmp_path, slapd.toml(url=getattr(slapd, url), ca=ca)), "not trusted")
    with Slapd(tmp_path, address="127.0.0.2") as misnamed:
        assert_lets_nobody_in(Site(tmp_path, misnamed.toml(url=getattr(misnamed, url))), "not trusted")


def test_without_ca_the_systems_authorities_are_trusted(slapd, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(slapd.certificate))
    assert Site(tmp_path, slapd.toml(ca=None)).browser(*ANN).is_in


def test_no_password_goes_to_a_server_without_tls(tmp_path):
    with Slapd(tmp_path, tls=False) as slapd:
        assert_lets_nobody_in(Site(tmp_path, slapd.toml(url=slapd.plain_url)), "StartTLS")


def test_tls_before_version_1_2_is_refused(tmp_path):
    with Slapd(tmp_path, settings="TLSCipherSuite NORMAL:-VERS-ALL:+VERS-TLS1.1") as slapd:
        assert_lets_nobody_in(Site(tmp_path, slapd.toml()), "TLS failed")


def test_a_server_that_refuses_anonymous_binds_works(tmp_path):
    with Slapd(tmp_path, settings="disallow bind_anon") as slapd:
        assert Site(tmp_path, slapd.toml()).browser(*ANN).is_in


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"bind_dn": f"cn=Bo,{BASE}"}, "bind_dn"),
        ({"bind_dn": None, "bind_password_file": None}, "bind_dn"),
        ({"base_dn": f"ou=gone,{BASE}"}, "base_dn"),
    ],
)
def test_a_mistake_in_the_settings_is_named(slapd, tmp_path, changes, key):
    assert_lets_nobody_in(Site(tmp_path, slapd.toml(**changes)), key)


@pytest.mark.parametrize("changes", [{"view_groups": f"cn=typo,{BASE}"}, {"user_attribute": None}])
def test_check_finds_settings_under_which_people_would_only_be_refused(slapd, tmp_path, changes):
    assert verdicts(Site(tmp_path, slapd.toml(**changes))) == ["failed"]
