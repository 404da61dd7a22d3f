import struct
import tracemalloc
import zlib

import pytest
from pydicom import uid

from contournode.errors import PastLimitError, UnsafeScanError
from contournode.formats.dicom import limits
from contournode.formats.dicom.files import read_header
from contournode.formats.dicom.frames import frames_of
from contournode.formats.dicom.series import read_scan
from tests.ct_files import as_enhanced, make_images, make_scan, make_stack, save_images, write_series


def peak_mib_of_refusal(path, reason):
    tracemalloc.start()
    try:
        with pytest.raises(PastLimitError, match=reason):
            read_header(path)
        return tracemalloc.get_traced_memory()[1] / limits.MIB
    finally:
        tracemalloc.stop()


def test_real_scans_are_within_the_limits_and_a_little_more_is_not():
    for shape in ((3000, 512, 512), (1000, 1024, 1024)):
        limits.check_volume(*shape)
    for shape, reason in (((4001, 16, 16), "slices"), ((2, 16, 2049), "pixels"), ((1025, 1024, 1024), "voxels")):
        with pytest.raises(UnsafeScanError, match=f"{reason} and the limit"):
            limits.check_volume(*shape)


def test_a_deflate_bomb_is_refused_without_being_held_in_memory(tmp_path):
    image = make_images(PixelData=bytes(2 * limits.MAX_SINGLE_FRAME_BYTES))[0]
    [path] = save_images(tmp_path, [image], syntax=uid.DeflatedExplicitVRLittleEndian)
    assert peak_mib_of_refusal(path, "limit of 32 MiB") < 16


def test_an_oversized_file_is_refused(tmp_path):
    files = write_series(tmp_path)
    with files[0].open("ab") as file:
        file.truncate(limits.MAX_SINGLE_FRAME_BYTES + 1)
    with pytest.raises(UnsafeScanError, match="limit of 32 MiB"):
        read_scan(files)


@pytest.mark.slow
def test_headers_that_claim_a_huge_volume_are_refused_before_it_is_allocated(tmp_path):
    with pytest.raises(UnsafeScanError, match="65535 x 65535"):
        make_scan(tmp_path, Rows=65535, Columns=65535)
    with pytest.raises(UnsafeScanError, match="voxels and the limit"):
        make_scan(tmp_path, make_stack(range(257), rows=2, columns=2), Rows=2048, Columns=2048)
    enhanced = as_enhanced(make_images())
    enhanced.NumberOfFrames = 2_000_000_000
    with pytest.raises(UnsafeScanError, match="slices and the limit"):
        frames_of(enhanced)


def with_private(folder, element, syntax):
    """A deflated or plain slice with one more element, given as bytes."""
    [path] = save_images(folder, make_images()[:1], syntax=syntax)
    whole = path.read_bytes()
    start = 144 + int.from_bytes(whole[140:144], "little")
    body = zlib.decompress(whole[start:], -15) if syntax.is_deflated else whole[start:]
    body = body.replace(b"\xe0\x7f\x10\x00OW", element + b"\xe0\x7f\x10\x00OW", 1)
    path.write_bytes(whole[:start] + (zlib.compress(body, wbits=-15) if syntax.is_deflated else body))
    return path


EMPTY_ITEMS = b"\xfe\xff\x00\xe0\0\0\0\0" * 1_000_000


@pytest.mark.parametrize("syntax", [uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("length", "value"),
    [(0xFFFFFFFF, EMPTY_ITEMS + b"\xfe\xff\xdd\xe0\0\0\0\0"), (8_000_000, EMPTY_ITEMS), (8_000_000, bytes(8_000_000))],
    ids=["undefined length", "known length", "zeros"],
)
def test_a_million_sequence_items_are_refused_before_they_are_built(tmp_path, syntax, length, value):
    path = with_private(tmp_path, struct.pack("<HH4sI", 0x0040, 0x0275, b"SQ", length) + value, syntax)
    assert peak_mib_of_refusal(path, "limit of 10,000 items") < 40


@pytest.mark.parametrize(
    ("element", "value"), [(0x0050, b"1\\" * 1_000_000), (0x1310, b"\1\1" * 1_000_000)], ids=["text", "binary"]
)
def test_a_million_values_are_refused_before_they_are_built(tmp_path, element, value):
    [path] = save_images(tmp_path, make_images()[:1], syntax=uid.ImplicitVRLittleEndian)
    pixels = b"\xe0\x7f\x10\x00"
    path.write_bytes(
        path.read_bytes().replace(pixels, struct.pack("<HHI", 0x0018, element, len(value)) + value + pixels)
    )
    assert peak_mib_of_refusal(path, "values than fit the limit") < 16


def test_a_huge_element_is_refused_before_it_is_read(tmp_path):
    [path] = save_images(tmp_path, [as_enhanced(make_images())])
    head = path.read_bytes().partition(b"\xe0\x7f\x10\x00OW")[0]
    with path.open("wb") as file:
        file.write(head + struct.pack("<HH4sI", 0x7001, 0x1001, b"OB", 600 * limits.MIB))
        file.truncate(file.tell() + 600 * limits.MIB)
    assert peak_mib_of_refusal(path, "header past the limit of 32 MiB") < 4


@pytest.mark.parametrize("syntax", [uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize("length", [8000, 16_000, 20_000])
@pytest.mark.parametrize("is_defined", [True, False])
def test_a_header_is_read_whole_whether_or_not_it_is_short(tmp_path, syntax, length, is_defined):
    value = b"\xe0\x7f\x10\x00" * (length // 4)  # the tag of Pixel Data, wherever a parser may stop
    start = struct.pack("<HH4sI", 0x7001, 0x1001, b"OB", length if is_defined else 0xFFFFFFFF)
    last = struct.pack("<HH2sH", 0x7001, 0x1002, b"CS", 4) + b"LAST"
    path = with_private(tmp_path, start + value + b"\xfe\xff\xdd\xe0\0\0\0\0" * (not is_defined) + last, syntax)
    header = read_header(path)
    assert (header[0x70011001].value, header[0x70011002].value, header.Modality) == (value, "LAST", "CT")
