"""What the port accepts, from whom, and how safely."""

import errno
import os
import socket
import struct
import time
import tracemalloc
import zlib
from contextlib import ExitStack
from pathlib import Path

import pytest
from pydicom import Dataset, dcmread, uid
from pynetdicom import _config, build_context, evt
from pynetdicom.dimse_primitives import C_FIND
from pynetdicom.dsutils import encode, split_dataset

from contournode.formats.dicom import limits
from contournode.formats.dicom.rtdose import PLAN_CLASSES
from contournode.formats.dicom.series import read_scan
from contournode.service.receive.storage_scp import GIVE_WAY_SECONDS, MAX_UNASSOCIATED
from tests.ct_files import another_instance, as_enhanced, make_images, make_stack, save_images
from tests.service.peers import UNCOMPRESSED, associate, dcmtk, series, store, wait_for
from tests.service.rigs import LONG, Bench
from tests.service.stand_in import checksum

STORESCU_OPTIONS = {
    uid.ImplicitVRLittleEndian: ["-xi"],
    uid.ExplicitVRLittleEndian: ["-xe"],
    uid.DeflatedExplicitVRLittleEndian: ["-xd"],
    uid.RLELossless: ["-xr"],
    uid.JPEGLosslessSV1: ["-xs"],
    uid.JPEGLSLossless: ["-xt"],
    uid.JPEG2000Lossless: ["-xv"],
}


def data_set_bytes(path):
    return path.read_bytes()[split_dataset(path)[1] :]


def is_closed(connection):
    connection.settimeout(10)
    try:
        return not all(connection.recv(4096) for _ in range(100))
    except ConnectionError:
        return True


def test_dcmtk_gets_an_echo(bench):
    assert dcmtk("echoscu", bench.port).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("syntax", STORESCU_OPTIONS, ids=lambda syntax: syntax.keyword)
def test_dcmtk_can_send_each_syntax(bench, tmp_path, syntax):
    images = make_images(make_stack(rows=32, columns=32))
    files = save_images(tmp_path, images, syntax=syntax)
    assert dcmtk("storescu", bench.port, *STORESCU_OPTIONS[syntax], *files).returncode == 0
    bench.finish()
    assert {dcmread(path).file_meta.TransferSyntaxUID for path in bench.spooled(images)} == {syntax}
    drawn = dcmread(bench.job(images)["rtstruct_file"]).StructureSetROISequence[0]
    assert checksum(read_scan(files).hu) in drawn.ROIDescription


def test_enhanced_ct_is_contoured(bench, tmp_path):
    images = [as_enhanced(series())]
    assert dcmtk("storescu", bench.port, "-R", *save_images(tmp_path, images)).returncode == 0
    bench.finish()
    assert bench.state(images) == "done"


@pytest.mark.parametrize("sop_class", PLAN_CLASSES)
def test_every_kind_of_plan_is_stored(bench, sop_class):
    plan = another_instance(series()[0], SOPClassUID=sop_class, Modality="RTPLAN", RTPlanLabel="Breast")
    del plan.PixelData
    assert bench.send([plan], contexts=[build_context(sop_class, UNCOMPRESSED)]) == [0]


def test_a_lossless_syntax_is_chosen_over_a_lossy_one(bench):
    offer = build_context(uid.CTImageStorage, [uid.JPEGBaseline8Bit, uid.JPEG2000, uid.ExplicitVRLittleEndian])
    association = associate(bench.port, contexts=[offer])
    assert association.accepted_contexts[0].transfer_syntax == [uid.ExplicitVRLittleEndian]
    association.release()


def test_a_ct_that_can_come_only_in_a_refused_syntax_is_logged(bench, caplog):
    lossy, plain = (build_context(uid.CTImageStorage, each) for each in (uid.JPEGBaseline8Bit, UNCOMPRESSED))
    bench.send(series(), contexts=[lossy, plain])
    assert "Refused" not in caplog.text
    for offer in ([lossy], [lossy, plain]):  # the second is from a sender that turns out unable to convert
        caplog.clear()
        bench.send([], contexts=offer)
        assert "Refused CT from 'CTSIM' at 127.0.0.1 in the transfer syntax JPEG Baseline" in caplog.text


