"""What only the voxels show: values that are not HU, blank slices, two passes shuffled together, and a seam."""

import numpy as np
import scipy  # which loads ndimage on first use, so that a cohort that needs none starts sooner
from numpy.typing import NDArray

from contournode.errors import MissingSlicesError, UnsafeScanError
from contournode.geometry.grids import Floats, SliceStack

_SAMPLES = 128  # along a row or a column
_TISSUE_HU, _MATTER_HU = -500, -650
_LEAST_SOFT_SHARE = 0.2  # of all that is denser than lung
_BODY_FIELD_MM, _FIELD_WITH_AIR_MM = 200, 300  # a smaller field of view may lie wholly in bone, or in the body
_BODY_ROW_MM = 50
_LOST_FROM_ONE_SLICE_MM2 = 1000
_LOST_FROM_A_RUN_MM2, _LOST_FROM_A_RUN_SHARE = 8000, 0.25
_TRUNK_MM2, _LEFT_OF_A_TRUNK_SHARE = 20_000, 0.2
_ZIGZAG_RATIO, _ZIGZAGS, _ZIGZAG_WINDOW = 0.8, 6, 12
_SEAM_RATIO = 1.5  # of the change from one slice to the next, to the usual one nearby
_MENDED_SHARE = 0.7  # of that change, which is left once the slice is turned or moved
_SEAM_SHIFT_MM = 12  # breathing moves less
_LEAST_SEAM_HU = 10
_JUMP_RATIO, _LEAST_JUMP_HU = 4, 50  # in 40 real scans the ratio is under 2


def check_values(hu: NDArray[np.int16], stack: SliceStack) -> None:
    """Raise UnsafeScanError for voxels that would give plausible contours which are wrong, or a false reason."""
    sample = sampled(hu)
    check_hounsfield(sample, stack)
    if blank := blank_slices(hu, stack):
        raise MissingSlicesError(f"{describe_blank(blank, stack)}; export the scan again.")
    check_one_pass(sample, stack)
    check_continuous(sample, stack)


def check_hounsfield(sample: NDArray[np.int16], stack: SliceStack) -> None:
    field_mm = min(np.multiply(stack.pixel_spacing_mm, stack.shape[1:]))
    if field_mm < _BODY_FIELD_MM or sample.min() == sample.max():
        return
    # Scanners pad the corners with a value of their own.
    rows, columns = np.ogrid[-1 : 1 : sample.shape[1] * 1j, -1 : 1 : sample.shape[2] * 1j]
    seen = sample.reshape(len(sample), -1).compress(np.hypot(rows, columns).ravel() < 0.95, axis=1)

    def shares(low_hu: int, high_hu: int) -> Floats:
        return np.asarray(_counts((seen >= low_hu) & (seen <= high_hu)) / seen.shape[1])

    air, matter, as_dense_as_bone = shares(-32768, _TISSUE_HU), shares(_MATTER_HU, 32767), shares(800, 1200)
    soft_by_slice = shares(-200, 200)
    soft, is_alien = soft_by_slice.mean(), (matter > 0.5) & (soft_by_slice < _LEAST_SOFT_SHARE * matter)
    is_raised = (air < 0.005) & (as_dense_as_bone > 0.12)
    if is_raised.any():
        fault = f"soft tissue reads about 1000 on {is_raised.sum()} of its {len(sample)} slices"
    elif as_dense_as_bone.mean() > max(0.1, 3 * soft):
        fault = "soft tissue reads about 1000"
    elif field_mm >= _FIELD_WITH_AIR_MM and np.mean(sample < _TISSUE_HU) < 0.001:
        fault = "nothing in it reads as air"
    elif soft < 0.005 and shares(-32768, -1024).mean() > 0.3 and shares(-900, -400).mean() > 0.005:
        fault = "soft tissue reads about -1000"
    elif matter.mean() > 0.1 and soft < _LEAST_SOFT_SHARE * matter.mean():
        fault = "little of it reads as soft tissue"
    elif is_alien.any():
        fault = f"little reads as soft tissue on {is_alien.sum()} of its {len(sample)} slices"
    else:
        return
    raise UnsafeScanError(
        f"The scan is not in Hounsfield units, since {fault}; "
        "export the original CT, with its Rescale Intercept and Rescale Slope."
    )


