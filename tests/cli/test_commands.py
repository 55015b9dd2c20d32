import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import supple
from supple.cli import app
from tests.deployed import INPUTS, check_encoder, reference

ONNX = """<ir_version: 8, opset_import: ["" : 17]>
model (float[N, 3] x) => (float[N, 3] y) <float[3] bias = {1, -1, 0}> { z = Add(x, bias)  y = Relu(z) }"""
X = np.array([[1, 0.5, -2]], np.float32)


@pytest.mark.parametrize("command", [x.callback.__name__ for x in app.registered_commands])
def test_help_shows_examples(cli, command):
    code, out, _ = cli(f"{command} --help")
    assert code == 0 and f"  supple {command}" in out.partition("Examples:")[2]


def test_compile_writes_a_saved_file_or_a_c_object(cli):
    assert cli("compile model.json -o new.supple --json").data["files"] == ["new.supple"]
    check_encoder(supple.load("new.supple"))
    assert cli("compile model.supple -o new.o --name encoder").code == 0
    assert Path("new.o").read_bytes().startswith(b"\x7fELF") and "int encoder_run(" in Path("new.h").read_text()


@pytest.mark.parametrize(
    "inputs", ["inputs.npz", "ids.npy mask.npy segments.npy", "mask=mask.npy ids.npy segments.npy"]
)
@pytest.mark.parametrize("output", ["y.npz", "y.safetensors"])
def test_run_takes_and_gives_files(cli, inputs, output):
    assert (
        cli(f"run model.supple {inputs} -o {output}").out == "output_0: float32[2, 5, 24]\noutput_1: float32[2, 24]\n"
    )
    results = np.load(output) if output == "y.npz" else safetensors.numpy.load_file(output)
    for position, expected in enumerate(reference(*INPUTS)):
        np.testing.assert_allclose(results[f"output_{position}"], expected, atol=1e-5)


