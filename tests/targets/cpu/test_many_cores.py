"""Schedules for many cores are right, on as many threads."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import supple
from supple.runtime.cpus import default_thread_count


class Windows(nn.Module):
    """Tokens that become pixels, attention with a constant bias, and a long sum into few results."""

    def __init__(self):
        super().__init__()
        self.widen, self.head = nn.Linear(32, 64), nn.Linear(144 * 64, 10)
        self.depthwise, self.dense = nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.Conv2d(64, 64, 3, padding=1)
        self.bias, self.mask = nn.Parameter(torch.randn(4, 144, 49)), nn.Parameter(torch.randn(6, 1, 1, 49))

    def forward(self, x):
        image = self.widen(x).transpose(1, 2).reshape(6, 64, 12, 12)
        heads = self.dense(self.depthwise(image).relu()).reshape(6, 4, 16, 144).transpose(2, 3)
        return self.head(
            F.scaled_dot_product_attention(heads, *[heads[:, :, :49]] * 2, self.bias + self.mask).flatten(1)
        )


@pytest.mark.parametrize("cores", [2, 64])
@torch.no_grad()
def test_the_answer_is_eagers_on_any_number_of_threads(cores):
    model, x = Windows().eval(), torch.randn(6, 144, 32)
    executable = supple.compile(model, (x,), target=f"llvm -num-cores={cores}")
    methods = {method for kernel in executable.explain().kernels for method in kernel.methods}
    assert {"sum shared among threads", "packed bias", "written into padding"} <= methods
    first = executable(x)
    torch.testing.assert_close(first, model(x), rtol=1e-4, atol=1e-5)
    supple.set_num_threads(64)
    try:
        assert torch.equal(executable(x), first)
    finally:
        supple.set_num_threads(default_thread_count())
