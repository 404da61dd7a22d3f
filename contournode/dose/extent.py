"""Whether all of an organ is drawn, as far as the areas of its planes can tell."""

import numpy as np

from contournode.dose.slabs import Slabs
from contournode.geometry.grids import Floats

_TIP_SHARE = 0.05  # of its widest plane: an organ that has tapered to this has nothing to speak of beyond
_BLUNT_SHARE = 0.5
_PRISM_SHARE = 0.8
_LEAST_PLANES = 8
_ROUNDED = ("Lung_L", "Lung_R", "Liver", "Spleen", "Kidney_L", "Kidney_R")  # no atlas gives these a flat end
_ONE_PIECE = (*_ROUNDED, "SpinalCord", "Esophagus", "Heart", "Trachea", "Bronchus_Prox", "A_Aorta", "Stomach")


def cut_ends(areas: Floats, slabs: Slabs, organ: str | None, scan: Slabs | None, reach_mm: float) -> list[int]:
    """Of its first and last plane, those past which it goes on.

    It does so where it is still wide within reach of the scan's end, and where an organ that tapers ends bluntly.
    """
    shares = areas / max(areas.max(), 1e-9)
    tapers = organ in _ROUNDED and len(areas) >= _LEAST_PLANES and shares.min() < _PRISM_SHARE

    def meets_the_scans(end: int) -> bool:
        return bool(scan and abs(slabs.heights_mm[end] - scan.heights_mm[end]) < max(scan.below_mm[end], reach_mm))

    return [
        end
        for end in (0, -1)
        if (shares[end] > _TIP_SHARE and meets_the_scans(end)) or (tapers and shares[end] > _BLUNT_SHARE)
    ]


def gap_mm(areas: Floats, slabs: Slabs, organ: str | None) -> float:
    """The length that is not drawn inside an organ that is all one piece. A stray speck beyond it makes no gap."""
    if organ not in _ONE_PIECE or not slabs.length_mm:
        return 0.0
    wide = np.flatnonzero(areas >= 2 * _TIP_SHARE * areas.max())
    inner = slice(wide[0], wide[-1])
    gaps_mm = (slabs.bottoms_mm[1:] - slabs.tops_mm[:-1])[inner]
    return float(gaps_mm[gaps_mm > 0.5].sum())
