"""`supple run`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from supple.cli.arrays import Inputs, check_suffix, describe, match_inputs, named_results, write_arrays
from supple.cli.models import Model, ModelPath, Quantize, ShapeTexts, TargetText
from supple.cli.output import AsJSON, show, show_json


def run(
    path: ModelPath,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An .npy, .npz or .safetensors file for the results.")
    ] = None,
    function: Annotated[str, typer.Option(help="The function to call.")] = "main",
    shapes: ShapeTexts = None,
    target: TargetText = None,
    quantize: Quantize = None,
    as_json: AsJSON = False,
) -> None:
    """Run a model on arrays from files. Without --output, print the results.

    \b
    Examples:
      supple run model.supple x.npy -o y.npy
      supple run model.onnx input_ids=ids.npy attention_mask=mask.npy
      supple run model.supple inputs.npz -o outputs.safetensors
    """
    if output:
        check_suffix(output)
    executable = Model(path, target, shapes, quantize).executable()
    parameters = executable.parameters(function)
    arrays = match_inputs(inputs or [], list(parameters))
    results = dict(named_results(executable.bind_flat(function, arrays)()))
    results |= {name: x for (name, parameter), x in zip(parameters.items(), arrays, strict=True) if parameter.written}
    if output:
        write_arrays(output, results)
    if as_json:
        described = {name: {"dtype": x.dtype.name, "shape": list(x.shape)} for name, x in results.items()}
        show_json(described if output else {x: described[x] | {"data": _plain(results[x].tolist())} for x in results})
        return
    for name, array in results.items():
        show(f"{name}: {describe(array)}" + ("" if output else f"\n{array}"))


def _plain(data: Any) -> Any:
    """JSON has no number for NaN and the infinities, so they are the strings "nan", "inf" and "-inf"."""
    if isinstance(data, list):
        return list(map(_plain, data))
    return data if isinstance(data, str) or math.isfinite(data) else str(data)
