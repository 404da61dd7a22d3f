"""Count the bad and good contours that are flagged: `python -m recipes.flag_limits validation|test`.

It reads what `recipes.measuring` kept. On the validation patients it first sets the manifests' limits on uncertainty.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from contournode.anatomy.catalogue import ShapeKind, entry_for
from contournode.anatomy.structures import CHAMBERS
from contournode.model.folder import BUNDLED, read_manifest, write_manifest
from contournode.results import FlagKind
from recipes.degradations import DEGRADATIONS
from recipes.measuring import Score, read_scores
from recipes.references import LABELS

# What counts as bad. This was fixed before any flag was measured. The chest model's have the catalogue's tolerance.
_LEAST_DICE = {"Lung_L": 0.9, "Lung_R": 0.9, "Heart": 0.85, "SpinalCord": 0.7, "Esophagus": 0.6}
_LEAST_DICE |= dict.fromkeys(LABELS["cardiac"], 0.6) | dict.fromkeys(CHAMBERS, 0.75)
_MOST_CORONARY_MDA_MM = 5.0
_MOST_GOOD_FLAGGED = 0.09  # under the tenth that is aimed at, since another clinic's scans raise more doubt
_OVER_THE_USUAL = 1.2  # or a weak structure would be flagged on every other scan


def badness(score: Score) -> float:
    """The contour's error over the most that a good one may have."""
    entry = entry_for(score.structure)
    if entry.shape is ShapeKind.CORONARY:
        return score.mda_mm / _MOST_CORONARY_MDA_MM
    return (1 - score.dice) / (1 - (_LEAST_DICE.get(score.structure) or entry.tolerance.dice or 0))


def limits_from(scores: Sequence[Score]) -> dict[str, float]:
    """The least Dice between the two stages, for each structure.

    Their disagreement is taken to grow with the error, so each limit is where its structure is expected to be equally
    bad. That badness is the lowest that flags few enough good contours. The network's own uncertainty gets no limit: it
    caught fewer bad contours for the same false alarms, both alone and beside this.
    """
    per_badness, usual = {}, {}
    for name in dict.fromkeys(each.structure for each in scores):
        own = [each for each in scores if each.structure == name]
        disagreements = 1 - np.array([each.stage_dice for each in own])
        per_badness[name] = np.median(disagreements) / np.median(list(map(badness, own)))
        usual[name] = _OVER_THE_USUAL * np.median(disagreements[[each.condition == "clean" for each in own]])
    for level in np.arange(0.3, 2, 0.01):
        limits = {name: round(1 - min(float(max(level * per_badness[name], usual[name])), 1), 3) for name in usual}
        good = [each for each in judged_by(limits, scores) if badness(each) <= 1]
        if sum(bool(each.flags) for each in good) <= _MOST_GOOD_FLAGGED * len(good):
            break
    return limits


def judged_by(limits: dict[str, float], scores: Sequence[Score]) -> list[Score]:
    """With the flags that these limits would have given."""
    judged = []
    for each in scores:
        flags = tuple(kind for kind in each.flags if kind != FlagKind.UNSURE)
        is_unsure = (each.stage_dice or 0) < limits[each.structure]
        judged.append(replace(each, flags=flags or (FlagKind.UNSURE.value,) * is_unsure))
    return judged


def record(limits: dict[str, float]) -> None:
    for model, labels in LABELS.items():
        update = {"doubt_limits": {}, "least_stage_dice": {name: limits[name] for name in labels}}
        write_manifest(BUNDLED / model, read_manifest(BUNDLED / model).model_copy(update=update))


def _row(title: str, scores: Sequence[Score]) -> str:
    bad, good = ([each for each in scores if (badness(each) > 1) == is_bad] for is_bad in (True, False))
    cells = (f"{sum(bool(each.flags) for each in these)} of {len(these)}" for these in (bad, good))
    return f"| {title} | {len({each.patient for each in scores})} | {' | '.join(cells)} |"


def report(scores: Sequence[Score]) -> None:
    print("| Scans | Patients | Bad contours flagged | Good contours flagged |")
    for condition in DEGRADATIONS:
        own = [each for each in scores if each.condition == condition]
        scans = {each.patient: each.scan_flags for each in own}
        print(_row(condition, own), dict(Counter(kind for kinds in scans.values() for kind in kinds)))
    print(_row("all", scores))
    for word, is_bad in (("bad", True), ("good", False)):
        kinds = Counter(kind for each in scores if (badness(each) > 1) == is_bad for kind in each.flags)
        print(f"On {word} contours: {dict(kinds)}")


def main(split: str) -> None:
    scores = [each for each in read_scores(split) if each.is_drawn]
    if split == "validation":
        unseen = []
        for patient in {each.patient for each in scores}:
            limits = limits_from([each for each in scores if each.patient != patient])
            unseen += judged_by(limits, [each for each in scores if each.patient == patient])
        print(_row("With each patient left out of the choice", unseen))
        record(limits := limits_from(scores))
        scores = judged_by(limits, scores)
    report(scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("split", choices=("validation", "test"))
    main(parser.parse_args().split)
