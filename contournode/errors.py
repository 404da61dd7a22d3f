"""Failures that a user can act on. Each message is one sentence with the cause and the remedy, and names no patient."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class ContournodeError(Exception):
    """Work failed or input was refused."""

    exit_status = 1


class ConfigError(ContournodeError):
    """The command was used wrongly, or a config, recipe or model file is wrong."""

    exit_status = 2


class NotOurScanError(ContournodeError):
    """The input is not this node's kind of scan, so its job is skipped."""


class UnsafeScanError(ContournodeError):
    """The scan cannot be contoured safely, so its job fails and a person must act."""


class PastLimitError(UnsafeScanError):
    """The input is larger than a stated limit, so sending it again cannot help."""


class MissingSlicesError(UnsafeScanError):
    """The scan has a gap. This is the one refusal that an operator can override."""


class CheckFailedError(ContournodeError):
    """A check that was asked for ran, and has a result that is failed or unknown."""

    exit_status = 3


class SourceLostError(ContournodeError):
    """A PACS cannot be used at all, so a cohort stops where it is."""


@contextmanager
def needing_extra(extra: str, what: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigError(f"{what} needs {error.name}; install the extra `contournode[{extra}]`.") from error


def explain(error: BaseException) -> str:
    """Say what went wrong without quoting a library's message, which may hold the patient's data."""
    if isinstance(error, ContournodeError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    places = traceback.extract_tb(error.__traceback__)
    return type(error).__name__ + "".join(f" at {Path(place.filename).name}:{place.lineno}" for place in places[-1:])
