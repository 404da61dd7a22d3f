"""Score the bundled models, contouring each patient once: `python -m recipes.measuring DATA validation|test`.

On the validation patients it sets the manifests' limits on doubt. On the test patients it writes the cards' accuracy,
and counts the flags. Each patient's scores and picture are kept in runs/measured, so a stopped run goes on.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch

import contournode
from benchmarks.flags import LEAST_DICE, LEAST_VESSEL_DICE, MOST_CORONARY_MDA_MM
from contournode.anatomy.catalogue import Extent, entry_for
from contournode.anatomy.structures import CORONARIES, standard_name
from contournode.datasets.resampling import mask_on
from contournode.evaluation.metrics import Mask, measure, within_reference_ends
from contournode.evaluation.scoring import END_INSET_MM
from contournode.formats.dicom.rtstruct_reader import read_masks
from contournode.formats.dicom.scan import Scan
from contournode.formats.nifti import read_nifti
from contournode.geometry.grids import Grid
from contournode.geometry.volume import Volume
from contournode.model.folder import BUNDLED, read_manifest, write_manifest
from contournode.model.manifest import Accuracy
from contournode.pipeline.region import Region, bounding_box
from contournode.pipeline.shapes.derived import FROM_NEEDS
from contournode.pipeline.shapes.fields import region_from
from recipes.labelling.organs import LAST_OF_TRACHEA_MM

LABELS, MEASURED = Path("runs/labels"), Path("runs/measured")
PATIENTS = {
    "validation": ["varied/LCTSC-Test-S1-202", "varied/QIN-LSC-0028", "varied/LIDC-IDRI-0002"],
    "test": ["contoured/*", "varied/LCTSC-Test-S1-203", "varied/QIN-LSC-0064"],
}
COHORTS = {
    "thoracic": "NSCLC-Radiomics, clinicians' contours",
    "cardiac": "NSCLC-Radiomics, model-labelled",
    "chest": "Three collections, model-labelled",
}
CONSTRUCTED = "constructed"
DOUBT_MARGIN, DISAGREEMENT_MARGIN = 1.35, 2  # over the most on any validation patient


@dataclass(frozen=True)
class Score:
    patient: str
    model: str
    structure: str
    dice: float
    hd95_mm: float = np.inf
    mda_mm: float = np.inf
    shared_dice: float = 0  # on the slices that both drew
    doubt: float | None = None
    stage_dice: float | None = None
    flags: tuple[str, ...] = ()

    @property
    def is_bad(self) -> bool:
        if self.structure in CORONARIES:
            return self.mda_mm > MOST_CORONARY_MDA_MM
        tolerated = entry_for(self.structure).tolerance.dice if self.model == "chest" else None
        return self.dice < (tolerated or LEAST_DICE.get(self.structure, LEAST_VESSEL_DICE))


def references(folder: Path, scan: Scan) -> Iterator[tuple[str, str, Mask]]:
    """The model that draws each structure, its name, and its reference."""
    organs = read_manifest(BUNDLED / "thoracic").labels
    for path in folder.glob("rtstruct.dcm"):
        masks = {standard_name(name): mask for name, mask in read_masks(path, scan).items()}
        yield from (("thoracic", name, masks[name]) for name in organs if name in masks)
    for model in COHORTS:
        if (path := LABELS / model / f"{folder.name}.nii.gz").exists():
            values, stack = read_nifti(path)
            labels = read_manifest(BUNDLED / model).labels
            masks = {name: values == number for number, name in enumerate(labels, start=1)}
            if "Trachea" in masks and len(slices := np.flatnonzero(masks["Trachea"].any(axis=(1, 2)))):
                end = slice(slices[0] - round(LAST_OF_TRACHEA_MM / stack.thicknesses_mm[0]), slices[0])
                masks["Trachea"][end] = masks["Bronchus_Prox"][end]
            for name in labels:
                if masks[name].any():
                    is_aligned = stack.shape == scan.stack.shape and np.allclose(
                        stack.corners_mm(), scan.stack.corners_mm(), atol=0.1
                    )
                    yield model, name, masks[name] if is_aligned else mask_on(scan.stack, masks[name], stack)


def score(contourer: contournode.Contourer, folder: Path) -> Iterator[Score]:
    result = contourer.contour(folder / "ct")
    result.save_preview(MEASURED / f"{folder.name}.png")
    print(folder.name, len(result), *result.summary, result.left_out, flush=True)
    assert isinstance(result.image, Scan)
    result.write_rtstruct(MEASURED / f"{folder.name}.dcm")
    parts = {}
    for model, name, reference in references(folder, result.image):
        if model == "cardiac":
            parts[name] = reference
        if name not in result:
            if entry_for(name).not_for_sex != result.image.header.get("PatientSex", ""):
                yield Score(folder.name, model, name, 0)
            continue
        drawn, mask = result[name], result[name].mask
        if entry_for(name).extent is Extent.OPEN_ENDED and model == "thoracic":
            reference, mask = within_reference_ends(reference, mask, result.stack, inset_mm=END_INSET_MM)
        agreement = measure(reference, mask, result.stack)
        both = reference.any(axis=(1, 2)) & mask.any(axis=(1, 2))
        sizes = np.count_nonzero(reference[both]) + np.count_nonzero(mask[both])
        yield Score(
            folder.name,
            model,
            name,
            agreement.dice or 0,
            np.inf if agreement.hd95_mm is None else agreement.hd95_mm,
            np.inf if agreement.mda_mm is None else agreement.mda_mm,
            2 * int(np.count_nonzero(reference[both] & mask[both])) / max(int(sizes), 1),
            drawn.doubt,
            drawn.stage_dice,
            tuple(flag.kind for flag in drawn.flags),
        )
    for name, distance_mm in constructed_errors_mm(result, parts) if parts else ():
        yield Score(folder.name, CONSTRUCTED, name, 0, mda_mm=distance_mm)


def constructed_errors_mm(result: contournode.Result, parts: dict[str, Mask]) -> Iterator[tuple[str, float]]:
    """How far each valve's and node's centre lies from that of one built from the reference's chambers and vessels."""

    @cache
    def region(name: str) -> Region:
        mask = parts[name] if name in parts else result[name].mask
        box = bounding_box(mask)
        assert box is not None
        grid = Grid.covering(result.stack.to_patient([[s.start for s in box], [s.stop for s in box]]), (1.5, 1.5, 1.5))
        return region_from(
            Volume(torch.from_numpy(mask)[None], result.stack).resample(grid, outside=0)[0].numpy() - 0.5, grid
        )

    for name in result:
        if (entry := entry_for(name)).needs and entry.position_error_mm:
            wanted = FROM_NEEDS[entry.shape](*map(region, entry.needs), **entry.parameters)
            yield name, float(np.linalg.norm(wanted.centre_mm - region(name).centre_mm))


