"""`contournode demo`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from contournode.cli.options import ConfigOption
from contournode.cli.printing import plain, print_table
from contournode.config import load_config


def demo(
    ct_folder: Annotated[
        Path | None, typer.Argument(metavar="[CT_FOLDER]", help="One CT series. Without it, a drawn thorax phantom.")
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where the structure set and its picture go.")
    ] = Path("contournode-demo"),
    config: ConfigOption = None,
) -> None:
    """Run a whole round trip on loopback: a scanner, the node and a planning system."""
    settings = load_config(config)

    from contournode.api import Contourer
    from contournode.service import demo

    shown = demo.run_demo(
        ct_folder, output, partial(Contourer, settings), say=lambda line: print(plain(line), flush=True)
    )
    print()
    print_table(("STRUCTURE", "VOLUME (ML)"), ((name, f"{ml:11.1f}") for name, ml in shown.volumes_ml.items()))
    print()
    print_table(
        (), [*(("Note", note) for note in shown.notes), ("RTSTRUCT", shown.rtstruct), ("Picture", shown.picture)]
    )