def blank_slices(hu: NDArray[np.int16], stack: SliceStack) -> list[int]:
    """Slices that lack, in some or all of their rows, the body that the slices beside them show."""
    step = max(1, stack.columns // _SAMPLES)
    sample = np.ascontiguousarray(hu[:, :, ::step])
    row_mm, sample_mm = stack.pixel_spacing_mm[0], stack.pixel_spacing_mm[1] * step
    is_flat = np.asarray((sample == sample[..., :1]).all(axis=2))  # as bytes that were never written are
    is_tissue = (sample > _TISSUE_HU) & ~is_flat[..., None]
    tissue_mm = _counts(is_tissue) * sample_mm
    is_empty = np.asarray(~tissue_mm.any(axis=1))
    filled = np.flatnonzero(~is_empty)
    if not len(filled):
        return []
    # A stray piece of couch or clothing may come and go, so only the body can have a slice missing from it.
    areas_mm2 = tissue_mm.sum(axis=1)
    body = np.flatnonzero(areas_mm2 >= 0.1 * areas_mm2.max())
    is_blank = is_empty & (np.arange(len(hu)) > body[0]) & (np.arange(len(hu)) < body[-1])
    on_both_sides_mm = np.minimum(tissue_mm[:-2], tissue_mm[2:])
    is_lost = (tissue_mm[1:-1] == 0) & (on_both_sides_mm >= _BODY_ROW_MM)
    is_blank[1:-1] |= (on_both_sides_mm * is_lost).sum(axis=1) * row_mm >= _LOST_FROM_ONE_SLICE_MM2
    # Where only one side tells, a drawn phantom ends just as suddenly. It has no noise.
    noisy_mm2 = _counts(is_tissue[..., 1:] & (sample[..., 1:] != sample[..., :-1])) * sample_mm * row_mm
    is_void = is_flat | is_empty[:, None]
    for here, beside in ((np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:])):
        trunk_mm2 = noisy_mm2[beside].sum(axis=1)
        least_mm2 = np.maximum(_LOST_FROM_A_RUN_MM2, _LOST_FROM_A_RUN_SHARE * trunk_mm2)
        is_blank[here] |= (noisy_mm2[beside] * is_void[here]).sum(axis=1) >= least_mm2
        # Where the intercept is applied twice, the bones are left.
        is_blank[here] |= (trunk_mm2 >= _TRUNK_MM2) & (areas_mm2[here] * row_mm < _LEFT_OF_A_TRUNK_SHARE * trunk_mm2)
    for end, innermost in ((np.s_[: filled[0]], filled[0] - 1), (np.s_[filled[-1] + 1 :], filled[-1] + 1)):
        if 0 <= innermost < len(hu) and is_blank[innermost : innermost + 1].any():
            is_blank[end] = True
    return list(np.flatnonzero(is_blank).tolist())


def describe_blank(indices: list[int], stack: SliceStack) -> str:
    heights_mm = np.sort(stack.positions_mm[indices] * np.sign(stack.normal[2]))
    listed = ", ".join(f"{height_mm:.1f}" for height_mm in heights_mm[:5])
    if len(indices) == 1:
        return f"The slice at {listed} mm is blank or only partly written"
    more = f" and {len(indices) - 5} more" if len(indices) > 5 else ""
    return f"The slices at {listed} mm{more} are blank or only partly written"


def check_one_pass(sample: NDArray[np.int16], stack: SliceStack) -> None:
    """In one pass a slice is more like the next than like the one after that. In two, by turns, it is less."""
    sample = sample.clip(-1000, 300)
    to_next, to_second = (np.abs(sample[step:] - sample[:-step]).mean(axis=(1, 2)) for step in (1, 2))
    zigzags = np.flatnonzero(to_second < _ZIGZAG_RATIO * np.minimum(to_next[:-1], to_next[1:]))
    if len(zigzags) >= _ZIGZAGS and np.any(zigzags[_ZIGZAGS - 1 :] - zigzags[: 1 - _ZIGZAGS] < _ZIGZAG_WINDOW):
        low_mm, high_mm = np.sort(stack.positions_mm[[zigzags[0], zigzags[-1] + 2]] * np.sign(stack.normal[2]))
        raise UnsafeScanError(
            f"The slices from {low_mm:.1f} to {high_mm:.1f} mm come by turns from two acquisitions; "
            "send each acquisition or breathing phase as a series of its own."
        )


