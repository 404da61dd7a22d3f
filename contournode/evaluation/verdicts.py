"""Tolerances, and whether a model meets them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field, PositiveInt

from contournode.anatomy.catalogue import CATALOGUE, Tolerance, entry_for
from contournode.anatomy.structures import standard_name
from contournode.errors import ConfigError
from contournode.evaluation.metrics import Agreement
from contournode.model.stage import FrozenModel
from contournode.text_files import read_toml, shortened, validating

if TYPE_CHECKING:
    from contournode.evaluation.scoring import Score

_ARE_LEAST = ("dice", "surface_dice")
_LIMIT_WORDS = {
    "dice": "Dice ≥ {:g}",
    "surface_dice": "surface Dice ≥ {:g}",
    "hd95_mm": "HD95 ≤ {:g} mm",
    "hd_mm": "HD ≤ {:g} mm",
    "mda_mm": "mean distance ≤ {:g} mm",
}


def meaning(name: str) -> str:
    """A model or a data set may have its own name for one of the catalogue's structures."""
    return standard_name(name) or name


def limits_in_words(limits: Mapping[str, float]) -> str:
    return ", ".join(_LIMIT_WORDS[metric].format(limit) for metric, limit in limits.items())


class Verdict(StrEnum):
    """From the best to the worst."""

    PASS = "pass"
    TOO_FEW = "too few patients"
    UNKNOWN = "unknown"
    FAIL = "fail"


class Tolerances(FrozenModel):
    least_patients: PositiveInt = 10
    least_share: float = Field(default=0.8, gt=0, le=1)  # of the patients, who must be within every limit
    default: Tolerance | None = None  # in place of the catalogue's
    structures: dict[str, Tolerance] = Field(default_factory=dict)

    def limits(self, structure: str) -> dict[str, float]:
        name = meaning(structure)
        return self.structures.get(name, self.default or entry_for(name).tolerance).model_dump(exclude_none=True)

    def missed_by(self, structure: str, agreement: Agreement) -> list[str]:
        """The metrics that are past their limits. There is no distance to a structure that only one side has."""
        if not agreement.reference_ml and not agreement.test_ml:
            return []
        return [
            metric
            for metric, limit in self.limits(structure).items()
            if (value := getattr(agreement, metric)) is None
            or (value < limit if metric in _ARE_LEAST else value > limit)
        ]

    def missed(self, score: "Score") -> list[str]:
        """A structure that was left out misses all."""
        return [*self.limits(score.structure)] if score.left_out else self.missed_by(score.structure, score.agreement)


@dataclass(frozen=True)
class Judgement:
    structure: str
    model: str
    limits: dict[str, float]
    patients: int
    outside: tuple[str, ...]  # the patients who are not within every limit
    verdict: Verdict


def load_tolerances(path: Path, known: Collection[str]) -> Tolerances:
    """`known` are the structures to be judged."""
    try:
        with validating(path):
            read = Tolerances.model_validate(read_toml(path))
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read ({error.strerror}); give a file of tolerances, or default."
        ) from error
    if not read.model_fields_set:
        raise ConfigError(f"{path} is empty; write your tolerances in it, or give default.")
    if read.default and not read.default.model_dump(exclude_none=True):
        raise ConfigError(f"{path} has no limit in default; give it one, or remove it.")
    structures: dict[str, Tolerance] = {}
    for name, tolerance in read.structures.items():
        if meaning(name) not in CATALOGUE and name not in known:
            raise ConfigError(shortened(f"{path} names {name}, which is no known structure; correct the name."))
        if meaning(name) in structures or not tolerance.model_dump(exclude_none=True):
            raise ConfigError(f"{path} has no limit for {name}, or names it twice; give it one line of limits.")
        structures[meaning(name)] = tolerance
    return read.model_copy(update={"structures": structures})


def judge(structure: str, model: str, scores: "Sequence[Score]", tolerances: Tolerances) -> Judgement:
    """With too few patients it still fails, if it would even though all those who are lacking were within limits."""
    outside = tuple(score.patient for score in scores if tolerances.missed(score))
    patients = max(len(scores), tolerances.least_patients)
    if (patients - len(outside)) / patients < tolerances.least_share:
        verdict = Verdict.FAIL
    else:
        verdict = Verdict.PASS if len(scores) >= tolerances.least_patients else Verdict.TOO_FEW
    return Judgement(structure, model, tolerances.limits(structure), len(scores), outside, verdict)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Nothing that was not tested passes."""
    return max(verdicts, key=list(Verdict).index, default=Verdict.UNKNOWN)
