"""The options that set pass limits, for `compare` and `qa`."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from contournode.errors import ConfigError

if TYPE_CHECKING:
    from contournode.evaluation.verdicts import Tolerances

MinDice = Annotated[float | None, typer.Option(min=0, max=1, metavar="N", help="The least Dice that passes.")]
MinSurfaceDice = Annotated[float | None, typer.Option(min=0, max=1, metavar="N", help="The least surface Dice.")]
MaxHd95 = Annotated[float | None, typer.Option(min=0, max=1000, metavar="MM", help="The greatest HD95.")]
MaxHd = Annotated[float | None, typer.Option(min=0, max=1000, metavar="MM", help="The greatest Hausdorff distance.")]
MaxMda = Annotated[float | None, typer.Option(min=0, max=1000, metavar="MM", help="The greatest mean distance.")]
TolerancesFile = Annotated[
    str, typer.Option(metavar="FILE", help="A TOML file of limits by structure, or the word default.")
]


def read_limits(file: str, known: Collection[str], **for_all: float | None) -> "Tolerances":
    """A structure's own line in the file comes first, then the options, then the file's `default`."""
    from contournode.anatomy.catalogue import Tolerance
    from contournode.evaluation.verdicts import Tolerances, load_tolerances

    tolerances = Tolerances() if file in ("", "default") else load_tolerances(Path(file), known)
    given = {metric: limit for metric, limit in for_all.items() if limit is not None}
    if any(map(math.isnan, given.values())):
        raise ConfigError("A limit cannot be nan; give a number.")
    return tolerances.model_copy(update={"default": Tolerance(**given)}) if given else tolerances
