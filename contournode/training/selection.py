"""What a data set decides in place of a recipe: the structures, and who is held out."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from contournode.anatomy.structures import BODY, CORONARIES, STRUCTURES, can_fit_coronaries
from contournode.errors import ConfigError
from contournode.model.stage import FrozenModel
from contournode.training.recipe import DATA_SET, Recipe, RecipeSource

if TYPE_CHECKING:
    from contournode.datasets.index import DatasetIndex


class TrainingSplit(FrozenModel):
    """It is kept in the cache, so that training can go on without the data set. Patients are identities, not names."""

    labels: tuple[str, ...]
    open_ended: tuple[str, ...]
    validation: tuple[str, ...]
    test: tuple[str, ...]
    mr: str | None = None

    def applied_to(self, recipe: Recipe) -> Recipe:
        keys = recipe.model_dump()
        source = RecipeSource(name=DATA_SET, patients="*", open_ended=self.open_ended, mr=self.mr)
        keys |= {"labels": self.labels, "validation": self.validation, "test": self.test, "sources": [source]}
        keys["thicken_mm"] = self._kept(recipe.thicken_mm)
        if not can_fit_coronaries(self.labels):
            # With no tube to fit, the network's answer is the contour, so it must learn the true width.
            keys["thicken_mm"] = {name: mm for name, mm in keys["thicken_mm"].items() if name not in CORONARIES}
        for stage in keys["stages"]:
            stage |= {"focus": self._kept(stage["focus"]), "source_shares": {}}
        if recipe.crf:
            for group in keys["crf"]["groups"]:
                group["structures"] = [label for label in group["structures"] if label in self.labels]
            keys["crf"]["groups"] = [group for group in keys["crf"]["groups"] if group["structures"]]
        return Recipe.model_validate(keys)

    def _kept(self, by_label: dict[str, float]) -> dict[str, float]:
        return {label: value for label, value in by_label.items() if label in self.labels}


def select(
    cohort: "DatasetIndex", recipe: Recipe, structures: Sequence[str] = (), mr: Path | None = None
) -> TrainingSplit:
    """A structure that no training patient has is dropped: nothing would keep it from spreading."""
    drawn = {name for patient in cohort.in_split("training") for name in patient.structures}
    if BODY.name in structures:
        raise ConfigError("The node draws Body itself; leave it out of --structures.")
    if lacking := [name for name in structures if name not in drawn]:
        raise ConfigError(f"No training patient has {lacking[0]}; choose among {', '.join(sorted(drawn))}.")
    others = [name for name in cohort.structures if name not in STRUCTURES and recipe.other_structures]
    labels = tuple(name for name in dict.fromkeys(structures or [*recipe.labels, *others]) if name in drawn)
    if not labels:
        raise ConfigError(
            f"No training patient has any of {', '.join(recipe.labels)}; choose another recipe, or give --structures."
        )
    return TrainingSplit(
        labels=labels,
        open_ended=tuple(name for name in cohort.open_ended if name in labels),
        validation=tuple(patient.identity for patient in cohort.in_split("validation")),
        test=tuple(patient.identity for patient in cohort.in_split("test")),
        mr=str(mr.resolve()) if mr else None,
    )
