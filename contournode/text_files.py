"""The files that people write or edit: their text, and the TOML or JSON in it.

Each reader raises ConfigError for what is in a file. It leaves OSError to its caller, who knows what the file is for.
"""

import json
import reprlib
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import chardet
from pydantic import ValidationError

from contournode.errors import ConfigError

MAX_BYTES = 64 * 10**6
MAX_TOML_BYTES = 10**6
MAX_DEPTH = 32
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxlist, _BRIEF.maxdict, _BRIEF.maxstring, _BRIEF.maxother = 2, 4, 3, 80, 80


def brief(value: object) -> str:
    """A user's value, cut short enough to quote in an error."""
    return _BRIEF.repr(value)


def shortened(words: str, length: int = 400) -> str:
    """Words that may quote a huge value, less their middle, so that the cause and the remedy both stay."""
    return words if len(words) <= length else f"{words[: length // 2]}...{words[-length // 2 :]}"


def read_text(path: Path, *, max_bytes: int = MAX_BYTES, or_windows: bool = False) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark.

    `or_windows` also allows Windows-1252. Other code pages pass for that, so it is for files in which a misread letter
    does no harm.
    """
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ConfigError(f"{path} is over {max_bytes:,} bytes; check that it is the right file.")
    encodings = (*_ENCODINGS, "cp1252") if or_windows else _ENCODINGS
    if encoding := chardet.detect(content, include_encodings=encodings, no_match_encoding="utf-8")["encoding"]:
        with suppress(UnicodeDecodeError):
            return content.decode(encoding)
    raise ConfigError(f"{path} is not Unicode text; save it as UTF-8.")


@contextmanager
def validating(path: Path, remedy: str = "correct it") -> Iterator[None]:
    """Name the first key of a file that its pydantic model refuses."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"])) or "its top level"
        raise ConfigError(shortened(f"{path} is not valid ({key}: {problem['msg']}); {remedy}.")) from error


def read_toml(path: Path) -> dict[str, Any]:
    remedy = "retype that line with plain spaces, text in straight quotes, and Windows paths in single ones"
    return dict(_parsed(path, read_text(path, max_bytes=MAX_TOML_BYTES), tomllib.loads, "TOML", remedy))


def read_json(path: Path) -> Any:
    return _parsed(path, read_text(path), json.loads, "JSON", "correct that line")


def _parsed(path: Path, text: str, parse: Callable[[str], Any], language: str, remedy: str) -> Any:
    too_deep = ConfigError(f"{path} nests brackets or keys more than {MAX_DEPTH} deep; remove the extra ones.")
    try:
        document = parse(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid {language}: {shortened(str(error), 160)}; {remedy}.") from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [inner for container in containers for inner in container]
    if level:
        raise too_deep
    return document
