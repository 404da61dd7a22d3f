"""Draw labels as text: view a patient's CT, build the label maps from the drawing, and view them."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from contournode.errors import ConfigError, ContournodeError
from recipes.labelling import heart, heart_checks, organs, regional
from recipes.labelling.case import Case, Labels, load_case, write_labels
from recipes.labelling.drawing import Drawing, parse_centre, read_drawing
from recipes.labelling.montage import PLANES, Framing, render_sheet
from recipes.labelling.relief import render_relief

DRAWINGS = Path(__file__).parent.parent / "labels"
COLOURS = {"cardiac": heart.COLOURS, **organs.COLOURS, **regional.COLOURS}
NAMES = {"heart": list(heart.COLOURS), "organs": organs.NAMES, "regional": regional.NAMES}
ROWS_PER_SHEET = {1: 1, 2: 2, 3: 2}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m recipes.labelling", description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder")
    parser.add_argument("kind", choices=NAMES)
    parser.add_argument("command", choices=("view", "build"))
    parser.add_argument("patient", help="the name of a file in recipes/labels/KIND, without .toml")
    parser.add_argument("cuts", nargs="*", help="what to view: 40, 30:60:3 (both ends included), y260, x240:300:20")
    parser.add_argument("--work", type=Path, default=Path("runs/labels"), help="holds the cache, views and label maps")
    parser.add_argument("--labels", action="store_true", help="outline the structures as they were last built")
    parser.add_argument("--heart", action="store_true", help="outline the clinician's heart")
    parser.add_argument("--window", type=int, nargs=2, default=(50, 380), metavar=("LEVEL", "WIDTH"), help="in HU")
    parser.add_argument("--denoise", type=float, default=0.7, help="Gaussian sigma in pixels")
    parser.add_argument("--centre", help="slice,x,y in place of the file's")
    parser.add_argument("--field", type=int, default=320, help="the width of each picture in CT pixels")
    parser.add_argument("--columns", type=int, default=3, help="pictures across a sheet")
    parser.add_argument("--name", default="", help="starts the pictures' names, to keep earlier ones")
    return parser


def _cuts_by_plane(cuts: list[str], case: Case) -> dict[str, list[int]]:
    indices: dict[str, list[int]] = {}
    for cut in cuts:
        plane = {"x": "sagittal", "y": "coronal"}.get(cut[0], "axial")
        try:
            first, *rest = map(int, cut.lstrip("xy").split(":"))
        except ValueError as error:
            raise ConfigError(f"Cannot read the cut {cut}; write it as 40, 30:60:3, y260 or x240:300:20.") from error
        last, step = rest[0] if rest else first, rest[1] if len(rest) > 1 else 1
        indices.setdefault(plane, []).extend(range(first, min(last + 1, case.hu.shape[PLANES[plane][0]]), step))
    return indices


def _build(options: argparse.Namespace, drawing: Drawing, case: Case, views: Path) -> dict[str, Labels]:
    if options.kind == "heart":
        maps = {"cardiac": heart.build_labels(drawing, case)}
        print(*heart_checks.describe(maps["cardiac"], case), sep="\n")
    elif options.kind == "regional":
        maps = {model: labels for model, labels in regional.build_maps(drawing, case).items() if labels.any()}
        print(*organs.describe(maps, case, regional.COLOURS), sep="\n")
    else:
        maps = organs.build_maps(drawing, case, DRAWINGS / "proposals" / f"{options.patient}.npz")
        print(*organs.describe(maps, case), sep="\n")
        render_relief(case, maps).save(views / "relief.png", compress_level=1)
        print(views / "relief.png")
    for model, labels in maps.items():
        write_labels(labels, case, options.work / model / f"{options.patient}.nii.gz")
    return maps


def _run(options: argparse.Namespace) -> None:
    drawing = read_drawing(DRAWINGS / options.kind / f"{options.patient}.toml", NAMES[options.kind])
    case = load_case(options.data / drawing.scan, options.work / "cache" / f"{options.patient}.npz")
    print(f"{case.hu.shape} slices, rows and columns, of {case.spacing_mm.round(2)} mm")
    views = (options.work / "views" / options.kind / options.patient).resolve()
    views.mkdir(parents=True, exist_ok=True)
    built = views / "built.npz"
    if options.command == "build":
        np.savez(built, allow_pickle=False, **_build(options, drawing, case, views))
    labelled = options.command == "build" or options.labels
    layers = [(labels, COLOURS[model]) for model, labels in np.load(built).items()] if labelled else []

    slices, rows, columns = case.hu.shape
    centre = (
        parse_centre(options.centre) if options.centre else drawing.centre or (slices // 2, rows // 2, columns // 2)
    )
    level_hu, width_hu = options.window
    framing = Framing(
        "axial", centre, options.field, options.columns, level_hu, width_hu, options.denoise, options.heart
    )
    per_sheet = framing.columns * ROWS_PER_SHEET.get(framing.columns, framing.columns - 1)
    for plane, indices in _cuts_by_plane(options.cuts, case).items():
        for number, start in enumerate(range(0, len(indices), per_sheet), start=1):
            path = views / f"{options.name}{plane}{'-labels' if labelled else ''}-{number}.png"
            sheet = render_sheet(case, layers, indices[start : start + per_sheet], replace(framing, plane=plane))
            sheet.save(path, compress_level=1)
            print(path)


if __name__ == "__main__":
    try:
        _run(_parser().parse_intermixed_args())
    except ContournodeError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
