"""`contournode dose` and `contournode protocols`."""

import csv
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from contournode.cli.options import JsonOption
from contournode.cli.printing import plain, print_json, print_table
from contournode.config.protocols import SHIPPED_PROTOCOLS, shipped_protocol_file
from contournode.errors import ConfigError, ContournodeError

CHECK_NOT_PASSED = 3

MetricsOption = Annotated[
    str | None, typer.Option(metavar="LIST", help="As TG-263 writes them: Mean[Gy],D95%[Gy],D0.03cc[Gy],V15Gy[%].")
]
ProtocolOption = Annotated[
    str | None, typer.Option(metavar="NAME_OR_FILE", help="Check the plan against a shipped protocol, or a CSV file.")
]
AlphaBetaOption = Annotated[
    float | None, typer.Option(min=0.01, max=100, metavar="GY", help="Give EQD2, with this alpha/beta.")
]
FractionsOption = Annotated[
    int | None,
    typer.Option(min=1, max=1000, metavar="N", help="For EQD2 or a protocol. Without it, the RTPLAN's number."),
]


def check_eqd2(alpha_beta: float | None, fractions: int | None) -> None:
    if fractions and alpha_beta is None:
        raise ConfigError(
            "--fractions is for EQD2, which also needs --alpha-beta, or for --protocol; give one of them."
        )


def dose(
    structures: Annotated[Path, typer.Argument(metavar="STRUCTURES.dcm", help="An RTSTRUCT from any system.")],
    doses: Annotated[
        list[Path], typer.Argument(metavar="DOSE_OR_PLAN.dcm...", help="RTDOSE files and their RTPLANs, or folders.")
    ],
    protocol: ProtocolOption = None,
    add_plans: Annotated[bool, typer.Option("--sum", help="Add the doses of several plans, as one course.")] = False,
    metrics: MetricsOption = None,
    alpha_beta: AlphaBetaOption = None,
    fractions: FractionsOption = None,
    prescription: Annotated[
        float | None, typer.Option(metavar="GY", help="What 100% means, as in V95%[%]. Without it, the RTPLAN's dose.")
    ] = None,
    risk: Annotated[bool, typer.Option("--risk", help="Also give the published risk models.")] = False,
    risk_factors: Annotated[
        str, typer.Option(metavar="LIST", help="For --risk: none, or a list such as smoker,over-63.")
    ] = "",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="REPORT", help="A folder for the report, or one .pdf or .html file."),
    ] = None,
    name_patient: Annotated[
        bool, typer.Option("--name-patient", help="Put the patient's name and ID on the report.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Give the volume and dose of every structure, or check a plan against a protocol.

    The exit status is 3 when a protocol's verdict is failed or unknown.
    """
    from contournode import own_files
    from contournode.dose.grids import read_dose
    from contournode.dose.metrics import USUAL_METRICS, parse_metrics
    from contournode.dose.protocol import read_protocol
    from contournode.dose.report import report_files, write_dose_report
    from contournode.dose.request import DoseRequest
    from contournode.dose.wording import checks_text, metrics_text, risks_text

    risk = risk or bool(risk_factors)
    if protocol is None and not risk:
        check_eqd2(alpha_beta, fractions)
    shows_metrics = protocol is None or metrics is not None
    wanted = parse_metrics(USUAL_METRICS if metrics is None else metrics) if shows_metrics or output else []
    request = DoseRequest(
        tuple(metric.name for metric in wanted),
        None if protocol is None else read_protocol(protocol),
        prescription,
        alpha_beta,
        fractions,
        conformity=bool(output),
        risk=risk,
        risk_factors=tuple(filter(None, map(str.strip, risk_factors.lower().split(",")))),
    )
    if output:
        own_files.check(*report_files(output, has_protocol=protocol is not None))
    planned = read_dose(doses, add_plans=add_plans, structures=structures)
    request.need_prescription(planned)
    table = request.measure(structures, planned)
    if not table and protocol is None:
        raise ContournodeError("No ROI of the structure set encloses a volume; give a set with contours.")
    if output:
        write_dose_report(table, output, name_patient=name_patient)
    text, checks = metrics_text(table), checks_text(table)
    if as_json:
        rows = table.checks_as_json() if checks else table.as_json()
        print_json({"results": rows, "risks": [each.as_json() for each in table.risks]} if risk else rows)
        for note in (*table.cautions, *checks["warnings"]) if checks else text["notes"]:
            print(plain(note), file=sys.stderr)
    else:
        print(plain(text["description"]))
        print_text(text if shows_metrics else {"headings": (), "rows": (), "notes": table.cautions})
        print_checks(checks)
        if risks := risks_text(table.risks):
            print()
            print_text(risks)
    if checks and not table.passes:
        raise typer.Exit(CHECK_NOT_PASSED)


def print_text(text: dict[str, Any]) -> None:
    print_table(text["headings"], text["rows"])
    for note in text["notes"]:
        print(plain(note))


def print_checks(checks: dict[str, Any] | None) -> None:
    if checks:
        print()
        print_text(checks)
        print(plain(" ".join([f"Protocol {checks['protocol']}: {checks['summary']}.", *checks["warnings"]])))


def protocols(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Print this one, as CSV to start from.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the shipped protocols, or print one. Their limits are second-hand, so compare them with the original."""
    if name is None and as_json:
        print_json([{"name": each, "description": words} for each, words in SHIPPED_PROTOCOLS.items()])
    elif name is None:
        print_table(("NAME", "FOR"), SHIPPED_PROTOCOLS.items())
    elif name not in SHIPPED_PROTOCOLS:
        raise ConfigError(f"No shipped protocol is called {name}; choose from {', '.join(SHIPPED_PROTOCOLS)}.")
    elif as_json:
        print_json(list(csv.DictReader(shipped_protocol_file(name).read_text(encoding="utf-8").splitlines())))
    else:
        print(shipped_protocol_file(name).read_text(encoding="utf-8"), end="")
