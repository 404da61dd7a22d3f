"""`contournode cohort`."""

import math
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from contournode.cli.dose import AlphaBetaOption, FractionsOption, MetricsOption, check_eqd2
from contournode.cli.options import ConfigOption
from contournode.cli.printing import plain
from contournode.config import Config, load_config
from contournode.errors import ConfigError, ContournodeError

if TYPE_CHECKING:
    from contournode.cohort.running import Source

_STRAYS_SHOWN = 20


def cohort(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The folder for the results.")],
    export: Annotated[Path | None, typer.Argument(metavar="[EXPORT_FOLDER]", help="DICOM files, in any order.")] = None,
    pacs: Annotated[str | None, typer.Option(metavar="NAME", help="Fetch from this PACS of the config file.")] = None,
    patients: Annotated[Path | None, typer.Option(metavar="FILE", help="The Patient IDs, as text or CSV.")] = None,
    metrics: MetricsOption = None,
    alpha_beta: AlphaBetaOption = None,
    fractions: FractionsOption = None,
    template: Annotated[str | None, typer.Option(metavar="NAME", help="Draw this template's structures.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, max=1024, metavar="N", help="Patients at a time.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    config: ConfigOption = None,
) -> None:
    """Contour many past patients, and put their volumes and doses in one spreadsheet.

    The same command goes on after a stop, redoes patients whose files have changed, and tries the problems again. By
    default there is a worker for each core that has 3 GB, or two on a GPU. The list of patients has one ID on each
    line, or a column headed Patient ID, MRN or ID. The exit status is 0 if any patient has a result.
    """
    from contournode.cohort.outputs import PROBLEMS, RESULTS, SUMMARY
    from contournode.cohort.running import run_cohort
    from contournode.cohort.study import Study
    from contournode.cohort.workers import DaskWorkers, LocalWorkers, affordable_workers
    from contournode.dose.metrics import USUAL_METRICS, parse_metrics

    settings = load_config(config)
    check_eqd2(alpha_beta, fractions)
    if workers and scheduler:
        raise ConfigError("A cluster has its own workers; give --workers or --scheduler, and not both.")
    if template is not None:
        settings.template_named(template)
    wanted = tuple(metric.name for metric in parse_metrics(USUAL_METRICS if metrics is None else metrics))
    study = Study(output.resolve(), wanted, settings, template, alpha_beta, fractions)
    source = _source(export, pacs, patients, settings)
    pool = (
        DaskWorkers(scheduler) if scheduler else LocalWorkers(workers or affordable_workers(settings.contouring.device))
    )
    with closing(pool), closing(_StatusLine()) as status:
        status.show("Waiting for the cluster." if scheduler else "Starting.")
        totals = run_cohort(study, source, pool, status.show)
    for path in source.strays[:_STRAYS_SHOWN]:
        print(plain(f"{path} is damaged or has no Patient ID, and was left out."), file=sys.stderr)
    if not totals.measured:
        raise ContournodeError(f"No patient has a result; see the reasons in {output / PROBLEMS}.")
    print(plain(f"{output / RESULTS}: {totals.measured:,} patients, {totals.with_dose:,} of them with a dose"))
    print(plain(f"{output / PROBLEMS}: {totals.problems:,} with no result"))
    print(plain(f"{output / SUMMARY}: distributions, and {totals.to_review:,} to review"))


def _source(export: Path | None, pacs: str | None, patients: Path | None, settings: Config) -> "Source":
    from contournode.cohort.export import Export
    from contournode.cohort.pacs import Pacs
    from contournode.cohort.patient_list import read_patient_list
    from contournode.network import tls

    patient_ids = list(read_patient_list(patients).rows) if patients else None
    if export and pacs is None:
        return Export(export, patient_ids)
    if export or pacs is None or patient_ids is None:
        raise ConfigError("A cohort has one source; give an export folder, or --pacs with --patients.")
    peer = settings.pacs_named(pacs)
    return Pacs(
        peer,
        patient_ids,
        tls=tls.client_context(peer.tls) if peer.tls else None,
        move_tls=tls.server_context(peer.move_tls) if peer.move_tls else None,
    )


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
