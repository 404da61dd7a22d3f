"""How much was corrected and how it was scored, by structure and model version."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from statistics import fmean, median
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session, selectinload

from contournode.anatomy.structures import STRUCTURES
from contournode.config import CorrectionsConfig
from contournode.storage.scores import standing
from contournode.storage.states import Change
from contournode.storage.tables import Edit, JobResult, ReturnedSet

RECENT_CASES, LEAST_CASES = 10, 5  # for the action level


@dataclass
class _Cases:
    edits: list[Edit] = field(default_factory=list)
    scores: list[int] = field(default_factory=list)


def trend(session: Session, levels: CorrectionsConfig | None = None, *, monthly: bool = False) -> list[dict[str, Any]]:
    """One row for each structure and model version, and if asked for each month in which the scans were contoured.

    A result counts once, by its current correction. The figures are medians, but for the mean score.
    """
    groups: dict[tuple[str, str, str | None], _Cases] = defaultdict(_Cases)

    def group(structure: str, version: str, at: float) -> _Cases:
        return groups[structure, version, f"{datetime.fromtimestamp(at):%Y-%m}" if monthly else None]

    edits = (
        select(Edit, JobResult.model_version, JobResult.created_at).select_from(Edit).join(ReturnedSet).join(JobResult)
    )
    for edit, version, at in session.execute(edits.where(ReturnedSet.is_current).order_by(JobResult.id)):
        group(edit.structure, version, at).edits.append(edit)
    scored = select(JobResult).where(JobResult.scores.any()).options(selectinload(JobResult.scores))
    for result, score in standing(session.scalars(scored)):
        group(score.structure, result.model_version, result.created_at).scores.append(score.score)

    uses = select(JobResult.model_version, func.min(JobResult.id)).group_by(JobResult.model_version)
    first_use = {row[0]: row[1] for row in session.execute(uses)}
    place = {name: index for index, name in enumerate(STRUCTURES)}
    order = sorted(groups, key=lambda key: (place.get(key[0], len(place)), key[0], first_use[key[1]], key[2]))
    return [
        {"structure": key[0], "model_version": key[1], "month": key[2], **_figures(groups[key])}
        | _recent_editing(groups[key], (levels or CorrectionsConfig()).action_level_for(key[0]))
        for key in order
    ]


def _recent_editing(group: _Cases, level_percent: float) -> dict[str, Any]:
    """A removed structure does not count: planners delete those that a plan has no use for."""
    recent = [edit.surface_dice for edit in group.edits if edit.surface_dice is not None][-RECENT_CASES:]
    percent = round(100 * (1 - median(recent)), 1) if len(recent) >= LEAST_CASES else None
    return {
        "recently_edited_percent": percent,
        "action_level_percent": level_percent,
        "past_action_level": percent is not None and percent > level_percent,
    }


def _figures(group: _Cases) -> dict[str, Any]:
    return {
        "cases": len(group.edits),
        **{str(change): sum(edit.change == change for edit in group.edits) for change in Change},
        "dice": _median([edit.dice for edit in group.edits]),
        "surface_dice": _median([edit.surface_dice for edit in group.edits]),
        "added_path_mm": _median([edit.added_path_mm for edit in group.edits]),
        "scores": len(group.scores),
        "mean_score": fmean(group.scores) if group.scores else None,
    }


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
