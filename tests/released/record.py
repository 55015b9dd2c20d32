"""Tables of what users' programs and files rely on. The text files beside this one hold them as they were released.

`python -m tests.released.record` adds what is new to those files, and is run before each release. A row is a name, or a
name with its parameters.
"""

import ast
import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import get_args

import typer.main

import supple
from supple import dtypes
from supple.cli import app
from supple.ir.expr import OPERATORS
from supple.kernel import expr, scalar, stmt
from supple.lowering.builtins import INLINE
from supple.native import abi
from supple.runtime.builtins import BUILTINS
from supple.runtime.devices.code import Product
from supple.runtime.emit import function_symbol
from supple.script.forms import Form, Namespace
from supple.target import DEVICE_TYPES

HERE = Path(__file__).parent


def signature(parameters: Iterable[inspect.Parameter], operands: Iterable[str] = ()) -> str:
    """Python's spelling, less the types. Only a comma between parameters has a space after it."""
    plain = [x.replace(annotation=x.empty) for x in parameters if x.name not in ("self", "context")]
    text = str(inspect.Signature([x.replace(default=x.empty) for x in plain]))[1:-1]
    notes = {x.name: "" if x.default is x.empty else "=" + repr(x.default).replace(", ", ",") for x in plain}
    notes |= {name: ":operand" + notes[name] for name in operands}
    return "(" + re.sub(r"\w+", lambda name: name[0] + notes[name[0]], text) + ")"


def _row(name: str, value: object) -> str:
    return name + signature(inspect.signature(value).parameters.values()) if callable(value) else name


