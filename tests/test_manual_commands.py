"""The manual's shell commands, run by bash as they are printed, on drawn patients and a node on loopback.

Each page starts in a folder of its own, which holds what the page expects its reader to have. The only change to a
command is that a free port stands for the node's usual one.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from pydicom import dcmread
from pydicom.uid import generate_uid

from contournode.anatomy.structures import STRUCTURES
from contournode.formats.dicom.series import read_scan
from contournode.geometry.contours import Contour, Roi
from contournode.phantoms.example_plan import write_example_plan
from contournode.storage.data_folder import DataFolder
from tests.cohort.archives import dcmqrscp
from tests.evaluation.exports import write_structure_set
from tests.formats.shapes import square
from tests.service import peers
from tests.service.rigs import NodeProcess, destination

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("docs/**/*.md"), ROOT / "README.md"])
}

# A block that holds these words is not run. Every other block is.
NOT_RUN = {
    "python3 -m venv .venv": "It downloads packages. tests/test_release.py installs the package itself.",
    "systemctl enable": "It needs root and systemd.",
    "docker compose build": "It needs a Docker engine.",
    "contournode train ": "It needs many real patients, and trains for hours. tests/training runs it on toys.",
    "python -m recipes.": "It needs the public patients on which the models are measured.",
    "python -m benchmarks.": "It needs a real patient and an idle machine.",
    "sbatch ": "tests/cohort/test_dask.py runs it, with a stand-in for SLURM.",
}
ONE_MODEL_LESS = "[contouring]\ncardiac_substructures = false\n"


def blocks(page, language="sh"):
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", PAGES[page], re.S | re.M)


def commands(page):
    """The README repeats blocks of the guides, and they are run there."""
    repeated = {block for other in PAGES if other != page for block in blocks(other)} if page == "README.md" else ()
    wanted = [each for each in blocks(page) if each not in repeated and not any(words in each for words in NOT_RUN)]
    return [line.strip() for block in wanted for line in re.split(r"(?<!\\)\n", block) if line.strip()]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """One patient's CT, plan, dose and targets."""
    write_example_plan(folder := tmp_path_factory.mktemp("export"))
    return folder


