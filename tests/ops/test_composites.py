"""Operators that are functions over others. The ONNX tests cover what they share with that importer."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import supple
from supple import ops
from supple.script import R, parse
from tests.ops.table import M, bools, given, integers, module_of, normal, positive, row

BOXES = given([[[0, 0, 1, 1], [0, 0.1, 1, 1.1], [0, 5, 1, 6]]]), given([[[0.8, 0.9, 0.7]]])
REGION = given([[1, 1, 0, 5, 4]])


def unique(x):
    values, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True, dim=0)
    return values, inverse, counts


ROWS = [
    row("nonzero", ops.nonzero, lambda x: x.nonzero().T, bools("n", "m")),
    row("unique", ops.unique, torch.unique, integers(0, 9, "n", "m")),
    row("unique-rows", lambda x: ops.unique(x, True, False, True, True, 0), unique, integers(0, 2, 9, 2)),
    row("median", lambda x: [*ops.median(x, 0), ops.median(x)], lambda x: [*x.median(0), x.median()], normal(4, "m")),
    row("median-nan", lambda x: ops.median(x, 1, True), lambda x: x.median(1, True), given([[1, np.nan, 2, 3]])),
    row(
        "dynamic_strided_slice",
        ops.dynamic_strided_slice,
        lambda x, *_: x[1:-1, -5:].flip(1)[:, ::2],
        *(normal("n", "m"), given([1, 99], "int64"), given([-1, -6], "int64"), given([1, -2], "int64")),
    ),
    row(
        "small",
        lambda x: [
            ops.size(x),
            ops.nn.batch_flatten(x),
            *ops.nn.dropout(x),
            ops.hamming_window(M, True, 0.54, 0.46, "float32"),
        ],
        lambda x: [torch.tensor(x.numel()), x.flatten(1), x, torch.ones_like(x), torch.hamming_window(x.shape[0])],
        normal("m", 2, 3),
    ),
    row(
        "quantize",
        lambda x, scale, zero: ops.dequantize(ops.quantize(x * 99, scale, zero, 0), scale, zero, 0),
        lambda x, scale, zero: torch.fake_quantize_per_channel_affine(x * 99, scale, zero.int(), 0, -128, 127),
        *(normal(3, "m"), given([0.5, 1, 2]), integers(-5, 5, 3, dtype="int8")),
    ),
    row(
        "nll_loss",
        lambda *x: [ops.nn.nll_loss(*x, how, 1) for how in ("none", "sum", "mean")],
        lambda *x: [F.nll_loss(*x, reduction=how, ignore_index=1) for how in ("none", "sum", "mean")],
        *(normal("m", 4, 3), integers(0, 4, "m", 3), positive(4)),
    ),
    row(
        "cross_entropy",
        ops.nn.cross_entropy_with_logits,
        lambda x, y: -(x * y).sum(1).mean(),
        normal("m", 3),
        normal("m", 3),
    ),
    row(
        "roi_align",
        lambda x, rois: [ops.vision.roi_align(x, rois, 2, 1.0, 2), ops.vision.roi_pool(x, rois, 1, 1.0)],
        lambda x, rois: [F.avg_pool2d(F.avg_pool2d(x[1:, :, :5, 1:], 2, 1), 2), x[1:, :, :5, 1:].amax((2, 3), True)],
        *(normal(2, 3, 6, 6), REGION),
    ),
    row(
        "suppression",
        lambda *x: ops.vision.all_class_non_max_suppression(*x, 5, 0.5, 0.0),
        lambda *x: (torch.tensor([[0, 0, 1], [0, 0, 2], [0, 0, 0]]), torch.tensor([2])),
        *BOXES,
    ),
    row("cumsum-of-bools", lambda x: ops.cumsum(x, 0), lambda x: x.cumsum(0).bool(), bools("m")),
]


@pytest.mark.parametrize("row", ROWS)
def test_matches_pytorch(row):
    row.check()


def test_a_call_stays_whole_until_it_is_compiled():
    module = module_of(lambda x: R.sum(R.unique(x)), (normal("n"),))
    assert "R.unique(x0)" in str(module.script())
    assert supple.structural_equal(parse(module.script()), supple.load_json(supple.save_json(module)))
    assert supple.compile(module, pipeline=[*supple.pipeline.get_default_pipeline()][1:])(np.ones(3, "float32")) == 1
