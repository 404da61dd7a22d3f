"""Reviewers' scores. Each reviewer has one for a structure of a job and a model, however often it was contoured."""

import unicodedata
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from contournode.anatomy.structures import spelling_key
from contournode.errors import ContournodeError
from contournode.storage.states import SCORES
from contournode.storage.tables import Job, JobResult, ReviewerScore


def reviewer_key(name: str) -> str:
    """Case, dots and spacing do not make another person."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace(".", " ").split())


def _key(result: JobResult, reviewer: str, structure: str) -> tuple[object, ...]:
    return result.job_id, result.model_version, reviewer_key(reviewer), structure


def standing(results: Iterable[JobResult]) -> list[tuple[JobResult, ReviewerScore]]:
    """The scores that count, oldest first. Where a log holds several of a kind, that is the latest."""
    given = sorted(((result, score) for result in results for score in result.scores), key=lambda pair: pair[1].at)
    return list({_key(result, score.reviewer, score.structure): (result, score) for result, score in given}.values())


def record(job: Job, scores: Mapping[str, int | None], *, reviewer: str, account: str | None = None) -> None:
    """Give, change or with None remove a reviewer's scores, by ROI name or the model's."""
    result = job.result
    if result is None:
        raise ContournodeError(f"Job {job.id} has no result, so there is nothing to score.")
    drawn = [name for name, volume_ml in result.volumes_ml.items() if volume_ml > 0]
    written = {spelling_key(result.roi_names.get(name, name)): name for name in drawn}
    written |= {spelling_key(name): name for name in drawn}
    for name, value in scores.items():
        if value is not None and value not in SCORES:
            raise ContournodeError(f"{name} cannot score {value}; give a whole number from 1 to 5.")
        roi_name = name if name in drawn else written.get(spelling_key(name))
        if roi_name is None:
            nearest = "".join(written[key] for key in get_close_matches(spelling_key(name), written, 1, cutoff=0))
            raise ContournodeError(f"Job {job.id} has no structure {name}; the nearest is {nearest}.")
        structure = result.structure_of(roi_name)
        replaced = _key(result, reviewer, structure)
        for each in job.results:
            each.scores = [score for score in each.scores if _key(each, score.reviewer, score.structure) != replaced]
        if value is not None:
            given = ReviewerScore(
                reviewer=reviewer, account=account, structure=structure, roi_name=roi_name, score=value
            )
            result.scores.append(given)
