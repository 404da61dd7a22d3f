import numpy as np
import pytest

from contournode.pipeline import tracing
from contournode.pipeline.tracing import trace_field, trace_resampled
from tests.ct_files import make_stack
from tests.pipeline.shapes import ball, region


@pytest.mark.parametrize("orientation", ["HFS", "FFDL", "tilted"])
@pytest.mark.parametrize("voxels", [1, 9000])
def test_slabs_give_the_contours_of_one_block(monkeypatch, orientation, voxels):
    stack = make_stack(np.arange(-30, 31, 3), orientation=orientation, rows=60, columns=50)
    egg, box = region(ball((3, -2, 1), (15, 20, 40))), np.s_[2:19, 4:57, 1:48]
    monkeypatch.setattr(tracing, "_VOXELS_AT_ONCE", voxels)
    in_slabs, at_once = trace_resampled(egg.as_volume(), box, stack), trace_field(egg.field_on(stack, box), box, stack)
    assert [contour.slice_index for contour in in_slabs] == list(range(2, 19))
    assert all(np.allclose(first.points, second.points) for first, second in zip(in_slabs, at_once, strict=True))
