"""An evaluation as files: one self-contained page, a table for spreadsheets, and JSON."""

import json
from base64 import b64encode
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from contournode import __version__, own_files
from contournode.evaluation.box_plots import box_plots
from contournode.evaluation.commissioning import Evaluation
from contournode.evaluation.pictures import MODEL, REFERENCE
from contournode.evaluation.scoring import END_INSET_MM, Score
from contournode.evaluation.statistics import SignedRankTest, compare_doses, compare_models, compare_volumes, summarise
from contournode.evaluation.traits import ENHANCED_HU
from contournode.evaluation.verdicts import judge, limits_in_words
from contournode.spreadsheets import csv_bytes

PAGE, TABLE, DOCUMENT = "report.html", "scores.csv", "results.json"


def write_report(folder: Path, evaluation: Evaluation) -> None:
    document = _document(evaluation)
    pages = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    pages.filters["number"] = lambda value, spec: "\N{EN DASH}" if value is None else format(value, spec)
    pages.filters["limits_in_words"] = limits_in_words
    pages.filters["base64"] = lambda data: b64encode(data).decode()
    page = pages.get_template(PAGE).render(
        evaluation=evaluation,
        document=document,
        enhanced_hu=ENHANCED_HU,
        plots=box_plots(evaluation.groups),
        cases={key: notable_cases(scores) for key, scores in evaluation.groups.items()},
        colors={"reference": f"rgb{REFERENCE.color}", "model": f"rgb{MODEL.color}"},
    )
    text = json.dumps(document, indent=1, allow_nan=False) + "\n"
    files = {DOCUMENT: text.encode(), TABLE: csv_bytes(document["scores"]), PAGE: page.encode(errors="replace")}
    own_files.write_all(folder, files)


def notable_cases(scores: Sequence[Score]) -> dict[str, Score]:
    """By Dice. Of an even number, the worse of the middle two is the median."""
    ranked = sorted(scores, key=lambda score: score.agreement.dice or 0, reverse=True)
    if len(ranked) == 1:
        return {"Only case": ranked[0]}
    middle = {"Median": ranked[len(ranked) // 2]} if len(ranked) > 2 else {}
    return {"Best": ranked[0], **middle, "Worst": ranked[-1]}


def _tests(tests: Sequence[SignedRankTest]) -> list[dict[str, Any]]:
    return [asdict(test) | {"is_significant": test.is_significant} for test in tests]


def _splits(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Each structure and model, in each group of patients."""
    parts = defaultdict(list)
    for key, scores in evaluation.groups.items():
        for score in scores:
            for trait, group in evaluation.scores.traits[score.patient].items():
                parts[*key, trait, group].append(score)
    return [
        {
            "trait": trait,
            "group": group,
            **asdict(judge(structure, model, scores, evaluation.tolerances)),
            **{metric: summarise(scores).metrics[metric].median for metric in ("dice", "mda_mm")},
        }
        for (structure, model, trait, group), scores in parts.items()
    ]


def _document(evaluation: Evaluation) -> dict[str, Any]:
    scores = evaluation.scores
    return {
        "contournode": __version__,
        "made": evaluation.made.isoformat(timespec="seconds"),
        "device": scores.device,
        "verdict": evaluation.verdict,
        "least_patients": evaluation.tolerances.least_patients,
        "least_share": evaluation.tolerances.least_share,
        "verdicts": [asdict(judgement) for judgement in evaluation.judgements],
        "tolerance_mm": evaluation.scoring.tolerance_mm,
        "open_ended": evaluation.scoring.open_ended,
        "end_inset_mm": END_INSET_MM,
        "patients": [patient.name for patient in evaluation.patients],
        "cautions": evaluation.cautions,
        "models": [
            {
                "version": candidate.version,
                "kind": candidate.manifest.kind,
                "folder": str(candidate.folder),
                "helpers": list(candidate.helpers),
                "crf": candidate.config.crf if candidate.manifest.crf else "off",
                "training_patients": len(candidate.manifest.patients.training),
                "validation_patients": len(candidate.manifest.patients.validation),
                "median_seconds": median(times) if (times := scores.seconds.get(candidate.version)) else None,
                "card": candidate.manifest.card.model_dump(),
            }
            for candidate in evaluation.candidates
        ],
        "summaries": [asdict(summary) for summary in evaluation.summaries],
        "model_tests": _tests(compare_models(evaluation.groups)),
        "volume_tests": _tests(compare_volumes(evaluation.groups)),
        "splits": _splits(evaluation),
        "dose_differences": [asdict(row) for row in compare_doses(evaluation.groups)],
        "dose_notes": scores.dose_notes,
        "scores": [
            {
                "model": score.model,
                "patient": score.patient,
                "structure": score.structure,
                **asdict(score.agreement),
                "left_out": score.left_out,
                "missed": " ".join(evaluation.tolerances.missed(score)),
                **scores.traits[score.patient],
                **{
                    f"{side} {metric}": value
                    for metric, pair in score.doses.items()
                    for side, value in pair._asdict().items()
                },
            }
            for score in scores.rows
        ],
    }