def test_a_refusal_reaches_a_sender_that_takes_only_tiny_pdus(bench):
    image = series()[0]
    del image.SeriesInstanceUID
    association = associate(bench.port, max_pdu=32)
    lengths = []
    association.bind(evt.EVT_PDU_RECV, lambda event: lengths.append(event.pdu.pdu_length))
    answer = association.send_c_store(image)
    association.release()
    assert (answer.Status, max(lengths)) == (0xC000, 32)
    assert answer.ErrorComment.startswith("An image has no usable Series Instance UID")


def test_a_request_of_another_service_aborts_the_association(bench):
    association = associate(bench.port)
    query = C_FIND()
    query.MessageID, query.AffectedSOPClassUID = 1, uid.CTImageStorage
    association.dimse.send_msg(query, association.accepted_contexts[0].context_id)
    wait_for(lambda: association.is_aborted)
    bench.wait_until_alone()
    assert not list(bench.data.scratch.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("character_set", [b"ISO_IR 192", b"ISO IR 192", b"NO SUCH CS"])
def test_bytes_are_stored_as_received(bench, tmp_path, monkeypatch, character_set):
    images = series(SpecificCharacterSet="ISO_IR 192", PatientName="Muñoz^王")
    files = save_images(tmp_path, images)
    for file in files:
        file.write_bytes(file.read_bytes().replace(b"ISO_IR 192", character_set))
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)  # the sender's files go out untouched
    assert set(bench.send(files)) == {0}
    bench.finish()
    assert sorted(map(data_set_bytes, bench.spooled(images))) == sorted(map(data_set_bytes, files))
    assert "Muñoz^王".encode() in Path(bench.job(images)["rtstruct_file"]).read_bytes()


def test_success_is_sent_only_after_the_file_and_its_name_are_synced(bench, monkeypatch):
    synced, fsync = [], os.fsync

    def slow_fsync(descriptor):
        fsync(descriptor)
        time.sleep(0.05)  # time enough for an answer that did not wait to get ahead
        synced.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", slow_fsync)
    images = series()
    association = associate(bench.port)
    assert store(association, images[:1]) == [0]
    when_answered = synced.copy()
    association.release()
    (file,) = bench.spooled(images)
    assert when_answered == [path.stat().st_ino for path in (file, bench.data.spool, file.parent)]


def test_an_image_that_cannot_be_synced_is_refused_and_not_kept(bench, monkeypatch):
    def failing_fsync(_descriptor):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", failing_fsync)
    images = series()
    assert bench.send(images[:1]) == [0xA700]
    assert not bench.spooled(images) and not list(bench.data.scratch.iterdir())


