"""Models over a data set's test patients: everything that the commissioning report says."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase

from contournode.datasets.identity import has_seen
from contournode.datasets.index import DatasetIndex, DatasetPatient
from contournode.dose.metrics import parse_metrics
from contournode.errors import ConfigError, ContournodeError
from contournode.evaluation.candidates import Candidate
from contournode.evaluation.scoring import Score, Scores, Scoring, labels_for, score_patients
from contournode.evaluation.statistics import Summary, grouped, summarise
from contournode.evaluation.verdicts import Judgement, Tolerances, Verdict, judge, meaning, worst
from contournode.model.folder import update_manifest
from contournode.model.manifest import Accuracy

_FEW_PATIENTS = 20


@dataclass(frozen=True)
class Evaluation:
    made: datetime
    candidates: Sequence[Candidate]
    patients: Sequence[DatasetPatient]
    scoring: Scoring
    scores: Scores
    groups: dict[tuple[str, str], list[Score]]  # by structure and model
    summaries: Sequence[Summary]
    tolerances: Tolerances
    judgements: Sequence[Judgement]
    cautions: Sequence[str]

    @property
    def verdict(self) -> Verdict:
        return worst(each.verdict for each in self.judgements)


def evaluate_models(
    cohort: DatasetIndex,
    candidates: Sequence[Candidate],
    *,
    patterns: Sequence[str],
    structures: Sequence[str],
    tolerance_mm: float,
    tolerances: Tolerances,
    dose_metrics: str,
    report: Callable[[str, str], None],
) -> Evaluation:
    """With no patterns it takes every test patient, and with no structures all that they and a model share."""
    chosen = {meaning(name): name for name in structures}
    if unknown := [name for key, name in chosen.items() if key not in map(meaning, cohort.structures)]:
        raise ConfigError(f"The data set has no {unknown[0]}; choose from {', '.join(cohort.structures)}.")
    parse_metrics(dose_metrics)
    patients = _test_patients(cohort, patterns)
    names = [name for name in cohort.structures if not chosen or meaning(name) in chosen]
    names = [name for name in names if any(name in patient.structures for patient in patients)]
    if not (able := [candidate for candidate in candidates if labels_for(candidate, names)]):
        raise ContournodeError("No model draws a structure that the test patients have; check the synonym list.")
    scoring = Scoring(names, [name for name in cohort.open_ended if name in names], tolerance_mm, dose_metrics)
    scores = score_patients(able, patients, scoring, report)
    if not scores.rows:
        raise ContournodeError("The reference contours are too short to score; draw them over more than 20 mm.")
    groups = grouped(scores.rows, names)
    # What was asked for and never scored must not pass unseen.
    unscored = sorted({*(chosen or tolerances.structures)} - {meaning(name) for name, _ in groups})
    return Evaluation(
        datetime.now().astimezone(),
        able,
        patients,
        scoring,
        scores,
        groups,
        [summarise(group) for group in groups.values()],
        tolerances,
        [judge(structure, model, group, tolerances) for (structure, model), group in groups.items()]
        + [judge(name, "", [], tolerances) for name in unscored],
        _cautions(cohort, candidates, patients, groups),
    )


def record_accuracy(evaluation: Evaluation, cohort: DatasetIndex, cohort_name: str) -> None:
    """Write the medians into each model's manifest and card, in place of any for a cohort of that name."""
    for candidate in evaluation.candidates:
        manifest, labels = candidate.manifest, labels_for(candidate, evaluation.scoring.structures)
        accuracy = [row for row in manifest.accuracy if row.cohort != cohort_name]
        accuracy += [
            _accuracy(cohort_name, labels[summary.structure], summary)
            for summary in evaluation.summaries
            if summary.model == candidate.version and labels[summary.structure] in manifest.labels
        ]
        # A patient who is listed by a plain name could be renamed; from now on their scan gives them away.
        scans = {p.identity.rpartition("+")[2] for p in cohort.patients if has_seen(manifest, p.plain_names)}
        patients = manifest.patients.model_copy(update={"scans": tuple(sorted({*manifest.patients.scans, *scans}))})
        manifest = manifest.model_copy(update={"accuracy": tuple(accuracy), "patients": patients})
        update_manifest(candidate.folder, candidate.manifest, manifest)


def _accuracy(cohort_name: str, label: str, summary: Summary) -> Accuracy:
    medians = (summary.metrics[metric].median for metric in ("dice", "hd95_mm", "mda_mm"))
    dice, hd95_mm, mda_mm = (median and round(median, 4) for median in medians)
    return Accuracy(
        cohort=cohort_name,
        structure=label,
        patients=summary.patients,
        left_out=summary.left_out,
        dice=dice or 0,
        hd95_mm=hd95_mm,
        mda_mm=mda_mm,
    )


def _test_patients(cohort: DatasetIndex, patterns: Sequence[str]) -> list[DatasetPatient]:
    patients = cohort.in_split("test")
    if not patients:
        raise ConfigError("The data set has no test patient; name some with `contournode dataset --test`.")
    matches = {
        pattern: {p.name for p in patients if p.name == pattern or fnmatchcase(p.name, pattern)} for pattern in patterns
    }
    if wrong := [pattern for pattern, names in matches.items() if not names]:
        raise ConfigError(f"--patients names {wrong[0]}, who is not among the test patients; correct the name.")
    return [p for p in patients if not patterns or any(p.name in names for names in matches.values())]


def _cautions(
    cohort: DatasetIndex,
    candidates: Sequence[Candidate],
    patients: Sequence[DatasetPatient],
    groups: dict[tuple[str, str], list[Score]],
) -> list[str]:
    cautions = []
    if len(patients) < _FEW_PATIENTS:
        cautions.append(
            f"With so few patients ({len(patients)}), these figures are rough, and rare failures will be missed."
        )
    if len(patients) < (held_out := len(cohort.in_split("test"))):
        cautions.append(f"This covers a chosen {len(patients)} of the data set's {held_out} test patients.")
    for candidate in candidates:
        name, labels = candidate.version, candidate.structures
        tested = {meaning(structure) for structure, model in groups if model == name}
        if untested := [label for label in labels if meaning(label) not in tested]:
            cautions.append(f"{name} was not tested on {', '.join(untested)}.")
        if len(untested) == len(labels):
            continue
        if failed := candidate.manifest.failed:
            cautions.append(f"The node withholds {', '.join(failed)} of {name}, whose card shows too poor a score.")
        if not candidate.manifest.patients.training:
            cautions.append(f"{name} does not list its training patients, so check that none of these is among them.")
        for version, helper in candidate.helpers.items():
            if count := sum(has_seen(helper, patient.known_as) for patient in patients):
                cautions.append(f"{version}, which tells {name} where to look, has seen {count} of these patients.")
    return cautions
