"""Data elements as bytes, for the places where going through pydicom costs too much."""

import struct

from pydicom.datadict import tag_for_keyword

ITEM = 0xFFFEE000


def padded(value: bytes, padding: bytes) -> bytes:
    return value + padding * (len(value) % 2)


def element(tag: int, value: bytes, *, padding: bytes = b" ") -> bytes:
    """In implicit VR little endian."""
    value = padded(value, padding)
    return struct.pack("<HHI", tag >> 16, tag & 0xFFFF, len(value)) + value


def item(**attributes: bytes | str | int | None) -> bytes:
    """One item of a sequence, from ASCII text, whole numbers as text and encoded values. None is left out."""
    elements = {}
    for keyword, value in attributes.items():
        if value is not None:
            tag, encoded = tag_for_keyword(keyword), value if isinstance(value, bytes) else str(value).encode("latin1")
            assert tag is not None
            elements[tag] = element(tag, encoded, padding=b"\0" if keyword.endswith("UID") else b" ")
    return element(ITEM, b"".join(elements[tag] for tag in sorted(elements)))
