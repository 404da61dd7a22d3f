"""The models in service: which one draws each structure, and the order in which they run."""

from collections.abc import Iterable
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from contournode.anatomy.catalogue import CATALOGUE, Adjustment, AdjustmentKind, Conventions, entry_for
from contournode.anatomy.structures import BODY, standard_name
from contournode.config import ContouringConfig
from contournode.errors import ConfigError
from contournode.model.folder import BUNDLED, models_in_service, read_manifest
from contournode.model.manifest import Manifest, SearchRegion


@dataclass(frozen=True, eq=False)
class RegisteredModel:
    folder: Path
    manifest: Manifest
    region: SearchRegion

    @property
    def is_bundled(self) -> bool:
        """This decides only which model gives way. What is done to a model's answer follows from its manifest."""
        return self.folder.parent == BUNDLED

    @property
    def needs(self) -> tuple[str, ...]:
        is_around_the_heart = self.region is SearchRegion.HEART
        return tuple(dict.fromkeys((*["Heart"] * is_around_the_heart, *self.manifest.needs)))


class ModelRegistry:
    """A clinic's model wins over a bundled one, and over a derived shape, for each structure that it draws."""

    def __init__(self, config: ContouringConfig) -> None:
        """Raises ConfigError for models that cannot be read or cannot run together."""
        members = [_member(role, folder) for role, folder in models_in_service(config).items()]
        offered = {label for member in members for label in member.manifest.labels}
        members = [member for member in members if not member.is_bundled or offered >= set(member.needs)]
        claims: dict[str, tuple[str, RegisteredModel]] = {}
        for member in sorted(members, key=lambda member: member.is_bundled):
            for label in member.manifest.labels:
                if _meaning(label, offered) == BODY.name.casefold():
                    raise ConfigError(f"The node draws Body itself; train {member.folder} without {label}.")
                _, rival = claims.setdefault(_meaning(label, offered), (label, member))
                if rival is not member and rival.is_bundled == member.is_bundled:
                    raise ConfigError(
                        f"{label} would be drawn twice, by {rival.folder} and {member.folder}; use one of the two."
                    )
        self.drawn_by = {
            label: member
            for member in members
            for label in member.manifest.labels
            if claims[_meaning(label, offered)][1] is member
        }
        self.derived: list[str] = []
        for name, entry in CATALOGUE.items():
            if entry.needs and name.casefold() not in claims and {*entry.needs} <= {*self.drawn_by, *self.derived}:
                self.derived.append(name)
        self.names = _in_catalogue_order([BODY.name, *self.drawn_by, *self.derived])
        self.members = self._in_order_of_needs()

    def is_drawn_by_default(self, name: str) -> bool:
        """A clinic puts a model of its own into service to have all that it draws."""
        return entry_for(name).by_default or self._conventions(name) is Conventions.OWN

    def adjustments(self, name: str) -> list[Adjustment]:
        conventions = self._conventions(name)
        return [step for step in entry_for(name).adjust if conventions in step.conventions and self._suits(name, step)]

    def _conventions(self, name: str) -> Conventions:
        return self.drawn_by[name].manifest.conventions if name in self.drawn_by else Conventions.CATALOGUE

    def _suits(self, name: str, step: Adjustment) -> bool:
        """Only a model that draws both airways has given the trachea's end to the bronchi."""
        if step.kind is AdjustmentKind.RUN_TO_CARINA:
            return step.by in self.drawn_by[name].manifest.labels
        if step.kind is AdjustmentKind.TAKE_TRACHEAS_END:
            return self.drawn_by.get(step.by or "") is self.drawn_by[name]
        return True

    def needed_for(self, names: Iterable[str]) -> set[str]:
        """Those of the names that can be drawn, with all that bears on them, so that no template changes a contour."""
        needed, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) in self.names and name not in needed:
                needed.add(name)
                entry = entry_for(name)
                waiting += self.drawn_by[name].needs if name in self.drawn_by else entry.needs
                waiting += entry.avoids if name not in self.drawn_by or self.adjustments(name) else ()
                waiting += [step.by for step in self.adjustments(name) if step.by]
        return needed

    def _in_order_of_needs(self) -> tuple[RegisteredModel, ...]:
        members = dict.fromkeys(self.drawn_by[name] for name in self.names if name in self.drawn_by)
        for member in members:
            if lacking := [name for name in member.needs if name not in self.drawn_by]:
                raise ConfigError(
                    f"The model {member.manifest.name} needs {lacking[0]}, which no model in service draws; add one."
                )
        earlier = {member: [self.drawn_by[name] for name in member.needs] for member in members}
        order: dict[RegisteredModel, None] = {}
        try:
            TopologicalSorter(earlier).prepare()
        except CycleError as error:
            names = " and ".join(dict.fromkeys(member.manifest.name for member in error.args[1]))
            raise ConfigError(f"The needs of the models {names} run in a circle; correct a manifest.") from error
        while len(order) < len(members):
            order[next(each for each in members if each not in order and order.keys() >= set(earlier[each]))] = None
        return tuple(order)


def _member(role: str, folder: Path) -> RegisteredModel:
    manifest = read_manifest(folder)
    # Its labels may say nothing of where it looks, as with a model of the myocardium's walls.
    stands_in_at_the_heart = role == "cardiac" and not manifest.region
    return RegisteredModel(folder, manifest, SearchRegion.HEART if stands_in_at_the_heart else manifest.where)


def _meaning(label: str, offered: Iterable[str]) -> str:
    return (standard_name(label, among=[BODY.name, *offered]) or label).casefold()


def _in_catalogue_order(names: list[str]) -> tuple[str, ...]:
    places = {name: place for place, name in enumerate(CATALOGUE)}
    return tuple(sorted(names, key=lambda name: places.get(name, len(places))))
