"""The one pipeline, which the service, the command and the Python API all run: an image in, a structure set out."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from contournode.agatston import ARTERIES
from contournode.allocator import reusing_freed_memory
from contournode.anatomy.catalogue import Conventions, entry_for
from contournode.anatomy.structures import BODY, structure_named
from contournode.config import ContouringConfig
from contournode.config.templates import Template
from contournode.cores import thread_count
from contournode.errors import UnsafeScanError
from contournode.geometry.contours import Contour, Roi
from contournode.geometry.grids import SliceStack
from contournode.geometry.volume import Volume, planning_volume
from contournode.model.device import choose_device, naming_lack_of_memory, one_thread_for_each_operation, why_no_gpu
from contournode.model.folder import BUNDLED, load_model
from contournode.model.registry import ModelRegistry, RegisteredModel
from contournode.pipeline.calcium import score_calcium
from contournode.pipeline.checks.impossible import impossible
from contournode.pipeline.clinic_rois import kept_apart
from contournode.pipeline.cropping import sees_a_circle
from contournode.pipeline.flags.scan import flag_scan
from contournode.pipeline.flags.structure import flag_structures
from contournode.pipeline.inference import Inference
from contournode.pipeline.locate import Thorax, find_thorax
from contournode.pipeline.provenance import derived_from, with_every_cause_flagged
from contournode.pipeline.settling import Settling
from contournode.pipeline.shapes.body import body_field
from contournode.pipeline.shapes.coronaries import Tube
from contournode.pipeline.shapes.findings import Findings
from contournode.pipeline.templating import apply_template
from contournode.pipeline.tracing import trace_resampled
from contournode.pipeline.uncertainty import Uncertainty
from contournode.results import DrawnStructure, Note, NoteKind, StructureSet

_LOCATOR = BUNDLED / "thoracic"  # a clinic's model may never have seen anything but a thorax
_WIDEST_SLICE_MM = 1100
_NOT_EVALUATED = "Its model has not been evaluated for it."


class Pipeline:
    """Loads the models once, and then contours any number of scans."""

    def __init__(self, config: ContouringConfig, *, withhold_failed: bool = True) -> None:
        """To measure a structure that failed validation, pass `withhold_failed=False`."""
        self._crf = None if config.crf == "off" else config.crf
        self._withhold_failed = withhold_failed
        self._registry = ModelRegistry(config)
        self._device = choose_device(config.device)
        trouble = config.device == "auto" and self._device.type == "cpu" and why_no_gpu()
        self.device_name = f"cpu ({trouble})" if trouble else self._device.type
        folders = dict.fromkeys([_LOCATOR, *(member.folder for member in self._registry.members)])
        self._models = {folder: load_model(folder, self._device) for folder in folders}
        self.model_version, self.names = self._version_of(self._registry.members), self._registry.names

    @naming_lack_of_memory()
    @reusing_freed_memory()
    def contour(
        self,
        hu: NDArray[np.int16],
        stack: SliceStack,
        template: Template | None = None,
        *,
        only: Collection[str] | None = None,
        sex: str | None = None,
        scan_notes: Sequence[str] = (),
        clinic_rois: Sequence[Roi] | None = None,
    ) -> StructureSet:
        """Draw what the template needs, or `only` some structures, or else the default ones for this DICOM `sex`.

        Raises NotOurScanError, UnsafeScanError or MemoryError.
        """
        width_mm = max(np.multiply(stack.pixel_spacing_mm, stack.shape[1:]))
        if width_mm > _WIDEST_SLICE_MM:
            raise UnsafeScanError(
                f"The slices are {width_mm:.0f} mm wide, and the limit is {_WIDEST_SLICE_MM}; check the pixel spacing."
            )
        wanted, passed_over = self._wanted(template.needs if template else only, sex)
        needed = self._registry.needed_for(wanted)
        members = [member for member in self._registry.members if needed & set(self._labels(member))]
        # This thread runs the networks. Meanwhile one more takes up their answers in order, and a pool does the rest.
        with self._torch_settings(), ThreadPoolExecutor(thread_count()) as pool, ThreadPoolExecutor(1) as in_order:
            found = Findings(planning_volume(hu, stack), stack, sees_a_circle(hu, stack))
            with found.timed("locate"):
                found.image = Volume(found.image.values.to(self._device), found.image.lattice)
                thorax = find_thorax(self._models[_LOCATOR], found.image)
            skin = pool.submit(body_field, found.image, thorax.rough_organs.values())
            outline = pool.submit(lambda: trace_resampled(skin.result(), stack))
            settling = Settling(self._registry, needed, skin, pool)
            doubts = self._run_models(members, found, thorax, settling, in_order)
            with found.timed("shapes"):
                has_sought = not set(ARTERIES).isdisjoint([*found.shapes, *found.absent])
                calcium = score_calcium(hu, stack, found.shapes) if has_sought else None
                settling.finish(found)
                if sex not in ("M", "F") and template is None and only is None:
                    _leave_out_a_mans_breasts(found)
            with found.timed("polygons"):
                traced = {BODY.name: outline.result()} | self._trace(needed, members, found)
            with found.timed("flags"):
                found.uncertainties = {name: doubt.result()[name] for name, doubt in doubts.items()}
                organs = {name: o for name, o in thorax.rough_organs.items() if name not in found.absent}
                scan_flags = flag_scan(found.image, stack, organs | found.regions, traced[BODY.name], thorax.corners_mm)
                drawn = self._described(traced, found)
        notes = (
            *(Note(None, NoteKind.SCAN, text) for text in scan_notes),
            *self._unevaluated(members, needed & drawn.keys()),
            *(found.absent[name] for name in wanted if name in found.absent),
            *passed_over,
        )
        structures = [drawn[name] for name in wanted if name in drawn]
        result = StructureSet(
            stack, structures, self._version_of(members), notes, (*scan_flags,), found.stage_seconds, calcium=calcium
        )
        if template:
            with found.timed("template"):
                result = apply_template(result, template, clinic_rois)
        else:
            result = replace(result, structures=with_every_cause_flagged(result.structures))
        return kept_apart(result, clinic_rois) if clinic_rois else result

    @contextmanager
    def _torch_settings(self) -> Iterator[None]:
        """The caller's modes would hold in its own thread and not in the helpers, so a job does without them."""
        # A network that cannot be cut into slabs needs torch's own threads.
        in_slabs = self._device.type == "cuda" or all(
            not model.segmenter and all(stage.is_local for stage in model.manifest.stages)
            for model in self._models.values()
        )
        threads = one_thread_for_each_operation() if in_slabs else nullcontext()
        with threads, torch.inference_mode(False), torch.autocast(self._device.type, enabled=False):
            yield

    def _version_of(self, members: Iterable[RegisteredModel]) -> str:
        return "+".join(self._models[member.folder].version for member in members) or self._models[_LOCATOR].version

    def _labels(self, member: RegisteredModel) -> list[str]:
        return [name for name, drawer in self._registry.drawn_by.items() if drawer is member]

    def _wanted(self, listed: Collection[str] | None, sex: str | None) -> tuple[list[str], list[Note]]:
        """The structures to deliver, and a note on each that the patient's sex rules out."""
        if listed is not None:
            return [name for name in self._registry.names if name in listed], []
        wanted, notes = [], []
        for name in self._registry.names:
            if not self._registry.is_drawn_by_default(name):
                continue
            if sex and entry_for(name).not_for_sex == sex:
                reason = "a patient of this sex gets it only from a template that lists it"
                notes.append(Note(name, NoteKind.NOT_APPLICABLE, reason))
            else:
                wanted.append(name)
        return wanted, notes

    def _run_models(
        self,
        members: Sequence[RegisteredModel],
        found: Findings,
        thorax: Thorax,
        settling: Settling,
        in_order: Executor,
    ) -> dict[str, Future[dict[str, Uncertainty]]]:
        """Returns once all their answers are taken up. How unsure each model is of its labels may still be to come."""
        taken_up: dict[RegisteredModel, Future[None]] = {}
        doubts: dict[str, Future[dict[str, Uncertainty]]] = {}

        @cache
        def begun(member: RegisteredModel) -> tuple[Inference | None, dict[str, Note]]:
            absent = self._ruled_out(member, found, thorax)
            is_sought = absent.keys() < set(self._labels(member))
            return Inference(member, self._models[member.folder], found, thorax) if is_sought else None, absent

        for index, member in enumerate(members):
            if member.needs and (ready := [later for later in members[index:] if not later.needs]):
                begun(ready[0])  # in the time that it takes to draw what this one needs
            with found.timed("shapes"):
                for need in member.needs:
                    taken_up[self._registry.drawn_by[need]].result()
            inference, absent = begun(member)
            if inference:
                inference.refine()
            taken_up[member] = in_order.submit(self._take_up, member, inference, absent, found, thorax, settling)
            if inference:
                doubts |= dict.fromkeys(self._labels(member), in_order.submit(inference.uncertainties))
        with found.timed("shapes"):
            for each in taken_up.values():
                each.result()
        return doubts

    def _ruled_out(self, member: RegisteredModel, found: Findings, thorax: Thorax) -> dict[str, Note]:
        """Those of its structures that are not to be sought, each with the reason."""
        labels, absent = self._labels(member), {}
        for need in reversed(member.needs):
            if need in found.absent:
                absent = {name: found.absent[need].passed_to(name) for name in labels}
            elif any(note.kind is NoteKind.PARTIAL for note in found.notes(need)):
                reason = f"it needs the whole of {need}, which is cut off"
                absent = {name: Note(name, NoteKind.LEFT_OUT, reason) for name in labels}
        for name in labels:
            if _ends_within(entry_for(name).needs_past_lungs_mm, found.stack, thorax):
                absent[name] = Note(name, NoteKind.OUTSIDE_SCAN, "the scan does not reach far enough above the lungs")
        for name, score in member.manifest.failed.items() if self._withhold_failed else ():
            if name in labels:
                reason = f"the model {self._models[member.folder].version} failed validation for it, with {score}"
                absent[name] = Note(name, NoteKind.WITHHELD, reason)
        return absent

    def _take_up(
        self,
        member: RegisteredModel,
        inference: Inference | None,
        absent: dict[str, Note],
        found: Findings,
        thorax: Thorax,
        settling: Settling,
    ) -> None:
        found.absent |= absent
        if inference:
            self._keep_what_is_sound(
                [name for name in self._labels(member) if name not in absent], inference, found, thorax
            )
        settling.begin_what_is_ready(found)

    def _keep_what_is_sound(self, labels: Sequence[str], inference: Inference, found: Findings, thorax: Thorax) -> None:
        prediction = inference.shapes(self._crf)
        faults = impossible(prediction.regions, found.regions, found.image)
        sound = {name: region for name, region in prediction.regions.items() if name not in faults}
        coronaries = prediction.coronaries(sound, found.image)
        for name in labels:
            if shape := sound.get(name) or coronaries.tubes.get(name):
                found.shapes[name] = shape
            elif fault := faults.get(name) or coronaries.faults.get(name):
                found.leave_out(name, fault)
            elif _ends_within(entry_for(name).expected_past_lungs_mm, found.stack, thorax):
                found.leave_out(name, "it lies outside the scan", NoteKind.OUTSIDE_SCAN)
            elif why := entry_for(name).may_be_absent:
                found.leave_out(name, f"it was not found, {why}", NoteKind.NOT_APPLICABLE)
            else:
                found.leave_out(name, "it was not found")

    def _trace(
        self, needed: Collection[str], members: Sequence[RegisteredModel], found: Findings
    ) -> dict[str, tuple[Contour, ...]]:
        traced = {name: found.contours(name) for name in found.shapes if name in needed}
        for member in members:
            own = [name for name in self._labels(member) if name in found.shapes]
            if any(isinstance(found.shapes[name], Tube) for name in own):
                traced |= found.contours_apart(own)
        for name in [name for name, contours in traced.items() if not contours]:
            del traced[name]
            found.leave_out(name, "it is too small to outline on the scan's slices")
        return traced

    def _described(self, traced: dict[str, tuple[Contour, ...]], found: Findings) -> dict[str, DrawnStructure]:
        flags, drawn = list(flag_structures(found, traced)), {}
        for name in sorted(traced, key=lambda name: name in self._registry.derived):
            own_flags, provenance = tuple(flag for flag in flags if flag.structure == name), ""
            if member := self._registry.drawn_by.get(name):
                caution = _NOT_EVALUATED if name in member.manifest.unevaluated else ""
                holds = entry_for(name).holds if member.manifest.conventions is Conventions.CATALOGUE else ""
                provenance = " ".join(filter(None, (holds, caution, member.manifest.card.roi_note)))
            notes = found.notes(name) if name in found.shapes else ()
            structure = structure_named(name)
            drawn[name] = DrawnStructure(structure, traced[name], found.stack, own_flags, notes, provenance, name)
            if uncertainty := found.uncertainties.get(name):
                drawn[name] = replace(drawn[name], doubt=uncertainty.share, stage_dice=uncertainty.stage_dice)
            if name in self._registry.derived:
                needs = entry_for(name).needs
                sources = [drawn[need] for need in needs if need in drawn]
                kinds = (NoteKind.PARTIAL, NoteKind.GUESSED)
                recipe = f"Constructed from {', '.join(needs)}. {entry_for(name).holds}".strip()
                drawn[name] = derived_from(drawn[name], sources, recipe, kinds)
        return drawn

    def _unevaluated(self, members: Sequence[RegisteredModel], drawn: Collection[str]) -> Iterable[Note]:
        for member in members:
            if names := [
                name for name in self._labels(member) if name in drawn and name in member.manifest.unevaluated
            ]:
                which = f" for {', '.join(names)}" if member.manifest.accuracy else ""
                text = f"The model {self._models[member.folder].version} has not been evaluated{which}."
                yield Note(None, NoteKind.UNEVALUATED_MODEL, text)


def _leave_out_a_mans_breasts(found: Findings) -> None:
    for name, region in found.regions.items():
        if region.volume_ml < entry_for(name).that_sex_has_ml:
            reason = f"it is only {region.volume_ml:.0f} ml, as in a man; a template that lists it draws it"
            found.leave_out(name, reason, NoteKind.NOT_APPLICABLE)


def _ends_within(reach_mm: float | None, stack: SliceStack, thorax: Thorax) -> bool:
    """Whether the scan ends less than this far above the lungs or, if it is negative, below them."""
    if reach_mm is None:
        return False
    lungs_mm = thorax.lungs_mm[:, 2]
    scan_mm = stack.corners_mm()[:, 2]
    return bool(
        scan_mm.max() - lungs_mm.max() < reach_mm if reach_mm > 0 else scan_mm.min() - lungs_mm.min() > reach_mm
    )