def _members(prefix: str, owner: type, names: str) -> Iterator[str]:
    fields = {x.name for x in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else set()
    for name in names.split():
        if name in fields or hasattr(owner, name):
            yield _row(f"{prefix}.{name}", None if name in fields else getattr(owner, name))


def _forms(namespace: Namespace) -> Iterator[str]:
    for name, member in namespace._members.items():
        if isinstance(member, Namespace):
            yield from _forms(member)
        elif name not in scalar.INTERNAL_OPERATIONS:
            yield _row(f"{namespace}.{name}", member.function if isinstance(member, Form) else None)


def _commands() -> Iterator[str]:
    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        head = f"supple {name}".strip()
        # What a caller must pass is all in one row, so that requiring more is a change.
        arguments = [x for x in command.params if x.param_type_name == "argument" or x.required]
        yield " ".join([head, *(x.metavar or x.opts[0] for x in arguments)])
        for option in (x for x in command.params if x.param_type_name == "option"):
            value = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
            yield from (f"{head} {flag}{value}, by default {option.default}" for flag in option.opts)
            yield from (f"{head} {flag}" for flag in option.secondary_opts)


def interface() -> Iterator[str]:
    """What `docs/api.md` and `docs/cli.md` list. The operators are in `stored`."""
    from supple import differences, profiling
    from supple.frontends.torch.backend import Options
    from supple.passes.rewrite import CallSite
    from supple.runtime.executable import Executable, Stats
    from supple.runtime.explanation import Explanation, KernelExplanation
    from supple.runtime.tensor import Device
    from supple.standalone.interface import FUNCTIONS
    from supple.targets.cpu import machine as cpu
    from supple.targets.gpu import machine as gpu

    for package in (supple, supple.pipeline, supple.script, supple.te):
        for name in package.__all__:
            is_made_by_users = name not in ("Tensor", "SuppleError", "FallbackWarning")
            yield _row(f"{package.__name__}.{name}", getattr(package, name) if is_made_by_users else None)
    # Read from the source, since Ray is not installed for the tests.
    functions = [
        x
        for x in ast.parse((Path(supple.__file__).parent / "ray.py").read_text()).body
        if isinstance(x, ast.FunctionDef)
    ]
    yield from (f"supple.ray.{x.name}" for x in functions if not x.name.startswith("_"))
    emits = "emit emit_output match_cast emit_te emit_func_output"
    for owner, names in {
        supple.BlockBuilder: f"function dataflow {emits} add_func get",
        supple.Generator: "generate stream logits chat save",
        supple.Module: "__getitem__ __contains__ __iter__ attrs global_infos script with_attr with_global_info",
        supple.Tensor: "shape ndim dtype device to numpy __array__ __dlpack__ __dlpack_device__",
        supple.Var: "name type",
        supple.VDevice: "target vdevice_id memory_scope",
        CallSite: "op args attrs type producer source constant emit_te",
        Device: "device_type device_id",
        Executable: "__getitem__ __contains__ bind save explain",
        Explanation: "kernels",
        KernelExplanation: "name calls location operators rule methods missed",
        Stats: "kernels workspace_bytes seconds",
        differences.Difference: "operator location index expected actual",
        profiling.Profile: "kernels seconds limits",
        profiling.KernelProfile: "name operators calls seconds flops bytes share_of_limit",
        profiling.Limits: "flops bytes",
    }.items():
        yield from _members(owner.__name__, owner, names)
    for namespace in (supple.script.I, supple.script.R, supple.script.T):
        yield from _forms(namespace)
    yield from (f"torch.compile option {x.name}, by default {x.default}" for x in dataclasses.fields(Options))
    yield from (f"CPU option -{name}" for name in cpu._OPTIONS)
    yield from (f"GPU option -{name}" for name in gpu._OPTIONS)
    yield from (f"C function {name}" for name in FUNCTIONS)
    yield from _commands()


def stored() -> Iterator[str]:
    """The names that a stored module may hold. The samples of `tests/ir` hold each kind of node."""
    for name, op in OPERATORS.items():
        parameters = signature(op.signature.parameters.values(), op.operands)
        yield f"{'internal ' * op.internal}R.{name}{parameters}{'' if op.pure else ' impure'}"
    for name, function in {**INLINE, **BUILTINS}.items():
        taken = [x for x in inspect.signature(function).parameters.values() if x.name != "scope"]
        yield name + signature(x.replace(kind=x.POSITIONAL_ONLY) if x.kind < x.VAR_POSITIONAL else x for x in taken)
    yield from (f"scalar {name} of {count}" for name, (count, _) in scalar.OPERATIONS.items())
    choices = {"reduction": expr.Reduction, "scope": expr.Scope, "error": expr.ErrorKind, "loop": stmt.LoopKind}
    yield from (f"{kind} {name}" for kind, literal in choices.items() for name in get_args(literal))
    yield from (f"dtype {name}" for name in dtypes.BITS)
    yield from (f"target {name}" for name in DEVICE_TYPES)
    yield _row("attribute cublas", Product)


def native_layout() -> Iterator[str]:
    """What stored code and the run time that loads it must agree on."""
    for name, value in vars(abi).items():
        if isinstance(value, type) and issubclass(value, IntEnum) and value is not IntEnum:
            yield " ".join([name, *(f"{field}={number.value}" for field, number in value.__members__.items())])
        elif name.isupper() and isinstance(value, int | tuple):
            yield f"{name} {value}"
    # The services' prototypes are stated only in the docstrings.
    yield from re.findall(r"\b(?:ptr|void|i\d+) \w+\(ptr .*?\)", inspect.getsource(abi))
    yield function_symbol(0)


def _parameters(text: str) -> tuple[list[str], dict[str, str], set[str]]:
    """Those that have a position, those that can be named, and the stars of those that take the rest."""
    items = text.split(", ") if text else []
    star = next((at for at, item in enumerate(items) if item.startswith("*")), len(items))
    slash = items.index("/") if "/" in items else -1
    unnamed = [re.sub(r"^\w+", "", item) for item in items[: max(slash, 0)]]
    named = {re.match(r"\w+", item)[0]: item for item in items[slash + 1 :] if not item.startswith("*")}
    rest = {re.sub(r"\w+", "", item, count=1) for item in items if re.match(r"\*+\w", item)}
    return [*unnamed, *items[slash + 1 : star]], named, rest


def takes_the_calls_of(old: str, new: str) -> bool:
    """Whether every call that fits the parameters `old` means the same under `new`."""
    (old_places, old_names, old_rest), (places, names, rest) = _parameters(old), _parameters(new)

    def keeps(before: str, now: str) -> bool:
        now = now if re.match(r"\w", before) else re.sub(r"^\w+", "", now)
        return before in (now, now.partition("=")[0])

    moves_the_rest = any(not stars.startswith("**") for stars in old_rest) and len(places) > len(old_places)
    added = [
        *places[len(old_places) :],
        *(item for name, item in names.items() if name not in old_names and item not in places),
    ]
    return (
        len(places) >= len(old_places)
        and all(map(keeps, old_places, places))
        and all(name in names and keeps(item, names[name]) for name, item in old_names.items())
        and old_rest <= rest
        and not moves_the_rest
        and all("=" in item or item in old_names.values() for item in added)
    )


def broken(released: Iterable[str], current: Iterable[str]) -> list[str]:
    """The released rows that no longer hold."""

    def split(row: str) -> tuple[tuple[str, str], str]:
        found = re.fullmatch(r"([^(]*)\((.*)\)(.*)", row)
        return ((found[1], found[3]), found[2]) if found else ((row, "plain"), "")

    now = dict(map(split, current))
    return [
        row for row in released for key, old in [split(row)] if key not in now or not takes_the_calls_of(old, now[key])
    ]


def read(name: str) -> list[str]:
    return (HERE / f"{name}.txt").read_text().splitlines()


def main() -> None:
    for table in (interface, stored):
        path, rows = HERE / f"{table.__name__}.txt", sorted(table())
        if path.exists() and (lost := broken(read(table.__name__), rows)):
            raise SystemExit("\n".join([f"{path.name} has rows that no longer hold:", *lost]))
        path.write_text("\n".join(rows) + "\n")
    if not (path := HERE / f"abi_{abi.VERSION}.txt").exists():
        path.write_text("\n".join(native_layout()) + "\n")


if __name__ == "__main__":
    main()
