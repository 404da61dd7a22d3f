"""The bundled weights on patients with large tumours, against their clinicians' contours."""

import numpy as np
import pytest

import contournode
from contournode.anatomy.structures import CHAMBERS
from contournode.formats.dicom.rtstruct_reader import read_masks
from contournode.results import FlagKind
from tests.needs import shared_data

pytestmark = pytest.mark.slow


def contoured(patient, structures):
    result = contournode.contour(shared_data(f"contoured/{patient}/ct"), structures=structures)
    return result, read_masks(shared_data(f"contoured/{patient}/rtstruct.dcm"), result.image)


def share_inside(part, whole):
    return np.count_nonzero(part & whole) / np.count_nonzero(part)


def test_an_apex_beyond_a_scar_is_drawn_and_a_collapsed_lobe_is_not_heart():
    result, clinicians = contoured("LUNG1-001", ["Lung_R", "Heart", *CHAMBERS])
    apex = clinicians["Lung-Right"].copy()
    apex[: np.flatnonzero(apex.any(axis=(1, 2)))[-8]] = False
    assert share_inside(apex, result["Lung_R"].mask) > 0.8
    heart = result["Heart"].mask
    assert [flag.kind for flag in result["Heart"].flags] == [FlagKind.SPREAD]
    assert all(share_inside(result[name].mask, heart) > 0.9 for name in CHAMBERS)
    past_ventricle = np.nonzero(heart)[2].max() - np.nonzero(result["Ventricle_L"].mask)[2].max()
    assert past_ventricle * result.stack.pixel_spacing_mm[1] < 18


def test_a_tumour_on_the_diaphragm_is_not_liver():
    result, clinicians = contoured("LUNG1-002", ["Liver"])
    assert share_inside(clinicians["GTV-1"], result["Liver"].mask) < 0.1
    assert [flag.kind for flag in result["Liver"].flags] == [FlagKind.SPREAD]
