"""What is known of one scan so far, as the pipeline's steps fill it in."""

import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from contournode.anatomy.catalogue import Extent, entry_for
from contournode.geometry.contours import Contour
from contournode.geometry.grids import SliceStack
from contournode.geometry.volume import Volume
from contournode.pipeline.region import Region
from contournode.pipeline.shapes.coronaries import Tube
from contournode.pipeline.tracing import cut_off_at, trace_field, trace_resampled, without_overlaps
from contournode.pipeline.uncertainty import Uncertainty
from contournode.results import Note, NoteKind

Shape = Region | Tube

_LEAST_SEEN_SHARE = 0.7


@dataclass
class Findings:
    image: Volume
    stack: SliceStack  # the scan's own slices, on which the polygons lie
    sees_a_circle: bool = False  # the field of view is round
    shapes: dict[str, Shape] = field(default_factory=dict)
    absent: dict[str, Note] = field(default_factory=dict)
    uncertainties: dict[str, Uncertainty] = field(default_factory=dict)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    _timed_thread: int = field(default_factory=threading.get_ident)
    _traced: dict[Shape, tuple[Contour, ...]] = field(default_factory=dict)
    _tracing: dict[Shape, Future[tuple[Contour, ...]]] = field(default_factory=dict)

    @property
    def regions(self) -> dict[str, Region]:
        return {name: shape for name, shape in self.shapes.copy().items() if isinstance(shape, Region)}

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Only the job's own thread counts, so that the stages add up to its time."""
        started = time.perf_counter()
        yield
        if threading.get_ident() == self._timed_thread:
            self.stage_seconds[stage] = self.stage_seconds.get(stage, 0) + time.perf_counter() - started

    def snapshot(self) -> "Findings":
        """A copy in which another thread can change the structures. It shares the polygons."""
        return replace(self, shapes=self.shapes.copy(), absent=self.absent.copy())

    def adopt(self, name: str, other: "Findings") -> None:
        """Take over what a snapshot made of one structure."""
        if name in other.shapes:
            self.shapes[name] = other.shapes[name]
        else:
            self.shapes.pop(name, None)
            self.absent[name] = other.absent[name]

    def leave_out(self, name: str, reason: str, kind: NoteKind = NoteKind.LEFT_OUT) -> None:
        self.shapes.pop(name, None)
        self.absent[name] = Note(name, kind, reason)

    def leave_out_for_want_of(self, name: str, needed: str) -> None:
        self.shapes.pop(name, None)
        self.absent[name] = self.absent[needed].passed_to(name)

    def contours(self, name: str) -> tuple[Contour, ...]:
        shape = self.shapes[name]
        if shape not in self._traced:
            begun = self._tracing.pop(shape, None)
            self._traced[shape] = begun.result() if begun and not begun.cancel() else _trace(shape, self.stack)
        return self._traced[shape]

    def trace_aside(self, name: str, executor: Executor) -> None:
        """Have the polygons ready for `contours`, which traces them itself if their turn has not come."""
        if (shape := self.shapes[name]) not in self._traced:
            self._tracing[shape] = executor.submit(_trace, shape, self.stack)

    def contours_apart(self, names: Collection[str]) -> dict[str, tuple[Contour, ...]]:
        """A coronary starts on the aorta's wall, and from there takes its place from all the others."""
        tubes = [name for name in names if isinstance(self.shapes[name], Tube)]
        roots = [course.origin for name in tubes if (course := entry_for(name).course)]
        order = sorted(names, key=lambda name: (name in tubes or name not in roots, name not in tubes))
        return without_overlaps({name: self.contours(name) for name in order})

    def notes(self, name: str) -> tuple[Note, ...]:
        shape, notes = self.shapes[name], []
        if limits := cut_off_at(self.contours(name), self.stack, sees_a_circle=self.sees_a_circle):
            notes.append(cut_note(name, f"the scan's {' and '.join(limits)}"))
        if isinstance(shape, Region):
            said = {note.kind for note in notes}  # of two cuts, one note is enough
            notes += [replace(note, structure=name) for note in shape.notes if note.kind not in said]
        elif shape.seen_share < _LEAST_SEEN_SHARE:
            words = f"placed by its groove for {1 - shape.seen_share:.0%} of its length, where the network lost it"
            notes.append(Note(name, NoteKind.GUESSED, words))
        return tuple(notes)

    def is_whole(self, name: str) -> bool:
        """Whether the structure was drawn, and nothing cuts it off."""
        is_drawn = name in self.shapes and bool(self.contours(name))
        return is_drawn and all(n.kind not in (NoteKind.PARTIAL, NoteKind.CUT) for n in self.notes(name))


def _trace(shape: Shape, stack: SliceStack) -> tuple[Contour, ...]:
    if isinstance(shape, Tube):
        return trace_field(shape.field_on(stack), shape.box(stack), stack)
    return trace_resampled(shape.as_volume(), stack)


def cut_note(name: str, by: str) -> Note:
    if entry_for(name).extent is Extent.WHOLE:
        return Note(name, NoteKind.PARTIAL, f"partial, cut off by {by}")
    return Note(name, NoteKind.CUT, f"drawn as far as {by}")
