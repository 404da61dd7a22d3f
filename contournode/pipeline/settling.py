"""Adjusting, deriving and tracing the structures side by side, each as soon as all that bears on it has been drawn."""

from collections.abc import Collection
from concurrent.futures import Executor, Future

from contournode.anatomy.catalogue import entry_for
from contournode.geometry.volume import Volume
from contournode.model.registry import ModelRegistry
from contournode.pipeline.shapes.derived import adjust, derive
from contournode.pipeline.shapes.fields import ShapeError
from contournode.pipeline.shapes.findings import Findings
from contournode.results import NoteKind


class Settling:
    """A structure sees the earlier ones that bear on it as they end up, and the rest as their models drew them.

    So the result does not depend on which thread is quickest. The executor must start its work in order.
    """

    def __init__(
        self, registry: ModelRegistry, needed: Collection[str], skin: Future[Volume], executor: Executor
    ) -> None:
        self._registry, self._skin, self._executor = registry, skin, executor
        drawn = [name for member in registry.members for name, drawer in registry.drawn_by.items() if drawer is member]
        self._waiting = [name for name in (*drawn, *registry.derived) if name in needed]
        self._needed, self._order = set(self._waiting), tuple(self._waiting)
        self._begun: dict[str, Future[Findings]] = {}

    def begin_what_is_ready(self, found: Findings) -> None:
        unsought = (self._needed & self._registry.drawn_by.keys()) - found.shapes.keys() - found.absent.keys()
        for name in [name for name in self._waiting if not unsought & self._registry.needed_for([name])]:
            self._waiting.remove(name)
            if name in self._registry.derived or (name in found.shapes and self._registry.adjustments(name)):
                before = self._registry.needed_for([name]).intersection(self._order[: self._order.index(name)])
                earlier = {other: begun for other, begun in self._begun.items() if other in before}
                self._begun[name] = self._executor.submit(self._settled, name, found.snapshot(), earlier)
            elif name in found.shapes:
                found.trace_aside(name, self._executor)

    def finish(self, found: Findings) -> None:
        for name in self._order:
            if name in self._begun:
                found.adopt(name, self._begun[name].result())

    def _settled(self, name: str, found: Findings, earlier: dict[str, Future[Findings]]) -> Findings:
        for other, begun in earlier.items():
            found.adopt(other, begun.result())
        entry = entry_for(name)
        try:
            if name in self._registry.derived:
                if lacking := [need for need in entry.needs if need in found.absent]:
                    found.leave_out_for_want_of(name, lacking[0])
                    return found
                found.shapes[name] = derive(entry, found, self._skin.result())
            for step in self._registry.adjustments(name):
                found.shapes[name] = adjust(entry, step, found, self._skin.result())
            found.trace_aside(name, self._executor)
        except ShapeError as error:
            if entry.may_be_absent:
                found.leave_out(name, f"{error}, {entry.may_be_absent}", NoteKind.NOT_APPLICABLE)
            else:
                found.leave_out(name, str(error))
        return found
