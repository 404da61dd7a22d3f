"""The `contournode` command. Commands import what is heavy only when they run, so that `jobs` answers at once."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from contournode import __version__
from contournode.cli import accounts, jobs, models, qa
from contournode.cli.accounts import audit
from contournode.cli.backup import backup, restore
from contournode.cli.calcium import calcium
from contournode.cli.check import check
from contournode.cli.cohort import cohort
from contournode.cli.compare import compare
from contournode.cli.contour import contour
from contournode.cli.corrections import corrections, trend
from contournode.cli.dataset import dataset
from contournode.cli.demo import demo
from contournode.cli.dose import dose, protocols
from contournode.cli.evaluate import evaluate
from contournode.cli.init import init
from contournode.cli.options import ConfigOption, JsonOption, pass_down
from contournode.cli.overview import GroupedCommands
from contournode.cli.phantom import phantom
from contournode.cli.printing import plain
from contournode.cli.process import tune_libraries
from contournode.cli.serve import serve
from contournode.cli.status import status
from contournode.cli.train import train
from contournode.cli.tune_crf import tune_crf
from contournode.errors import ContournodeError

app = typer.Typer(
    cls=GroupedCommands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(init)
app.command()(check)
app.command()(serve)
app.command()(backup)
app.command()(restore)
app.command()(contour)
app.command()(dose)
app.command()(protocols)
app.command()(calcium)
app.command()(cohort)
app.command()(demo)
app.command()(status)
app.add_typer(jobs.app, name="jobs")
app.add_typer(accounts.app, name="accounts")
app.command()(audit)
app.command()(phantom)
app.command()(corrections)
app.command()(trend)
app.command()(compare)
app.add_typer(qa.app, name="qa")
app.command()(dataset)
app.command()(train)
app.command()(tune_crf)
app.command()(evaluate)
app.add_typer(models.app, name="models")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"contournode {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    config: ConfigOption = None,
    as_json: JsonOption = False,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A DICOM node that contours thoracic organs and cardiac substructures on planning CT."""
    pass_down(context, config=config, as_json=as_json)


def main() -> None:
    tune_libraries()
    gc.set_threshold(20_000)  # or the collector walks all that torch imports, over and over
    atexit.register(gc.freeze)  # or Python ends by collecting every imported class, which is a quarter of `status`
    try:
        app()
    except ContournodeError as error:
        print(plain(str(error)), file=sys.stderr)
        sys.exit(error.exit_status)
    except MemoryError:
        print("There is too little memory for this work; free some, or use a machine with more.", file=sys.stderr)
        sys.exit(1)
    except OSError as error:
        subject = f"Cannot use {error.filename}" if error.filename else "The system refused"
        print(plain(f"{subject} ({error.strerror or error}); check the path, permissions and disk."), file=sys.stderr)
        sys.exit(1)
