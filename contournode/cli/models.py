"""`contournode models`."""

import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from contournode.cli.options import ConfigOption, JsonOption, comma_list
from contournode.cli.printing import plain, print_json, print_table
from contournode.errors import ConfigError, needing_extra

app = typer.Typer(rich_markup_mode=None)

OutputOption = Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="A new folder for the model.")]
NameOption = Annotated[str, typer.Option("--name", help="Up to 16 letters, digits, dots, hyphens and underscores.")]


@app.callback(invoke_without_command=True)
def models(context: typer.Context, config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """List the bundled and configured models with their cards, or make a model folder."""
    if context.invoked_subcommand:
        return
    from contournode.config import load_config
    from contournode.model.card import card_text
    from contournode.model.folder import BUNDLED, model_version, models_in_service, read_manifest

    contouring = load_config(config).contouring
    in_service = models_in_service(contouring)
    configured = [*contouring.replacements.values(), *contouring.extra_models]
    bundled = sorted(folder for folder in BUNDLED.iterdir() if folder.is_dir())
    manifests = {folder: read_manifest(folder) for folder in (*configured, *bundled)}
    rows = [
        {
            "version": model_version(folder, manifest),
            "kind": manifest.kind,
            "in_service_as": next((role for role in in_service if in_service[role] == folder), None),
            "folder": str(folder),
            **manifest.model_dump(mode="json", include={"labels", "card", "accuracy"}),
        }
        for folder, manifest in manifests.items()
    ]
    if as_json:
        print_json(rows)
        return
    columns = {"Model": "version", "Kind": "kind", "In service as": "in_service_as", "Folder": "folder"}
    print_table(list(columns), ([row[key] or "-" for key in columns.values()] for row in rows))
    for manifest in manifests.values():
        print("", *map(plain, card_text(manifest).splitlines()), sep="\n")


@app.command()
def atlas(
    dataset: Annotated[Path, typer.Argument(metavar="DATASET", help="A folder that `contournode dataset` wrote.")],
    output: OutputOption,
    name: NameOption = "atlas",
    structures: Annotated[str, typer.Option(metavar="NAMES", help="As in Heart,Esophagus. Without it, all.")] = "",
    registered: Annotated[int, typer.Option(min=1, help="How many atlases are deformed onto each scan.")] = 5,
) -> None:
    """Make the multi-atlas baseline from a data set's training patients.

    Each patient becomes an atlas, so the folder holds patients' images. For each scan the atlases are aligned by the
    lungs and ranked by correlation; the best are deformed onto it by demons, down to 4 mm, and fused by STAPLE. A
    commercial atlas system may do better on thin structures.
    """
    from contournode.datasets.index import read_index

    with needing_extra("train", "A multi-atlas model"):
        from contournode.evaluation.atlas_building import build_atlas_model

    _check_new(output, name)
    build_atlas_model(
        read_index(dataset),
        output,
        name=name,
        labels=comma_list(structures),
        registered=registered,
        report=lambda patient: print(plain(f"Reading {patient}"), file=sys.stderr),
    )
    print(plain(f"The model is in {output}"))


@app.command()
def import_nnunet(
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="The folder with plans.json and fold_0.")],
    output: OutputOption,
    name: NameOption = "nnunet",
    labels: Annotated[
        str, typer.Option(metavar="MAP", help="Its label names or values to ours, as in heart=Heart,10=Lung_L.")
    ] = "",
    orientation: Annotated[
        str | None, typer.Option(metavar="CODES", help="Where the axes of its training files point, such as LPS.")
    ] = None,
    fold: Annotated[list[str] | None, typer.Option(metavar="N", help="Use just this fold. Without it, all.")] = None,
) -> None:
    """Make a model folder from an nnU-Net v2 results folder.

    A wrong orientation can swap left and right, so it is never guessed. Unless the plans name a reorienting reader,
    give what nibabel.aff2axcodes prints for the affine of a training file.

    The model must take one CT channel and have plain labels: no cascade, overlapping regions or custom network.
    Test-time mirroring and post-processing are not applied, and resampling is linear. Checkpoints are read as
    weights only, and plans may name only nnU-Net's stock networks.
    """
    from contournode.model import nnunet_import
    from contournode.model.label_map import parse_label_map

    _check_new(output, name)
    manifest = nnunet_import.import_nnunet(
        results,
        output,
        name=name,
        labels=parse_label_map(labels),
        orientation=orientation and orientation.upper(),
        folds=fold or (),
    )
    assert manifest.nnunet
    values = manifest.nnunet.values
    print_table(["Structure", "nnU-Net labels"], ([label, ", ".join(map(str, values[label]))] for label in values))
    print("\nOnly tensors and numbers were read from the checkpoints; no code from the results folder is trusted.")
    print(plain(f"The model is in {output}. Run `contournode evaluate` on it before you put it into service."))


def _check_new(folder: Path, name: str) -> None:
    from contournode.model.manifest import MODEL_NAME

    if not re.fullmatch(MODEL_NAME, name):
        raise ConfigError("--name is not a model's name; use up to 16 letters, digits, dots, hyphens and underscores.")
    if folder.exists() and any(folder.iterdir()):
        raise ConfigError(f"{folder} is not empty, and may be a model in service; name a new folder.")
