"""`contournode corrections` and `contournode trend`."""

from functools import partial
from typing import Annotated, Any

import typer

from contournode.cli.listing import read_list
from contournode.cli.options import ConfigOption, JsonOption
from contournode.cli.printing import figure, plain, print_json, print_table, short_time
from contournode.config import load_config
from contournode.errors import CheckFailedError


def corrections(
    limit: Annotated[int, typer.Option(min=0, max=10**9, help="The latest so many; 0 for all.")] = 50,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the structure sets that were sent back to the node, and what it made of each."""
    from contournode.storage import reports

    settings = load_config(config)
    found = read_list(settings, partial(reports.list_returned, limit=limit or None))
    if as_json:
        print_json(found)
    elif found:
        keys = ("patient_id", "job", "state", "reason")
        rows = ((each["id"], short_time(each["received_at"]), *(each[key] for key in keys)) for each in found)
        print_table(("SET", "RECEIVED", "PATIENT", "JOB", "STATE", "FINDING"), rows)
    else:
        print(plain(f"No structure set has been sent back to the node in {settings.data_dir}."))


def trend(
    monthly: Annotated[bool, typer.Option("--monthly", help="A row for each month of contouring.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 3 if a structure's latest row is past its action level.")
    ] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show how much was corrected and how it was scored, by structure and model version.

    A structure is marked when its recent editing is past the action level that is set under [corrections].
    """
    from contournode.storage.trend import trend as trend_rows

    settings = load_config(config)
    found = read_list(settings, partial(trend_rows, levels=settings.corrections, monthly=monthly))
    if as_json:
        print_json(found)
    elif found:
        columns = ["structure", "model_version", *["month"] * monthly, "cases", "unchanged", "edited", "removed"]
        headings = [column.replace("_", " ").upper() for column in columns]
        print_table(
            (*headings, "DICE", "SURFACE DICE", "ADDED PATH (MM)", "SCORES", "MEAN SCORE", "RECENTLY EDITED (%)"),
            ((*(row[column] for column in columns), *_figures(row)) for row in found),
        )
        print("\nDice, surface Dice and added path are medians over the cases in which the structure came back.")
        print("Recently edited is the median share of the surface that was changed, in the latest five to ten cases.")
    else:
        print(plain(f"No corrections or scores in {settings.data_dir} yet."))
    latest = {row["structure"]: row for row in found if row["recently_edited_percent"] is not None}
    if check and (marked := ", ".join(name for name, row in latest.items() if row["past_action_level"])):
        raise CheckFailedError(f"Editing is past the action level for {marked}; review the latest cases.")


def _figures(row: dict[str, Any]) -> tuple[object, ...]:
    overlaps = (figure(row[key], 3) for key in ("dice", "surface_dice"))
    edited = figure(row["recently_edited_percent"], 1)
    if row["past_action_level"]:
        edited = f"{edited}, PAST THE ACTION LEVEL OF {row['action_level_percent']:g}"
    return *overlaps, figure(row["added_path_mm"], 0), row["scores"], figure(row["mean_score"], 1), edited
