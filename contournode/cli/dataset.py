"""`contournode dataset`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from contournode.cli.options import comma_list
from contournode.cli.printing import plain, print_table
from contournode.errors import ContournodeError

if TYPE_CHECKING:
    from contournode.datasets.building import ExportSummary
    from contournode.datasets.index import DatasetIndex, Split


def dataset(
    exports: Annotated[list[Path], typer.Argument(metavar="EXPORT...", help="Folders of exported patients.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DATASET", help="The folder to write or update.")],
    labels: Annotated[
        str, typer.Option(metavar="MAP", help="What NIfTI label values mean, as in 1=Lung_L,2=Lung_R.")
    ] = "",
    label_maps: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Take PATIENT.nii.gz from here in place of each RTSTRUCT.")
    ] = None,
    test: Annotated[
        str | None, typer.Option(metavar="IDS", help="Hold out just these for testing: A,B or a pattern, such as '*'.")
    ] = None,
    validation: Annotated[str | None, typer.Option(metavar="IDS", help="The same, for validation.")] = None,
) -> None:
    """Index exported CTs and contours for training and evaluation. Run it again to add patients.

    An export holds DICOM CTs and RTSTRUCTs in any tree, a folder with two NIfTI files for each patient, or imagesTr
    and labelsTr folders. The scans are not copied, so leave it where it is. Each patient counts once: an approved
    set comes first, then the one with most known names, then the newest. Faulty patients, duplicates and the node's
    own unapproved sets are reported and left out.

    Patients are split 70% for training, 10% for validation and 20% for testing, and keep their split on later runs.
    """
    from contournode.datasets.building import read_export, split_patients
    from contournode.datasets.export import find_pairs
    from contournode.datasets.index import has_index, read_index, write_index
    from contournode.datasets.synonyms import SYNONYMS, load_synonyms
    from contournode.model.label_map import parse_label_map

    label_map = parse_label_map(labels)
    earlier = read_index(output) if has_index(output) else None
    export = find_pairs(exports, label_maps=label_maps)
    synonyms = load_synonyms(output)
    summary = read_export(export, synonyms, label_map, lambda name: print(plain(f"Reading {name}"), file=sys.stderr))
    _print_summary(summary, output / SYNONYMS)
    if not summary.patients:
        raise ContournodeError("No patient can be used; export each CT with its RTSTRUCT, or as a NIfTI pair.")
    lists: dict[Split, str | None] = {"test": test, "validation": validation}
    named = {split: comma_list(text) for split, text in lists.items() if text is not None}
    index = split_patients(summary.patients, synonyms, earlier, named)
    write_index(output, index)
    _print_splits(index)
    print(plain(f"The data set is in {output}. It refers to the exported files, so leave them where they are."))


def _print_summary(summary: "ExportSummary", synonyms: Path) -> None:
    for skipped in summary.skipped:
        print(plain(f"Skipped {skipped.path}: {skipped.reason}"))
    for remark in summary.remarks:
        print(plain(remark))
    if summary.matched:
        print()
        print_table(["ROI name", "Taken as"], sorted(summary.matched.items(), key=lambda item: item[::-1]))
    if summary.unmatched:
        print()
        print_table(["Not matched", "Files"], sorted(summary.unmatched.items(), key=lambda item: (-item[1], item[0])))
        print(plain(f"To use one of these, add it to {synonyms}, or a value to --labels, and run this again."))


def _print_splits(index: "DatasetIndex") -> None:
    splits = [index.in_split(split) for split in ("training", "validation", "test")]
    counts = [[name, *(sum(name in p.structures for p in split) for split in splits)] for name in index.structures]
    print()
    print_table(["Structure", "Training", "Validation", "Test"], [*counts, ["All patients", *map(len, splits)]])
    print()
    for title, patients in (("Validation", splits[1]), ("Test", splits[2])):
        print(plain(f"{title}: {', '.join(patient.name for patient in patients) or 'nobody'}"))
