"""A result that only a padding reads is written in its padded place."""

import pytest
import torch
import torch.nn.functional as F

from supple.ir.expr import Constant
from tests.targets.cpu.support import assert_close, build, exact, op, random


@pytest.mark.parametrize("shape", [(2, 9, 7, 11), ("batch", 9, "height", "width")])
@pytest.mark.parametrize("widths", [(1, 1, 1, 1), (0, 1, 0, 2)])
def test_a_convolution_writes_into_the_padding_of_the_next(shape, widths):
    x, first, second = random(2, 9, 7, 11), random(24, 9, 1, 1), random(24, 1, 3, 3)

    def body(x):
        padded = op("nn.pad", op("nn.conv2d", x, Constant(first)), [0, 0, 0, 0, *widths], pad_value=1.5)
        return op("nn.conv2d", padded, Constant(second), groups=24)

    exe = build(body, shape)
    x64, first64, second64 = exact(x, first, second)
    padded = F.pad(F.conv2d(x64, first64), (*widths[2:], *widths[:2]), value=1.5)
    assert_close(exe(x), F.conv2d(padded, second64, groups=24))
    assert exe.stats.kernels == 2


@pytest.mark.parametrize("widths, kernels", [((1, 0, 3, 18), 1), ((2, 1, 0, 0), 1), ((1, 1, -2, 3), 2)])
def test_a_padded_product_is_one_kernel_unless_it_is_cropped(widths, kernels):
    x, w = random(13, 6), random(6, 21)
    exe = build(lambda x: op("nn.pad", x @ Constant(w), list(widths)), x)
    assert_close(exe(x), F.pad(torch.matmul(*exact(x, w)), (*widths[2:], *widths[:2])))
    assert exe.stats.kernels == kernels


def test_a_result_that_is_also_read_without_its_padding_is_kept():
    x, w = random(13, 6), random(6, 21)
    plain, padded = build(lambda x: (y := x @ Constant(w), op("nn.pad", y, [1, 1, 1, 1])), x)(x)
    expected = torch.matmul(*exact(x, w))
    assert_close(plain, expected)
    assert_close(padded, F.pad(expected, (1, 1, 1, 1)))


@pytest.mark.parametrize("rows", [13, "rows"])
def test_rows_of_whole_pages_between_products_get_one_more_cache_line(rows):
    x, weights = random(13, 9), [random(9, 1024), random(1024, 1024), random(1024, 5)]

    def body(x):
        for w in weights:
            x = op("nn.relu", x @ Constant(w))
        return x

    exe = build(body, (rows, 9))
    expected, *exact_weights = exact(x, *weights)
    for w in exact_weights:
        expected = (expected @ w).relu()
    assert_close(exe(x), expected)
    assert exe.stats.workspace_bytes == (2 * 13 * (4096 + 64) if rows == 13 else None)
