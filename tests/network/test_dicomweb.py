"""The DICOMweb client's credentials, TLS and failures."""

from base64 import b64decode

import pytest
from pydicom import Dataset, FileMetaDataset

from contournode.config import DicomWebKeys, load_config
from contournode.errors import ConfigError
from contournode.network.dicomweb import DicomWebError, connect
from tests.network.servers import http_server
from tests.service.test_tls import keys  # noqa: F401


def no_studies(_request):
    return 200, {"Content-Type": "application/dicom+json"}, b"[]"


def search(**settings):
    with connect(DicomWebKeys(**settings), 10) as client:
        return client.search_for_studies(search_filters={"PatientID": "SECRET"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_credentials_come_from_their_file_at_each_request(tmp_path, encoding):
    secret = tmp_path / "secret"
    with http_server(no_studies) as (url, requests):
        with connect(DicomWebKeys(url=f"{url}/", token_file=secret), 10) as client:
            for token in ("first", "second"):
                secret.write_text(f"{token}\r\n", encoding)
                client.search_for_studies()
        secret.write_text("pä: ß€\n", encoding)
        search(url=url, username="node", password_file=secret)
    first, second, basic = (each.headers["Authorization"] for each in requests)
    assert (first, second, b64decode(basic[6:]).decode()) == ("Bearer first", "Bearer second", "node:pä: ß€")
    assert f"http://{requests[0].headers['Host']}{requests[0].path}" == f"{url}/studies"


@pytest.mark.parametrize("content", [None, "", "two\nlines"])
def test_an_unusable_secret_is_a_mistake_in_the_config(tmp_path, content):
    if content is not None:
        (tmp_path / "token").write_text(content)
    with http_server(no_studies) as (url, requests), pytest.raises(ConfigError):
        search(url=url, token_file=tmp_path / "token")
    assert not requests


def test_only_the_named_authority_and_name_are_trusted(keys):  # noqa: F811
    with http_server(no_studies, (keys / "peer.crt", keys / "peer.key")) as (url, _):
        assert search(url=url, tls={"ca": keys / "peer.crt"}) == []
        for tls in (None, {"ca": keys / "stranger.crt"}, {"ca": keys / "peer.crt", "server_name": "other.test"}):
            with pytest.raises(DicomWebError, match="not trusted"):
                search(url=url, tls=tls)


@pytest.mark.parametrize("status", [200, 302, 401, 404, 503])
def test_a_failure_is_tried_once_and_names_no_patient(status):
    with (
        http_server(lambda _: (status, {"Location": "/login"}, b"<html>SECRET")) as (url, requests),
        pytest.raises(DicomWebError) as caught,
    ):
        search(url=url)
    assert len(requests) == 1 and "SECRET" not in f"{caught.value}{caught.value.remedy}"


@pytest.mark.parametrize("section", ["destinations", "pacs"])
@pytest.mark.parametrize(
    "mistake",
    [
        "url = 'pacs/dicom-web'",
        "url = 'http://node:hunter2@pacs'",
        "url = 'http://pacs'\nae_title = 'PACS'",
        "url = 'http://pacs'\nusername = 'node'",
        "url = 'http://pacs'\ntls.ca = 'ca.pem'",
        "ae_title = 'PACS'\ntoken_file = 'token'",
    ],
)
def test_keys_that_do_not_go_together_are_refused(tmp_path, section, mistake):
    (tmp_path / "node.toml").write_text(f"[[{section}]]\n{mistake}")
    with pytest.raises(ConfigError) as caught:
        load_config(tmp_path / "node.toml")
    assert "hunter2" not in str(caught.value)


def test_a_dicomweb_destination_serves_as_a_pacs(tmp_path):
    (tmp_path / "node.toml").write_text("[[destinations]]\nurl = 'https://pacs:8443/rs'\ntoken_file = 'token'")
    pacs = load_config(tmp_path / "node.toml").pacs_named("pacs")
    assert (pacs.url, pacs.token_file) == ("https://pacs:8443/rs", tmp_path / "token")


def test_a_large_object_goes_in_one_piece_and_a_reply_can_be_streamed():
    dataset = Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID, dataset.EncapsulatedDocument = "1.2.3", "1.2.4", bytes(2_000_000)
    dataset.preamble, dataset.file_meta = bytes(128), FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2.1"

    def echo_what_was_stored(request):
        stored = requests[0]
        return (
            (200, {}, b"")
            if request is stored
            else (200, {"Content-Type": stored.headers["Content-Type"]}, stored.body)
        )

    with http_server(echo_what_was_stored) as (url, requests), connect(DicomWebKeys(url=url), 10) as client:
        client.store_instances([dataset])
        assert [len(each.EncapsulatedDocument) for each in client.iter_series("1.2", "1.3")] == [2_000_000]
    assert "Transfer-Encoding" not in requests[0].headers
