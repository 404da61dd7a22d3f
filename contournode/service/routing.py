"""Applying the config's rules to a job."""

import threading
from functools import cache
from itertools import chain
from pathlib import Path

from pydicom import Dataset

from contournode.config import Config, ContouringConfig, Origin, Route
from contournode.formats.dicom.files import read_header, refusing_damage
from contournode.storage.spool import SeriesFolder
from contournode.storage.tables import Job

_REMEMBERED_ROUTES = 1000


class Router:
    """Evaluates the rules once for each revision of a job, so that a retry or a restart follows the present ones."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._routes: dict[int, tuple[object, Route]] = {}  # by job, the latest last
        self._turn = threading.Lock()

    def route(self, job: Job, folder: SeriesFolder) -> Route:
        """Raises UnsafeScanError when a rule needs an attribute that cannot be read."""
        files = folder.files()[:1]
        facts = job.revision, job.source_ae_title, job.called_ae_title, files
        with self._turn:
            known = self._routes.pop(job.id, None)
            route = known[1] if known and known[0] == facts else _evaluate(self._config, job, files)
            self._routes[job.id] = facts, route
            if len(self._routes) > _REMEMBERED_ROUTES:
                del self._routes[next(iter(self._routes))]
            return route


def _evaluate(config: Config, job: Job, files: list[Path]) -> Route:
    @cache
    def header() -> Dataset:
        return next(map(read_header, files), Dataset())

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


def why_skipped(job: Job, route: Route) -> str | None:
    if route.skip:
        return f"The rule {route.rule!r} skips this series."
    if job.is_projection and not route.handling.projections:
        return "The series is a projection such as a MIP, on which organs are not their true size; no rule asks for it."
    return None


def model_choices(config: Config) -> tuple[ContouringConfig, ...]:
    """The sets of models that rules choose, other than the default."""
    choices = dict.fromkeys(config.route_of(rule).contouring for rule in config.rules)
    return tuple(choice for choice in choices if choice != config.contouring)
