"""The models under test, each in its place in the pipeline, and the rule that none has seen a test patient."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from contournode.anatomy.catalogue import entry_for
from contournode.config import ContouringConfig
from contournode.config.models import BUNDLED_NAMES
from contournode.datasets.identity import has_seen
from contournode.errors import ConfigError, ContournodeError
from contournode.model.folder import BUNDLED, model_version, read_manifest
from contournode.model.manifest import Manifest
from contournode.model.registry import ModelRegistry, RegisteredModel


@dataclass(frozen=True, eq=False)
class Candidate:
    version: str
    folder: Path
    manifest: Manifest
    config: ContouringConfig  # puts it into service
    structures: tuple[str, ...]  # those that it draws, or that are constructed from them
    helpers: dict[str, Manifest]  # by version: the models that tell it where to look
    beside: tuple[str, ...]  # all that is drawn with it in service, since one structure may adjust another


def refuse_seen(candidates: Sequence[Candidate], patients: dict[str, list[str]]) -> None:
    """`patients` has, for each name, all else by which that patient is known."""
    for candidate in candidates:
        if seen := [name for name, known_as in patients.items() if has_seen(candidate.manifest, [name, *known_as])]:
            raise ContournodeError(
                f"The model {candidate.version} was trained or tuned on {', '.join(seen)}, so its scores there would "
                "flatter it; hold out other patients with `contournode dataset --test`."
            )


def find_candidates(names: Sequence[str], config: ContouringConfig) -> list[Candidate]:
    """Each name is a folder, a bundled model or, for all of those, "bundled". None means those in service."""
    if not names:
        registry = ModelRegistry(config)
        return [_candidate(member, config, registry, registry.names) for member in registry.members]
    candidates = []
    for folder in (folder for name in names for folder in _folders(name)):
        registry = ModelRegistry(in_place := _in_place(folder, config))
        if not (members := [member for member in registry.members if member.folder == folder]):
            raise ConfigError(f"The model {folder} needs a structure that no model in service draws; add one.")
        candidates.append(_candidate(members[0], in_place, registry, ()))
    if len({candidate.version for candidate in candidates}) < len(candidates):
        raise ConfigError("One model is named twice, or two folders hold the same one; name each once.")
    return candidates


def _folders(name: str) -> list[Path]:
    if name == "bundled":
        return [BUNDLED / each for each in BUNDLED_NAMES]
    return [BUNDLED / name if name in BUNDLED_NAMES else Path(name).resolve()]


def _in_place(folder: Path, config: ContouringConfig) -> ContouringConfig:
    """It stands in for the bundled model whose structures it draws, and else runs beside them."""
    manifest = read_manifest(folder)

    def shared(other: Path) -> int:
        return len({*manifest.labels} & {*read_manifest(other).labels})

    role = max(("", *BUNDLED_NAMES), key=lambda name: shared(BUNDLED / name) if name else 0)
    # The config's own models stay, unless they draw what this one does.
    folders = {name: other for name, other in config.replacements.items() if not shared(other)}
    if folder.parent != BUNDLED:  # so that the bundled models share one config, and one run
        folders[role] = folder
    keys: dict[str, object] = {f"{name}_model": folders.get(name) for name in BUNDLED_NAMES}
    keys["extra_models"] = (*(other for other in config.extra_models if not shared(other)), *([] if role else [folder]))
    return config.model_copy(update=keys | ({"cardiac_substructures": True} if role == "cardiac" else {}))


def _candidate(
    member: RegisteredModel, config: ContouringConfig, registry: ModelRegistry, beside: tuple[str, ...]
) -> Candidate:
    structures = tuple(name for name in registry.names if _source(name, registry) is member)
    needed = registry.needed_for(structures)
    helpers = {BUNDLED / "thoracic", *(other.folder for name, other in registry.drawn_by.items() if name in needed)}
    manifests = {helper: read_manifest(helper) for helper in sorted(helpers - {member.folder})}
    versions = {model_version(helper, manifest): manifest for helper, manifest in manifests.items()}
    version = model_version(member.folder, member.manifest)
    return Candidate(version, member.folder, member.manifest, config, structures, versions, beside)


def _source(name: str, registry: ModelRegistry) -> RegisteredModel:
    """The model that draws it, or the last to run of those that it is constructed from. For Body, the first model."""
    sources = (_source(need, registry) for need in entry_for(name).needs)
    return registry.drawn_by.get(name) or max(sources, key=registry.members.index, default=registry.members[0])