def check_continuous(sample: NDArray[np.int16], stack: SliceStack) -> None:
    """Refuse a seam: a sudden change between two slices, which goes when one of them is mirrored, turned or moved."""
    sample = sample.clip(-1000, 300)
    sample_mm = np.multiply(stack.pixel_spacing_mm, stack.shape[1:]) / sample.shape[1:]
    change = np.abs(np.diff(sample, axis=0)).mean(axis=(1, 2))
    is_sudden = change > np.maximum(_SEAM_RATIO * scipy.ndimage.median_filter(change, 9, mode="mirror"), _LEAST_SEAM_HU)
    # Where the header itself moves a slice sideways, its pixels rightly move too.
    is_sudden &= np.linalg.norm(np.cross(np.diff(stack.origins_mm, axis=0), stack.normal), axis=1) < _SEAM_SHIFT_MM / 2
    for index in sorted(np.flatnonzero(is_sudden).tolist(), key=lambda index: -change[index])[:8]:
        below, above = sample[index : index + 2].astype(np.float32) + 1000
        if fault := _seam(below, above, sample_mm, _MENDED_SHARE * change[index]):
            low_mm, high_mm = np.sort(stack.positions_mm[index : index + 2] * np.sign(stack.normal[2]))
            raise UnsafeScanError(
                f"The patient is {fault} between the slices at {low_mm:.1f} and {high_mm:.1f} mm; "
                "export the original series, or scan again if the patient moved."
            )


def jump_notes(sample: NDArray[np.int16], stack: SliceStack) -> list[str]:
    """Where the anatomy does not go on from one slice to the next, as at the ends of a run that is in reverse order."""
    if len(sample) < 8:
        return []
    sample = sample.clip(-1000, 300)
    rows, columns = (size // 4 for size in sample.shape[1:])
    # Blocks of four by four have no noise.
    blocks = np.mean([sample[:, i : 4 * rows : 4, j : 4 * columns : 4] for i, j in np.ndindex(4, 4)], axis=0)
    change = np.abs(np.diff(blocks, axis=0)).sum(axis=(1, 2)) / max(rows * columns, 1)
    usual = np.median(np.lib.stride_tricks.sliding_window_view(change, 3), axis=1)
    before, after = usual[:-4], usual[4:]
    # A drawn phantom changes suddenly too, but not at all on the slices beside.
    is_jump = (change[3:-3] > np.maximum(_JUMP_RATIO * np.maximum(before, after), _LEAST_JUMP_HU)) & (
        np.minimum(before, after) > 2
    )
    heights_mm = stack.positions_mm * np.sign(stack.normal[2])
    return [
        f"The anatomy jumps between the slices at {heights_mm[index]:.1f} and {heights_mm[index + 1]:.1f} mm, so "
        "slices are missing there or out of order."
        for index in np.flatnonzero(is_jump)[:2] + 3
    ]


def _seam(below: NDArray[np.float32], above: NDArray[np.float32], sample_mm: Floats, most_change: float) -> str | None:
    ways = [("shifted", above), ("mirrored", above[:, ::-1]), ("mirrored", above[::-1]), ("turned", above[::-1, ::-1])]
    if above.shape[0] == above.shape[1]:
        ways += [("turned", np.rot90(above)), ("turned", np.rot90(above, -1)), ("mirrored", above.T)]
    faults = []
    for fault, plane in ways:
        likeness = np.fft.irfft2(np.fft.rfft2(below) * np.fft.rfft2(plane).conj(), below.shape)
        shift = np.array(np.unravel_index(likeness.argmax(), below.shape))
        shift_mm = np.linalg.norm(np.minimum(shift, below.shape - shift) * sample_mm)
        left = float(np.abs(np.roll(plane, shift.tolist(), axis=(0, 1)) - below).mean())
        if fault != "shifted" or shift_mm >= _SEAM_SHIFT_MM:
            faults.append((left, fault))
        else:
            most_change = min(most_change, _MENDED_SHARE * left)  # a symmetric patient who only breathed
    left, fault = min(faults)
    return fault if left < most_change else None


def _counts(mask: NDArray[np.bool_]) -> NDArray[np.uint16]:
    """Along the last axis, which in a sample is shorter than 65,536. NumPy sums wider integers more slowly."""
    return np.asarray(mask.view(np.uint8).sum(axis=-1, dtype=np.uint16))


def sampled(hu: NDArray[np.int16]) -> NDArray[np.int16]:
    """Every slice, with few enough rows and columns for a quick check."""
    return np.ascontiguousarray(hu[:, :: max(1, hu.shape[1] // _SAMPLES), :: max(1, hu.shape[2] // _SAMPLES)])
