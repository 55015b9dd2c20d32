"""Compiles a module, its program and the C interface as one LLVM module, in which only the interface is visible."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from string import Template

import numpy as np

from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError
from supple.ir.expr import Function
from supple.ir.module import Module
from supple.ir.types import TensorType, TupleType, Type
from supple.ir.verify import verify
from supple.linking import module_of
from supple.lowering.functions import Lowered, lower_module
from supple.lowering.kernels import parameter_type
from supple.native import jit
from supple.native.files import PathLike, as_path, file_errors, replacing
from supple.passes.base import Pass
from supple.pipeline import Sequential, get_default_pipeline
from supple.runtime.emit import emit_program
from supple.runtime.executable import Executable
from supple.runtime.origin import bytes_of
from supple.runtime.registry import DRAW
from supple.runtime.structure import parameter_names, state_names
from supple.standalone import elf
from supple.standalone.interface import FUNCTIONS, emit_interface
from supple.target import Target, TargetLike
from supple.targets.cpu.codegen import emit_kernels
from supple.targets.cpu.machine import CPU

_MAX_WEIGHT_BYTES = 2_000_000_000  # a program's code and data must lie within 2 GiB of each other


def export_c(
    executable: Executable, path: PathLike, *, name: str | None = None, target: TargetLike | None = None
) -> None:
    """Writes the function "main" as the object file `path`, and its header beside it with the suffix ".h".

    The C functions start with `name`, by default that of the file. `target` is by default the executable's.
    """
    if not isinstance(executable, Executable):
        raise SuppleTypeError(f"export_c takes what supple.compile gives, not a {type(executable).__name__}")
    origin = executable.origin
    target = Target(target or origin.target)
    pipeline = Sequential([]) if origin.is_lowered else get_default_pipeline(target)
    export_module(module_of(origin), pipeline, target, as_path(path), name)


def export_module(module: Module, pipeline: Pass, target: Target, path: Path, name: str | None) -> None:
    if path.suffix == ".h" or not path.name:
        raise SuppleValueError(f"{path} cannot be the object file: its header takes the suffix .h")
    name = _checked_name(
        re.sub(r"^(?=[^A-Za-z])", "model_", re.sub(r"\W", "_", path.stem, flags=re.ASCII)) if name is None else name
    )
    if not target.is_host:
        raise UnsupportedError(f"C export is for CPUs, and the target is {target}")
    cpu = CPU.from_target(target)
    if "linux" not in cpu.triple or sys.platform != "linux":
        raise UnsupportedError(f"C export works on Linux and for Linux, and the target is {cpu.triple}")
    verify(module)
    inputs, outputs = _signature(module)
    lowered = lower_module(pipeline(module), target)
    _check_is_self_contained(lowered)
    arrays = [constant for constant in lowered.constants if isinstance(constant, np.ndarray)]
    if (size := sum(array.nbytes for array in arrays)) > _MAX_WEIGHT_BYTES:
        raise UnsupportedError(
            f"an object file can hold {_MAX_WEIGHT_BYTES:,} bytes of weights, and there are {size:,}"
        )

    main = next(index for index, x in enumerate(lowered.program.functions) if x.public and x.name == "main")
    kernels = {symbol: kernel for group in lowered.kernels.values() for symbol, kernel in group.items()}
    interface = emit_interface(name, cpu, main, len(inputs), len(outputs), lowered.constants)
    parts = [interface, emit_program(lowered.program), emit_kernels(kernels, cpu)]
    code = jit.compile_linked(parts, [f"{name}_{suffix}" for suffix in FUNCTIONS], cpu.triple, cpu.name, cpu.features)
    with file_errors("write", path), replacing(path.with_suffix(".h")) as header, replacing(path) as file:
        header.write(_header(name, cpu, inputs, outputs).encode())
        elf.write_with_weights(file, code, map(bytes_of, arrays))


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise SuppleValueError(f"the name of the C functions must be letters, digits and underscores, not {name!r}")
    if name.startswith(("pthread", "supple_kernel_")):
        raise SuppleValueError(f"the name {name!r} clashes with functions that the object file uses")
    return name


def _signature(module: Module) -> tuple[dict[str, Type], list[Type]]:
    main = module["main"]
    if main.private:
        raise SuppleValueError("the function main is private")
    if state := state_names(main.attrs.get("inputs")):
        raise UnsupportedError(f"C export keeps no state, but the model writes to {state[0]}: pass it as an argument")
    if isinstance(main, Function):
        types, outputs = [param.type for param in main.params], list(_leaves(main.result_type))
    else:
        types, outputs = list(map(parameter_type, main.params)), []
    inputs = dict(zip(parameter_names(main.attrs.get("inputs"), [x.name for x in main.params]), types, strict=True))
    for subject, type_ in [*inputs.items(), *(("a result", type_) for type_ in outputs)]:
        if not isinstance(type_, TensorType):
            raise UnsupportedError(f"C export takes and returns only tensors, but {subject} is a {type_}")
    return inputs, outputs


def _leaves(type_: Type) -> Iterator[Type]:
    if isinstance(type_, TupleType):
        for field in type_.fields:
            yield from _leaves(field)
    else:
        yield type_


def _check_is_self_contained(lowered: Lowered) -> None:
    if not all(target.is_host for target in lowered.kernels):
        raise UnsupportedError("C export is for CPUs, and this module has kernels for a GPU")
    names = lowered.program.callbacks
    if DRAW in names:
        raise UnsupportedError(
            "this model draws random numbers with PyTorch, which C export cannot call: "
            "pass them as an input, or call model.eval() if they are for dropout"
        )
    if names:
        raise UnsupportedError(f"C export has no Python to call, and this module calls {', '.join(names)}")


def _header(name: str, cpu: CPU, inputs: dict[str, Type], outputs: list[Type]) -> str:
    lines = [f"input {at}, {label!a}: {type_}" for at, (label, type_) in enumerate(inputs.items())]
    lines += [f"output {at}: {type_}" for at, type_ in enumerate(outputs)]
    # A model's names cannot end the comment: it has no line break, and ends in a type rather than a backslash.
    signature = "\n".join(f"// {re.sub('[^ -~]', '_', line)}" for line in lines) or "//"
    template = Template((resources.files(__package__) / "header.h.in").read_text("utf-8"))
    target = f"{cpu.name} ({cpu.triple})"
    return template.substitute(name=name, target=target, signature=signature, inputs=len(inputs), outputs=len(outputs))
