"""STOW-RS as a destination: Orthanc, and a scripted server for the answers that Orthanc never gives."""

import json
import threading
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from pydicom import Dataset, dcmread, uid

from contournode.config import Config, DestinationConfig
from contournode.service.checks.peers import check_destinations
from contournode.service.deliver.protocol import DeliveryError
from contournode.service.deliver.stow import StowDestination
from tests.ct_files import another_instance, make_images, make_stack, save_images
from tests.network.servers import http_server
from tests.orthanc import Orthanc
from tests.service.peers import free_port, series
from tests.service.test_sender import contoured, delivery


@pytest.fixture(scope="module")
def pacs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stow") / "pacs"
    with Orthanc(folder, dicomweb=True, login=("node", "sesame"), MaximumStorageSize=1) as pacs:  # MiB
        yield pacs


def entry(url, password_file, keys=""):
    return (
        f"[[destinations]]\nname = 'tps'\nurl = '{url}'\nusername = 'node'\npassword_file = '{password_file}'\n{keys}"
    )


def held(pacs, images):
    query = {"Level": "Instance", "Query": {"StudyInstanceUID": images[0].StudyInstanceUID}}
    return [pacs.fetch(f"/instances/{each}/file") for each in pacs.ask("/tools/find", json.dumps(query))]


def verdicts(**keys):
    return [each.verdict for each in check_destinations(Config(destinations=[keys]))]


@pytest.mark.slow
def test_a_result_waits_for_the_right_password_and_arrives_byte_for_byte(bench, pacs, tmp_path):
    (password := tmp_path / "password").write_text("wrong")
    named = series(SpecificCharacterSet="ISO_IR 100", PatientName="Muñoz^Íñigo", StudyInstanceUID=uid.generate_uid())
    images = contoured(bench, entry(pacs.url, password), named)
    bench.deliver()
    assert (bench.state(images), held(pacs, images)) == ("sending", []) and "401" in delivery(bench, images)["error"]
    password.write_text("sesame\n")
    for _ in range(2):
        bench.now += 60
        bench.deliver()
        assert bench.state(images) == "done"
        assert held(pacs, images) == [Path(bench.job(images)["rtstruct_file"]).read_bytes()]
        bench.resend(images)


@pytest.mark.slow
def test_a_ct_that_is_stored_in_part_holds_the_set_back_until_it_is_whole(bench, pacs, tmp_path):
    (password := tmp_path / "password").write_text("sesame")
    images = make_images(make_stack(range(0, 24, 3), rows=160, columns=160), StudyInstanceUID=uid.generate_uid())
    [filler] = save_images(tmp_path, [another_instance(series(PatientID="FILLER")[0], PixelData=bytes(750_000))])
    protection = f"/patients/{pacs.ask('/instances', filler.read_bytes())['ParentPatient']}/protected"
    pacs.fetch(protection, "1", "PUT")  # so that the archive cannot make room
    contoured(bench, entry(pacs.url, password, "forward_ct = true"), images)
    bench.deliver()
    modalities = [dcmread(BytesIO(each)).Modality for each in held(pacs, images)]
    assert bench.state(images) == "sending" and "RTSTRUCT" not in modalities and 0 < len(modalities) < 8
    pacs.fetch(protection, "0", "PUT")
    bench.now += 60
    bench.deliver()
    assert (bench.state(images), len(held(pacs, images))) == ("done", 9)


@pytest.mark.slow
def test_check_tells_a_working_service_from_a_wrong_password_path_or_port(pacs, tmp_path):
    (password := tmp_path / "password").write_text("sesame")
    login = {"username": "node", "password_file": password}
    assert verdicts(url=pacs.url, **login) == ["ok"]
    assert verdicts(url=pacs.url) == verdicts(url=f"{pacs.url}/x", **login) == ["failed"]
    assert verdicts(url=f"http://127.0.0.1:{free_port()}") == verdicts(url=pacs.url, token_file="absent") == ["failed"]


@pytest.mark.parametrize(("storing", "verdict"), [(400, "warning"), (403, "failed")])
def test_check_knows_an_account_that_may_only_store(storing, verdict):
    with http_server(lambda request: (403 if request.command == "GET" else storing, {}, b"")) as (url, _):
        assert verdicts(url=url) == [verdict]


def sent_in(request):
    return dcmread(BytesIO(request.body.partition(b"\r\n\r\n")[2].rpartition(b"\r\n--")[0]))


def answer(status, instance, **reason):
    item, response = Dataset(), Dataset()
    item.update({"ReferencedSOPInstanceUID": instance, **reason})
    setattr(response, "FailedSOPSequence" if "FailureReason" in reason else "ReferencedSOPSequence", [item])
    return status, {"Content-Type": "application/dicom+json; charset=utf-8"}, response.to_json().encode()


def send(files, respond, **keys):
    with http_server(respond) as (url, requests):
        StowDestination(DestinationConfig(url=url, **keys)).send(files)
    return requests


@pytest.mark.parametrize(
    ("status", "reason"), [(200, {}), (202, {"WarningReason": 0xB000}), (409, {"FailureReason": 0x0111})]
)
def test_success_a_warning_and_a_duplicate_count_as_delivered(tmp_path, status, reason):
    files = save_images(tmp_path, series(2))
    assert len(send(files, lambda request: answer(status, sent_in(request).SOPInstanceUID, **reason))) == 2


@pytest.mark.parametrize(
    "respond",
    [
        lambda instance: answer(202, instance, FailureReason=0xA700),
        lambda instance: answer(200, instance, FailureReason=0x0110),
        lambda instance: answer(409, instance, FailureReason=0xC122),
        lambda instance: answer(500, instance),
        lambda _: answer(200, "1.2.3"),
        lambda _: (200, {"Content-Type": "text/html"}, b"<p>Sign in"),
        lambda _: (200, {"Content-Type": "application/json"}, b"[1]"),
        lambda _: (200, {}, b""),
        lambda _: (302, {"Location": "/login"}, b""),
        lambda _: (409, {}, b"conflict"),
    ],
)
def test_nothing_else_does(tmp_path, respond):
    with pytest.raises(DeliveryError):
        send(save_images(tmp_path, series(2)), lambda request: respond(sent_in(request).SOPInstanceUID))


def test_a_server_that_never_answers_is_given_up(tmp_path):
    release = threading.Event()
    with http_server(lambda _: release.wait(30) and (200, {}, b"")) as (url, _):
        with pytest.raises(DeliveryError, match="timed out"):
            StowDestination(DestinationConfig(url=url, timeout_seconds=0.1)).send(save_images(tmp_path, series(2)))
        release.set()


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.RLELossless])
def test_a_refused_syntax_is_converted(tmp_path, syntax):
    def explicit_only(request):
        image = sent_in(request)
        is_explicit = image.file_meta.TransferSyntaxUID == uid.ExplicitVRLittleEndian
        return answer(200, image.SOPInstanceUID) if is_explicit else (415, {}, b"")

    [file, _] = save_images(tmp_path, series(2), syntax=syntax)
    _, second = send([file], explicit_only)
    assert np.array_equal(sent_in(second).pixel_array, dcmread(file).pixel_array)
