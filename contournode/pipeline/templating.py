"""Turn what the node drew into what a template asks for."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from contournode.anatomy.structures import Structure, organ_name
from contournode.anatomy.targets import TARGET_KINDS, fills, target_in, target_kind
from contournode.config.template_entries import TemplateEntry
from contournode.config.templates import Template
from contournode.errors import UnsafeScanError
from contournode.geometry.contours import Contour, Roi
from contournode.geometry.grids import SliceStack
from contournode.pipeline.provenance import derived_from, with_every_cause_flagged
from contournode.pipeline.shapes.solids import SlicePolygons
from contournode.pipeline.tracing import cut_off_at
from contournode.results import DrawnStructure, Note, NoteKind, StructureSet


@dataclass(frozen=True, eq=False)
class _Made:
    contours: tuple[Contour, ...]
    stack: SliceStack
    sources: tuple[str, ...]  # the node's structures that went into it
    recipe: str = ""  # empty for one of those, unchanged
    clinic_sources: tuple[str, ...] = ()

    @cached_property
    def solid(self) -> SlicePolygons:
        return SlicePolygons.from_contours(self.contours, self.stack)


@dataclass(frozen=True)
class _Awaited:
    placeholder: str  # which a person has yet to draw


_Step = _Made | _Awaited | Note


def apply_template(drawn: StructureSet, template: Template, clinic_rois: Sequence[Roi] | None = None) -> StructureSet:
    """The clinic's ROIs fill its placeholders, and what is derived from an organ is built on the clinic's.

    Raises UnsafeScanError when none of its contours can be made.
    """
    stack, labels, copies = drawn.stack, template.labels, template.roi_names
    made: dict[str, _Step] = {note.structure: note for note in drawn.set_notes if note.structure}
    made |= {name: _Made(tuple(structure.contours), stack, (name,)) for name, structure in drawn.items()}
    structures, absent, notes = [], [], [note for note in drawn.set_notes if note.structure is None]
    organs = _organs_among(clinic_rois or (), stack)
    theirs = dict(organs)  # under the names by which entries ask for them
    for entry in template.steps:
        same_organ = organs.get(organ_name(entry.name) or "")
        # What will stand beside the clinic's organ as NAME_auto is the node's work alone.
        offered = made if entry.is_copy or same_organ else made | theirs
        inputs = {
            name: offered.get(name) or Note(name, NoteKind.LEFT_OUT, "no model in service draws it")
            for name in entry.inputs
        }
        shape = made[entry.name] = _filled(entry, clinic_rois or (), stack) if entry.empty else _make(entry, inputs)
        if stand_in := same_organ or (entry.is_copy and theirs.get(entry.united[0])):
            theirs[entry.name] = stand_in
        if entry.empty and entry.name in TARGET_KINDS:
            notes += _passed_over(entry.name, clinic_rois or ())
        if not entry.write or (entry.empty and isinstance(shape, _Made)):
            continue
        if isinstance(shape, _Awaited):
            purpose = "drawn" if entry.empty else f"made as {_recipe(entry)}"
            structures.append(
                DrawnStructure(labels[entry.name], (), stack, provenance=f"An empty placeholder, to be {purpose}.")
            )
            if clinic_rois is not None and not entry.empty:
                text = f"{entry.name} is an empty placeholder: no {shape.placeholder} is drawn in the clinic's set."
                notes.append(Note(None, NoteKind.CLINIC_SET, text))
        elif isinstance(shape, Note):
            absent.append(replace(shape, structure=entry.name) if entry.name in copies else shape.passed_to(entry.name))
        elif not shape.contours:
            absent.append(Note(entry.name, NoteKind.NOT_APPLICABLE, f"nothing is left of {shape.recipe}"))
        else:
            structures.append(_described(labels[entry.name], shape, drawn))
    if not any(structure.contours for structure in structures):
        why = f"{absent[0].structure}: {absent[0].text}" if absent else "each needs an ROI of the clinic's"
        raise UnsafeScanError(
            f"None of the template's structures could be drawn ({why}); check the scan and the template."
        )
    return replace(drawn, structures=with_every_cause_flagged(structures), set_notes=(*notes, *absent))


def _filled(entry: TemplateEntry, clinic_rois: Sequence[Roi], stack: SliceStack) -> _Step:
    rois = [roi for roi in clinic_rois if roi.contours and fills(roi.structure, entry.name)]
    return _united(rois, entry.name, stack) if rois else _Awaited(entry.name)


def _passed_over(kind: str, clinic_rois: Sequence[Roi]) -> list[Note]:
    labels = (roi.structure for roi in clinic_rois)
    names = [
        label.name
        for label in labels
        if not fills(label, kind)
        and (label.interpreted_type == kind == "GTV" or (target_in(label.name) == kind and not target_kind(label)))
    ]
    text = f"The clinic's {' and '.join(names)} did not count as a {kind}, since the name says it is something else."
    return [Note(None, NoteKind.CLINIC_SET, text)] if names else []


def _organs_among(clinic_rois: Sequence[Roi], stack: SliceStack) -> dict[str, _Made]:
    """One under the node's own name comes first. Others that mean one organ are united."""
    drawn = {roi.structure.name: roi for roi in clinic_rois if roi.contours}
    claims: dict[str, list[Roi]] = defaultdict(list)
    for name, roi in drawn.items():
        if organ := organ_name(name, among=drawn):
            claims[organ].append(roi)
    return {organ: _united([drawn[organ]] if organ in drawn else rois, organ, stack) for organ, rois in claims.items()}