def test_a_disk_that_turns_read_only_answers_a700_and_the_series_is_not_complete(bench, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    images = series()
    association = associate(bench.port)
    store(association, images[:6])
    with monkeypatch.context() as patch:
        for call in ("open", "unlink"):  # which fails there even for a file that does not exist
            patch.setattr(os, call, refuse)
        assert store(association, images[6:]) == [0xA700] * 2
    association.release()
    bench.finish(LONG)
    assert bench.state(images) == "failed"


@pytest.mark.slow
def test_a_full_disk_answers_a700_and_the_series_is_not_complete(bench, monkeypatch):
    images = series()
    association = associate(bench.port)
    store(association, images[:6])
    with monkeypatch.context() as patch:
        patch.setattr(bench.data, "free_mb", lambda: bench.config.storage.min_free_mb - 1)
        assert store(association, images[6:]) == [0xA700] * 2
    association.release()
    assert (len(bench.spooled(images)), list(bench.data.scratch.iterdir())) == (6, [])
    bench.finish(LONG)
    assert bench.state(images) == "failed"
    assert "disk" in bench.job(images)["reason"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_dicom_value_steers_a_path(bench):
    images = series(SeriesInstanceUID="../../../escaped", StudyInstanceUID="/tmp/x", PatientID="../..")
    images[0].SOPInstanceUID = "../../escaped.dcm"
    assert set(bench.send(images)) == {0}
    assert {path.resolve().parent.parent for path in bench.spooled(images)} == {bench.data.spool}
    assert not list(bench.folder.parent.rglob("*escaped*"))


def test_an_image_without_a_series_is_refused_and_fails_the_rest(bench):
    images = series()
    del images[-1].SeriesInstanceUID
    assert bench.send(images) == [0] * 7 + [0xC000]
    bench.finish(LONG)
    assert "Series Instance UID" in bench.job(images)["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("syntax", ["-xe", "-xd"], ids=["large", "inflates to large"])
def test_an_image_past_the_size_limit_is_refused_in_little_memory(bench, tmp_path, syntax):
    huge = another_instance(series()[0], PixelData=bytes(limits.MAX_SINGLE_FRAME_BYTES + 2))
    files = save_images(tmp_path, [huge])
    tracemalloc.start()
    answer = dcmtk("storescu", bench.port, "-v", syntax, *files)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "CannotUnderstand" in answer.stderr + answer.stdout
    assert peak_bytes < limits.MAX_SINGLE_FRAME_BYTES / 2
    bench.wait_until_alone()
    bench.pass_time(LONG)
    assert (bench.state([huge]), bench.spooled([huge])) == ("failed", [])
    assert "limit of 32 MiB" in bench.job([huge])["reason"]


@pytest.mark.parametrize("attributes", [{"Rows": 65535, "Columns": 65535}, {"NumberOfFrames": 10_000}])
@pytest.mark.parametrize("is_enhanced", [False, True])
def test_a_huge_matrix_or_frame_count_gets_c000(bench, attributes, is_enhanced):
    image = as_enhanced(series()) if is_enhanced else series()[0]
    assert bench.send([another_instance(image, **attributes)]) == [0xC000]
    bench.pass_time(LONG)
    assert "the limit is" in bench.job([image])["reason"] and not bench.spooled([image])


def send_as_is(bench, monkeypatch, path):
    meta = split_dataset(path)[0]
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)
    tracemalloc.start()
    try:
        context = build_context(meta.MediaStorageSOPClassUID, meta.TransferSyntaxUID)
        return bench.send([path], contexts=[context]), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("sop_class", [uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.RTStructureSetStorage])
def test_a_deflated_million_of_empty_items_gets_c000(bench, tmp_path, monkeypatch, sop_class):
    image = another_instance(series()[0], SOPClassUID=sop_class, PixelData=b"")
    del image.PixelData
    (path,) = save_images(tmp_path, [image], syntax=uid.DeflatedExplicitVRLittleEndian)
    items = struct.pack("<HHI", 0xFFFE, 0xE000, 0) * 10**6
    sequence = struct.pack("<HH2s2xI", 0x5200, 0x9230, b"SQ", len(items)) + items
    deflated = zlib.compress(zlib.decompress(data_set_bytes(path), -15) + sequence, wbits=-15)
    path.write_bytes(path.read_bytes()[: split_dataset(path)[1]] + deflated + bytes(len(deflated) % 2))
    statuses, peak_bytes = send_as_is(bench, monkeypatch, path)
    assert statuses == [0xC000] and peak_bytes < 60 * limits.MIB


def test_a_huge_element_in_any_class_gets_c000_and_is_never_in_memory(bench, tmp_path):
    image = another_instance(series()[0], SOPClassUID=uid.SecondaryCaptureImageStorage)
    image.private_block(0x0009, "HUGE", create=True).add_new(1, "OB", bytes(limits.MAX_HEADER_BYTES + 2))
    files = save_images(tmp_path, [image])
    tracemalloc.start()
    answer = dcmtk("storescu", bench.port, "-v", *files)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "CannotUnderstand" in answer.stderr + answer.stdout and peak_bytes < limits.MAX_HEADER_BYTES / 4


def test_a_series_past_the_slice_limit_is_refused(bench, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SLICES", 6)
    images = series()
    assert bench.send(images) == [0] * 6 + [0xC000] * 2
    bench.finish(LONG)
    assert "limit of 6 images" in bench.job(images)["reason"]


@pytest.mark.parametrize("greeting", [b"GET / HTTP/1.1\r\n\r\n", struct.pack(">BBL", 1, 0, 2**32 - 1)])
def test_what_is_not_dicom_is_hung_up_on(bench, greeting):
    with socket.create_connection(("127.0.0.1", bench.port)) as connection:
        connection.sendall(greeting)
        assert is_closed(connection)
    assert dcmtk("echoscu", bench.port).returncode == 0


def item(kind, value):
    return struct.pack(">BxH", kind, len(value)) + value


def association_request(called=b"CONTOURNODE     ", calling=b"CTSIM           ", sub_items=b"", items=b""):
    context = item(0x20, b"\1\0\0\0" + item(0x30, uid.CTImageStorage.encode()) + item(0x40, b"1.2.840.10008.1.2"))
    user = item(0x50, item(0x51, struct.pack(">I", 16384)) + item(0x52, b"1.2.3") + sub_items)
    body = b"\0\1\0\0" + called + calling + bytes(32) + item(0x10, b"1.2.840.10008.3.1.1.1") + context + user + items
    return struct.pack(">BxI", 1, len(body)) + body


def answer_to_request(port, **oddities):
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        connection.sendall(association_request(**oddities))
        return {b"\2": "accepted", b"\3": "rejected", b"\7": "aborted"}[connection.recv(1)]


@pytest.mark.parametrize(
    "oddity",
    [
        {"called": b"CONTOURNODE".ljust(16, b"\0"), "calling": b"CTSIM\0leftovers!"},
        {"sub_items": item(0x55, b"SCANNER \xe9\0 with a long name")},
        {"sub_items": item(0x5F, b"unknown") + item(0x58, b"")},
        {"items": item(0x60, b"unknown")},
    ],
    ids=["titles", "version name", "sub-items", "item"],
)
def test_a_request_with_odd_padding_or_unknown_items_is_accepted(bench, oddity):
    assert answer_to_request(bench.port, **oddity) == "accepted"


@pytest.mark.parametrize(
    ("fault", "words"), [({"calling": bytes(16)}, "calling ae title"), ({"items": b"\x20\0\1\0"}, "item 20h is longer")]
)
def test_a_request_that_cannot_be_decoded_is_logged_with_its_own_cause(bench, caplog, fault, words):
    assert answer_to_request(bench.port, **fault) == "aborted"
    (said,) = (record.getMessage() for record in caplog.records if record.name.startswith("contournode"))
    assert words in said.lower() and "TLS" not in said


def store_command(**values):
    command = Dataset()
    command.update({"AffectedSOPClassUID": uid.CTImageStorage, "AffectedSOPInstanceUID": "1.2.3", "Priority": 0})
    command.update({"CommandField": 1, "MessageID": 1, "CommandDataSetType": 0, **values})
    return b"\3" + encode(command, True, True)


@pytest.mark.parametrize(
    ("context_id", "fragments"),
    [
        (1, [b"\2data without a command"]),
        (1, [b"\3not a command"]),
        (1, [b""]),
        (1, [b"\1" + bytes(40_000)] * 2),
        (1, [store_command(CommandDataSetType=0x0101)]),
        (1, [store_command(), b"\0begun"] * 17),
        (3, [store_command(), b"\2data"]),
    ],
    ids=["no command", "junk", "empty", "endless command", "no data set", "never finished", "unknown context"],
)
def test_a_malformed_message_ends_the_association_and_leaves_nothing(bench, context_id, fragments):
    with socket.create_connection(("127.0.0.1", bench.port), 30) as connection:
        connection.sendall(association_request())
        assert connection.recv(4096)[0] == 2
        for fragment in fragments:
            connection.sendall(struct.pack(">BxIIB", 4, len(fragment) + 5, len(fragment) + 1, context_id) + fragment)
        assert connection.recv(4096)[0] == 7
    bench.wait_until_alone()
    assert not list(bench.data.scratch.iterdir())


def test_tls_is_blamed_when_it_is_tls(bench, caplog):
    assert dcmtk("echoscu", bench.port, "+tla", "-ic").returncode != 0
    assert "it began a TLS handshake" in caplog.text


@pytest.mark.slow
def test_idle_associations_give_way_to_a_scanner_and_one_that_is_sending_does_not(tmp_path):
    with Bench(tmp_path, listener="max_associations = 3") as bench:
        slow, images = series(), series()
        sending, idle, echoing = (associate(bench.port) for _ in range(3))
        store(sending, slow[:4])
        time.sleep(GIVE_WAY_SECONDS[0])
        echoing.send_c_echo()
        newcomers = [associate(bench.port) for _ in range(2)]
        assert [store(each, images) for each in newcomers] == [[0] * 8] * 2
        wait_for(lambda: idle.is_aborted and echoing.is_aborted)
        assert not bench.listener.is_locked_out
        assert associate(bench.port).is_rejected and bench.listener.is_locked_out
        assert store(sending, slow[4:]) == [0] * 4
        for association in (sending, *newcomers):
            association.release()
        bench.wait_until_alone()
        assert not bench.listener.is_locked_out


def test_stalled_clients_block_no_one(bench):
    with ExitStack() as stack:
        address = ("127.0.0.1", bench.port)
        stalled = [stack.enter_context(socket.create_connection(address)) for _ in range(MAX_UNASSOCIATED + 5)]
        stalled[-1].sendall(b"\x01\x00")
        assert dcmtk("echoscu", bench.port).returncode == 0
        assert is_closed(stalled[0])


@pytest.mark.slow
def test_associations_are_limited(tmp_path, caplog):
    with Bench(tmp_path, listener="max_associations = 1") as bench:
        first = associate(bench.port)
        assert "Local Limit Exceeded" in dcmtk("echoscu", bench.port).stderr
        assert "the limit" in caplog.text
        first.release()
        bench.wait_until_alone()
        assert dcmtk("echoscu", bench.port).returncode == 0


@pytest.mark.slow
def test_an_idle_association_is_aborted_and_its_series_is_not_complete(tmp_path):
    with Bench(tmp_path, listener="idle_seconds = 2") as bench:
        images = series()
        idle = associate(bench.port)
        store(idle, images)
        wait_for(lambda: idle.is_aborted)
        bench.wait_until_alone()
        bench.pass_time(LONG)
        assert bench.state(images) == "failed"


@pytest.mark.slow
def test_the_time_that_a_slow_disk_takes_is_not_the_senders_idle_time(tmp_path, monkeypatch):
    with Bench(tmp_path, listener="idle_seconds = 1") as bench:
        images, fsync, stalls_seconds = series(), os.fsync, [1.5]
        association = associate(bench.port)
        monkeypatch.setattr(
            os, "fsync", lambda file: (stalls_seconds and time.sleep(stalls_seconds.pop()), fsync(file))
        )
        assert store(association, images[:1]) == [0]
        time.sleep(0.3)
        assert store(association, images[1:]) == [0] * 7
        association.release()
        bench.pass_time(LONG)
        assert bench.state(images) == "queued"


@pytest.mark.slow
def test_sources_are_checked_by_title_and_address_and_refusals_logged(tmp_path, caplog):
    hosts = {"CTSIM": "localhost", "PACS": "127.0.0.2", "WARD": "127.0.1.0/24"}
    sources = "".join(f'[[sources]]\nae_title = "{title}"\nhost = "{host}"\n' for title, host in hosts.items())
    with Bench(tmp_path, sources) as bench:
        for calling, address in [("CTSIM", "127.0.0.1"), ("PACS", "127.0.0.2"), ("WARD", "127.0.1.9")]:
            assert bench.send(series()[:1], calling=calling, address=address) == [0]
        for calling, address in [("CTSIM", "127.0.0.2"), ("PACS", "127.0.0.1"), ("WARD", "127.0.2.9")]:
            assert associate(bench.port, calling=calling, address=address).is_rejected
            assert f"Refused '{calling}' at {address}" in caplog.text
        assert "Calling AE Title Not Recognized" in dcmtk("echoscu", bench.port, calling="STRANGER").stderr
        assert associate(bench.port, called="ELSEWHERE").is_rejected
        assert "it called 'ELSEWHERE'" in caplog.text
