"""`supple compile`."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Annotated

import typer

from supple.cli.models import Model, ModelPath, Quantize, ShapeTexts, TargetText
from supple.cli.output import AsJSON, show, show_json, size_text, working
from supple.errors import SuppleValueError


def compile(
    path: ModelPath,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A saved file, or an .o file for C. By default MODEL.supple.")
    ] = None,
    shapes: ShapeTexts = None,
    target: TargetText = None,
    quantize: Quantize = None,
    name: Annotated[
        str | None, typer.Option(help="The prefix of the C functions. By default the output's name.")
    ] = None,
    as_json: AsJSON = False,
) -> None:
    """Compile a model to a saved file, or to a C object and header.

    \b
    Examples:
      supple compile model.onnx
      supple compile model.pt2 -o model.supple --target "llvm -mcpu=x86-64-v3"
      supple compile model.onnx -o model.o      (also writes model.h)
    """
    start, model = time.perf_counter(), Model(path, target, shapes, quantize)
    output = output or path.with_suffix(".supple")
    if os.path.exists(output) and output.samefile(path) and not model.is_saved:
        raise SuppleValueError(f"{output} is the model itself: choose another output")
    if output.suffix == ".o":
        from supple.standalone.export import export_module

        module = model.module
        with working(f"Compiling {path}"):
            export_module(module, model.pipeline, model.target, output, name)
        files = [output, output.with_suffix(".h")]
    elif name is not None:
        raise typer.BadParameter("--name is for an output that ends in .o")
    else:
        executable = model.compile()
        with working(f"Writing {output}"):
            executable.save(output)
        files = [output]
    seconds, size = time.perf_counter() - start, output.stat().st_size
    if as_json:
        show_json({"files": list(map(str, files)), "bytes": size, "target": str(model.target), "seconds": seconds})
    else:
        show(f"Wrote {' and '.join(map(str, files))} ({size_text(size)}) in {seconds:.1f} s")
