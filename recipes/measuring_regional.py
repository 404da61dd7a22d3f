"""Score the regional and renal models: `python -m recipes.measuring_regional DATA validation|test`.

The validation patients set their limits on uncertainty, and the test patients give their cards' accuracy.
"""

import argparse
from pathlib import Path

from contournode.config import ContouringConfig
from contournode.formats.dicom.series import files_in, read_scan
from contournode.model.folder import BUNDLED, read_manifest, write_manifest
from contournode.pipeline.contouring import Pipeline
from recipes.degradations import SpoiltScan
from recipes.measuring import Score, report, score
from recipes.references import model_labelled, patient_folders

COHORTS = dict.fromkeys(("regional", "renal"), "Two collections, model-labelled")
_DRAWINGS = Path(__file__).parent / "labels" / "regional"
_OVER_THE_MOST_DOUBT = 1.5  # two patients are too few to choose it by the contours that it catches


def _set_limits(scores: list[Score]) -> None:
    """The two sides share a limit."""
    for model in COHORTS:
        manifest, limits = read_manifest(BUNDLED / model), {}
        for label in manifest.labels:
            doubts = [each.doubt for each in scores if each.doubt and each.structure[:-1] == label[:-1]]
            limits[label] = min(round(_OVER_THE_MOST_DOUBT * max(doubts), 3), 1)
        write_manifest(BUNDLED / model, manifest.model_copy(update={"doubt_limits": limits}))


def main(data: Path, split: str) -> None:
    pipeline, scores = Pipeline(ContouringConfig(), withhold_failed=False), []
    for folder in patient_folders(data, split):
        if (_DRAWINGS / f"{folder.name}.toml").exists():
            scan = read_scan(files_in(folder / "ct"))
            masks = {name: mask for model in COHORTS for name, mask in model_labelled(folder, model, scan)}
            own = list(score(pipeline, folder.name, "clean", SpoiltScan(scan.hu, scan.stack, masks)))
            print(
                folder.name, *(f"{each.structure} {each.dice:.2f} ({each.mda_mm:.1f} mm)" for each in own), flush=True
            )
            scores += own
    report(scores, split, COHORTS)
    if split == "validation":
        _set_limits(scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("split", choices=("validation", "test"))
    arguments = parser.parse_args()
    main(arguments.data, arguments.split)
