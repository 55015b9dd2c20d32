"""A program in this process, and the Python callables of its functions.

A function's callable is the native entry itself. Two fallbacks stand behind it, each for calls that the one before
cannot take: one flattens keywords and containers into parameters, and the last adapts arrays that are not dense.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from supple.native import entry, jit
from supple.native.abi import ErrorKind
from supple.native.inbound import Use
from supple.runtime import structure
from supple.runtime.arguments import Arguments
from supple.runtime.constants import ConstantTable
from supple.runtime.emit import WRONG_COUNT, function_symbol
from supple.runtime.failures import failure
from supple.runtime.host import HOOKS, connected_machine
from supple.runtime.libraries import address_of
from supple.runtime.program import Function, Program
from supple.runtime.state import INITIAL_STATE, call_with_state, writes_in_place
from supple.runtime.structure import Inputs, Node, Rebuilders
from supple.runtime.tensor import Tensor
from supple.runtime.threads import share_threads_with_torch
from supple.runtime.torch_bridge import hide_from_dynamo
from supple.runtime.vm import Interpreter

Entry = Callable[..., Any]
Variants = Mapping[str, Callable[[tuple[int, ...]], Entry]]
"""For a kernel and some of its parameters, the kernel that takes cells for these, and tables of offsets at the end."""


class Callee:
    """Loaded code and constants. Its entries keep it alive, and it holds none of them, so there is no cycle."""

    def __init__(
        self,
        program: Program,
        objects: Sequence[bytes],
        constants: Sequence[object],
        interpreted: bool,
        rebuilders: Rebuilders,
        variants: Variants,
    ) -> None:
        share_threads_with_torch()
        hide_from_dynamo(
            *HOOKS.values(), Interpreter.run, _flatten_and_call, _adapt_and_call, _rebuild, call_with_state
        )
        self._program, self._rebuilders = program, rebuilders
        self._variants = {name: functools.cache(variant) for name, variant in variants.items()}
        natives = {symbol: address_of(symbol) for symbol in program.natives}
        self._library, self._constants = jit.load(objects, natives), ConstantTable(constants)
        self.interpreter = Interpreter(program, self._library, natives) if interpreted else None
        self.state: dict[str, Tensor] = {}
        if names := [name for function in program.functions for name in structure.state_names(function.inputs)]:
            index = [function.name for function in program.functions].index(INITIAL_STATE)
            self.state = dict(zip(names, self.flat_entry(index)(), strict=True))

    def entry(self, index: int) -> Entry:
        """Takes arguments as the function declares them."""
        function, flat_entry = self._program.functions[index], self.flat_entry(index)
        inputs = inputs_of(function)
        fallback = functools.partial(_flatten_and_call, function.name, inputs, flat_entry)
        count = len(function.parameters)
        leading = [node for _, passing, node, _ in inputs[:count] if passing != "keyword"]
        is_flat = leading == [("value", index) for index in range(count)] and all(row[3] for row in inputs[count:])
        if not is_flat or writes_in_place(function):
            return fallback
        return connected_machine().entry(entry.enter, self._describe(index, fallback))

    def flat_entry(self, index: int) -> Entry:
        """Takes exactly one argument for each parameter that is not state, by position."""
        function = self._program.functions[index]
        adapted_entry = connected_machine().entry(entry.enter_adapted, self._describe(index, None))
        fallback = functools.partial(_adapt_and_call, function, adapted_entry, self._variants.get(function.name))
        native = connected_machine().entry(entry.enter, self._describe(index, fallback))
        if not writes_in_place(function):
            return native
        state = [self.state[name] for name in structure.state_names(function.inputs)]
        return functools.partial(call_with_state, function, native, state)

    def closure(self, index: int, captured: tuple[object, ...]) -> Entry:
        """For native code: a closure that leaves the program."""
        flat_entry, count = self.flat_entry(index), len(self._program.functions[index].parameters) - len(captured)

        def closure(*arguments: object) -> Any:
            if len(arguments) != count:
                raise failure(ErrorKind.TYPE, WRONG_COUNT, [count, len(arguments)])
            return flat_entry(*arguments, *captured)

        return closure

    def _describe(self, index: int, fallback: Entry | None) -> tuple[object, ...]:
        """The `self` of a native entry: see `entry.Self` and `entry.Descriptor`."""
        function = self._program.functions[index]
        code = 0 if self.interpreter else self._library[function_symbol(index)]
        uses = [Use.WRITE if parameter.written else Use.READ for parameter in function.parameters]
        descriptor = struct.pack(f"{3 + len(uses)}Q", code, self._constants.address, len(uses), *uses)
        interpret = self.interpreter and functools.partial(self.interpreter.run, index)
        finish = function.outputs and functools.partial(_rebuild, function.outputs, self._rebuilders)
        return descriptor, self, interpret, finish, fallback


def inputs_of(function: Function) -> Inputs:
    if function.inputs is not None:
        return tuple(row for row in function.inputs if row[1] != "state")
    return structure.flat_inputs([parameter.name for parameter in function.parameters])


def _flatten_and_call(name: str, inputs: Inputs, flat_entry: Entry, /, *args: object, **kwargs: object) -> Any:
    return flat_entry(*structure.flatten(name, inputs, args, kwargs))


def _adapt_and_call(
    function: Function, adapted_entry: Entry, variant: Callable[[tuple[int, ...]], Entry] | None, *given: object
) -> Any:
    arguments = Arguments.adapt(function.name, function.parameters, given, variant is not None)
    try:
        if variant and arguments.tables:
            return variant(tuple(arguments.tables))(*arguments.values, *arguments.tables.values())
        return adapted_entry(arguments.kind, *arguments.values)
    finally:
        arguments.finish()


def _rebuild(outputs: Node, rebuilders: Rebuilders, result: object) -> object:
    return structure.rebuild(outputs, result if type(result) is tuple else (result,), rebuilders)
