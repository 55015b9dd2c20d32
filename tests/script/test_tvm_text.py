"""The spellings of TVM 0.27. `make check-tvm` runs what TVM itself prints."""

import base64
import json
import struct
from typing import TypeVar

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import supple
from supple.linking import module_of
from supple.script import R, parse

X = torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(0))


def table(array):
    head = struct.pack("<QQiiiBBH", 0xDD5E40F096B4A13F, 0, 1, 0, array.ndim, 2, 32, 1)
    saved = head + struct.pack(f"<{array.ndim + 1}q", *array.shape, array.nbytes) + array.tobytes()
    nodes = [
        {"type": "ffi.String", "data": "ir.GenericConst"},
        {"type": "ffi.Tensor", "data": base64.b64encode(saved).decode()},
        {"type": "ir.GenericConst", "data": {"value": 1}},
        {"type": "ffi.Array", "data": [2]},
        {"type": "ffi.Map", "data": [0, 3]},
    ]
    text = json.dumps({"root_index": 4, "nodes": nodes}, indent=2).replace('"', '\\"')
    return f'metadata = tvm.ir.load_json("""{text}""")\n'


LEGALISED = """
# from tvm.script import tirx as T
from tvm.script import ir as I, relax as R, tirx as T

n = TypeVar("n")
@I.ir_module
class Module:
    I.module_global_infos({"vdevice": [I.vdevice({"keys": ["cpu"], "kind": "llvm", "tag": ""}, 0, "global")]})
    @T.prim_func(private=True, s_tir=True)
    def matmul[n](A: T.Buffer(("T.int64(2) * n", T.int64(3))), B: T.Buffer((3, 5)), n: T.int64, C: T.Buffer((n*2, 5))):
        T.func_attr({"tirx.noalias": True})
        sums = T.sblock_alloc_buffer((T.int64(2) * n, T.int64(5)))
        for i, j, k in T.grid(n * T.int64(2), T.int64(5), T.int64(3)):
            with T.sblock("matmul"):
                v_i, v_j, v_k = T.axis.remap("SSR", [i, j, k])
                T.reads(A[v_i, v_k], B[v_k, v_j])
                T.writes(sums[v_i, v_j])
                with T.init():
                    sums[v_i, v_j] = T.float32(0.0)
                total: T.let[T.float32] = sums[v_i, v_j] + A[v_i, v_k] * B[v_k, v_j]
                sums[v_i, v_j] = total
        for i, j in T.grid(n * T.int64(2), T.int64(5)):
            C[i, j] = T.max(sums[i, j], T.float32(0.0))

    @R.function
    def main(x: R.Tensor((2, n, 3), dtype="float32")):
        cls = Module
        with R.dataflow():
            lv: R.Tensor((2 * n, 3), dtype="float32") = R.reshape(x, R.shape([2 * n, 3]))
            lv1 = R.call_tir(cls.matmul, (lv, metadata["ir.GenericConst"][0], n), out_ty=R.Tensor((n*2, 5), "float32"))
            gv = R.minimum(lv1, R.const("inf", "float32"))
            R.output(gv)
        return R.hint_on_device(gv, R.device(device_type=1, index=0), "global")
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_legalised_module_with_its_constants_is_one_product(newline):
    weight, x = np.linspace(-1, 1, 15, dtype="float32").reshape(3, 5), X[:, :, 0, :3].contiguous()
    module = parse((table(weight) + LEGALISED).replace("\n", newline))
    assert supple.structural_equal(parse(module.script()), module)
    executable = supple.compile(module)
    assert_close(executable(x), (x.flatten(0, 1) @ torch.tensor(weight)).relu())
    assert [kernel.rule for kernel in executable.explain().kernels] == ["product"]


def test_constants_that_are_missing_or_damaged_are_named():
    with pytest.raises(supple.SuppleError, match=r"show_meta=True\) \(<script>:30"):
        parse(LEGALISED)
    with pytest.raises(supple.SuppleError, match="cannot read the table of constants"):
        parse(table(np.ones(3, "float32")).replace("P6G0", "AAAA") + LEGALISED)
    with pytest.raises(supple.SuppleError, match=r"no T\.call_packed.*:\d\d, in matmul"):
        parse(table(np.ones((3, 5), "float32")) + LEGALISED.replace("T.func_attr", "T.call_packed"))


def test_a_type_variable_of_the_enclosing_scope():
    n = TypeVar("n")

    @R.function
    def main(x: R.Tensor((n,), "float32")) -> R.Tensor(("n * 2",), "float32"):
        return R.concat([x, R.ones((n,), "float32")])

    assert supple.compile(main)(np.zeros(2, "float32")).tolist() == [0, 0, 1, 1]


def test_sizes_in_shape_variables_integers_and_choices():
    function = parse("""
    @R.function(pure=False)
    def main(sizes: R.Tensor((2,), "int64"), p: T.int64):
        lv: R.Shape(ndim=2) = R.call_packed("vm.builtin.tensor_to_shape", sizes, ty_args=(R.Shape(ndim=2),))
        ones: R.Tensor(lv, dtype="float32") = R.ones(lv, dtype="float32")
        steps: R.Tensor((p,), dtype="int64") = R.arange(0, p, 1, dtype="int64")
        small: T.bool = p <= 9
        R.assert_op(small, format=R.str("too long"))
        head: R.Tensor((T.if_then_else(p < 1, 0, p - 1),), "int64") = R.strided_slice(steps, (0,), (0,), (-1,))
        nothing: R.Any = R.null_value()
        found = R.call_pure_packed("relax.run.nonzero", head, ty_args=(R.Tensor(dtype="int64", ndim=2),))
        return R.memory.view(ones, nothing), found
    """)
    executable = supple.compile(function)
    assert [x.tolist() for x in executable(np.array([1, 2]), 4)] == [[[1, 1]], [[1, 2]]]
    assert executable(np.array([1, 2]), 0)[1].shape == (1, 0)


def compiled(body, *shapes, dtype="float32"):
    """A kernel from `x` to `out`, with `w` as a constant if there are three shapes."""
    *inputs, result = shapes
    weight = torch.randn(inputs[-1], generator=torch.Generator().manual_seed(1))
    params = ", ".join(f"{name}: T.Buffer({shape})" for name, shape in zip("xw", inputs, strict=False))
    lines = "".join(f"\n        {line}" for line in body.strip("\n").splitlines())
    text = f"""
