"""The table for the treatment's dose."""

from dataclasses import replace

from contournode.dose.grids import read_dose
from contournode.dose.metrics import USUAL_METRICS
from contournode.dose.report import dvh_svg
from contournode.dose.request import dose_table
from contournode.dose.wording import as_report
from contournode.service.doses.measuring import Answer, Request


def measure(request: Request) -> Answer:
    dose = read_dose(request.files)
    table = dose_table(request.structures, dose, request.metrics or USUAL_METRICS, known_as=request.known_as)
    table = replace(table, cautions=(*table.cautions, *request.cautions))
    return Answer(figures=as_report(table), csv=table.as_csv(), svg=dvh_svg(table))
