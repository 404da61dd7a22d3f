"""The manifest of a model folder: all that is needed to run the weights, and where they came from."""

from enum import StrEnum, auto
from statistics import fmean
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from contournode.anatomy.catalogue import Conventions, Group, entry_for
from contournode.anatomy.structures import are_substructures, can_fit_coronaries
from contournode.crf.parameters import CrfParameters
from contournode.geometry.grids import Triple
from contournode.model.stage import FrozenModel, Stage, Vgg16Architecture

MODEL_NAME = r"^[A-Za-z0-9_.-]{1,16}$"
RANGES = "8-bit.ranges.safetensors"  # of the features; no stage's name has a dot
Share = Annotated[float, Field(ge=0, le=1)]


class SearchRegion(StrEnum):
    """Where in the scan a model is run. It is widened wherever a structure reaches its edge."""

    THORAX = auto()  # around the lungs, heart, esophagus and cord
    TRUNK = auto()  # skin to skin, and from the neck to below the liver
    HEART = auto()  # with the roots of the great vessels
    SHOULDERS = auto()  # from the lower neck to the end of the sternum, in front of the spine
    KIDNEYS = auto()  # beside the spine, from the lungs' bases down
    NEEDS = auto()  # around the structures that the model needs


class Card(FrozenModel):
    """What a user must know before trusting the model."""

    data: str = ""
    credit: str = ""
    licence: str = ""
    limits: str = ""
    roi_note: str = ""  # goes into the description of every ROI that the model draws


class Patients(FrozenModel):
    """Each entry is a pair of digests that names nobody or, for public data, a plain name."""

    training: tuple[str, ...] = ()
    validation: tuple[str, ...] = ()
    scans: tuple[str, ...] = ()  # digests of the CTs of those who are listed by a plain name


class Accuracy(FrozenModel):
    """Medians for one structure, over patients that no training or tuning step saw."""

    cohort: str
    structure: str
    patients: int
    dice: float
    hd95_mm: float | None  # None when half or more were left out
    mda_mm: float | None
    left_out: int = 0  # the patients on whom the model did not draw it, who count with a Dice of 0


class Atlas(FrozenModel):
    """One patient of a multi-atlas model."""

    labels: tuple[str, ...]  # those that were drawn
    lung_centre_mm: Triple
    lung_spread_mm: Triple


class MultiAtlas(FrozenModel):
    atlases: tuple[Atlas, ...] = Field(min_length=1)
    registered: PositiveInt = 5  # how many of them are deformed onto each scan


class NnUnet(FrozenModel):
    """How to run an imported nnU-Net, beside its own `plans.json` and `dataset.json`."""

    configuration: str
    folds: PositiveInt
    orientation: str = Field(pattern=r"^[LRAPSI]{3}$")  # where the axes of its training files point
    values: dict[str, tuple[PositiveInt, ...]]  # for each of our labels, the network's


class Manifest(FrozenModel):
    format: Literal[1] = 1
    name: str = Field(pattern=MODEL_NAME)
    labels: tuple[str, ...] = Field(min_length=1)
    region: SearchRegion | None = None  # without it, the catalogue says where the labels lie
    needs: tuple[str, ...] = ()  # structures that must first be drawn, and whole
    conventions: Conventions = Conventions.OWN
    precision: Literal["half", "single"] | None = None  # where the device is quicker in half
    eight_bit_stages: tuple[str, ...] = ()  # those that an x86 processor may run in 8 bits
    stages: tuple[Stage, ...] = ()
    multi_atlas: MultiAtlas | None = None
    nnunet: NnUnet | None = None
    crf: CrfParameters | None = None
    doubt_limits: dict[str, Share] = Field(default_factory=dict)  # past this, a label is flagged as unsure
    least_stage_dice: dict[str, Share] = Field(default_factory=dict)  # likewise, if its last two stages agree less
    validation_dice: dict[str, Share] = Field(default_factory=dict)  # each label's mean on the validation patients
    card: Card = Card()
    patients: Patients = Patients()
    accuracy: tuple[Accuracy, ...] = ()

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if sum(map(bool, (self.stages, self.multi_atlas, self.nnunet))) != 1:
            raise ValueError("it must have just one of stages, multi_atlas and nnunet")
        if self.nnunet and set(self.nnunet.values) != set(self.labels):
            raise ValueError("nnunet.values must have an entry for each label")
        return self

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        if len({label.casefold() for label in self.labels}) < len(self.labels):
            raise ValueError("labels must differ, whatever their case")
        if unknown := {*self.doubt_limits, *self.least_stage_dice, *self.validation_dice} - set(self.labels):
            raise ValueError(f"{min(unknown)} has a limit or a validation score, but is not among the labels")
        if unfit := set(self.eight_bit_stages) - {stage.name for stage in self.stages if stage.is_local}:
            raise ValueError(f"{min(unfit)} is in eight_bit_stages, but is no stage that can run in 8 bits")
        if self.region is SearchRegion.NEEDS and not self.needs:
            raise ValueError('the region "needs" takes one or more structures in needs')
        return self

    @property
    def where(self) -> SearchRegion:
        if self.region:
            return self.region
        if are_substructures(self.labels):
            return SearchRegion.HEART
        is_thoracic = all(entry_for(label).group is Group.THORACIC for label in self.labels)
        return SearchRegion.THORAX if is_thoracic else SearchRegion.TRUNK

    @property
    def half_precision(self) -> bool:
        """A coronary is the cheapest of many close paths, and half precision's rounding can choose another."""
        return self.precision == "half" if self.precision else not can_fit_coronaries(self.labels)

    @property
    def failed(self) -> dict[str, str]:
        """The labels that scored too badly to be delivered, each with its score, as in "a Dice of 0.12"."""
        return {label: score for label in self.labels if (score := self._failing_score(label))}

    def _failing_score(self, label: str) -> str | None:
        """Test patients overrule validation ones."""
        entry, rows = entry_for(label), [row for row in self.accuracy if row.structure == label and row.patients]
        patients = [row.patients for row in rows]
        # Two tubes of 4 mm that run side by side have a Dice of 0.
        if rows and entry.most_mda_mm and all(row.mda_mm is not None for row in rows):
            mda_mm = fmean([row.mda_mm or 0 for row in rows], patients)
            return f"a mean distance of {mda_mm:.0f} mm" if mda_mm > entry.most_mda_mm else None
        dice = fmean([row.dice for row in rows], patients) if rows else self.validation_dice.get(label, 1)
        return f"a Dice of {dice:.2f}" if dice < entry.least_dice else None

    @property
    def unevaluated(self) -> tuple[str, ...]:
        """The labels whose accuracy on test patients was never recorded."""
        return tuple(label for label in self.labels if all(row.structure != label for row in self.accuracy))

    @property
    def kind(self) -> str:
        if self.stages:
            return "2D VGG16 U-Net" if isinstance(self.stages[-1].architecture, Vgg16Architecture) else "3D U-Net"
        return "nnU-Net" if self.nnunet else "multi-atlas"


def model_files(manifest: Manifest) -> list[str]:
    if manifest.multi_atlas:
        numbers = range(1, len(manifest.multi_atlas.atlases) + 1)
        return [f"atlas-{number}-{part}.nii.gz" for number in numbers for part in ("ct", "labels")]
    if manifest.nnunet:
        return ["plans.json", "dataset.json", *(f"fold-{n}.safetensors" for n in range(manifest.nnunet.folds))]
    ranges = [RANGES] if manifest.eight_bit_stages else []
    return [*(f"{stage.name}.safetensors" for stage in manifest.stages), *ranges]
