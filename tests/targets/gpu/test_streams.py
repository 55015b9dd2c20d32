"""Streams that the driver's manual allows, but PyTorch never gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import supple
from supple.runtime import devices
from supple.script import R
from tests.targets.gpu.support import GPU, assert_equal, to_gpu

pytestmark = pytest.mark.skipif(GPU != "cuda", reason="run by make check-cuda and make gpu-check")

X, PER_THREAD_STREAM = np.arange(300, dtype=np.float32), 2


@pytest.fixture(scope="module")
def doubled():
    return supple.compile(supple.trace(lambda x: x + x, R.Tensor(("n",), "float32")), target=GPU)


@pytest.fixture
def cuda():
    from supple.runtime.devices import cuda

    with devices.open_device(supple.empty(1, device=GPU).device.device_type, 0).driver.current():
        yield cuda


def test_a_new_stream_may_have_the_handle_of_a_destroyed_one(doubled, cuda, monkeypatch):
    x = to_gpu(X)
    for _ in range(3):
        stream = int(cuda.call("cuStreamCreate", 1))
        monkeypatch.setattr(cuda, "current_cuda_stream", lambda _, stream=stream: stream)
        x = doubled(x)
        cuda.call("cuStreamDestroy", stream)
    monkeypatch.undo()
    assert_equal(x, X * 8)


def test_each_thread_has_a_per_thread_stream_of_its_own(doubled, cuda, monkeypatch):
    monkeypatch.setattr(cuda, "current_cuda_stream", lambda _: PER_THREAD_STREAM)
    x = doubled(to_gpu(X))
    with ThreadPoolExecutor(1) as other:
        x = other.submit(doubled, x).result()
    assert_equal(x, X * 4)
