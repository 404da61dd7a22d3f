"""A patient's CT series, and which of them a structure set is drawn on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from contournode.record.objects import CtHeader, StructureSetHeader


@dataclass(frozen=True)
class CtSeries:
    images: tuple[CtHeader, ...]

    @property
    def uid(self) -> str:
        return self.images[0].series_uid

    @property
    def files(self) -> list[Path]:
        return [image.path for image in self.images]

    @property
    def can_be_planned_on(self) -> bool:
        return sum(image.slices for image in self.images) > 1 and not self.images[0].is_projection

    def is_in(self, frame_of_reference_uid: str) -> bool:
        return any(image.frame_of_reference_uid == frame_of_reference_uid for image in self.images)


@dataclass(frozen=True)
class CtMatch:
    """The CT series that an object fits."""

    uids: tuple[str, ...]
    is_linked: bool = False  # a reference names the series, which may not be in the record
    is_assumed: bool = False  # its references lead nowhere, as after an anonymiser


def in_frame(frame_of_reference_uid: str, cts: Sequence[CtSeries]) -> tuple[str, ...]:
    return tuple(ct.uid for ct in cts if ct.can_be_planned_on and ct.is_in(frame_of_reference_uid))


def drawn_on(structures: StructureSetHeader, cts: Sequence[CtSeries]) -> CtMatch:
    """A breath-hold scan and the phases of a 4DCT share one frame of reference, so the references come first."""
    named = [ct.uid for ct in cts if ct.uid in structures.ct_series_uids] or [
        ct.uid for ct in cts if any(image.uid in structures.ct_image_uids for image in ct.images)
    ]
    if named:
        return CtMatch(tuple(named), is_linked=True)
    # Where its reference to a study holds, be it only its own, no anonymiser has broken the one to the series.
    studies = {structures.study_uid, *(ct.images[0].study_uid for ct in cts)}
    if structures.ct_series_uids and studies.intersection(structures.ct_study_uids):
        return CtMatch(structures.ct_series_uids, is_linked=True)
    fitting = in_frame(structures.frame_of_reference_uid, cts)
    return CtMatch(fitting, is_assumed=bool(structures.ct_series_uids and fitting))
