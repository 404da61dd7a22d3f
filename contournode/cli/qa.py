"""`contournode qa`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from contournode import durable
from contournode.cli.limits import MaxHd, MaxHd95, MaxMda, MinDice, MinSurfaceDice, TolerancesFile, read_limits
from contournode.cli.options import ConfigOption, JsonOption, pass_down
from contournode.cli.printing import figure, plain, print_json, print_table
from contournode.config import load_config
from contournode.errors import CheckFailedError, ConfigError
from contournode.text_files import shortened

if TYPE_CHECKING:
    from contournode.qa.constancy import ConstancyTest

app = typer.Typer(rich_markup_mode=None)

_FOLDER = "qa"  # in the data folder


@app.callback(invoke_without_command=True)
def qa(
    context: typer.Context,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FOLDER", help="For the report. Without it, qa/ in the data folder."),
    ] = None,
    tolerances: TolerancesFile = "",
    min_dice: MinDice = None,
    min_surface_dice: MinSurfaceDice = None,
    max_hd95: MaxHd95 = None,
    max_hd: MaxHd = None,
    max_mda: MaxMda = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Contour the reference scans again, compare them with the baseline, and write a report to sign.

    Unless you give limits, a structure passes with a Dice of at least 0.97, a mean distance of at most 0.3 mm and a
    Hausdorff distance of at most 12 mm. The exit status is 3 if a structure fails or cannot be compared.
    """
    if context.invoked_subcommand:
        pass_down(context, config=config, as_json=as_json)
        return
    settings = load_config(config)

    from contournode.evaluation.verdicts import Verdict
    from contournode.qa import report
    from contournode.qa.baseline import latest_baseline
    from contournode.qa.constancy import USUAL_TOLERANCE, run_constancy_test

    folder = settings.data_dir / _FOLDER
    if (recorded := latest_baseline(folder)) is None:
        raise ConfigError(f"There is no baseline in {folder}; record one with `contournode qa baseline CT_FOLDER`.")
    for_all = {"dice": min_dice, "surface_dice": min_surface_dice, "hd95_mm": max_hd95, "hd_mm": max_hd}
    limits = read_limits(tolerances, recorded.structures, **for_all, mda_mm=max_mda)
    limits = limits.model_copy(update={"default": limits.default or USUAL_TOLERANCE})
    durable.make_folder(output := output or folder)
    test = run_constancy_test(recorded, folder, settings, limits, _say)
    page = report.write_report(output, test)
    if as_json:
        print_json(report.as_json(test) | {"report": str(page)})
    else:
        _print_test(test, page)
    if test.verdict != Verdict.PASS:
        rows = (row for scan in test.scans for row in scan.structures)
        names = ", ".join(dict.fromkeys(row.structure for row in rows if row.verdict == test.verdict))
        verdict = shortened(f"{test.verdict}, for {names}", 200) if names else test.verdict
        raise CheckFailedError(f"The verdict is {verdict}; find the cause in {page} before you use the contours.")


@app.command()
def baseline(
    ct_folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[CT_FOLDER]...", help="One CT series in each. Without any, the last baseline's."),
    ] = None,
    template: Annotated[str | None, typer.Option(metavar="NAME", help="Test this template's structures.")] = None,
    rule: Annotated[str | None, typer.Option(metavar="NAME", help="Use this rule's template and models.")] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Contour the reference scans, and record the results as the baseline. Earlier baselines are kept.

    The scans are not copied, so keep them where they are.
    """
    settings = load_config(config)

    from contournode.qa.baseline import latest_baseline, record_baseline

    folder = settings.data_dir / _FOLDER
    if not ct_folders:
        if (earlier := latest_baseline(folder)) is None:
            raise ConfigError("There is no earlier baseline to take the scans from; give one or more CT folders.")
        ct_folders = [scan.folder for scan in earlier.scans]
        template, rule = (template, rule) if template or rule else (earlier.template, earlier.rule)
    recorded = record_baseline(folder, ct_folders, settings, template=template, rule=rule, say=_say)
    if as_json:
        print_json(recorded.model_dump(mode="json"))
    else:
        print(plain(f"Baseline {recorded.number} is in {recorded.folder_in(folder)}. Review its structure sets once."))


def _say(line: str) -> None:
    print(plain(line), file=sys.stderr, flush=True)


def _print_test(test: "ConstancyTest", page: Path) -> None:
    for scan in test.scans:
        print(plain(f"{scan.folder}: {scan.verdict}. {scan.problem}".rstrip()))
        rows = (each.as_json() for each in scan.structures)
        print_table(
            ("STRUCTURE", "DICE", "MDA (MM)", "HD (MM)", "VERDICT") if scan.structures else (),
            (
                (row["structure"], *map(figure, map(row.get, ("dice", "mda_mm", "hd_mm")), (3, 2, 1)), row["verdict"])
                for row in rows
            ),
        )
        print()
    for each in test.differences:
        print(
            plain(f"Change of {each.part}: {each.item} was {each.before or 'absent'}, and is {each.now or 'absent'}.")
        )
    if not test.differences:
        print("Nothing has changed since the baseline.")
    print(plain(f"Verdict: {test.verdict}. The report is {page}"))
