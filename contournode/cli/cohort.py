"""`contournode cohort`."""

import math
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from contournode.cli.dose import (
    CHECK_NOT_PASSED,
    AlphaBetaOption,
    FractionsOption,
    MetricsOption,
    ProtocolOption,
    check_eqd2,
)
from contournode.cli.options import ConfigOption
from contournode.cli.printing import plain
from contournode.config import Config, load_config
from contournode.errors import ConfigError, ContournodeError

if TYPE_CHECKING:
    from contournode.cohort.layout import CohortFolder
    from contournode.cohort.outputs import CohortTotals
    from contournode.cohort.sources import PatientSource

_FILES_SHOWN = 20


def cohort(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The folder for the results.")],
    export: Annotated[Path | None, typer.Argument(metavar="[EXPORT_FOLDER]", help="DICOM files, in any order.")] = None,
    pacs: Annotated[str | None, typer.Option(metavar="NAME", help="Fetch from this PACS of the config file.")] = None,
    patients: Annotated[Path | None, typer.Option(metavar="FILE", help="The Patient IDs, as text or CSV.")] = None,
    metrics: MetricsOption = None,
    protocol: ProtocolOption = None,
    add_plans: Annotated[
        bool, typer.Option("--sum", help="Add a patient's plans, although nothing in them says that they add up.")
    ] = False,
    risk: Annotated[bool, typer.Option("--risk", help="Also give the published risk models.")] = False,
    alpha_beta: AlphaBetaOption = None,
    fractions: FractionsOption = None,
    template: Annotated[str | None, typer.Option(metavar="NAME", help="Draw this template's structures.")] = None,
    key_file: Annotated[
        Path | None,
        typer.Option("--pseudonyms", metavar="KEY_FILE", dir_okay=False, help="Keep IDs and dates only in this file."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, max=1024, metavar="N", help="How many patients to work on at a time.")
    ] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    config: ConfigOption = None,
) -> None:
    """Contour many past patients, and put their volumes and doses in one spreadsheet.

    The same command goes on after a stop, redoes patients whose files have changed, and tries the problems again. New
    metrics, a protocol or a set in OUT/corrected need no contouring, and no source: leave out the export or PACS to
    measure what the study has kept. By default there is a worker for each core that has 3 GB, or two on a GPU. The list
    of patients has one ID on each line, or a column headed Patient ID, MRN or ID. The exit status is 0 if any patient
    has a result, but 3 if a verdict of the protocol is failed or unknown.
    """
    from contournode.cohort.analysis import CohortAnalysis
    from contournode.cohort.layout import CohortFolder
    from contournode.cohort.patient_list import read_patient_list
    from contournode.cohort.running import run_cohort
    from contournode.cohort.workers import DaskWorkers, LocalWorkers
    from contournode.dose.metrics import USUAL_METRICS, parse_metrics
    from contournode.dose.protocol import read_protocol
    from contournode.dose.request import DoseRequest

    settings, folder = load_config(config), CohortFolder(output.resolve())
    if not (protocol or risk):
        check_eqd2(alpha_beta, fractions)
    if workers and scheduler:
        raise ConfigError("A cluster has its own workers; give --workers or --scheduler, and not both.")
    if key_file and key_file.resolve().is_relative_to(folder.root):
        raise ConfigError(f"{key_file} would be shared along with the study; keep the key file outside {output}.")
    if template is not None:
        settings.template_named(template)
    request = DoseRequest(
        tuple(metric.name for metric in parse_metrics(USUAL_METRICS if metrics is None else metrics)),
        read_protocol(protocol) if protocol else None,
        alpha_beta_gy=alpha_beta,
        fractions=fractions,
        risk=risk,
    )
    listed = read_patient_list(patients) if patients else None
    source = _source(export, pacs, settings, folder, has_list=bool(listed))
    if listed and listed.total_line:
        print(f"Line {listed.total_line} of the patient list is a total, and is left out.", file=sys.stderr)
    if listed and (withheld := listed.withheld(has_pseudonyms=bool(key_file))):
        print(
            plain(f"These columns could identify a patient, and are left out: {', '.join(withheld)}."), file=sys.stderr
        )
    analysis = CohortAnalysis(folder, request, settings, template, add_plans)
    pool = DaskWorkers(scheduler) if scheduler else LocalWorkers(workers, settings.contouring.device)
    with _stopping_tidily(), closing(pool), closing(_StatusLine()) as status:
        status.show("Waiting for the cluster." if scheduler else "Starting.")
        totals = run_cohort(analysis, source, pool, status.show, patients=listed, key_file=key_file)
    _report(totals, output, names_files=not key_file or sys.stderr.isatty())


