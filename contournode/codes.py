"""Typed reasons, each with a code for programs and a sentence for people."""

from enum import StrEnum
from typing import Self


class WordedCode(StrEnum):
    """A member is written `NAME = auto(), "Its sentence."`, and its value is its name in lower case."""

    sentence: str

    def __new__(cls, code: str, sentence: str = "") -> Self:
        member = str.__new__(cls, code)
        member._value_, member.sentence = code, sentence
        return member