def test_running_a_saved_file_imports_no_compiler(cli):
    command = [sys.executable, "-X", "importtime", "-m", "supple", "run", "model.supple", "inputs.npz"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "output_1: float32[2, 24]" in done.stdout
    assert not {"torch", "onnx", "supple.ir"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_an_onnx_file_runs_and_is_timed_beside_onnx_runtime(cli, known_limits):
    onnx.save(onnx.parser.parse_model(ONNX), "relu.onnx")
    safetensors.numpy.save_file({"x": X}, "x.safetensors")
    assert cli("run relu.onnx x.safetensors --json").data["output"]["data"] == [[2, 0, 0]]
    data = cli("bench relu.onnx --size N=7 --seconds 0 --json").data
    assert (data["inputs"], data["largest_difference"]) == ({"x": "float32[7, 3]"}, 0)
    assert list(data["latency"]) == ["supple", "onnxruntime"] and data["profile"]["kernels"][0]["calls"] == 1
    assert "as fast as ONNX Runtime" in cli("bench relu.onnx x.safetensors --seconds 0 --no-profile").out


def test_shape_fixes_the_sizes_of_an_onnx_input(cli):
    onnx.save(onnx.parser.parse_model(ONNX), "relu.onnx")
    assert "x: float32[5, width]" in cli("inspect relu.onnx --shape x=5,width").out
    cli("compile relu.onnx --shape x=1,3")
    with pytest.raises(ValueError, match="expected shape"):
        supple.load("relu.supple")(np.zeros((2, 3), np.float32))


def test_a_pytorch_export_compiles_with_its_structure(cli):
    import torch

    class Model(torch.nn.Module):
        def forward(self, batch, factor):
            return {"scaled": batch["x"] * factor}

    torch.export.save(torch.export.export(Model(), ({"x": torch.tensor(X)}, 3)), "scale.pt2")
    np.save("x.npy", X)
    assert cli("compile scale.pt2").code == 0
    assert cli("run scale.supple x.npy -o y.npy").out == "scaled: float32[1, 3]\n"
    np.testing.assert_array_equal(np.load("y.npy"), X * 3)


def test_a_script_kernel_gives_what_it_writes(cli):
    Path("kernel.py").write_text("""
@T.prim_func
def invert(x: T.Buffer((2,), "float32")):
    for i in range(2):
        x[i] = 1.0 / x[i]
""")
    np.save("x.npy", np.array([0, 4], np.float32))
    assert cli("run kernel.py x.npy --json").data["x"]["data"] == ["inf", 0.25]


def test_an_array_in_fortran_order_is_written_in_its_logical_order(cli):
    Path("kernel.py").write_text("""
@T.prim_func
def double(x: T.Buffer((2, 3), "int32")):
    for i, j in T.grid(2, 3):
        x[i, j] = x[i, j] * 2
""")
    np.save("x.npy", np.array([[1, 2, 3], [4, 5, 6]], np.int32, order="F"))
    assert cli("run kernel.py x.npy -o y.safetensors").code == 0
    assert safetensors.numpy.load_file("y.safetensors")["x"].tolist() == [[2, 4, 6], [8, 10, 12]]


def test_inspect_shows_signature_kernels_and_stages(cli):
    data = cli("inspect model.supple --json").data
    assert data["functions"]["main"]["parameters"]["ids"] == "int64[batch, length]"
    assert data["weight_bytes"] == 4 * (10 * 8 + 8 * 24)
    assert len(data["kernels"]) == supple.load("model.supple").stats.kernels
    assert "matmul" in cli("inspect model.supple").out
    stages = [cli(f"inspect model.json --after {stage}").out for stage in ("import", "fuse_ops", "finalize")]
    assert ["R.matmul" in x for x in stages] == [True, False, False]
    assert ["alloc_storage" in x for x in stages] == [False, False, True]


def test_doctor_reports_the_machine(cli):
    data = cli("doctor --json").data
    assert data["problem"] is None and data["extras"]["onnx"] == onnx.__version__ and data["cache"]["writable"]
    assert cli("doctor").out.splitlines()[-1].split() == ["compiler", "works"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run missing.onnx", "No such file"),
        ("run .", "not a regular file"),
        ("compile empty.onnx", "is empty"),
        ("inspect cut.supple", "cut short"),
        ("bench ids.npy", "it is a NumPy array"),
        ("compile junk.pt2", "torch.export.save"),
        ("compile junk.onnx", "junk.onnx"),
        ("compile junk.json", "malformed"),
        ("compile model.json -o model.json", "is the model itself"),
        ("compile model.json -o missing/model.supple", "cannot write"),
        ("compile model.json --shape x=1", "is for ONNX files"),
        ("compile model.json --shape x=-1", "expected NAME=SIZES"),
        ("compile model.json -t tpu", "unknown target"),
        ("run model.supple ids.npy", "expected 3 inputs (ids, mask, segments), got 1"),
        ("run model.supple token=ids.npy", "no input 'token'"),
        ("run model.supple inputs.npz ids=ids.npy", "given twice"),
        ("run model.supple inputs.npz -o y.npy", "holds one array"),
        ("run model.supple inputs.npz -o y.csv", "arrays are stored as"),
        ("run model.supple inputs.npz --function other", "no public function"),
        ("run model.supple junk.npy", "damaged"),
        ("run model.supple junk.npz", "damaged"),
        ("run model.supple junk.safetensors", "damaged"),
        ("run model.supple huge.npy", "damaged"),
        ("run model.supple huge.npz", "'ids.npy' states 4,398,046,511,104 bytes, and holds 0"),
        ("bench model.supple --size width=3", "the names are batch, length"),
        ("bench model.supple --size batch=99999999999999999", "cannot allocate"),
    ],
)
def test_bad_input_gets_one_line(cli, command, message):
    Path("empty.onnx").touch()
    Path("cut.supple").write_bytes(Path("model.supple").read_bytes()[:999])
    for suffix in ("pt2", "onnx", "json", "npy", "npz", "safetensors"):
        Path(f"junk.{suffix}").write_bytes(pickle.dumps("junk", 0))
    with open("huge.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)})
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.write("huge.npy", "ids.npy")
    code, out, err = cli(command)
    assert (code, out, err.count("\n")) == (1, "", 1) and err.startswith("error: ") and message in err


@pytest.mark.parametrize("command", ["compile model.json -o ", "report model.json -o ", "run model.supple x="])
def test_a_path_that_cannot_be_looked_up_gets_one_line(cli, known_limits, command):
    code, out, err = cli(command + "x" * 300 + ".npy")
    assert (code, out, err.count("\n")) == (1, "", 1) and "too long" in err


def test_exit_codes_tell_usage_from_lack_of_support(cli):
    assert cli("inspect model.json --after lunch").code == cli("compile").code == 2
    model = onnx.parser.parse_model(
        ONNX.replace("17]", '17, "mine" : 1]').replace("Add", "mine.Mix").replace("Relu", "mine.Bend")
    )
    onnx.save(model, "odd.onnx")
    code, _, err = cli("compile odd.onnx")
    assert code == 3 and "Mix" in err and "Bend" in err


def test_a_models_names_cannot_control_the_terminal(cli):
    model = onnx.parser.parse_model(ONNX)
    model.graph.input[0].name = model.graph.node[0].input[0] = "\x1b[2Jx"
    onnx.save(model, "escape.onnx")
    for text in (cli("inspect escape.onnx").out, cli("run escape.onnx").err):
        assert "\\x1b[2Jx" in text and "\x1b" not in text
