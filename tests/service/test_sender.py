"""Destinations that are up, down, slow and refusing."""

import socket
import threading
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread, dcmwrite, uid
from pynetdicom import build_context, evt
from pynetdicom.dimse_primitives import C_STORE

from contournode.config import DestinationConfig
from contournode.formats.dicom.series import read_scan
from contournode.network.dimse import Requestor
from contournode.service.deliver.destinations import DicomDestination
from contournode.service.deliver.protocol import DeliveryError
from contournode.service.deliver.sender import resume_deliveries
from contournode.service.receive.negotiation import LOSSLESS_SYNTAXES
from tests.ct_files import make_stack, noise_hu, write_series
from tests.service.peers import PlanningSystem, free_port, series, storescp, wait_for, with_other_pixels
from tests.service.rigs import QUIET, Bench, destination


def contoured(bench, toml, images=None, **options):
    images = images or series()
    bench.configure(toml)
    bench.send(images, **options)
    bench.pass_time(QUIET)
    bench.contour()
    bench.resend(images)  # the dispatcher knows only the destinations that it was started with
    return images


def delivery(bench, images, name="tps"):
    return next(each for each in bench.job(images)["deliveries"] if each["destination"] == name)


@pytest.mark.slow
def test_with_no_destination_the_result_lands_in_a_folder(bench):
    images = series()
    bench.send(images)
    bench.finish()
    kept = Path(bench.job(images)["rtstruct_file"])
    assert (bench.data.results / kept.name).read_bytes() == kept.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("status", [0x0000, 0x0001, 0x0107, 0x0116, 0x0111, 0xB000, 0xB007, 0xB123])
def test_a_stored_result_is_done_and_its_association_released(bench, status):
    with PlanningSystem() as tps:
        tps.status = status
        images = contoured(bench, destination(tps.port))
        bench.deliver()
        assert bench.state(images) == "done"
        wait_for(lambda: tps.releases == 1)


@pytest.mark.slow
@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
def test_a_repeated_delivery_has_the_same_bytes_and_keeps_the_name(bench, syntax):
    with PlanningSystem(syntaxes=[syntax]) as tps:
        named = series(SpecificCharacterSet="ISO_IR 100", PatientName="Muñoz^Íñigo")
        images = contoured(bench, destination(tps.port), named)
        bench.deliver()
        bench.resend(images)
        bench.deliver()
    assert len(tps.raw) == 2 and tps.raw[0] == tps.raw[1]
    assert "Muñoz^Íñigo".encode("latin-1") in tps.raw[0]


@pytest.mark.slow
def test_retries_back_off_then_fail_and_a_resend_mends_only_what_is_missing(bench):
    down = PlanningSystem()
    with PlanningSystem() as up:
        images = contoured(bench, destination(down.port) + destination(up.port, "up"))
        attempts = []
        for _ in range(17):
            bench.deliver()
            attempts.append(delivery(bench, images)["attempts"])
            bench.now += 1
        assert [attempts.index(count) for count in range(1, 6)] == [0, 1, 3, 7, 15]
        assert (bench.state(images), len(up.raw)) == ("sending", 1)
        assert "connection refused" in bench.job(images)["reason"]
        bench.now += bench.config.destinations[0].give_up_seconds
        bench.deliver()
        assert bench.why(images) == ("failed", "not_delivered")
        assert "to tps" in bench.job(images)["reason"]
        with down:
            bench.resend(images)
            bench.deliver()
    assert (bench.state(images), down.raw) == ("done", up.raw)


@pytest.mark.slow
def test_delivery_resumes_by_itself_after_the_job_has_failed_unless_it_was_dismissed(bench):
    first, second = PlanningSystem(), PlanningSystem()
    toml = "".join(destination(tps.port, name, "give_up_seconds = 0") for name, tps in (("a", first), ("b", second)))
    wanted, dismissed = contoured(bench, toml), contoured(bench, toml)

    def a_minute_later():
        bench.now += 60
        bench.deliver()
        return bench.job(wanted)

    assert a_minute_later()["state"] == a_minute_later()["state"] == "failed"
    bench.cancel(dismissed)
    with first:
        job = a_minute_later()
        assert job["state"] == "failed" and "to b (" in job["reason"] and "a (" not in job["reason"]
    with second:
        job = a_minute_later()
    assert [event["state"] for event in job["timeline"][-3:]] == ["sending", "failed", "done"]
    assert [each.SOPInstanceUID for each in first.received + second.received] == [job["rtstruct_uid"]] * 2


