"""`contournode init`."""

import json
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from contournode.cli.options import USUAL_CONFIG, named_config
from contournode.cli.printing import plain
from contournode.errors import ContournodeError


def init(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", dir_okay=False, help=f"Without it, {USUAL_CONFIG}.")
    ] = None,
    config: Annotated[Path | None, typer.Option("--config", "-c", metavar="FILE", help="The same as FILE.")] = None,
    data_dir: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where the node keeps its data. Without it, beside FILE.")
    ] = None,
) -> None:
    """Write a commented config file to start from. An existing file is never overwritten."""
    file = file or config or named_config() or USUAL_CONFIG
    text = files("contournode.cli").joinpath("starter.toml").read_text(encoding="utf-8")
    if data_dir:  # a JSON string is a TOML string too
        text = text.replace('"contournode-data"', json.dumps(str(data_dir.absolute()), ensure_ascii=False))
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with file.open("x", encoding="utf-8") as new:
            new.write(text)
    except FileExistsError:
        raise ContournodeError(f"{file} exists and was left as it is; edit it, or give another name.") from None
    option = "" if file == (named_config() or USUAL_CONFIG) else f" --config {shlex.quote(str(file))}"
    print(plain(f"Wrote {file}. It works as it is; add your scanner and planning system when you are ready."))
    print(plain(f"Now run: contournode check{option}"))
