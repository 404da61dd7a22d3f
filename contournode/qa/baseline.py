"""Recording the results on the reference scans. Each baseline is a numbered folder, and none is ever replaced."""

import hashlib
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from contournode import durable
from contournode.api import Contourer, Result
from contournode.config import Config
from contournode.errors import ConfigError, ContournodeError
from contournode.formats.dicom.scan import Scan
from contournode.formats.dicom.series import files_in, read_scan
from contournode.model.stage import FrozenModel
from contournode.qa.installation import Installation
from contournode.text_files import read_text, validating

INDEX = "baseline.json"


class ReferenceScan(FrozenModel):
    folder: Path
    digest: str
    rtstruct: str  # the file's name in the baseline's folder


class Baseline(FrozenModel):
    number: int
    made: datetime
    template: str | None
    rule: str | None
    installation: Installation
    scans: tuple[ReferenceScan, ...]
    structures: tuple[str, ...]

    def folder_in(self, qa_folder: Path) -> Path:
        return qa_folder / f"baseline-{self.number}"


class QaContourer:
    """Contours with the config's models or a rule's, and with a template or the rule's."""

    def __init__(self, config: Config, template: str | None, rule: str | None) -> None:
        if rule is not None:
            chosen = next((each for each in config.rules if each.name == rule and not each.skip), None)
            if chosen is None:
                raise ConfigError(f"No rule called {rule!r} contours; add it, or record a baseline without it.")
            config = config.model_copy(update={"contouring": config.route_of(chosen).contouring})
            template = template or chosen.template
        self._template = config.template_named(template) if template else None
        self._contourer = Contourer(config)
        self.installation = Installation.of(config, template, self._contourer.device_name)

    def contour(self, scan: Scan) -> Result:
        return self._contourer.contour(scan, template=self._template)


def latest_baseline(qa_folder: Path) -> Baseline | None:
    if not (number := _latest_number(qa_folder)):
        return None
    index = qa_folder / f"baseline-{number}" / INDEX
    with validating(index, "restore it, or record a new baseline"):
        return Baseline.model_validate_json(read_text(index)).model_copy(update={"number": number})


def record_baseline(
    qa_folder: Path,
    ct_folders: Sequence[Path],
    config: Config,
    *,
    template: str | None,
    rule: str | None,
    say: Callable[[str], None],
) -> Baseline:
    """Whole or not at all: a scan that cannot be contoured leaves the earlier baseline in force."""
    contourer, scans, names = QaContourer(config, template, rule), [], set[str]()
    durable.make_folder(qa_folder.parent)
    durable.make_folder(qa_folder)
    with TemporaryDirectory(prefix=".draft-", dir=qa_folder) as drafts:
        durable.make_folder(draft := Path(drafts, "baseline"))
        for number, folder in enumerate(dict.fromkeys(each.resolve() for each in ct_folders), 1):
            say(f"Contouring {folder}")
            try:
                result = contourer.contour(scan := read_scan(files_in(folder)))
            except ContournodeError as error:
                raise type(error)(f"{folder}: {error}") from error
            scans.append(ReferenceScan(folder=folder, digest=scan_digest(scan), rtstruct=f"scan-{number}.dcm"))
            names.update(result)
            result.write_rtstruct(draft / scans[-1].rtstruct)
        baseline = Baseline(
            number=_latest_number(qa_folder) + 1,
            made=datetime.now().astimezone(),
            template=template,
            rule=rule,
            installation=contourer.installation,
            scans=tuple(scans),
            structures=tuple(sorted(names)),
        )
        durable.write(draft / INDEX, f"{baseline.model_dump_json(indent=1)}\n".encode())
        durable.move(draft, baseline.folder_in(qa_folder))
    return baseline


def scan_digest(scan: Scan) -> str:
    """Of what was read, so that another export of the same images is still the same scan."""
    digest = hashlib.sha256(np.ascontiguousarray(scan.hu, np.int16).data)
    digest.update((scan.stack.corners_mm() * 100).round().astype(np.int64).tobytes())
    return digest.hexdigest()


def _latest_number(qa_folder: Path) -> int:
    numbers = (each.name.removeprefix("baseline-") for each in qa_folder.glob("baseline-*"))
    return max((int(each) for each in numbers if each.isdecimal()), default=0)
