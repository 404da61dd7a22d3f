"""A pydicom decoder plugin on imagecodecs. It lets go of Python's lock, so that slices decode on all cores."""

import imagecodecs
from pydicom.pixels.decoders.base import Decoder, DecodeRunner
from pydicom.uid import UID, JPEGLSTransferSyntaxes


def decoder_for(syntax: UID) -> Decoder:
    """For JPEG-LS or JPEG 2000. pydicom's own decoders are left as they are."""
    decoder = Decoder(syntax)
    decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
    return decoder


def is_available(_syntax: str) -> bool:
    """pydicom asks this of every plugin."""
    return True


def decode_frame(stream: bytes, runner: DecodeRunner) -> bytes:
    is_jpeg_ls = runner.transfer_syntax in JPEGLSTransferSyntaxes
    plane = imagecodecs.jpegls_decode(stream) if is_jpeg_ls else imagecodecs.jpeg2k_decode(stream, numthreads=1)
    return bytes(plane.astype("<i2" if plane.dtype.kind == "i" else "<u2").data)
