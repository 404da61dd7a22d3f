"""The values in a page's address. One that is empty is left out."""

from datetime import date
from enum import StrEnum
from typing import TypeVar

from flask import request
from werkzeug.exceptions import BadRequest, NotFound

_Choice = TypeVar("_Choice", bound=StrEnum)


def number(name: str) -> int | None:
    text = request.args.get(name, "").strip()
    if text and not (text.isascii() and text.isdigit() and len(text) < 15):
        raise BadRequest(f"The {name} is not a whole number; use the page's controls.")
    return int(text) if text else None


def day(name: str) -> date | None:
    try:
        return date.fromisoformat(text) if (text := request.args.get(name)) else None
    except ValueError:
        raise BadRequest("A date is not valid; write it as in 2026-03-21.") from None


def choice(name: str, kind: type[_Choice]) -> _Choice | None:
    try:
        return kind(text) if (text := request.args.get(name)) else None
    except ValueError:
        raise NotFound(f"There is no such {name}; choose from {', '.join(kind)}.") from None
