"""The model card: the manifest, as a page for people."""

from pathlib import Path
from textwrap import fill

from contournode.model.manifest import Accuracy, Manifest

CARD = "MODEL_CARD.md"
_NOT_A_DEVICE = (
    "This model is not a medical device and has had no clinical validation. "
    "A qualified person must review every contour before it is used."
)


def _row(row: Accuracy) -> str:
    distances = ("-" if value is None else f"{value:.1f}" for value in (row.hd95_mm, row.mda_mm))
    cells = (row.cohort, row.structure, row.patients, row.left_out, f"{row.dice:.3f}", *distances)
    return f"| {' | '.join(map(str, cells))} |"


def _accuracy(manifest: Manifest) -> str:
    if not manifest.accuracy:
        return "Not measured."
    return "\n".join(
        [
            "Medians for the written contours, on patients that no training or tuning step saw.",
            "A structure that was left out counts as the worst case.\n",
            "| Cohort | Structure | Patients | Left out | Dice | HD95 (mm) | Mean distance (mm) |",
            "|---|---|---|---|---|---|---|",
            *map(_row, manifest.accuracy),
        ]
    )


def card_text(manifest: Manifest) -> str:
    card, patients = manifest.card, manifest.patients
    counts = (
        f"Patients: {len(patients.training)} for training and {len(patients.validation)} for validation; "
        "`manifest.json` lists them."
    )
    sections = {
        "Structures": fill(", ".join(f"`{label}`" for label in manifest.labels), 120),
        "Data": f"{card.data.strip()}\n\n{counts if patients.training else ''}".strip(),
        "Credit": card.credit,
        "Licence": card.licence,
        "Accuracy": _accuracy(manifest),
        "Limits": card.limits,
    }
    parts = [f"# Model card: {manifest.name} ({manifest.kind})", fill(_NOT_A_DEVICE, 120)]
    parts += [f"## {title}\n\n{text.strip()}" for title, text in sections.items() if text]
    return "\n\n".join(parts) + "\n"


def write_card(folder: Path, manifest: Manifest) -> None:
    (folder / CARD).write_text(card_text(manifest), encoding="utf-8")
