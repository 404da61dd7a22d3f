"""Score the bundled models on held-out patients.

    python -m recipes.measuring DATA validation|test [--degraded]

On the test patients it writes the cards' accuracy. With --degraded it also scores six spoilt copies of each scan. Every
scan's scores are kept in runs/measured, so a stopped run goes on, and `recipes.flag_limits` reads them there.
"""

import argparse
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch

from contournode.anatomy.catalogue import Extent, ShapeKind, entry_for
from contournode.config import ContouringConfig
from contournode.errors import ContournodeError
from contournode.evaluation.metrics import Mask, measure, within_reference_ends
from contournode.evaluation.scoring import END_INSET_MM
from contournode.formats.dicom.series import files_in, read_scan
from contournode.geometry.contours import rasterise
from contournode.geometry.grids import Grid, SliceStack
from contournode.geometry.volume import Volume
from contournode.model.folder import BUNDLED, model_version, read_manifest, write_manifest
from contournode.model.manifest import Accuracy
from contournode.pipeline.contouring import Pipeline
from contournode.pipeline.region import Region, bounding_box
from contournode.pipeline.shapes.derived import FROM_NEEDS
from contournode.pipeline.shapes.fields import region_from
from contournode.results import StructureSet
from recipes.degradations import DEGRADATIONS, SpoiltScan
from recipes.references import LABELS, patient_folders, references

MEASURED = Path("runs/measured")
COHORTS = {
    "thoracic": "NSCLC-Radiomics, clinicians' contours",
    "cardiac": "NSCLC-Radiomics, model-labelled",
    "chest": "Three collections, model-labelled",
}


@dataclass(frozen=True)
class Score:
    """A degraded scan gets only what says whether a contour is bad. A constructed structure gets only `mda_mm`."""

    patient: str
    condition: str
    structure: str
    is_drawn: bool = False
    dice: float = 0
    hd95_mm: float = np.inf
    mda_mm: float = np.inf
    shared_dice: float = 0  # on the slices that both drew
    doubt: float | None = None
    stage_dice: float | None = None
    flags: tuple[str, ...] = ()
    scan_flags: tuple[str, ...] = ()


def score(pipeline: Pipeline, patient: str, condition: str, clean: SpoiltScan) -> Iterator[Score]:
    case = DEGRADATIONS[condition](clean, np.random.default_rng(zlib.crc32(patient.encode())))
    constructed = [name for name in pipeline.names if _is_placed(name, case) and condition == "clean"]
    try:
        result = pipeline.contour(case.hu, case.stack, only=[*case.references, *constructed])
    except ContournodeError:
        yield from (Score(patient, condition, name) for name in case.references)
        return
    for name, reference in case.references.items():
        if name not in result:
            yield Score(patient, condition, name)
            continue
        drawn = result[name]
        mask = rasterise(case.on_clean_slices(drawn.contours, clean.stack), clean.stack)
        yield Score(
            patient,
            condition,
            name,
            True,
            *_agreement(name, reference, mask, clean.stack, with_distances=condition == "clean"),
            drawn.doubt,
            drawn.stage_dice,
            tuple(flag.kind for flag in drawn.flags),
            tuple(flag.kind for flag in result.scan_flags),
        )
    for name, distance_mm in _constructed_errors_mm(result, constructed, case.references):
        yield Score(patient, condition, name, mda_mm=distance_mm)


def _agreement(
    name: str, reference: Mask, mask: Mask, stack: SliceStack, *, with_distances: bool
) -> tuple[float, float, float, float]:
    """Dice, HD95, mean distance, and Dice on the slices that both drew."""
    entry = entry_for(name)
    if entry.extent is Extent.OPEN_ENDED and name in LABELS["thoracic"]:
        reference, mask = within_reference_ends(reference, mask, stack, inset_mm=END_INSET_MM)
    wanted, drawn, shared = (
        np.array(list(map(np.count_nonzero, each))) for each in (reference, mask, reference & mask)
    )
    dice, shared_dice = (
        2 * int(shared.sum()) / max(int((wanted + drawn)[slices].sum()), 1)
        for slices in (slice(None), (wanted > 0) & (drawn > 0))
    )
    if not with_distances and entry.shape is not ShapeKind.CORONARY:
        return dice, np.inf, np.inf, shared_dice
    found = measure(reference, mask, stack)
    hd95_mm, mda_mm = (np.inf if mm is None else mm for mm in (found.hd95_mm, found.mda_mm))
    return dice, hd95_mm, mda_mm, shared_dice