@pytest.mark.slow
def test_a_receiver_that_has_the_ct_already_still_gets_the_result(bench):
    with PlanningSystem() as tps:
        tps.ae._servers[0].bind(evt.EVT_C_STORE, lambda event: tps._keep(event) or 0x0111 * ("Rows" in event.dataset))
        images = contoured(bench, destination(tps.port, keys="forward_ct = true"))
        bench.deliver()
    assert bench.state(images) == "done" and tps.received[-1].Modality == "RTSTRUCT"


@pytest.mark.slow
def test_each_refusal_is_named(bench):
    with PlanningSystem() as full, PlanningSystem(classes=[uid.CTImageStorage]) as ct_only, PlanningSystem() as strict:
        full.status = 0xA700
        strict.ae.require_calling_aet = ["SOMEONE_ELSE"]
        ports = {"full": full.port, "ct_only": ct_only.port, "strict": strict.port}
        images = contoured(bench, "".join(destination(port, name) for name, port in ports.items()))
        bench.deliver()
    assert "status A700" in delivery(bench, images, "full")["error"]
    assert "does not accept RT Structure Set" in delivery(bench, images, "ct_only")["error"]
    assert "calling ae title not recognised" in delivery(bench, images, "strict")["error"]


@pytest.mark.slow
def test_a_destination_that_never_answers_is_not_taken_to_have_stored(bench):
    with PlanningSystem() as tps:
        tps.answering.clear()
        images = contoured(bench, destination(tps.port, keys="timeout_seconds = 1"))
        bench.deliver()
    assert bench.state(images) == "sending"
    assert "no answer" in delivery(bench, images)["error"]


def test_an_answer_that_comes_early_is_kept_for_the_request_that_waits_for_it():
    with PlanningSystem() as tps:
        requestor = Requestor(DestinationConfig(ae_title="TPS", port=tps.port), "NODE")
        association = requestor.associate(contexts=[build_context(uid.CTImageStorage)])
        association.dimse.msg_queue.put(answer := (1, C_STORE()))
        assert association.dimse.get_msg(block=False) == (None, None)  # as pynetdicom's own thread asks
        assert association.dimse.get_msg(block=True) == answer
        association.release()


@pytest.mark.slow
def test_an_unreachable_destination_times_out_on_connecting(tmp_path):
    # A port whose backlog is full drops new connections in silence, as a firewall does.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as deaf, socket.create_connection(deaf.getsockname()):
        settings = DestinationConfig(ae_title="TPS", port=deaf.getsockname()[1], timeout_seconds=0.3)
        with pytest.raises(DeliveryError, match="timed out"):
            DicomDestination(settings, "NODE").send(write_series(tmp_path))


@pytest.mark.slow
def test_a_destination_that_stops_reading_times_out(tmp_path):
    files = write_series(tmp_path, make_stack((0, 3), rows=2048, columns=2048))
    resume = threading.Event()
    with PlanningSystem() as tps:
        tps.ae._servers[0].bind(evt.EVT_PDU_RECV, lambda event: event.pdu.pdu_type == 4 and resume.wait(60))
        settings = DestinationConfig(ae_title="TPS", port=tps.port, timeout_seconds=1)
        with pytest.raises(DeliveryError, match="no answer"):
            DicomDestination(settings, "NODE").send(files)
        assert not tps.raw
        resume.set()


@pytest.mark.slow
def test_late_slices_during_a_delivery_are_not_overruled_by_its_success(bench):
    images = series()
    with PlanningSystem() as tps:
        contoured(bench, destination(tps.port), images[:6])
        tps.answering.clear()
        sending = threading.Thread(target=bench.deliver)
        sending.start()
        wait_for(lambda: tps.raw)
        bench.send(images[6:])
        tps.answering.set()
        sending.join()
    assert bench.state(images) == "receiving"
    bench.finish()
    assert bench.job(images)["replaces_uid"] == tps.received[0].SOPInstanceUID


@pytest.mark.slow
def test_the_ct_is_forwarded_first_and_decompressed_if_need_be(bench):
    images = series()
    pixels = {image.SOPInstanceUID: image.pixel_array for image in images}
    for image in images:
        image.compress(uid.RLELossless, generate_instance_uid=False)
    contexts = [build_context(uid.CTImageStorage, uid.RLELossless)]
    with PlanningSystem(syntaxes=[uid.ImplicitVRLittleEndian]) as tps:
        contoured(bench, destination(tps.port, keys="forward_ct = true"), images, contexts=contexts)
        bench.deliver()
    assert [each.Modality for each in tps.received] == ["CT"] * 8 + ["RTSTRUCT"]
    assert all(np.array_equal(each.pixel_array, pixels[each.SOPInstanceUID]) for each in tps.received[:8])