class Reader:
    """Someone at a terminal. A method named for a page provides what that page takes for granted."""

    def __init__(self, folder, export, stack):
        self.folder, self.export, self.stack = folder, export, stack
        self.config = folder / "contournode.toml"
        self.ports = {"11112": peers.free_port(), "8042": peers.free_port()}
        self.environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self.environment.pop("CONTOURNODE_CONFIG", None)
        for name in ("CT_FOLDER", "ct"):
            (folder / name).symlink_to(export / "ct")

    def with_free_ports(self, text):
        return re.sub(rf"\b({'|'.join(self.ports)})\b", lambda found: str(self.ports[found[0]]), text)

    def type(self, command):
        if self.config.exists():
            self.config.write_text(self.with_free_ports(self.config.read_text()))
        options = {"cwd": self.folder, "env": self.environment, "text": True}
        if command.startswith("contournode serve"):
            return self.serve(subprocess.Popen(["bash", "-c", f"exec {command}"], **options))
        shell = ["bash", "-e", "-o", "pipefail", "-c", self.with_free_ports(command)]
        done = subprocess.run(shell, input="a password to type\n", capture_output=True, timeout=600, **options)
        asks_for_a_verdict = "--protocol" in command or "--tolerances" in command
        assert done.returncode in (0, 3 * asks_for_a_verdict), f"{command}\n{done.stdout}{done.stderr}"
        assert "Traceback" not in done.stderr
        return done.stdout

    def serve(self, process):
        self.stack.callback(process.kill)
        data = DataFolder(self.folder / "contournode-data")
        peers.wait_for(lambda: process.poll() is not None or getattr(data.running_node(), "worker", "") == "ready", 300)
        assert process.poll() is None
        process.terminate()
        assert process.wait() == 0
        return ""

    def start_node(self, jobs):
        (self.folder / "node").mkdir()
        self.node = self.stack.enter_context(NodeProcess(self.folder / "node"))
        self.environment["CONTOURNODE_CONFIG"] = str(self.node.config_file)
        self.ports["11112"] = self.node.port
        peers.send(self.node.port, [image for _ in range(jobs) for image in peers.series(2)])

    def connect(self):
        self.start_node(jobs=0)

    def run(self):
        self.start_node(jobs=12)

    def backup(self):
        self.start_node(jobs=1)

    def security(self):
        self.start_node(jobs=1)

    def plan(self):
        (self.folder / "structures.dcm").symlink_to(self.export / "targets.dcm")
        for name, share in (("first", 1), ("boost", 0.2)):
            plan, dose = dcmread(self.export / "plan.dcm"), dcmread(self.export / "dose.dcm")
            plan.SOPInstanceUID, dose.SOPInstanceUID, plan.RTPlanLabel = generate_uid(), generate_uid(), name
            plan.DoseReferenceSequence[0].TargetPrescriptionDose *= share
            dose.ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID = plan.SOPInstanceUID
            dose.DoseGridScaling = round(dose.DoseGridScaling * share, 6)
            (self.folder / name).mkdir()
            plan.save_as(self.folder / name / "plan.dcm")
            dose.save_as(self.folder / name / "dose.dcm")

    def breast(self):
        for scan in ("dibh", "fb"):
            (self.folder / scan).mkdir()
            (self.folder / scan / "structures.dcm").symlink_to(self.folder / "contours.dcm")
            for name in ("dose.dcm", "plan.dcm"):
                (self.folder / scan / name).symlink_to(self.export / name)

    def qa(self):
        self.config.write_text(ONE_MODEL_LESS)

    def commission(self):
        self.config.write_text(ONE_MODEL_LESS + destination(self.stack.enter_context(peers.PlanningSystem()).port))
        (self.folder / "exported.dcm").symlink_to("phantom-hfs/rtstruct.dcm")
        (self.folder / "tolerances.toml").write_text(*blocks("docs/commission.md", "toml"))
        scan = read_scan(sorted(shutil.copytree(self.export / "ct", self.folder / "EXPORT" / "ct").iterdir()))
        heart = Roi(STRUCTURES["Heart"], [Contour(index, square(100, 150)) for index in range(40, 60)])
        write_structure_set(self.folder / "EXPORT" / "rtstruct.dcm", scan, [heart])

    def study(self):
        files = sorted(shutil.copytree(self.export, self.folder / "EXPORT_FOLDER").rglob("*.dcm"))
        port = self.stack.enter_context(dcmqrscp(self.folder / "pacs", files, peers.free_port()))
        self.config.write_text(f'{ONE_MODEL_LESS}[[pacs]]\nname = "archive"\nae_title = "ARCHIVE"\nport = {port}\n')
        (self.folder / "ids.csv").write_text("Patient ID\nPHANTOM\n")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_a_pages_commands_work_in_the_order_in_which_they_are_printed(page, export, tmp_path):
    with ExitStack() as stack:
        reader = Reader(tmp_path, export, stack)
        getattr(reader, Path(page).stem, lambda: None)()
        printed = "".join(reader.type(command) for command in commands(page))

    if page == "docs/connect.md":
        assert "PHANTOM" in printed  # the sender's status is 0 even when nothing was stored
    if page == "docs/plan.md":
        assert (tmp_path / "example" / "report" / "report.pdf").exists()
        assert verdicts(blocks(page, "text")[0]) <= verdicts(printed)


def verdicts(table):
    rows = re.findall(r"^(\S+) +(\S+) .* (met|variation|failed|unknown)\b", table, re.M)
    assert rows
    return set(rows)


@pytest.mark.parametrize("words", NOT_RUN)
def test_each_exception_is_still_needed(words):
    assert any(words in block for page in PAGES for block in blocks(page))


@pytest.mark.parametrize("page", PAGES)
def test_no_shell_block_goes_by_another_name(page):
    assert not re.search(r"```(bash|shell|console|(text)?\ncontournode )", PAGES[page])
