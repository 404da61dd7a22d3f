"""A recipe: the data, networks and schedule from which a model is trained."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError, model_validator

from contournode.anatomy.catalogue import Conventions
from contournode.crf.parameters import CrfParameters
from contournode.errors import ConfigError
from contournode.model.manifest import MODEL_NAME, Card, SearchRegion
from contournode.model.stage import FrozenModel, Stage, Vgg16Architecture
from contournode.training.loss import Loss
from contournode.training.recipe_files import read_keys

DATA_SET = "dataset"  # the source that stands for a folder written by `contournode dataset`
Probability = Annotated[float, Field(ge=0, le=1)]
Change = Annotated[float, Field(ge=0, lt=1)]


class RecipeSource(FrozenModel):
    """Patients stored alike, each in a folder named for them."""

    name: str = Field(pattern=r"^[a-z0-9_-]+$")
    patients: str = Field(pattern=r"^[^/]")  # a glob under the data folder
    ct: str = "ct"  # a folder of DICOM files or a NIfTI file, in the patient's folder
    # An RTSTRUCT, or a NIfTI map numbered in the order of the labels. It is in the patient's folder, unless the path
    # holds "{patient}": that one starts from the current folder.
    contours: str = "rtstruct.dcm"
    open_ended: tuple[str, ...] = ()  # unknown, not absent, above and below where they were drawn
    complete: bool = False  # a structure that a patient lacks is outside their scan, not unknown
    # For scans without contours: no structure lies outside this range of z, and within it all are unknown.
    empty_outside_z_mm: tuple[float, float] | None = None
    mr: str | None = None  # a NIfTI file or a DICOM folder, found as the contours are; a patient may have none

    def contours_of(self, folder: Path) -> Path:
        return _path_of(self.contours, folder)

    def mr_of(self, folder: Path) -> Path | None:
        return _path_of(self.mr, folder) if self.mr and _path_of(self.mr, folder).exists() else None


def _path_of(pattern: str, folder: Path) -> Path:
    return Path(pattern.replace("{patient}", folder.name)) if "{patient}" in pattern else folder / pattern


class Augmentation(FrozenModel):
    """Upper limits; each sample draws its own amounts."""

    rotation_degrees: tuple[float, float, float] = (15, 8, 8)  # about z, y and x
    scaling: Change = 0.2
    stretching: Change = 0.1  # of each axis alone
    shift_mm: NonNegativeFloat | tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = 20
    warp_mm: NonNegativeFloat = 5
    flip_probability: Probability = 0
    mirror_probability: Probability = 0  # a flip after which the labels that end in _L and _R change places
    shoulder_drop_mm: NonNegativeFloat = 0  # lowers the body's sides, as lowering the arms does
    offset_hu: NonNegativeFloat = 20
    gain: Probability = 0.1
    noise_hu: NonNegativeFloat = 25
    blur_probability: Probability = 0.2
    cut_probability: Probability = 0.1  # of ending the scan inside the patch
    dense_gain: Annotated[float, Field(ge=1)] = 1  # of contrast and bone, which it also weakens
    small_view_probability: Probability = 0
    opacity_probability: Probability = 0  # of an effusion, a tumour or a collapsed lobe
    metal_probability: Probability = 0
    arms_probability: Probability = 0
    prior_shift_mm: NonNegativeFloat = 3
    prior_dropout_probability: Probability = 0
    # These two take the labelled structures for blood and heart muscle.
    contrast_removal_probability: Probability = 0
    synthesis_probability: Probability = 0
    mr_dropout_probability: Annotated[float, Field(gt=0, le=1)] = 0.5  # never 0, since the node has no MR to give


class Epochs(FrozenModel):
    """An epoch shows each patient once, centred on their structures, or each slice if the patch is one thick."""

    count: PositiveInt
    patience: PositiveInt | None = None  # epochs without a better validation loss before the rate drops
    rate_factor: Annotated[float, Field(gt=0, lt=1)] = 0.5
    # Training ends once an epoch's mean loss has changed by less than this, so many times in a row.
    steady_change: NonNegativeFloat = 0
    steady_epochs: PositiveInt = 1


class StageRecipe(Stage):
    start_from: str | None = None  # "MODEL/STAGE": a bundled model's name or a model folder, then one of its stages
    network_of: str | None = None  # the same, for the network without its weights
    patch: tuple[PositiveInt, PositiveInt, PositiveInt]
    batch: PositiveInt = 2
    steps: PositiveInt | None = None
    epochs: Epochs | None = None  # with these, `steps` only cuts the run short
    learning_rate: PositiveFloat = 0.003
    optimiser: Literal["muon", "adam"] = "muon"
    loss: Loss = "both"
    bfloat16_on_cpu: bool = False  # quicker on a processor that has it, and far slower on one that has not
    encoder_weights: str = "timm/vgg16.tv_in1k"  # for VGG16: a safetensors file, or a model on Hugging Face
    validations: PositiveInt = 6
    source_shares: dict[str, NonNegativeFloat] = Field(default_factory=dict)  # 1 for a source that is not named
    focus: dict[str, NonNegativeFloat] = Field(default_factory=dict)  # how often patches centre on each label
    anywhere: Probability = 0.1  # the share of patches centred anywhere in the scan
    augmentation: Augmentation = Augmentation()

    @model_validator(mode="after")
    def _patch_fits_the_network(self) -> Self:
        strides = self.architecture.total_stride
        if any(size % stride for size, stride in zip(self.patch, strides, strict=True)):
            raise ValueError(f"the sides of the patch must be multiples of {strides}")
        if self.steps is None and self.epochs is None:
            raise ValueError("a stage needs steps or epochs")
        if self.patch[0] == 1 and self.augmentation.cut_probability:
            raise ValueError("a patch of one slice needs augmentation.cut_probability = 0")
        return self

    def as_stage(self) -> Stage:
        return Stage.model_validate(self.model_dump(include=set(Stage.model_fields)))


class Recipe(FrozenModel):
    name: str = Field(pattern=MODEL_NAME)
    labels: tuple[str, ...] = Field(min_length=1, max_length=254)
    other_structures: bool = False  # also learn a data set's structures that are outside our vocabulary
    region: SearchRegion | None = None  # these four go into the manifest
    needs: tuple[str, ...] = ()
    conventions: Conventions = Conventions.OWN
    precision: Literal["half", "single"] | None = None
    seed: int = Field(default=0, ge=0)
    cache_spacing_mm: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (3, 1.3, 1.3)
    cache_margin_mm: PositiveFloat | None = None  # keeps only this much of each scan around its structures
    thicken_mm: dict[str, PositiveFloat] = Field(default_factory=dict)  # for labels too thin to learn as drawn
    validation: tuple[str, ...] = ()
    test: tuple[str, ...] = ()  # never read
    sources: tuple[RecipeSource, ...] = ()  # a data set takes the place of these, and of the two lists above
    stages: tuple[StageRecipe, ...] = Field(min_length=1)
    crf: CrfParameters | None = None
    card: Card = Card()

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        labels = {label for source in self.sources for label in source.open_ended} | set(self.thicken_mm)
        labels |= {label for stage in self.stages for label in stage.focus}
        labels |= {label for group in (self.crf.groups if self.crf else ()) for label in group.structures}
        if unknown := labels - set(self.labels):
            raise ValueError(f"{', '.join(sorted(unknown))} is not among the labels")
        shared = {name for stage in self.stages for name in stage.source_shares}
        if unknown := shared - {source.name for source in self.sources}:
            raise ValueError(f"{', '.join(sorted(unknown))} is not among the sources")
        return self

    @model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        for kind, names in (
            ("stages", [stage.name for stage in self.stages]),
            ("sources", [source.name for source in self.sources]),
            ("labels", self.labels),
            ("held-out patients", [*self.validation, *self.test]),
        ):
            if repeated := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"two {kind} are called {repeated[0]}")
        if any(isinstance(stage.architecture, Vgg16Architecture) for stage in self.stages[1:]):
            raise ValueError("VGG16 has no input for an earlier stage, so it must come first")
        return self

    def with_steps(self, steps: int) -> "Recipe":
        stages = tuple(stage.model_copy(update={"steps": steps}) for stage in self.stages)
        return self.model_copy(update={"stages": stages})


def load_recipe(name_or_path: str | Path) -> Recipe:
    """Read a shipped recipe by its name, or a file."""
    try:
        return Recipe.model_validate(read_keys(name_or_path))
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and the first says more.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        place = f" at {'.'.join(map(str, problem['loc']))}" if problem["loc"] else ""
        cause = "no such key" if problem["type"] == "extra_forbidden" else problem["msg"].removeprefix("Value error, ")
        raise ConfigError(f"The recipe {name_or_path} is wrong{place} ({cause}); correct it.") from error