def test_a_file_without_a_preamble_is_sent_and_one_that_cannot_be_converted_is_named(tmp_path):
    bare, big_endian = series()[:2]
    del bare.file_meta
    bare.preamble = None
    dcmwrite(tmp_path / "bare", bare, implicit_vr=True)
    big_endian.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    dcmwrite(tmp_path / "big", big_endian, enforce_file_format=True)
    with PlanningSystem() as tps, pytest.raises(DeliveryError, match="does not accept Explicit VR Big Endian"):
        settings = DestinationConfig(ae_title="TPS", port=tps.port)
        DicomDestination(settings, "NODE").send([tmp_path / "bare", tmp_path / "big"])
    assert [each.PixelData for each in tps.received] == [bare.PixelData]


def test_dcmtk_receives_the_ct_and_the_result(bench, tmp_path):
    with storescp(tmp_path) as port:
        images = contoured(bench, destination(port, keys="forward_ct = true"))
        bench.deliver()
    assert len(list(tmp_path.glob("CT.*"))) == 8
    assert dcmread(next(tmp_path.glob("RS.*"))).file_meta.TransferSyntaxUID == uid.ImplicitVRLittleEndian
    assert [dcmread(path).SOPInstanceUID for path in tmp_path.glob("RS.*")] == [bench.job(images)["rtstruct_uid"]]


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES, ids=str)
@pytest.mark.slow
def test_dcmtk_gets_each_syntax_uncompressed_with_its_values(tmp_path, syntax):
    files = write_series(tmp_path / "ct", stack := make_stack((0, 3), rows=32, columns=32), syntax=syntax)
    with storescp(tmp_path / "tps", "+xi") as port:
        DicomDestination(DestinationConfig(ae_title="TPS", port=port), "NODE").send(files)
    received = list((tmp_path / "tps").iterdir())
    assert not any(dcmread(file).file_meta.TransferSyntaxUID.is_compressed for file in received)
    assert np.array_equal(read_scan(received).hu, noise_hu(stack))


def test_a_destination_that_leaves_the_config_fails_visibly(bench):
    images = contoured(bench, destination(free_port(), "old"))
    bench.configure()
    resume_deliveries(bench.job_log, bench.config.destination_names)
    assert "no longer in the config" in bench.job(images)["reason"]
    bench.resend(images)
    bench.deliver()
    assert bench.state(images) == "done"


@pytest.mark.slow
def test_each_destination_gets_the_formats_that_it_asks_for(tmp_path):
    classes = (uid.RTStructureSetStorage, uid.SegmentationStorage)
    folder = '[[destinations]]\nfolder = "out"\nformats = ["seg"]\n'
    with PlanningSystem(classes=classes) as both, PlanningSystem(classes=classes) as usual:
        toml = destination(both.port, keys='formats = ["seg", "rtstruct"]') + destination(usual.port, "usual") + folder
        (tmp_path / "out").mkdir()
        with Bench(tmp_path, toml) as bench:
            bench.send(images := series())
            bench.finish()
            assert bench.state(images) == "done"
            assert [each.Modality for each in both.received] == ["RTSTRUCT", "SEG"]
            assert [each.Modality for each in usual.received] == ["RTSTRUCT"]
            assert [dcmread(file).Modality for file in (tmp_path / "out").glob("*.dcm")] == ["SEG"]

            with bench.row(images) as (_, job):
                job.result.seg_file_name = None  # as for a result from before the destination asked
            bench.resend(images)
            bench.deliver()
            assert bench.state(images) == "sending" and "this result has none" in delivery(bench, images)["error"]


@pytest.mark.slow
def test_a_folder_destination_replaces_only_its_own_unchanged_files(tmp_path):
    (share := tmp_path / "tps").mkdir()
    with Bench(tmp_path, '[[destinations]]\nfolder = "tps"\nforward_ct = true') as bench:
        bench.send(images := series(4))
        bench.finish()
        delivered = share / Path(bench.job(images)["rtstruct_file"]).name
        delivered.write_bytes(b"the physician's edits")
        for _ in range(2):
            bench.resend(images)
            bench.deliver()
        (beside,) = share.glob("*-copy*")
        assert delivered.read_bytes() == b"the physician's edits"
        assert dcmread(beside).SOPInstanceUID == bench.job(images)["rtstruct_uid"]

        edited = next(share.glob("*-ct-*"))
        edited.write_bytes(b"with a density override")
        bench.send(changed := list(map(with_other_pixels, images)))
        bench.finish()
        assert (bench.job(images)["cause"], edited.read_bytes()) == ("not_yet_delivered", b"with a density override")
        edited.unlink()
        bench.finish(60)
        assert bench.state(images) == "done"
        assert {dcmread(file).PixelData for file in share.glob("*-ct-*")} == {image.PixelData for image in changed}
