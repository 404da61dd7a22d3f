"""The validation patients on whom a model may be tuned."""

from pathlib import Path

from contournode.anatomy.structures import are_substructures
from contournode.datasets.identity import marks_of
from contournode.errors import ConfigError
from contournode.model.manifest import Manifest
from contournode.training.cache import cached_patients
from contournode.training.case import Case
from contournode.training.recipe import load_recipe
from contournode.training.selection import TrainingSplit


def cached_validation_cases(cache: Path, manifest: Manifest) -> list[Case]:
    """From the cache of the run that trained the model."""
    cases = cached_patients(cache, manifest.labels, manifest.patients.validation)
    if not cases:
        raise ConfigError(
            f"{cache} holds none of the model's validation patients with its structures; name a data set with --data."
        )
    return cases


def data_set_validation_cases(data: Path, manifest: Manifest) -> list[Case]:
    """Those whom the model was trained on are passed over: it is too sure of them to need a CRF."""
    from contournode.datasets.index import read_index
    from contournode.training.listing import Listed
    from contournode.training.preparing import read_patient

    cohort = read_index(data)
    open_ended = tuple(name for name in cohort.open_ended if name in manifest.labels)
    selection = TrainingSplit(labels=manifest.labels, open_ended=open_ended, validation=(), test=())
    recipe = selection.applied_to(load_recipe("cardiac" if are_substructures(manifest.labels) else "thoracic"))
    trained_on = marks_of(manifest.patients.training)
    return [
        read_patient(Listed.of(patient, recipe), recipe)
        for patient in cohort.in_split("validation")
        if patient.structures.keys() & set(manifest.labels) and not marks_of(patient.known_as) & trained_on
    ]
