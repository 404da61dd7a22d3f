"""The keys that choose models, under [contouring] and in a rule."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, create_model

from contournode.config.values import LocalPath, OneOrMore, Section

BUNDLED = Path(__file__).parents[1] / "model" / "bundled"
BUNDLED_NAMES = tuple(sorted(path.parent.name for path in BUNDLED.glob("*/manifest.json")))

if TYPE_CHECKING:
    _Replacements = Section
else:
    _keys = {
        f"{name}_model": (LocalPath | None, Field(None, description=f"A folder to replace the bundled `{name}`."))
        for name in BUNDLED_NAMES
    }
    _Replacements = create_model("_Replacements", __base__=Section, **_keys)


class ModelChoice(_Replacements):
    """It also has the key NAME_model for each bundled model, which replaces that one."""

    extra_models: Annotated[tuple[LocalPath, ...], OneOrMore] = ()
    """More model folders to run. Those that a rule lists run in addition to those under `[contouring]`."""

    @property
    def replacements(self) -> dict[str, Path]:
        """By the name of the bundled model."""
        return {name: folder for name in BUNDLED_NAMES if (folder := getattr(self, f"{name}_model"))}

    def with_models_of(self, other: "ModelChoice") -> Self:
        """The other's replacements overrule these, and its extra models join these."""
        keys: dict[str, Any] = {f"{name}_model": folder for name, folder in other.replacements.items()}
        keys["extra_models"] = tuple(dict.fromkeys((*self.extra_models, *other.extra_models)))
        return self.model_copy(update=keys | ({"cardiac_substructures": True} if "cardiac_model" in keys else {}))
