import numpy as np
import pytest

from supple.errors import SuppleError
from supple.runtime import program as p
from supple.runtime.registry import register_func
from tests.runtime.assembler import MODES, Assembler, build

CALLS = {
    "create": ("vm.builtin.attention_kv_cache_create", 3),
    "append": ("vm.builtin.attention_kv_cache_append", 2),
    "view": ("vm.builtin.attention_kv_cache_view", 2),
    "to_device": ("vm.builtin.to_device", 3),
    "miscounted": ("vm.builtin.to_device", 1),
    "missing": ("test.missing", 0),
}
ROWS = np.arange(40, dtype="float32").reshape(20, 2)


@pytest.fixture(scope="module", params=MODES)
def calls(request):
    functions = []
    for name, (builtin, count) in CALLS.items():
        a = Assembler(name, *"abc"[:count])
        functions.append(a.finish(a.get(p.Callback, builtin, tuple(a.arguments))))
    return build(functions, request.param)


@pytest.mark.parametrize(("given", "reserved", "fill"), [(0, 0, 0), (3, 1, 3), (3, 8, 1), (2, 4, -1)])
def test_the_cache_grows_and_old_views_stay_valid(calls, given, reserved, fill):
    init = ROWS[:given].copy()
    cache, views = calls["create"](init, (reserved, 2), fill), []
    init[:] = -1
    length = given if fill == -1 else fill
    for count in (1, 0, 2, 9, 1):
        assert calls["append"](cache, ROWS[length : length + count]) is cache
        length += count
        views.append(calls["view"](cache, (length, 2)).numpy())
    assert np.shares_memory(views[-1], calls["view"](cache, (length, 2)))
    del cache
    assert all(np.array_equal(view, ROWS[: len(view)]) for view in views)


def test_bad_use_of_the_cache(calls):
    cache = calls["create"](ROWS[:1], (4, 2), 1)
    for name, arguments, error, message in [
        ("append", (cache, ROWS.astype("float64")), TypeError, "holds float32, got float64"),
        ("append", (cache, ROWS.T), ValueError, r"rows of shape \[2\], got \[2, 20\]"),
        ("append", (cache, calls["to_device"](ROWS, 1, 1)), ValueError, "on cpu:0, got rows on cpu:1"),
        ("append", (None, ROWS), TypeError, "expected KVCache"),
        ("view", (cache, (2, 2)), ValueError, r"shape \[1, 2\], got \[2, 2\]"),
        ("create", (ROWS, (4, 3), 0), ValueError, "does not hold rows"),
        ("create", (ROWS, (4, 2), 21), ValueError, "room for 20 rows"),
        ("create", (ROWS, (2**55, 2), 0), MemoryError, "cannot allocate"),
    ]:
        with pytest.raises(error, match=message) as caught:
            calls[name](*arguments)
        assert isinstance(caught.value, SuppleError)
    assert np.array_equal(calls["view"](cache, (1, 2)), ROWS[:1])


def test_to_device_copies(calls):
    moved = calls["to_device"](ROWS, 1, 3)
    assert (moved.device.device_type, moved.device.device_id) == (1, 3)
    assert np.array_equal(moved, ROWS) and not np.shares_memory(moved, ROWS)
    assert type(calls["to_device"](ROWS, 1, 0)) is np.ndarray
    with pytest.raises(SuppleError, match=r"cuda:0|supple\[cuda\]"):
        calls["to_device"](ROWS, 2, 0)


def test_mistakes_with_names(calls):
    with pytest.raises(SuppleError, match=r"expected the arguments \(x, device_type, device_id\), got 1"):
        calls["miscounted"](ROWS)
    with pytest.raises(SuppleError, match=r"no function is registered as 'test\.missing'"):
        calls["missing"]()
    for name in ("vm.builtin.to_device", "vm.builtin.reshape", "vm.builtin.mine"):
        with pytest.raises(SuppleError, match=r"names that start with 'vm\.builtin\.' are reserved"):
            register_func(name, print)
    with pytest.raises(SuppleError, match="expected a callable"):
        register_func("test.number", 3)
