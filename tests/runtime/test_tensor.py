import array
import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
import torch

from supple import dtypes
from supple.errors import SuppleError
from supple.native import dlpack
from supple.runtime.layouts import from_dlpack
from supple.runtime.machine import capsule_pointer
from supple.runtime.tensor import Device, empty
from tests.runtime import producers


@pytest.mark.parametrize("dtype", dtypes.BITS)
def test_every_dtype_crosses_without_a_copy(dtype):
    source = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype))
    tensor = from_dlpack(source)
    assert (tensor.shape, tensor.dtype, tensor.device) == ((2, 3), dtype, Device(1, 0))
    assert np.asarray(tensor).dtype == dtypes.to_numpy(dtype)
    assert np.asarray(tensor).tolist() == source.tolist()
    for exported in (torch.from_dlpack(tensor), torch.from_dlpack(tensor.__dlpack__())):
        assert (exported.data_ptr(), exported.dtype, exported.stride()) == (source.data_ptr(), source.dtype, (3, 1))
    assert from_dlpack(tensor.numpy()).numpy().ctypes.data == source.data_ptr()


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1, 1), 5])
def test_empty(shape):
    tensor, expected = empty(shape, np.int16), np.empty(shape, "int16")
    assert tensor.shape == np.from_dlpack(tensor).shape == torch.from_dlpack(tensor).shape == expected.shape
    assert not expected.size or tensor.numpy().ctypes.data % 64 == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (((2, -1),), ValueError, "negative"),
        (((2.5,),), TypeError, "sequence of integers"),
        (((2,), "complex64"), TypeError, "unknown dtype"),
        (((2,), "float32", "tpu"), ValueError, "unknown device 'tpu'"),
        (((2,), "float32", "metal:1"), NotImplementedError, "metal:1"),
        (((2**30, 2**25),), MemoryError, "cannot allocate"),
        (((2**62, 2**62),), MemoryError, "cannot allocate"),
    ],
)
def test_empty_refuses(arguments, error, message):
    with pytest.raises(error, match=message) as caught:
        empty(*arguments)
    assert isinstance(caught.value, SuppleError)


def test_capsules_keep_the_memory_and_then_let_it_go():
    source = np.arange(3.0)
    alive = weakref.ref(source)
    tensor = from_dlpack(producers.Legacy(source))
    unused = [tensor.__dlpack__(), tensor.__dlpack__(max_version=(1, 2))]
    assert ["versioned" in repr(capsule) for capsule in unused] == [False, True]
    exported = torch.from_dlpack(tensor)
    del source, tensor, unused
    assert exported.tolist() == [0, 1, 2] and alive() is not None
    del exported
    gc.collect()
    assert alive() is None


def test_a_capsule_is_consumed_once():
    source = np.arange(3.0)
    references, capsule = sys.getrefcount(source), source.__dlpack__()
    assert from_dlpack(capsule).numpy().tolist() == [0, 1, 2]
    with pytest.raises(SuppleError, match="expected an array"):
        from_dlpack(capsule)
    assert sys.getrefcount(source) == references


def test_read_only_memory_stays_read_only():
    tensor = from_dlpack(np.frombuffer(b"abcd", "uint8"))
    assert not tensor.numpy().flags.writeable and not np.from_dlpack(tensor).flags.writeable
    torch.from_dlpack(tensor.__dlpack__()).zero_()
    assert bytes(tensor.numpy()) == b"abcd"
    with pytest.raises(BufferError):
        tensor.__dlpack__(copy=False)


def test_copies_are_made_when_asked_for():
    tensor = from_dlpack(array.array("i", [1, 2]))
    moved = tensor.to("cpu:1")
    assert tensor.to(torch.device("cpu")) is tensor
    assert (moved.device.device_type, moved.device.device_id) == (1, 1)
    for copy in (np.array(tensor), np.from_dlpack(tensor, copy=True), moved, pickle.loads(pickle.dumps(tensor))):
        assert np.asarray(copy).tolist() == [1, 2] and not np.shares_memory(copy, tensor)


def test_a_newer_dlpack_is_refused():
    with pytest.raises(SuppleError, match=r"DLPack 2\.0 is not supported"):
        from_dlpack(producers.Edited(np.zeros(2), lambda managed: setattr(managed, "major", 2)))


def test_repr():
    assert repr(from_dlpack(np.array([1, 2], "int8"))) == "supple.Tensor([1, 2], shape=(2,), dtype=int8, device=cpu:0)"
    assert (
        repr(from_dlpack(producers.on_cuda(np.zeros(2)))) == "supple.Tensor(shape=(2,), dtype=float64, device=cuda:0)"
    )


@pytest.mark.parametrize("device", [(10, 0), (999, 0), (-1, 0), (2, 99)])
def test_export_to_a_device_that_is_not_there_is_a_buffer_error(device):
    with pytest.raises(BufferError) as caught:
        empty(4).__dlpack__(dl_device=device)
    assert isinstance(caught.value, SuppleError)


def test_a_tensor_without_elements_has_strides_and_no_data():
    tensor = empty((2, 0, 3))
    capsule = tensor.__dlpack__()
    view = dlpack.Legacy.from_address(capsule_pointer(capsule, b"dltensor")).view
    assert (view.data, view.shape[:3], view.strides[:3]) == (0, [2, 0, 3], [3, 3, 1])
    owner = weakref.ref(tensor._owner)
    for consume in (np.from_dlpack, torch.from_dlpack, from_dlpack):
        assert consume(tensor).shape == (2, 0, 3)
    del capsule, tensor
    assert owner() is None