def _median(values: list[float]) -> float | None:
    return round(middle, 3) if np.isfinite(middle := float(np.median(values))) else None


def record(scores: list[Score], split: str) -> None:
    for model, cohort in COHORTS.items():
        manifest = read_manifest(BUNDLED / model)
        by_name: dict[str, list[Score]] = defaultdict(list)
        for each in scores:
            by_name[each.structure] += [each] * (each.model == model)
        rows, limits, least = [], {}, {}
        for name in filter(by_name.get, manifest.labels):
            own = by_name[name]
            dice, hd95_mm, mda_mm, shared = (
                _median([getattr(each, key) for each in own]) for key in ("dice", "hd95_mm", "mda_mm", "shared_dice")
            )
            left_out = sum(each.doubt is None for each in own)
            rows.append(
                Accuracy(
                    cohort=cohort,
                    structure=name,
                    patients=len(own),
                    dice=dice or 0,
                    hd95_mm=hd95_mm,
                    mda_mm=mda_mm,
                    left_out=left_out,
                )
            )
            if doubts := [each.doubt for each in own if each.doubt]:
                limits[name] = round(min(DOUBT_MARGIN * max(doubts), 1), 3)
            if agreements := [each.stage_dice for each in own if each.stage_dice]:
                least[name] = round(max(1 - DISAGREEMENT_MARGIN * (1 - min(agreements)), 0), 3)
            print(f"| `{name}` | {len(own)} | {dice} | {min(each.dice for each in own):.2f} | {shared} | {mda_mm} |")
        tuned: dict[str, object] = {"doubt_limits": limits, "least_stage_dice": least}
        update = {"accuracy": tuple(rows)} if split == "test" else tuned
        write_manifest(BUNDLED / model, manifest.model_copy(update=update))
    for name in dict.fromkeys(each.structure for each in scores if each.model == CONSTRUCTED):
        print(f"`{name}` lies {_median([each.mda_mm for each in scores if each.structure == name])} mm off.")
    for word, is_bad in (("bad", True), ("good", False)):
        these = [each for each in scores if each.doubt is not None and each.is_bad == is_bad]
        print(f"Flagged: {sum(bool(each.flags) for each in these)} of {len(these)} {word} contours.")


def main(data: Path, split: str) -> None:
    contourer, scores = contournode.Contourer(), []
    for folder in (folder for pattern in PATIENTS[split] for folder in sorted(data.glob(pattern))):
        path = MEASURED / contourer.model_version / f"{folder.name}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(list(map(asdict, score(contourer, folder)))))
        scores += [Score(**row) for row in json.loads(path.read_text())]
    record(scores, split)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
