"""Tolerances, and whether a model meets them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from pydantic import Field, PositiveInt

from contournode.anatomy.catalogue import CATALOGUE, Tolerance, entry_for
from contournode.errors import ConfigError
from contournode.evaluation.scoring import Score, meaning
from contournode.model.stage import FrozenModel
from contournode.text_files import read_toml, shortened, validating

_ARE_LEAST = ("dice", "surface_dice")


class Verdict(StrEnum):
    """From the best to the worst."""

    PASS = "pass"
    TOO_FEW = "too few patients"
    FAIL = "fail"


class Tolerances(FrozenModel):
    least_patients: PositiveInt = 10
    least_share: float = Field(default=0.8, gt=0, le=1)  # of the patients, who must be within every limit
    structures: dict[str, Tolerance] = Field(default_factory=dict)  # in place of the catalogue's

    def limits(self, structure: str) -> dict[str, float]:
        name = meaning(structure)
        return self.structures.get(name, entry_for(name).tolerance).model_dump(exclude_none=True)

    def missed(self, score: Score) -> list[str]:
        """The metrics that are past their limits. A structure that was left out misses all."""
        values = {metric: getattr(score.agreement, metric) for metric in self.limits(score.structure)}
        return [
            metric
            for metric, limit in self.limits(score.structure).items()
            if score.left_out or (values[metric] < limit if metric in _ARE_LEAST else values[metric] > limit)
        ]


@dataclass(frozen=True)
class Judgement:
    structure: str
    model: str
    limits: dict[str, float]
    patients: int
    outside: tuple[str, ...]  # the patients who are not within every limit
    verdict: Verdict


def load_tolerances(path: Path, known: Collection[str]) -> Tolerances:
    """`known` are the data set's structures."""
    try:
        with validating(path):
            read = Tolerances.model_validate(read_toml(path))
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read ({error.strerror}); give a file of tolerances, or default."
        ) from error
    structures: dict[str, Tolerance] = {}
    for name, tolerance in read.structures.items():
        if meaning(name) not in CATALOGUE and name not in known:
            raise ConfigError(shortened(f"{path} names {name}, which is no known structure; correct the name."))
        if meaning(name) in structures or not tolerance.model_dump(exclude_none=True):
            raise ConfigError(f"{path} has no limit for {name}, or names it twice; give it one line of limits.")
        structures[meaning(name)] = tolerance
    return read.model_copy(update={"structures": structures})


def judge(structure: str, model: str, scores: Sequence[Score], tolerances: Tolerances) -> Judgement:
    """With too few patients it still fails, if it would even though all those who are lacking were within limits."""
    outside = tuple(score.patient for score in scores if tolerances.missed(score))
    patients = max(len(scores), tolerances.least_patients)
    if (patients - len(outside)) / patients < tolerances.least_share:
        verdict = Verdict.FAIL
    else:
        verdict = Verdict.PASS if len(scores) >= tolerances.least_patients else Verdict.TOO_FEW
    return Judgement(structure, model, tolerances.limits(structure), len(scores), outside, verdict)


def worst(judgements: Iterable[Judgement]) -> Verdict:
    return max((each.verdict for each in judgements), key=list(Verdict).index)
