"""One network of a model: its architecture, and the input that it expects."""

from math import prod
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Discriminator, Field, PositiveFloat, PositiveInt, Tag, model_validator

from contournode.geometry.grids import Shape

VGG16_FILTERS = (64, 128, 256, 512, 512)
VGG16_CONVOLUTIONS = (2, 2, 3, 3, 3)


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Level(FrozenModel):
    """One resolution of the U-Net. Triples are in array order: (z, y, x)."""

    filters: PositiveInt
    stride: tuple[Literal[1, 2], Literal[1, 2], Literal[1, 2]] = (2, 2, 2)
    kernel: tuple[Literal[1, 3], Literal[1, 3], Literal[1, 3]] = (3, 3, 3)
    context_modules: int = Field(default=1, ge=0)
    dropout: float = Field(default=0.3, ge=0, lt=1)


class Architecture(FrozenModel):
    """The 3D U-Net."""

    levels: tuple[Level, ...] = Field(min_length=2)
    normalisation: Literal["batch", "instance"] = "batch"  # a batch of one needs "instance"

    @model_validator(mode="after")
    def _answers_every_voxel(self) -> Self:
        if self.levels[0].stride != (1, 1, 1):
            raise ValueError("the first of the levels needs stride = [1, 1, 1]")
        return self

    @property
    def total_stride(self) -> Shape:
        z, y, x = (prod(level.stride[axis] for level in self.levels) for axis in range(3))
        return z, y, x


class Vgg16Architecture(FrozenModel):
    """The 2D U-Net. The decoder's five levels are listed from the finest, and by default they mirror the encoder."""

    encoder: Literal["vgg16"]
    decoder_filters: tuple[PositiveInt, ...] = Field(default=VGG16_FILTERS, min_length=5, max_length=5)
    decoder_convolutions: tuple[PositiveInt, ...] = Field(default=VGG16_CONVOLUTIONS, min_length=5, max_length=5)
    dropout: float = Field(default=0.25, ge=0, lt=1)

    @property
    def total_stride(self) -> Shape:
        return 1, 32, 32


def _dimensions(architecture: object) -> str:
    has_encoder = "encoder" in architecture if isinstance(architecture, dict) else hasattr(architecture, "encoder")
    return "2d" if has_encoder else "3d"


class Stage(FrozenModel):
    """One network of a model. Each after the first also sees the probabilities of the one before it."""

    name: str = Field(pattern=r"^[a-z0-9_-]+$")
    spacing_mm: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    # "windows" gives a channel for each window; "zero_mean" gives one, less its mean and over its deviation.
    intensities: Literal["windows", "zero_mean"] = "windows"
    windows_hu: tuple[tuple[float, float], ...] = Field(default=((-1000, 1000), (-160, 240)), min_length=1)
    mr_channel: bool = False  # filled in training only; the node leaves it blank
    view: tuple[PositiveInt, PositiveInt, PositiveInt] = (1, 1, 1)  # a smaller region is widened to this many voxels
    blank_slices: int = Field(default=0, ge=0)  # added above and below the input
    architecture: Annotated[
        Annotated[Architecture, Tag("3d")] | Annotated[Vgg16Architecture, Tag("2d")], Discriminator(_dimensions)
    ]

    @model_validator(mode="after")
    def _input_fits_the_network(self) -> Self:
        if any(low >= high for low, high in self.windows_hu):
            raise ValueError("each of windows_hu must run from low to high")
        if 2 * self.blank_slices % self.architecture.total_stride[0]:
            raise ValueError(f"twice blank_slices must be a multiple of {self.architecture.total_stride[0]}")
        grey_or_colour = self.intensities == "windows" and len(self.windows_hu) in (1, 3) and not self.mr_channel
        if isinstance(self.architecture, Vgg16Architecture) and not grey_or_colour:
            raise ValueError("VGG16 takes one window as grey, or three as colours, and no other input")
        return self

    @property
    def is_local(self) -> bool:
        """Whether it is a 3D U-Net whose answer for a voxel rests only on those near it, and so can be folded."""
        is_unet = isinstance(self.architecture, Architecture) and self.architecture.normalisation == "batch"
        return is_unet and self.intensities == "windows" and not self.blank_slices