def _is_placed(name: str, case: SpoiltScan) -> bool:
    """Whether it is a valve or a node, and the references have all that it is built from."""
    entry = entry_for(name)
    return bool(entry.needs and entry.position_error_mm) and case.references.keys() >= set(entry.needs)


def _constructed_errors_mm(
    result: StructureSet, names: list[str], parts: dict[str, Mask]
) -> Iterator[tuple[str, float]]:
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

    for entry in [entry_for(name) for name in names if name in result]:
        wanted = FROM_NEEDS[entry.shape](*map(region, entry.needs), **entry.parameters)
        yield entry.name, float(np.linalg.norm(wanted.centre_mm - region(entry.name).centre_mm))


def _median(values: list[float]) -> float | None:
    return round(middle, 3) if np.isfinite(middle := float(np.median(values))) else None


def report(scores: list[Score], split: str, cohorts: Mapping[str, str] = COHORTS) -> None:
    print("| Structure | Patients | Median Dice | Mean | Lowest | On shared slices | Median distance (mm) | Largest |")
    for model, cohort in cohorts.items():
        rows = []
        for name in read_manifest(BUNDLED / model).labels:
            own = [each for each in scores if each.structure == name]
            if model == "thoracic" and split == "test":
                own = [each for each in own if each.patient.startswith("LUNG1")]  # the others' are model-labelled
            if not own:
                continue
            dice, hd95_mm, mda_mm, shared = (
                _median([getattr(each, key) for each in own]) for key in ("dice", "hd95_mm", "mda_mm", "shared_dice")
            )
            left_out = sum(not each.is_drawn for each in own)
            rows.append(
                Accuracy(
                    cohort=cohort,
                    structure=name,
                    patients=len(own),
                    left_out=left_out,
                    dice=dice or 0,
                    hd95_mm=hd95_mm,
                    mda_mm=mda_mm,
                )
            )
            dices, farthest_mm = [each.dice for each in own], max(each.mda_mm for each in own)
            cells = (len(own), dice, f"{np.mean(dices):.3f}", f"{min(dices):.2f}", shared, mda_mm, f"{farthest_mm:.1f}")
            print(f"| `{name}` | {' | '.join(map(str, cells))} |")
        if split == "test":
            write_manifest(BUNDLED / model, read_manifest(BUNDLED / model).model_copy(update={"accuracy": tuple(rows)}))
    for name in dict.fromkeys(each.structure for each in scores if entry_for(each.structure).needs):
        print(f"`{name}` lies {_median([each.mda_mm for each in scores if each.structure == name])} mm off.")


def _kept_in(split: str) -> Path:
    """Other weights' scores must never reach these ones' cards."""
    return MEASURED / "+".join(model_version(BUNDLED / name, read_manifest(BUNDLED / name)) for name in COHORTS) / split


def read_scores(split: str) -> list[Score]:
    return [Score(**row) for path in sorted(_kept_in(split).glob("*.json")) for row in json.loads(path.read_text())]


def main(data: Path, split: str, conditions: list[str]) -> None:
    pipeline = Pipeline(ContouringConfig(), withhold_failed=False)
    (kept := _kept_in(split)).mkdir(parents=True, exist_ok=True)
    for folder in patient_folders(data, split):
        paths = {condition: kept / f"{folder.name}-{condition}.json" for condition in conditions}
        if lacking := {condition: path for condition, path in paths.items() if not path.exists()}:
            scan = read_scan(files_in(folder / "ct"))
            clean = SpoiltScan(scan.hu, scan.stack, references(folder, scan))
            for condition, path in lacking.items():
                # The spoiling is placed by the lungs, of which two test patients have no reference.
                can_be_made = condition == "clean" or clean.references.keys() >= {"Lung_L", "Lung_R"}
                scores = score(pipeline, folder.name, condition, clean) if can_be_made else ()
                path.write_text(json.dumps(list(map(asdict, scores))))
                print(folder.name, condition, flush=True)
    report([each for each in read_scores(split) if each.condition == "clean"], split)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("split", choices=("validation", "test"))
    parser.add_argument("--degraded", action="store_true")
    arguments = parser.parse_args()
    main(arguments.data, arguments.split, list(DEGRADATIONS) if arguments.degraded else ["clean"])
