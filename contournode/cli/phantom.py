"""`contournode phantom`."""

from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from contournode.cli.options import ConfigOption
from contournode.cli.printing import plain, print_table
from contournode.config import Config, load_config
from contournode.errors import ConfigError, ContournodeError


class Position(StrEnum):
    HFS = "HFS"
    FFS = "FFS"
    HFP = "HFP"
    FFP = "FFP"


def phantom(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", file_okay=False, help="A new or empty folder.")
    ] = Path("contournode-phantom"),
    position: Annotated[
        Position, typer.Option(case_sensitive=False, help="Head or feet first, supine or prone.")
    ] = Position.HFS,
    plan: Annotated[
        bool, typer.Option("--plan", help="Instead write a drawn thorax with targets, a plan and a dose, to check.")
    ] = False,
    send: Annotated[str | None, typer.Option(metavar="DESTINATION", help="Also send it to this destination.")] = None,
    config: ConfigOption = None,
) -> None:
    """Write a CT and an RTSTRUCT of known shapes, to test how a planning system imports holes and orientation."""
    settings = load_config(config)
    if plan and position is not Position.HFS:
        raise ConfigError("The drawn thorax lies head first and supine; leave out --position.")
    if send:
        _check_destination_name(send, settings)
    if output.exists() and any(output.iterdir()):
        raise ContournodeError(f"{output} is not empty, and two phantoms must not mix; give a new folder with -o.")

    files = _example_plan(output) if plan else _import_phantom(output, position, settings)
    if send:
        _send(files, send, settings)


def _example_plan(output: Path) -> list[Path]:
    from contournode.phantoms.example_plan import write_example_plan

    files = write_example_plan(output)
    print(plain(f"Wrote {output / 'ct'}, {files[-3]}, {files[-2]} and {files[-1]}."))
    return files


def _import_phantom(output: Path, position: Position, settings: Config) -> list[Path]:
    from contournode.phantoms.import_test import INSERTS, write_import_phantom

    files = write_import_phantom(output, position=position.value, holes=settings.contouring.holes)
    print_table(
        ("STRUCTURE", "VOLUME (ML)", "X (MM)", "Y (MM)", "Z (MM)", "MEDIAN HU"),
        (
            (each.structure.name, f"{each.volume_ml:11.2f}", *(f"{round(n):6}" for n in each.centre_mm), f"{each.hu:9}")
            for each in INSERTS
        ),
    )
    print("\nCentres are in DICOM coordinates: x to the patient's left, y to the back, z to the head.")
    print(plain(f"Wrote {output / 'ct'} and {files[-1]}, with {settings.contouring.holes} holes."))
    return files


def _check_destination_name(name: str, settings: Config) -> None:
    if not settings.destinations:
        raise ConfigError(f"No destination is called {name}; add it to the config file.")
    if name not in settings.destination_names:
        raise ConfigError(f"No destination is called {name}; give {' or '.join(settings.destination_names)}.")


def _send(files: list[Path], name: str, settings: Config) -> None:
    from contournode.service.deliver.destinations import destinations_of
    from contournode.service.deliver.protocol import DeliveryError

    (destination,) = (each for each in destinations_of(settings) if each.name == name)
    with TemporaryDirectory(prefix="phantom-") as folder:
        # Under names of their own, so that in a destination folder one phantom does not overwrite another.
        links = [Path(folder, f"{Path(folder).name}-{file.name}") for file in files]
        for link, file in zip(links, files, strict=True):
            link.symlink_to(file.absolute())
        try:
            destination.send(links)
        except DeliveryError as error:
            raise ContournodeError(f"{name} did not take the phantom ({error}); run `contournode check`.") from None
    print(plain(f"Sent them to {name}."))
