"""`contournode calcium`."""

from pathlib import Path
from typing import Annotated

import typer

from contournode.cli.options import ConfigOption, JsonOption
from contournode.cli.printing import print_json, print_table
from contournode.errors import ContournodeError


def calcium(
    source: Annotated[
        Path, typer.Argument(metavar="CT_FOLDER", exists=True, help="A folder with one CT series, or a NIfTI file.")
    ],
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Give the Agatston score of a CT's coronary arteries, in total and by artery.

    A scan that cannot be scored, such as one with contrast, gets the reason and exit status 1. The score has not been
    compared with a reader's.
    """
    from contournode.api import calcium_score

    score = calcium_score(source, config=config)
    if as_json:
        print_json(score.as_json())
    if score.reason:
        raise ContournodeError(score.message)
    if not as_json:
        rows = {**score.by_artery, "Total": score.agatston}
        print_table(["Artery", "Agatston score"], [(name, f"{value:.1f}") for name, value in rows.items()])
        print(f"Category: {score.category}. {score.message}".strip())
        print("A planning CT can hide small lesions, and this score has not been compared with a reader's.")
