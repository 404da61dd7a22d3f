"""`contournode evaluate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from contournode import own_files
from contournode.cli.compare import ToleranceOption
from contournode.cli.options import ConfigOption, comma_list
from contournode.cli.printing import plain, print_table
from contournode.errors import CheckFailedError, ConfigError, needing_extra

_COLUMNS = (("Dice", "dice", ".3f"), ("HD95 mm", "hd95_mm", ".1f"), ("MDA mm", "mda_mm", ".2f"))
_DOSE_METRICS = "Mean[Gy],D0.03cc[Gy],V15Gy[%],V20Gy[%]"


def evaluate(
    dataset: Annotated[Path, typer.Argument(metavar="DATASET", help="A folder that `contournode dataset` wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where the report goes.")],
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FOLDER",
            help="A folder, a bundled model's name, or bundled. Repeat it to compare. Without it, the node's.",
        ),
    ] = None,
    structures: Annotated[str, typer.Option(metavar="NAMES", help="Score only these, as in Heart,Lung_L.")] = "",
    patients: Annotated[str, typer.Option(metavar="IDS", help="Only these test patients: A,B or a pattern.")] = "",
    tolerance_mm: ToleranceOption = 2.0,
    tolerances: Annotated[
        str,
        typer.Option(metavar="FILE", help="A file of limits, or the word default. Exit with 3 unless all pass."),
    ] = "",
    metrics: Annotated[
        str, typer.Option(metavar="LIST", help="The dose metrics, for patients who have a dose.")
    ] = _DOSE_METRICS,
    record: Annotated[
        str, typer.Option(metavar="COHORT", help="Write the medians into each model's card, under this name.")
    ] = "",
    config: ConfigOption = None,
) -> None:
    """Score models on a data set's test patients, and write a commissioning report."""
    from contournode.config import load_config
    from contournode.datasets.index import read_index
    from contournode.evaluation.candidates import find_candidates
    from contournode.evaluation.commissioning import evaluate_models, record_accuracy
    from contournode.evaluation.verdicts import Tolerances, Verdict, load_tolerances

    with needing_extra("train", "The report"):
        from contournode.evaluation.report import DOCUMENT, PAGE, TABLE, write_report

    contouring = load_config(config).contouring
    if record and contouring.crf == "off":
        raise ConfigError('A card describes the model with its CRF; record without crf = "off" in the config.')
    cohort = read_index(dataset)
    limits = Tolerances() if tolerances in ("", "default") else load_tolerances(Path(tolerances), cohort.structures)
    candidates = find_candidates(model or (), contouring)
    own_files.check(output / PAGE, output / TABLE, output / DOCUMENT)
    output.mkdir(parents=True, exist_ok=True, mode=0o700)
    evaluation = evaluate_models(
        cohort,
        candidates,
        patterns=comma_list(patients),
        structures=comma_list(structures),
        tolerance_mm=tolerance_mm,
        tolerances=limits,
        dose_metrics=metrics,
        report=lambda patient, version: print(plain(f"Contouring {patient} with {version}"), file=sys.stderr),
    )
    write_report(output, evaluation)
    print_table(
        ["Structure", "Model", "Patients", "Left out", *(heading for heading, _, _ in _COLUMNS), "Verdict"],
        (
            [row.structure, row.model, row.patients, row.left_out]
            + ["-" if (value := row.metrics[key].median) is None else format(value, spec) for _, key, spec in _COLUMNS]
            + [judgement.verdict]
            for row, judgement in zip(evaluation.summaries, evaluation.judgements, strict=False)
        ),
    )
    print("", *map(plain, [*evaluation.cautions, *evaluation.scores.dose_notes]), sep="\n")
    print(plain(f"Verdict: {evaluation.verdict}. The figures are medians. The report is {output / PAGE}"))
    if record:
        record_accuracy(evaluation, cohort, record)
    if tolerances and evaluation.verdict is not Verdict.PASS:
        names = dict.fromkeys(each.structure for each in evaluation.judgements if each.verdict is evaluation.verdict)
        remedy = "see the report" if evaluation.verdict is Verdict.FAIL else f"test {limits.least_patients} or more"
        raise CheckFailedError(f"The verdict is {evaluation.verdict}, for {', '.join(names)}; {remedy}.")
