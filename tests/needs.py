"""What some tests need beyond the package. Users without it see a skip; CI sees a failure."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def _missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI needs {what}")
    pytest.skip(f"needs {what}")


def shared_data(relative):
    path = SHARED_DATA / relative
    if not path.exists():
        _missing(f"../shared/data/{relative}")
    return path


def debian_tool(name):
    # pynetdicom installs scripts named like DCMTK's, so the environment's own folder is not searched.
    path = shutil.which(name, path="/usr/bin:/usr/local/bin")
    if path is None:
        _missing(f"the program {name}")
    return path


def debian_file(path):
    if not Path(path).exists():
        _missing(f"the file {path}")
    return path


def git_checkout(root):
    if not (root / ".git").exists():
        _missing("a git checkout")
    return root


def python_module(name):
    if find_spec(name) is None:
        _missing(f"the package {name}")
