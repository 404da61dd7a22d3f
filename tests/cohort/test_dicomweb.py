"""Orthanc's DICOMweb, behind a gateway that asks for a token and fails as a test says."""

import re
from contextlib import contextmanager

import pytest
import requests

from contournode.config import PacsConfig
from contournode.errors import SourceLostError
from tests.cohort.stand_in import contoured, means, patient, problems, run
from tests.network.servers import http_server
from tests.orthanc import Orthanc

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    root = tmp_path_factory.mktemp("web")
    with Orthanc(root / "orthanc", dicomweb=True) as server:
        server.made = {patient_id: patient(root / "files", patient_id, 10) for patient_id in ("a", "123/45ü &x=1")}
        for path in (root / "files").iterdir():
            server.fetch("/instances", path.read_bytes())
        yield server


@pytest.fixture
def gateway(orthanc, tmp_path):
    (token := tmp_path / "token").write_text("t0ken\n")

    @contextmanager
    def serving(change):
        """`change(request, forward)` answers. `forward(more)` gives Orthanc's answer, with more in the query."""

        def answer(request):
            def forward(more=""):
                url = orthanc.url.removesuffix("/dicom-web") + request.path + more
                with requests.Session() as session:
                    session.trust_env = False
                    reply = session.get(url, headers={"Accept": request.headers["Accept"]}, timeout=60)
                return reply.status_code, {"Content-Type": reply.headers["Content-Type"]}, reply.content

            return change(request, forward) if request.headers["Authorization"] == "Bearer t0ken" else (401, {}, b"")

        with http_server(answer) as (url, asked):
            yield PacsConfig(url=url, token_file=token), asked

    return serving


def test_pages_of_any_size_are_followed_to_the_end(gateway, tmp_path):
    def one_at_a_time(request, forward):
        status, headers, body = forward("&limit=1" if "?" in request.path else "")
        return status, headers, re.sub(rb'"00201209"', b'"00201208"', body) if "?" in request.path else body

    with gateway(one_at_a_time) as (settings, asked):
        run(settings, tmp_path / "out", ["a"])
    assert means(tmp_path / "out") == {"a": "10.0"}
    assert any("offset=6" in request.path for request in asked)


def test_a_server_that_ignores_the_offset_and_takes_no_asterisk_still_gives_all(gateway, tmp_path):
    def plain(request, forward):
        request.path = re.sub(r"offset=\d+", "offset=0", request.path)
        return (406, {}, b"") if "*" in request.headers["Accept"] else forward()

    with gateway(plain) as (settings, _):
        run(settings, tmp_path / "out", ["a"])
    assert means(tmp_path / "out") == {"a": "10.0"}


@pytest.mark.parametrize("can_be_made_up", [True, False])
def test_a_series_that_comes_in_part_is_made_up_or_is_a_problem(gateway, orthanc, tmp_path, can_be_made_up):
    last = orthanc.made["a"].slices[-1].stem

    def without_the_last_slice(request, forward):
        status, headers, body = forward()
        if request.path.endswith(last) and not can_be_made_up:
            return 500, {}, b"Secretname"
        if request.path.endswith(orthanc.made["a"].series):
            boundary = body.split(b"\r\n")[0]
            return 206, headers, boundary.join(part for part in body.split(boundary) if last.encode() not in part)
        return status, headers, body

    with gateway(without_the_last_slice) as (settings, _):
        run(settings, tmp_path / "out", list(orthanc.made))
    assert list(means(tmp_path / "out")) == list(orthanc.made)[0 if can_be_made_up else 1 :]
    assert can_be_made_up or "did not send 1 of the files of the CT" in problems(tmp_path / "out")["a"]


def test_a_busy_server_or_a_cut_answer_is_waited_for_and_a_refused_token_stops_the_run(gateway, orthanc, tmp_path):
    waits, output = [], tmp_path / "out"

    def flaky(request, forward):
        status, headers, body = forward()
        if not waits and request.path.endswith(orthanc.made["a"].series):
            return status, headers | {"Content-Length": len(body)}, body[:2000]
        return (503, {}, b"") if len(waits) == 1 else (status, headers, body)

    with gateway(flaky) as (settings, _):
        run(settings, output, ["a"], sleep=waits.append)
        settings.token_file.write_text("expired")
        with pytest.raises(SourceLostError, match=r"401.*token_file"):
            run(settings, output, ["a"], sleep=waits.append)
    assert (waits, means(output), contoured(output)) == ([5, 30], {"a": "10.0"}, ["a"])
