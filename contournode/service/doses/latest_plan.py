"""The table for the treatment's dose."""

from dataclasses import asdict, replace

from contournode.dose.grids import read_dose
from contournode.dose.metrics import USUAL_METRICS
from contournode.dose.report import as_text, dvh_svg, histogram_text
from contournode.dose.table import dose_table
from contournode.service.doses.measuring import Answer, Request


def measure(request: Request) -> Answer:
    dose = read_dose(request.files)
    table = dose_table(request.structures, dose, request.metrics or USUAL_METRICS, known_as=request.known_as)
    table = replace(table, cautions=(*table.cautions, *request.cautions))
    figures = {"dose_uids": dose.uids, "structures": table.as_json(), "text": asdict(as_text(table))}
    return Answer(figures={**figures, "histogram": histogram_text(table)}, csv=table.as_csv(), svg=dvh_svg(table))