@I.ir_module
class Module:
    @T.prim_func(private=True)
    def kernel({params}, out: T.Buffer({result}, "{dtype}")):{lines}

    @R.function
    def main(x: R.Tensor({inputs[0]}, "float32")):
        return R.call_tir(Module.kernel, (x, w)[:{len(inputs)}], R.Tensor({result}, "{dtype}"))
"""
    executable = supple.compile(parse(text, {"w": weight.numpy()}))
    return executable, weight, [kernel.rule for kernel in executable.explain().kernels]


def stages_of(executable):
    module = supple.pipeline.fuse_ops(module_of(executable.origin))
    return str(module.script())


def test_groups_get_an_axis_of_their_own():
    body = """
for n, f, y, z, c in T.grid(2, 32, 6, 6, 2):
    with T.sblock("conv"):
        k = T.axis.reduce(2, c)
        with T.init():
            out[n, f, y, z] = 0.0
        out[n, f, y, z] += x[n, f // 16 * 2 + k, y, z] * w[f, k]
"""
    executable, weight, rules = compiled(body, (2, 4, 6, 6), (32, 2), (2, 32, 6, 6))
    assert_close(executable(X), F.conv2d(X, weight[..., None, None], groups=2))
    assert "product" in rules


@pytest.mark.parametrize(("stride", "taps", "padding"), [(2, 4, 1), (3, 5, 2), (2, 3, 0)])
def test_zeros_between_inputs_are_not_multiplied(stride, taps, padding):
    spread, margin = 5 * stride + 1, taps - 1 - padding
    length = spread + 2 * margin - taps + 1
    body = f"""
spread, padded = T.alloc_buffer((4, {spread})), T.alloc_buffer((4, {spread + 2 * margin}))
for c, i in T.grid(4, {spread}):
    spread[c, i] = T.if_then_else(i % {stride} == 0, x[c, i // {stride}], 0.0)
for c, i in T.grid(4, {spread + 2 * margin}):
    padded[c, i] = T.if_then_else({margin} <= i and i < {margin + spread}, spread[c, i - {margin}], 0.0)
for f, i in T.grid(3, {length}):
    out[f, i] = 0.0
    for c, k in T.grid(4, {taps}):
        out[f, i] += padded[c, i + k] * w[f, c, k]
"""
    executable, weight, _ = compiled(body, (4, 6), (3, 4, taps), (3, length))
    x = X[0, :, 0].contiguous()
    assert_close(executable(x), F.conv_transpose1d(x, weight.flip(2).transpose(0, 1), None, stride, padding))
    assert f"T.reduce_axis({-(-taps // stride)})" in stages_of(executable)


def test_windows_of_several_lengths_are_a_reduction():
    body = """
for c, i in T.grid(8, 5):
    for r in range(T.ceildiv(36 * (i + 1), 5) - 36 * i // 5):
        with T.sblock("sum"):
            k = T.axis.reduce(8, r)
            with T.init():
                out[c, i] = 0.0
            out[c, i] += x[c, 36 * i // 5 + k]
"""
    executable, _, rules = compiled(body, (8, 36), (8, 5))
    x = X.reshape(8, 36)
    assert_close(executable(x), torch.stack([x[:, 36 * i // 5 : -(-36 * (i + 1) // 5)].sum(1) for i in range(5)], 1))
    assert rules == ["reduction"]


def test_a_search_is_an_argmax():
    body = """
at, best = T.alloc_buffer((8,), "int64"), T.alloc_buffer((8,))
for i, r in T.grid(8, 36):
    with T.sblock("search"):
        k = T.axis.reduce(36, r)
        with T.init():
            at[i] = T.int64(-1)
            best[i] = T.min_value("float32")
        a: T.let[T.int64] = T.Select(best[i] > x[i, k] or best[i] == x[i, k] and at[i] < k, at[i], k)
        b: T.let[T.float32] = T.Select(best[i] > x[i, k], best[i], x[i, k])
        at[i] = a
        best[i] = b
for i in range(8):
    out[i] = at[i]
"""
    executable, _, rules = compiled(body, (8, 36), (8,), dtype="int64")
    assert_close(executable(x := X.reshape(8, 36).round()), x.argmax(1))
    assert rules == ["reduction"]


def test_a_resize_gathers_each_row_once():
    body = """
for c, i, j in T.grid(8, 12, 12):
    out[c, i, j] = x[c, T.Cast("int64", T.floor(T.Cast("float32", i) / 2)), T.Cast("int64", T.Cast("float32", j) / 2)]
"""
    executable, *_ = compiled(body, (8, 6, 6), (8, 12, 12))
    assert_close(executable(X.flatten(0, 1)), F.interpolate(X, scale_factor=2).flatten(0, 1))
    assert "T.stage(8, 6, 12)" in stages_of(executable)


def test_a_stray_index_on_the_side_that_is_not_chosen():
    body = """
taken = T.alloc_buffer((2, 6))
for r, i in T.grid(2, 6):
    taken[r, i] = x[r, i + 2]
for r, i in T.grid(2, 6):
    out[r, i] = T.Select(i < 4, taken[r, i], 0.0)
"""
    assert compiled(body, (2, 6), (2, 6))[0](torch.arange(12.0).view(2, 6))[0].tolist() == [2, 3, 4, 5, 0, 0]
