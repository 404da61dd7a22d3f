"""A model is a folder: a JSON manifest, with weights or atlases. Nothing is unpickled."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from contournode import durable, own_files
from contournode.config import ContouringConfig
from contournode.config.models import BUNDLED as BUNDLED
from contournode.config.models import BUNDLED_NAMES
from contournode.errors import ConfigError, ContournodeError, needing_extra
from contournode.geometry.grids import Floats, Grid, box_around, grid_within, padded
from contournode.geometry.volume import Volume
from contournode.model.card import CARD, card_text, write_card
from contournode.model.manifest import RANGES, Manifest, model_files
from contournode.model.network import Network
from contournode.text_files import read_text, validating

MANIFEST = "manifest.json"
_CONTEXT_MM = 15


@dataclass(frozen=True)
class Model:
    manifest: Manifest
    networks: tuple[Network, ...]
    version: str  # the name, and a digest of everything that decides the contours
    segmenter: Callable[[Volume, Floats], Volume] | None = None  # for a kind that has none of our networks

    def segment(self, image: Volume, region_mm: Floats) -> Volume:
        """Run every stage over the box around the points, and return the last one's logits."""
        return list(self.segment_by_stage(image, region_mm))[-1]

    def segment_by_stage(self, image: Volume, region_mm: Floats, *, narrowing: bool = False) -> Iterator[Volume]:
        """With `narrowing`, a stage sees only the rows and columns near what the one before it found."""
        if self.segmenter:
            yield self.segmenter(image, region_mm)
        logits = None
        for network in self.networks:
            margin_mm = 0 if network is self.networks[-1] else _CONTEXT_MM
            grid = grid_within(image.lattice, region_mm, network.stage.spacing_mm, margin_mm=margin_mm)
            if narrowing and logits:
                grid = _near_the_structures(grid, logits)
            yield (logits := network.predict(image, grid, logits, compact=True))


def _near_the_structures(grid: Grid, logits: Volume) -> Grid:
    lead = reduce(torch.maximum, logits.values[1:]) - logits.values[0]
    found = np.argwhere((lead.amax(0, keepdim=True) > 0).cpu().numpy())
    if not len(found):
        return grid
    _, rows, columns = box_around(grid, padded(logits.lattice.to_patient(found), _CONTEXT_MM))
    return grid.cropped((slice(0, grid.shape[0]), rows, columns))


def models_in_service(config: ContouringConfig) -> dict[str, Path]:
    """The folders that a config uses, by role: the name of a bundled model, or "extra 1" and so on."""
    folders = {name: config.replacements.get(name, BUNDLED / name) for name in BUNDLED_NAMES}
    if not config.cardiac_substructures:
        del folders["cardiac"]
    extras = [folder for folder in dict.fromkeys(config.extra_models) if folder not in folders.values()]
    return folders | {f"extra {number}": folder for number, folder in enumerate(extras, start=1)}


def read_manifest(folder: Path) -> Manifest:
    try:
        with validating(folder / MANIFEST, "restore it"):
            return Manifest.model_validate_json(read_text(folder / MANIFEST))
    except OSError as error:
        raise ConfigError(
            f"{folder / MANIFEST} cannot be read ({error.strerror}); name a folder that `contournode train` wrote."
        ) from error


def write_manifest(folder: Path, manifest: Manifest, *, with_card: bool = True) -> None:
    durable.write(folder / MANIFEST, (manifest.model_dump_json(indent=1) + "\n").encode(), mode=0o666)
    if with_card:
        write_card(folder, manifest)


def update_manifest(folder: Path, as_read: Manifest, manifest: Manifest) -> None:
    """Lose nobody's edit: a card that is not as its manifest has it stays, and the new one goes beside it."""
    if read_manifest(folder) != as_read:
        raise ContournodeError(f"{folder / MANIFEST} was changed while the command ran; run it again.")
    card = folder / CARD
    if is_edited := card.exists() and card.read_bytes() != card_text(as_read).encode():
        own_files.write(card.with_suffix(".new.md"), card_text(manifest).encode(), mode=0o666)
    write_manifest(folder, manifest, with_card=not is_edited)


def write_weights(folder: Path, network: Network) -> None:
    """Convolutions are stored in half precision, which halves the file; normalisation statistics need their range."""
    tensors = {
        name: (tensor.half() if tensor.ndim > 1 else tensor).cpu().contiguous()
        for name, tensor in network.state_dict().items()
    }
    durable.write(folder / f"{network.stage.name}.safetensors", save(tensors), mode=0o666)


def load_model(folder: Path, device: torch.device) -> Model:
    manifest = read_manifest(folder)
    version = model_version(folder, manifest)
    if manifest.stages:
        return Model(manifest, _load_networks(folder, manifest, device), version)
    if manifest.multi_atlas:
        with needing_extra("train", "A multi-atlas model"):
            from contournode.model.atlas import AtlasSegmenter
        return Model(manifest, (), version, AtlasSegmenter(folder, manifest))
    with needing_extra("nnunet", "An nnU-Net model"):
        from contournode.model.nnunet import NnUnetSegmenter
    return Model(manifest, (), version, NnUnetSegmenter(folder, manifest, device))


def model_version(folder: Path, manifest: Manifest) -> str:
    deciding = {
        "labels",
        "region",
        "needs",
        "conventions",
        "precision",
        "eight_bit_stages",
        "stages",
        "multi_atlas",
        "nnunet",
        "crf",
    }
    digest = hashlib.sha256(manifest.model_dump_json(include=deciding, exclude_defaults=True).encode())
    for name in model_files(manifest):
        try:
            digest.update((folder / name).read_bytes())
        except OSError as error:
            raise ConfigError(f"{folder / name} is missing or cannot be read; restore it.") from error
    return f"{manifest.name}-{digest.hexdigest()[:8]}"


def _load_networks(folder: Path, manifest: Manifest, device: torch.device) -> tuple[Network, ...]:
    networks = []
    for index, stage in enumerate(manifest.stages):
        network, ranges = Network(stage, len(manifest.labels), has_prior=index > 0), None
        with _refusing_damage(path := folder / f"{stage.name}.safetensors"):
            network.load_state_dict(load(path.read_bytes()))
        if stage.name in manifest.eight_bit_stages:
            with _refusing_damage(folder / RANGES):
                ranges = _ranges_by_weights(folder).get(_digest(path))
            if ranges is None:
                raise ConfigError(
                    f"{path} does not hold the weights on which {RANGES} was measured; "
                    f"restore it, or remove eight_bit_stages from {MANIFEST}."
                )
        network.prepare_for_inference(device, half_precision=manifest.half_precision, ranges=ranges)
        networks.append(network)
    return tuple(networks)


def write_ranges(folder: Path, by_stage: Mapping[str, Mapping[str, Tensor]]) -> None:
    """Each is filed under the digest of its weights, since with other weights they would clip the features."""
    tensors = {
        f"{_digest(folder / f'{stage}.safetensors')}/{layer}": highest
        for stage, ranges in by_stage.items()
        for layer, highest in ranges.items()
    }
    durable.write(folder / RANGES, save(tensors), mode=0o666)


def _ranges_by_weights(folder: Path) -> dict[str, dict[str, Tensor]]:
    ranges: dict[str, dict[str, Tensor]] = {}
    for name, highest in load((folder / RANGES).read_bytes()).items():
        digest, _, layer = name.partition("/")
        ranges.setdefault(digest, {})[layer] = highest
    return ranges


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, RuntimeError) as error:
        raise ConfigError(f"{path} is damaged or not the manifest's network; restore it.") from error
