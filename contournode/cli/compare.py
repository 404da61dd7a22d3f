"""`contournode compare`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from contournode.cli.limits import MaxHd, MaxHd95, MaxMda, MinDice, MinSurfaceDice, TolerancesFile, read_limits
from contournode.cli.options import JsonOption
from contournode.cli.printing import plain, print_json, print_table
from contournode.errors import CheckFailedError, ContournodeError

ToleranceOption = Annotated[
    float, typer.Option(min=0, max=100, metavar="MM", help="For the surface Dice and the added path.")
]
_COLUMNS = (  # heading, field and format
    ("Dice", "dice", ".3f"),
    ("Surface Dice", "surface_dice", ".3f"),
    ("HD95 mm", "hd95_mm", ".1f"),
    ("HD mm", "hd_mm", ".1f"),
    ("MDA mm", "mda_mm", ".2f"),
    ("x mm", "shift_x_mm", "+z.1f"),
    ("y mm", "shift_y_mm", "+z.1f"),
    ("z mm", "shift_z_mm", "+z.1f"),
    ("Reference ml", "reference_ml", ".1f"),
    ("Test ml", "test_ml", ".1f"),
    ("Added path mm", "added_path_mm", ".0f"),
)


def compare(
    reference: Annotated[Path, typer.Argument(metavar="REFERENCE.dcm", help="The structure set taken as right.")],
    test: Annotated[Path, typer.Argument(metavar="TEST.dcm", help="The structure set to score.")],
    ct: Annotated[Path, typer.Option("--ct", metavar="CT_FOLDER", help="The CT on which both were drawn.")],
    tolerance_mm: ToleranceOption = 2.0,
    allow_gaps: Annotated[bool, typer.Option("--allow-gaps", help="Accept a CT with missing slices.")] = False,
    tolerances: TolerancesFile = "",
    min_dice: MinDice = None,
    min_surface_dice: MinSurfaceDice = None,
    max_hd95: MaxHd95 = None,
    max_hd: MaxHd = None,
    max_mda: MaxMda = None,
    as_json: JsonOption = False,
) -> None:
    """Score one structure set against another.

    Both are filled on the CT's voxels and scored over their whole length. ROIs are paired by TG-263 name or a known
    synonym, else by name. One that is empty in the reference is not scored.

    With any limit, each structure of the reference passes or fails, and the exit status is 3 if one fails or is
    missing from the test.
    """
    from contournode.evaluation.comparison import compare_structure_sets
    from contournode.evaluation.verdicts import Verdict
    from contournode.formats.dicom.series import files_in, read_scan

    scan = read_scan(files_in(ct), allow_gaps=allow_gaps)
    comparison = compare_structure_sets(reference, test, scan, tolerance_mm=tolerance_mm)
    for remark in comparison.remarks:
        print(plain(remark), file=sys.stderr)
    for side, names in (("reference", comparison.only_in_reference), ("test", comparison.only_in_test)):
        if names:
            print(plain(f"Only in the {side}: {', '.join(names)}"), file=sys.stderr)
    if not comparison.agreements:
        raise ContournodeError("The two files have no drawn structure in common; give their ROIs the same names.")
    rows = [{"structure": name, **asdict(agreement)} for name, agreement in comparison.agreements.items()]
    for_all = {"dice": min_dice, "surface_dice": min_surface_dice, "hd95_mm": max_hd95, "hd_mm": max_hd}
    limits = read_limits(tolerances, [*comparison.agreements, *comparison.only_in_reference], **for_all, mda_mm=max_mda)
    if is_judged := bool(tolerances or limits.default):
        rows = [each.as_json() for each in comparison.verdicts(limits)]
    if as_json:
        print_json(rows)
    else:
        columns = [("Structure", "structure", ""), *_COLUMNS, *[("Verdict", "verdict", "")] * is_judged]
        print_table(
            [heading for heading, _, _ in columns],
            (["-" if row[field] is None else format(row[field], spec) for _, field, spec in columns] for row in rows),
        )
    if failed := [row["structure"] for row in rows if row.get("verdict") == Verdict.FAIL]:
        raise CheckFailedError(f"The limits are not met for {', '.join(failed)}; look at those contours.")
