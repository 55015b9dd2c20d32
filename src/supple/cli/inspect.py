"""`supple inspect`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from supple.cli.models import Model, ModelPath, Quantize, ShapeTexts, TargetText
from supple.cli.output import AsJSON, show, show_json, size_text, working

if TYPE_CHECKING:
    from supple.passes.base import Pass
    from supple.runtime.explanation import Explanation


def inspect(
    path: ModelPath,
    after: Annotated[
        str | None,
        typer.Option(
            metavar="STAGE",
            help="Print the module after import, library-dispatch, legalize, dataflow-lower, finalize or a named pass.",
        ),
    ] = None,
    shapes: ShapeTexts = None,
    target: TargetText = None,
    quantize: Quantize = None,
    as_json: AsJSON = False,
) -> None:
    """Show a model's signature, its kernels and their rules, or its module after a stage.

    \b
    Examples:
      supple inspect model.supple
      supple inspect model.onnx --after legalize
      supple inspect model.onnx --after fuse_ops
    """
    from supple.lowering.explain import explain
    from supple.pipeline import Sequential

    model = Model(path, target, shapes, quantize)
    module, passes = model.module, model.pipeline if after is None else Sequential(_passes_through(model, after))
    with working("Running the passes"):
        result = passes(module)
    if after is not None and as_json:
        show_json({"after": after, "script": result.script()})
    elif after is not None:
        show(result.script().rstrip())
    elif as_json:
        show_json(_summary(model, explain(result)))
    else:
        explanation = explain(result)
        _show(_summary(model, explanation))
        show(str(explanation))


def _passes_through(model: Model, last: str) -> list[Pass]:
    from supple.passes.base import Sequential, pass_name

    passes: list[Pass] = []
    prefixes: dict[str, list[Pass]] = {"import": []}
    for stage in model.pipeline:
        for step in stage if isinstance(stage, Sequential) else ():
            passes.append(step)
            prefixes[pass_name(step)] = list(passes)
        prefixes[pass_name(stage).replace(" ", "-")] = list(passes)
    for name, prefix in prefixes.items():
        if name.replace("-", "_") == last.replace("-", "_").replace(" ", "_"):
            return prefix
    raise typer.BadParameter(f"{last!r} is none of {', '.join(prefixes)}", param_hint="--after")


def _summary(model: Model, explanation: Explanation) -> dict[str, Any]:
    from supple.cli.examples import parameters_of
    from supple.ir.json import save_detached

    module = model.module
    weights: list[Any] = []
    save_detached(module, weights)
    functions = {
        name: {
            "parameters": {name: str(type_) for name, type_ in parameters_of(module, name).items()},
            "result": str(getattr(function, "result_type", None)),
        }
        for name, function in module.functions.items()
        if not function.private
    }
    return {
        "target": str(model.target),
        "weight_bytes": sum(array.nbytes for array in weights),
        "functions": functions,
        "kernels": {kernel.name: asdict(kernel) for kernel in explanation.kernels},
    }


def _show(summary: dict[str, Any]) -> None:
    for name, function in summary["functions"].items():
        parameters = "".join(f"\n    {name}: {type_}," for name, type_ in function["parameters"].items())
        show(f"{name}({parameters}\n) -> {function['result']}\n")
    kernels = summary["kernels"]
    show(f"{size_text(summary['weight_bytes'])} of weights, and {len(kernels)} kernels for {summary['target']}\n")