def _united(rois: Sequence[Roi], name: str, stack: SliceStack) -> _Made:
    solid = SlicePolygons.union([SlicePolygons.from_contours(roi.contours, stack) for roi in rois])
    return _Made(solid.contours(), stack, (), name, tuple(roi.structure.name for roi in rois))


def _make(entry: TemplateEntry, inputs: dict[str, _Step]) -> _Step:
    parts = {name: part for name, part in inputs.items() if isinstance(part, _Made)}
    if lacking := [part for name, part in inputs.items() if name not in parts]:
        return next((part for part in lacking if isinstance(part, Note)), lacking[0])
    if entry.is_copy:
        return parts[entry.united[0]]
    solid = SlicePolygons.union([parts[name].solid for name in entry.united]).with_margin(entry.margin_mm.by_axis)
    for name in entry.within:
        solid = solid.within(parts[name].solid)
    for name in entry.minus:
        solid = solid.minus(parts[name].solid)
    sources = dict.fromkeys(source for part in parts.values() for source in part.sources)
    clinic_sources = dict.fromkeys(source for part in parts.values() for source in part.clinic_sources)
    return _Made(solid.contours(), solid.stack, tuple(sources), _recipe(entry), tuple(clinic_sources))


def _recipe(entry: TemplateEntry) -> str:
    steps = [" and ".join(entry.united) + (f" with a margin of {entry.margin_mm}" if entry.margin_mm else "")]
    return ", ".join([*steps, *(f"within {name}" for name in entry.within), *(f"less {name}" for name in entry.minus)])


def _described(label: Structure, shape: _Made, drawn: StructureSet) -> DrawnStructure:
    sources = [drawn[source] for source in shape.sources]
    if not shape.recipe:
        return sources[0].renamed(label)
    # Only a source that is cut off makes the set partial: a margin or a skin may well reach the scan's end.
    limits = " and ".join(cut_off_at(shape.contours, shape.stack))
    notes = (Note(label.name, NoteKind.CUT, f"drawn as far as the scan's {limits}"),) if limits else ()
    theirs = f", from the clinic's {' and '.join(shape.clinic_sources)}" if shape.clinic_sources else ""
    made = DrawnStructure(label, shape.contours, shape.stack, notes=notes)
    return derived_from(made, sources, f"Derived: {shape.recipe}{theirs}.")
