"""`contournode contour`."""

from pathlib import Path
from typing import Annotated

import typer

from contournode import own_files
from contournode.cli.options import ConfigOption
from contournode.cli.printing import plain, print_table
from contournode.cli.process import loading_for_good
from contournode.config import load_config
from contournode.errors import ConfigError, NotOurScanError, UnsafeScanError


def contour(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", exists=True, help="A folder with one CT series, or a NIfTI file.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write or, for nifti, the folder.")],
    format_name: Annotated[
        str | None,
        typer.Option(
            "--format", metavar="rtstruct|seg|nifti", help="The default is rtstruct, or nifti for a NIfTI input."
        ),
    ] = None,
    clinic_set: Annotated[
        Path | None,
        typer.Option(
            "--with", metavar="FILE", exists=True, dir_okay=False, help="The clinic's own RTSTRUCT, to add to."
        ),
    ] = None,
    config: ConfigOption = None,
    template: Annotated[str | None, typer.Option(metavar="NAME", help="A shipped template, or the config's.")] = None,
    preview: Annotated[Path | None, typer.Option(metavar="PNG", help="Also draw the contours over the CT.")] = None,
    allow_gaps: Annotated[bool, typer.Option("--allow-gaps", help="Contour although slices are missing.")] = False,
) -> None:
    """Contour a CT, as the node would.

    It replaces an earlier result at the output if nobody has changed it, and never any other file. That result is also
    deleted if the scan is read and then refused. Only a DICOM CT can give an RTSTRUCT or a SEG.
    """
    settings = load_config(config)
    chosen = None if template is None else settings.template_named(template)
    from contournode.allocator import fetch_memory_meanwhile

    fetch_memory_meanwhile()
    from contournode.api import Contourer, spare_clinic_set
    from contournode.formats.reading import read_image
    from contournode.formats.writing import Format, check_writable, earlier_result
    from contournode.results import Severity

    file_format = Format(
        format_name or (Format.RTSTRUCT if source.is_dir() or output.suffix == ".dcm" else Format.NIFTI)
    )
    for path in filter(None, (output, preview)):
        if (source.is_file() and path.resolve() == source.resolve()) or (path is preview and path == output):
            raise ConfigError(f"{path} is named twice; give the input, the output and the preview a name each.")
        spare_clinic_set(path, clinic_set)
    earlier = earlier_result(file_format, output)
    if preview:
        own_files.check(preview)
        earlier.append(preview)
    image = read_image(source, allow_gaps=allow_gaps)  # a source that cannot be read removes nothing
    check_writable(file_format, image)
    with loading_for_good():
        contourer = Contourer(settings)
    try:
        result = contourer.contour(image, template=chosen, with_structures=clinic_set)
    except (NotOurScanError, UnsafeScanError):
        for path in earlier:  # which would pass for this patient's
            own_files.remove(path)
        raise
    result.write(output, file_format)
    print_table(["Structure", "Volume (ml)"], [(name, f"{ml:.1f}") for name, ml in result.volumes_ml.items()])
    if result.is_partial:
        print("This set is PARTIAL.")
    for severity, heading in (
        (Severity.SERIOUS, "Check these first:"),
        (Severity.ROUTINE, "Routine notes, as on many scans:"),
    ):
        lines = [f"{f.structure or 'The scan'}: {f.message}" for f in result.flags if f.severity is severity]
        lines += [str(note) for note in result.notes if note.severity is severity]
        if lines:
            print(heading, *(plain(f"- {line}") for line in lines), sep="\n")
    print(plain(f"Wrote {output} with {result.model_version}. Review every contour before use."))
    if preview:
        result.save_preview(preview)
