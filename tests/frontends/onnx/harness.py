"""Models from ONNX's text format, compared with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import supple

_RANDOM = np.random.default_rng(0)


def model_of(text: str, opset: int = 21, ml_opset: int = 4) -> onnx.ModelProto:
    """`text` is a graph without its name, perhaps followed by functions of the domain "local"."""
    opsets = f'"": {opset}, "local": 1, "com.microsoft": 1, "ai.onnx.ml": {ml_opset}'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> main {text}")


def graph_of(inputs, nodes, opset=21, ml_opset=4, **constants):
    """The outputs are the values whose names start with y."""
    model = model_of(f"({inputs}) => () {{ {nodes} }}", opset, ml_opset)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), key) for key, x in constants.items())
    names = [output for node in model.graph.node for output in node.output if output.startswith("y")]
    model.graph.output.extend(onnx.ValueInfoProto(name=output) for output in names)
    return model


def row(name, inputs, nodes, calls, opset=21, **constants):
    return pytest.param(graph_of(inputs, nodes, opset, **constants), calls, id=name)


def floats(*shape):
    return _RANDOM.standard_normal(shape).astype(np.float32)


def ints(values, dtype=np.int64):
    return np.array(values, dtype)


def session_of(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(source.SerializeToString() if hasattr(source, "graph") else source, options)
    names = [argument.name for argument in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def assert_agrees(source, *calls, tolerance=1e-5):
    """Compiles once, and checks each tuple of inputs. Gives the executable."""
    executable, oracle = supple.compile(source), session_of(source)
    for inputs in calls:
        result = executable(*inputs)
        for actual, expected in zip(result if isinstance(result, tuple) else [result], oracle(*inputs), strict=True):
            if isinstance(expected, list) or expected.dtype == object:  # maps or strings
                assert list(actual) == [pytest.approx(x, abs=tolerance) for x in expected]
                continue
            margin = tolerance if expected.dtype.kind == "f" else 0
            np.testing.assert_allclose(np.asarray(actual), expected, rtol=margin, atol=margin, strict=True)
    return executable
