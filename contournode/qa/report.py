"""A constancy test as JSON, and as a page to print and sign."""

from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from contournode import durable
from contournode.evaluation.verdicts import limits_in_words
from contournode.qa.constancy import ConstancyTest


def as_json(test: ConstancyTest) -> dict[str, Any]:
    return {
        "verdict": test.verdict,
        "made": test.made.isoformat(timespec="seconds"),
        "baseline": {"number": test.baseline.number, "made": test.baseline.made.isoformat(timespec="seconds")},
        "changed": [asdict(each) for each in test.differences],
        "scans": [
            {
                "folder": str(scan.folder),
                "verdict": scan.verdict,
                "problem": scan.problem or None,
                "structures": [each.as_json() for each in scan.structures],
            }
            for scan in test.scans
        ],
    }


def write_report(folder: Path, test: ConstancyTest) -> Path:
    """Under a name of its own, since an earlier report may be the signed one."""
    pages = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    pages.filters["number"] = lambda value, spec: "\N{EN DASH}" if value is None else format(value, spec)
    pages.filters["limits_in_words"] = limits_in_words
    names = (folder / f"qa-{test.made:%Y-%m-%d}{f'-{number}' * (number > 1)}.html" for number in count(1))
    path = next(name for name in names if not name.exists())
    durable.write(path, pages.get_template("report.html").render(test=test).encode(errors="replace"))
    return path
