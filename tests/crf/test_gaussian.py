import pytest
import torch

from contournode.crf.gaussian import SeparableFilter, axis_matrices


@pytest.mark.parametrize("shape", [(1, 33, 70), (65, 32, 1)])
@pytest.mark.parametrize("strides", [(1, 1, 1), (2, 40, 2)])
@pytest.mark.parametrize("width_mm", [0.1, 4, 100])
def test_the_blocks_give_the_product_of_the_whole_matrices(shape, strides, width_mm):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    whole = axis_matrices(values, (3, 2, 1), width_mm)
    matrices = [matrix[::stride] for matrix, stride in zip(whole, strides, strict=True)]
    torch.testing.assert_close(SeparableFilter(matrices)(values), torch.einsum("zyx,az,by,cx->abc", values, *matrices))
