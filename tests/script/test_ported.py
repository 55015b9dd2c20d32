"""Programs from Relax: forms that it prints, and the spellings that the docs give for its results."""

from pathlib import Path

import numpy as np
import pytest

import supple
from supple.script import R, T, parse

DIFFERENCES = (Path(__file__).parents[2] / "docs/operators.md").read_text().split("## Differences from Relax")[1]
NEAREST = 'R.image.resize3d(x, (1, 1, 3), method="nearest_neighbor", coordinate_transformation_mode="asymmetric"'


def function(value, type_='(3,), "float32"'):
    return parse(f"@R.function\ndef main(x: R.Tensor({type_})):\n    return {value}")


@pytest.mark.parametrize(
    ("ported", "changed", "way", "shape", "relax_gives"),
    [
        ("(x - 3) % 4", "R.mod(x - 3, 4)", "R.mod(", (4,), [-2, -1, 0, 1]),
        ("R.nn.avg_pool1d(x, 3, 1, 1)", None, "count_include_pad=True", (1, 1, 3), [1, 2, 5 / 3]),
        ("R.nn.avg_pool3d(x, 3, 1, 1)", None, "count_include_pad=True", (1, 1, 1, 1, 1), [1 / 27]),
        (f"{NEAREST})", None, 'rounding_method="floor"', (1, 1, 1, 1, 2), [1, 1, 2]),
        ("R.topk(x, 0)[0]", "R.topk(x, k=-1)[0]", "k=-1", (2,), [2, 1]),
    ],
    ids=["remainder", "avg_pool1d", "avg_pool3d", "resize3d", "topk"],
)
def test_the_documented_way_gives_the_result_of_relax(ported, changed, way, shape, relax_gives):
    changed = changed or f"{ported[:-1]}, {way})"
    assert way in changed and way in DIFFERENCES.split("\n## ")[0]
    x = np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)
    before, after = supple.compile(function(f"{ported}, {changed}", f'{shape}, "float32"'))(x)
    assert after.ravel().tolist() == pytest.approx(relax_gives) != before.ravel().tolist()


def test_a_list_of_one_result_is_that_result():
    bare, listed = (function(f'R.call_pure_packed("f", x, sinfo_args={type_})') for type_ in ("R.Object", "[R.Object]"))
    assert supple.structural_equal(bare, listed)


def test_a_view_that_fits_for_no_dtype_is_refused():
    for view in ("x, [17]", "x, relative_byte_offset=4", 'x, [17], "int64"'):
        with pytest.raises(supple.SuppleError, match="does not fit"):
            function(f"R.memory.view({view})", "(16,)")
    for view in ("x, [16]", "x, [15], relative_byte_offset=8", 'x, [16], "int64"'):
        function(f"R.memory.view({view})", "(16,)")


def test_devices_as_relax_prints_them():
    text = """
    @I.ir_module
    class Printed:
        I.module_global_infos({"vdevice": [I.vdevice({"keys": ["cpu"], "kind": "llvm", "tag": ""}, 0, "global")]})

        @R.function
        def main(x: R.Tensor((3,), "float32", vdevice="llvm:0:global")):
            return -x
    """
    assert parse(text).vdevices == (supple.VDevice("llvm"),)
    with pytest.raises(supple.SuppleError, match="no virtual device"):
        parse(text.replace("0:global", "0:shared"))


def test_sizes_declared_outside_a_script_are_distinct():
    n, m = T.int64(), T.int64()
    builder, x = supple.BlockBuilder(), supple.Var("x", R.Tensor((n, m), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(R.reshape(x, (n * m,)))
    assert supple.compile(parse(builder.get().script()))(np.ones((2, 3), "float32")).shape == (6,)
    assert R.Tuple(T.int64()) == R.Tuple(R.Prim("int64"))
