"""The constancy test: each structure of each reference scan, today against the baseline."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from contournode.anatomy.catalogue import Tolerance
from contournode.config import Config
from contournode.errors import ConfigError, ContournodeError
from contournode.evaluation.comparison import StructureVerdict, compare_structure_sets
from contournode.evaluation.verdicts import Tolerances, Verdict, worst
from contournode.formats.dicom.series import files_in, read_scan
from contournode.qa.baseline import Baseline, QaContourer, ReferenceScan, scan_digest
from contournode.qa.installation import Difference, Installation

# The same software on the same scan should differ by rounding at most. These follow no standard.
# One voxel decides the Hausdorff distance, and rounding alone has made it 8 mm.
USUAL_TOLERANCE = Tolerance(dice=0.97, mda_mm=0.3, hd_mm=12)


@dataclass(frozen=True)
class ScanVerdict:
    folder: Path
    verdict: Verdict
    structures: tuple[StructureVerdict, ...] = ()
    problem: str = ""  # why it has none


@dataclass(frozen=True)
class ConstancyTest:
    made: datetime
    baseline: Baseline
    installation: Installation
    scans: tuple[ScanVerdict, ...]

    @property
    def verdict(self) -> Verdict:
        return worst(each.verdict for each in self.scans)

    @property
    def differences(self) -> list[Difference]:
        return self.installation.differences_from(self.baseline.installation)


def run_constancy_test(
    baseline: Baseline, qa_folder: Path, config: Config, tolerances: Tolerances, say: Callable[[str], None]
) -> ConstancyTest:
    contourer, scans = QaContourer(config, baseline.template, baseline.rule), []
    for reference in baseline.scans:
        say(f"Contouring {reference.folder}")
        scans.append(_test_scan(reference, baseline.folder_in(qa_folder), contourer, tolerances))
    return ConstancyTest(datetime.now().astimezone(), baseline, contourer.installation, tuple(scans))


def _test_scan(reference: ReferenceScan, folder: Path, contourer: QaContourer, tolerances: Tolerances) -> ScanVerdict:
    """The comparison is of the files as written, so that it covers the writer too."""
    verdict_on_error = Verdict.UNKNOWN
    try:
        scan = read_scan(files_in(reference.folder))
        if scan_digest(scan) != reference.digest:
            raise ContournodeError("Its images are not those of the baseline; restore them, or record a new baseline.")
        with TemporaryDirectory(prefix=".draft-", dir=folder.parent) as drafts:
            verdict_on_error = Verdict.FAIL  # it was contoured once
            contourer.contour(scan).write_rtstruct(today := Path(drafts, "today.dcm"))
            verdict_on_error = Verdict.UNKNOWN
            comparison = compare_structure_sets(folder / reference.rtstruct, today, scan)
    except ConfigError:
        raise
    except ContournodeError as error:
        return ScanVerdict(reference.folder, verdict_on_error, problem=str(error))
    new = (StructureVerdict(name, Verdict.UNKNOWN) for name in comparison.drawn_only_in_test)
    structures = (*comparison.verdicts(tolerances), *new)
    return ScanVerdict(reference.folder, worst(each.verdict for each in structures), structures)
