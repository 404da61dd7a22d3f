"""`contournode train`."""

import json
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from contournode import own_files
from contournode.anatomy.structures import standard_name
from contournode.cli.options import comma_list
from contournode.cli.printing import plain
from contournode.errors import ConfigError

if TYPE_CHECKING:
    import torch

    from contournode.training.case import Case
    from contournode.training.recipe import Recipe

_RECIPE_HELP = (
    "A TOML file, or a shipped recipe: thoracic-finetune, cardiac-finetune, chest-finetune, thoracic, cardiac, chest, "
    "thoracic-paper or cardiac-paper."
)


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


def train(
    recipe_name: Annotated[str, typer.Argument(metavar="RECIPE", help=_RECIPE_HELP)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the cache, checkpoints and model.")],
    data: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="The folder that `contournode dataset` wrote, or the one that holds the recipe's sources. "
            "Without it, the cache in the output folder is used.",
        ),
    ] = None,
    structures: Annotated[
        str, typer.Option(metavar="A,B", help="Learn just these structures of the data set.", show_default=False)
    ] = "",
    mr: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="A folder of MRs, each named for its Patient ID."),
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Train each stage for this many steps.")] = None,
    device: Annotated[Device, typer.Option(help="Where to train.")] = Device.AUTO,
    prepare_only: Annotated[bool, typer.Option("--prepare-only", help="Fill the cache, then stop.")] = False,
) -> None:
    """Train a model from a recipe. The same command resumes a run that was stopped."""
    from contournode.model.device import choose_device
    from contournode.model.folder import read_manifest
    from contournode.training.cache import as_cached, read_cache
    from contournode.training.recipe import load_recipe

    recipe, chosen, cache = load_recipe(recipe_name), choose_device(device), output / "cache"
    names = [standard_name(name) or name for name in comma_list(structures)]
    _refuse_foreign_files(output, cache)
    _prepare(cache, recipe, data, names, mr)
    recipe = as_cached(cache, recipe.with_steps(steps) if steps else recipe)
    cases = read_cache(cache, recipe)
    held_out = sum(case.patient in recipe.validation for case in cases)
    _say(
        f"Patients: {len(cases) - held_out} to train on, {held_out} to validate on, {len(recipe.test)} kept for testing"
    )
    _say(f"Structures: {', '.join(recipe.labels)}")
    if any(stage.mr_channel for stage in recipe.stages):
        _say(f"With an MR: {sum(case.mr is not None for case in cases)}")
    if prepare_only:
        _say(f"They are in {cache}")
        return
    folder = _train(recipe, cases, output, chosen)
    for label, score in read_manifest(folder).failed.items():
        _say(f"{label} scored {score} on the validation patients, so the node will withhold it.")
    _say(f"The model is in {folder}. Once you have evaluated it, this line under [contouring] puts it into service:")
    _say(_service_line(folder))


def _say(line: str) -> None:
    print(plain(line), flush=True)


def _refuse_foreign_files(output: Path, cache: Path) -> None:
    """A run replaces what is under these names, so a folder that is no run's must have nothing there."""
    from contournode.training.cache import is_cache
    from contournode.training.history import HISTORY

    if is_cache(cache):
        return
    # A run whose cache was deleted still has its checkpoints.
    for path in [cache] if any(output.glob("*.checkpoint")) else [cache, output / "model", output / HISTORY]:
        if any(each.is_file() and each.stat().st_size for each in (path, *path.rglob("*"))):
            raise ConfigError(f"{path} is not from a run of `contournode train`; move it, or give another --output.")


def _prepare(cache: Path, recipe: "Recipe", data: Path | None, structures: list[str], mr: Path | None) -> None:
    from contournode.training.cache import fill_cache

    if mr and not any(stage.mr_channel for stage in recipe.stages):
        raise ConfigError("This recipe has no MR channel; use cardiac-paper, or leave out --mr.")
    if data is not None:
        fill_cache(cache, recipe, data, _say, structures=structures, mr=mr)
    elif structures or mr:
        raise ConfigError(
            "--structures and --mr need a data set; give --data a folder that `contournode dataset` wrote."
        )


def _service_line(folder: Path) -> str:
    """A model stands in for a bundled one only if it draws all of its structures; else it is added."""
    from contournode.model.folder import BUNDLED, read_manifest

    labels, path = set(read_manifest(folder).labels), json.dumps(str(folder.resolve()), ensure_ascii=False)
    for bundled in sorted(BUNDLED.iterdir()):
        if labels >= set(read_manifest(bundled).labels):
            return f"{bundled.name}_model = {path}"
    return f"extra_models = [{path}]"


def _train(recipe: "Recipe", cases: "list[Case]", output: Path, device: "torch.device") -> Path:
    from rich import progress as bars

    from contournode.training import loop
    from contournode.training.history import TrainingProgress

    draw_curves = _curve_drawer(output)
    loss_column = bars.TextColumn("loss {task.fields[loss]:.3f}")
    with bars.Progress(*bars.Progress.get_default_columns(), bars.MofNCompleteColumn(), loss_column) as bar:
        tasks: dict[str, bars.TaskID] = {}

        def show(now: TrainingProgress) -> None:
            if now.stage not in tasks:
                tasks[now.stage] = bar.add_task(now.stage, total=now.steps, completed=now.step, loss=now.loss)
            bar.update(tasks[now.stage], completed=now.step, loss=now.loss)
            if now.validation_dice:
                scores = ", ".join(f"{label} {dice:.3f}" for label, dice in now.validation_dice.items())
                _say(f"{now.stage}, step {now.step}: validation Dice {scores}")
                draw_curves()

        folder = loop.train(recipe, cases, output, device, show)
    draw_curves()
    return folder


def _curve_drawer(output: Path) -> Callable[[], None]:
    from contournode.training.history import read_history

    if find_spec("matplotlib") is None:
        _say("No curves will be drawn; they need the extra `contournode[train]`.")
        return lambda: None
    from contournode.training.curves import write_curves

    picture = output / "curves.png"
    if picture.exists() and not own_files.is_ours(picture):
        _say(f"No curves will be drawn; move {picture} out of the way.")
        return lambda: None

    def draw() -> None:
        if history := read_history(output):
            with suppress(ConfigError), own_files.replacing(picture) as draft:  # an edited picture stops no training
                write_curves(draft, history)

    _say(f"Curves: {picture}")
    return draw