def _source(
    export: Path | None, pacs: str | None, settings: Config, folder: "CohortFolder", *, has_list: bool
) -> "PatientSource | None":
    from contournode.cohort.export_folder import ExportFolder
    from contournode.cohort.pacs import Pacs

    if pacs is None and (export or folder.journal.exists()):
        return ExportFolder(export, folder) if export else None
    if export or pacs is None or not has_list:
        raise ConfigError("A cohort has one source; give an export folder, or --pacs with --patients.")
    return Pacs(settings.pacs_named(pacs), folder)


@contextmanager
def _stopping_tidily() -> Iterator[None]:
    """A batch system or a closed terminal ends the run as Ctrl-C does, with its tables and no scan on disk."""
    stops = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for each in stops:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in stops:
            signal.signal(each, signal.SIG_DFL)


def _report(totals: "CohortTotals", output: Path, *, names_files: bool) -> None:
    """A file's name may hold a Patient ID, which with pseudonyms must not reach a log."""
    from contournode.cohort.layout import CHECKS, PATIENTS, PROBLEMS, RESULTS, REVIEW, SUMMARY

    loose = totals.loose_ends
    warnings = [
        *(f"{path} is damaged or has no Patient ID, and was left out." for path in loose.strays[:_FILES_SHOWN]),
        *(
            f"{path} is damaged or is drawn on no contoured CT, and is not used."
            for path in loose.unused_corrections[:_FILES_SHOWN]
        ),
    ]
    if warnings and not names_files:
        warnings = [*loose.sentences, "Run this in a terminal to see those files' names."]
    if totals.incomplete:
        warnings.append(
            f"Earlier results stand for {totals.incomplete:,} whose files cannot be had; see {output / REVIEW}."
        )
    for line in warnings:
        print(plain(line), file=sys.stderr)
    if not totals.measured:
        raise ContournodeError(f"No patient has a result; see the reasons in {output / PROBLEMS}.")
    lines = {
        PATIENTS: f"a row for each patient, {totals.measured + totals.problems:,} in all",
        RESULTS: f"{totals.measured:,} patients, {totals.with_dose:,} of them with a dose",
        CHECKS: ", ".join(f"{count:,} {verdict}" for verdict, count in sorted(totals.verdicts.items())),
        PROBLEMS: f"{totals.problems:,} with no result",
        SUMMARY: f"distributions, and {totals.to_review:,} to review",
    }
    for name, words in lines.items():
        if words:
            print(plain(f"{output / name}: {words}"))
    if totals.verdicts.keys() - {"met", "variation"}:
        raise typer.Exit(CHECK_NOT_PASSED)


class _StatusLine:
    """One line that changes on a terminal, and in a log a line a second at most."""

    def __init__(self) -> None:
        self._shown_at, self._held = -math.inf, ""

    def show(self, words: str) -> None:
        self._held = words
        if sys.stderr.isatty():
            print(f"\r{words}\x1b[K", end="", file=sys.stderr, flush=True)
        elif time.monotonic() - self._shown_at >= 1:
            print(words, file=sys.stderr, flush=True)
            self._shown_at, self._held = time.monotonic(), ""

    def close(self) -> None:
        if self._held:
            print("" if sys.stderr.isatty() else self._held, file=sys.stderr)
