"""Applying the config's rules to a job."""

from functools import cache
from itertools import chain

from pydicom import Dataset

from contournode.config import Config, ContouringConfig, Origin, Route
from contournode.formats.dicom.files import read_header, refusing_damage
from contournode.storage.reasons import Cause, Reason
from contournode.storage.spool import SeriesFolder
from contournode.storage.tables import Job


def route_of(config: Config, job: Job, folder: SeriesFolder) -> Route:
    """Raises UnsafeScanError when a rule needs an attribute that cannot be read."""

    @cache
    def header() -> Dataset:
        return next(map(read_header, folder.files()), Dataset())

    def values_of(keyword: str) -> list[str]:
        with refusing_damage("An image"):
            # Enhanced CT keeps such attributes as Slice Thickness in its functional groups.
            groups = [
                group
                for name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
                for group in (header().get(name) or [])[:1]
            ]
            nested = (each for group in groups for each in group.iterall() if each.keyword == keyword)
            element = next(chain([header()[keyword]] if keyword in header() else [], nested), None)
            if element is None or element.is_empty:
                return []
            return [str(value) for value in (element.value if element.VM > 1 else [element.value])]

    return config.route_for(Origin(job.source_ae_title, job.called_ae_title, values_of))


def note_route(job: Job, route: Route, config: Config) -> None:
    job.rule, job.template = route.rule, route.template.called if route.template else None
    job.rule_skips = why_skipped(job, route) is not None
    is_chosen = any(rule.destinations for rule in config.rules if rule.name == route.rule)
    job.chosen_destinations = list(route.destinations) if is_chosen else []


def why_skipped(job: Job, route: Route) -> Reason | None:
    if route.skip:
        return Reason(Cause.RULE_SKIPS, rule=route.rule)
    if job.is_projection and not route.handling.projections:
        return Reason(Cause.PROJECTION)
    return None


def model_choices(config: Config) -> tuple[ContouringConfig, ...]:
    """The sets of models that rules choose, other than the default."""
    choices = dict.fromkeys(config.route_of(rule).contouring for rule in config.rules)
    return tuple(choice for choice in choices if choice != config.contouring)
