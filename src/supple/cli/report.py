"""`supple report`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

import supple
from supple.cli.arrays import Inputs, describe
from supple.cli.bench import Sizes, Threads
from supple.cli.models import Model, ModelPath, Quantize, ShapeTexts, TargetText
from supple.cli.output import show, working
from supple.errors import SuppleValueError, UnsupportedError
from supple.native.files import file_errors, replacing


def report(
    path: ModelPath,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default MODEL.html.")] = None,
    sizes: Sizes = None,
    threads: Threads = None,
    shapes: ShapeTexts = None,
    target: TargetText = None,
    quantize: Quantize = None,
) -> None:
    """Write one HTML page: fused graph, kernel times, memory plan and code.

    \b
    Examples:
      supple report model.onnx
      supple report model.supple --size sequence_length=64 -o report.html
    """
    from supple.cli.examples import examples_for, with_flat_inputs
    from supple.cli.page.document import document
    from supple.cli.trace import trace
    from supple.lowering.functions import lower_module
    from supple.runtime.threads import get_num_threads

    if threads:
        supple.set_num_threads(threads)
    model, output = Model(path, target, shapes, quantize), output or path.with_suffix(".html")
    if os.path.exists(output) and output.samefile(path):
        raise SuppleValueError(f"{output} is the model itself: choose another output")
    if not model.target.is_host:
        raise UnsupportedError(f"a report times kernels on the CPU, and the target is {model.target}")
    module = with_flat_inputs(model.module)
    examples = examples_for(model.module, inputs or [], sizes or [])
    with working("Profiling the kernels"):
        profile = supple.profile(module, list(examples.arrays.values()), target=model.target)
    with working(f"Writing {output}"):
        final = model.pipeline(module)
        names = {id(kernel): name for name, kernel in final.kernels.items()}
        symbols = {s: k for group in lower_module(final, model.target).kernels.values() for s, k in group.items()}
        timed = {names[id(symbols[kernel.name])]: kernel for kernel in profile.kernels}
        facts = [f"{name}: {describe(array)}" for name, array in examples.arrays.items()]
        facts += [f"target: {model.target}", f"threads: {get_num_threads()}"]
        text = document(
            path.name,
            facts,
            final.kernels,
            timed,
            profile.limits,
            trace(final, examples.sizes),
            module.attrs.get("layers", ()),
        )
        with file_errors("write", output), replacing(output) as file:
            file.write(text.encode(errors="backslashreplace"))
    show(f"Wrote {output}")
