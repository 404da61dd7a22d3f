"""What users install: a wheel and a git checkout, each run away from the source and with no extra."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pydicom import dcmread

from contournode import __version__
from tests.needs import debian_tool, git_checkout

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def git(*arguments):
    return run(debian_tool("git"), "-C", git_checkout(ROOT), *arguments).splitlines()


def pip_install(source, target):
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check")
    run(sys.executable, "-m", "pip", "install", *offline, "--no-compile", "--target", target, source)


def install_wheel(folder):
    """The wheel is built from an sdist, as for a release, of a copy that holds no earlier build."""
    files = [name for name in git("ls-files") if (ROOT / name).exists()]
    for name in files:
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / "source" / name)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / "dist", folder / "source")
    shutil.rmtree(folder / "source")
    pip_install(folder / "dist" / f"contournode-{__version__}-py3-none-any.whl", folder / "site")
    return files


def install_from_git(folder):
    files = git("ls-tree", "-r", "--name-only", "HEAD")
    pip_install(f"git+{ROOT.as_uri()}@{git('rev-parse', 'HEAD')[0]}", folder / "site")
    return files


@cache
def distributions_by_module():
    found = metadata.packages_distributions()
    return {module: set(map(canonicalize_name, names)) for module, names in found.items()}


def names_of(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


def modules_that_a_plain_install_lacks():
    seen, waiting = set(), [Requirement(each) for each in PROJECT["dependencies"]]
    while waiting:
        wanted = waiting.pop()
        for extra in ("", *wanted.extras):
            if (key := (canonicalize_name(wanted.name), extra)) not in seen:
                seen.add(key)
                needs = map(Requirement, metadata.requires(wanted.name) or ())
                waiting += [each for each in needs if not each.marker or each.marker.evaluate({"extra": extra})]
    installed = {"contournode", *(name for name, _ in seen)}
    lacking = {module for module, names in distributions_by_module().items() if not names & installed}
    return sorted(lacking - sys.stdlib_module_names)


@pytest.mark.slow
@pytest.mark.parametrize("install", [install_wheel, install_from_git])
def test_an_installed_copy_has_every_file_and_contours_a_scan_that_is_sent_to_it(tmp_path, install):
    site, work = tmp_path / "site", tmp_path / "work"
    tracked = {name for name in install(tmp_path) if name.startswith("contournode/")}
    assert {str(path.relative_to(site)) for path in (site / "contournode").rglob("*") if path.is_file()} == tracked

    lacking = modules_that_a_plain_install_lacks()
    assert {"SimpleITK", "matplotlib", "pytest"} <= set(lacking)
    (site / "sitecustomize.py").write_text(f"import sys\nfor name in {lacking}: sys.modules.setdefault(name, None)\n")
    work.mkdir()
    there = {"cwd": work, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import contournode as c; print(c.__file__)", **there).startswith(str(site))

    command = site / "bin" / "contournode"
    run(command, "demo", **there)
    [rtstruct] = map(dcmread, (work / "contournode-demo").glob("*.dcm"))
    assert {"Lung_L", "Heart", "Ventricle_L", "Trachea"} <= {roi.ROIName for roi in rtstruct.StructureSetROISequence}

    if install is install_wheel:  # the files are the same in both
        run(command, "phantom", "--plan", "-o", "plan", **there)
        run(command, "dose", "plan/targets.dcm", "plan/dose.dcm", "plan/plan.dcm", "-o", "report", **there)
        assert (work / "report" / "report.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_every_import_of_the_package_is_a_declared_dependency():
    extras = [each for extra, listed in PROJECT["optional-dependencies"].items() if extra != "dev" for each in listed]
    declared = names_of([*PROJECT["dependencies"], *extras])
    imported = {}
    for path in (ROOT / "contournode").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0]: path for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported[node.module.split(".")[0]] = path
    outside = imported.keys() - sys.stdlib_module_names - {"contournode", "_typeshed"}
    assert {"torch", "pydicom"} <= outside
    # An extra that is not installed cannot say which modules it brings, so it goes by its name.
    by_module = {"ldap": {"python-ldap"}, "pydensecrf": {"pydensecrf2"}, **distributions_by_module()}
    assert not {name: imported[name] for name in outside if not by_module.get(name, {name}) & declared}


def test_the_changelog_begins_with_this_version():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.search(r"^## (.*)", changelog, re.M)[1] == __version__
