"""Skipping hidden keys changes no result."""

import math

import numpy as np
import pytest
import torch

from supple.script import R
from tests.support import methods_of
from tests.targets.cpu.support import TARGETS, build, random

LENGTH = 300
DISTANCE = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
SEEN = {
    "causal": DISTANCE >= 0,
    "window": (DISTANCE >= 0) & (DISTANCE < 20),
    "window and sink": (abs(DISTANCE) < 9) | (np.arange(LENGTH) < 2),
    "padding": np.broadcast_to(np.arange(LENGTH) < 77, DISTANCE.shape),
    "blind rows": (DISTANCE >= 0) & (np.arange(LENGTH) >= 50),
    "all": np.ones_like(DISTANCE, bool),
}


def spelled_out(q, k, v, bias):
    return R.nn.softmax(q @ R.permute_dims(k, (0, 2, 1)) * 0.25 + bias) @ v


def eager(*arrays):
    q, k, v, bias = map(torch.from_numpy, arrays)
    return (q @ k.mT * 0.25 + bias).softmax(-1) @ v


@pytest.fixture(scope="module", params=TARGETS)
def attention(request):
    executable = build(spelled_out, ("h", "i", 16), ("h", "j", 16), ("h", "j", 9), ("i", "j"), target=request.param)
    assert "hidden keys skipped" in methods_of(executable)
    return executable


def operands(seen, hidden):
    return (
        random(3, LENGTH, 16),
        random(3, LENGTH, 16)[::-1].copy(),
        random(3, LENGTH, 9),
        np.where(seen, 0, hidden).astype(np.float32),
    )


def check(executable, *arrays):
    torch.testing.assert_close(
        torch.from_numpy(executable(*arrays)), eager(*arrays), equal_nan=True, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("hidden", [-math.inf, np.finfo(np.float32).min, -1e9])
@pytest.mark.parametrize("mask", SEEN)
def test_any_mask(attention, mask, hidden):
    check(attention, *operands(SEEN[mask], hidden))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("position", range(4))
def test_what_is_not_finite_is_seen_through_a_mask(attention, position, poison):
    arrays = operands(SEEN["window"], -math.inf)
    arrays[position][..., 250, 3] = poison
    assert not eager(*arrays).isfinite().all()
    check(attention, *arrays)


def test_a_large_key_outweighs_a_finite_mask(attention):
    q, k, v, bias = operands(SEEN["causal"], -1e4)
    k[1, -1] *= 1e5
    assert (eager(q, k, v, bias)[1, :100] == torch.from_numpy(v[1, -1])).all(-1).any()
    check(attention, q, k, v, bias)
