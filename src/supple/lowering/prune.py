"""Drops the instructions that have no effect and whose results nothing reads, in one backward sweep."""

from __future__ import annotations

from supple.runtime import program
from supple.runtime.program import Block, Instruction, Operand

_REMOVABLE = (program.Binary, program.Load, program.MakeRecord, program.Constant, program.ConstantData)


def prune(block: Block) -> Block:
    return _prune(block, set())


def _prune(block: Block, needed: set[Operand]) -> Block:
    needed.update(block.results)
    kept: list[Instruction] = []
    for instruction in reversed(block.instructions):
        if isinstance(instruction, _REMOVABLE) and instruction.result not in needed:
            continue
        if isinstance(instruction, program.If):
            then, otherwise = _prune(instruction.then, needed), _prune(instruction.otherwise, needed)
            instruction = program.If(instruction.results, instruction.condition, then, otherwise)
        needed.update(_reads(instruction))
        kept.append(instruction)
    return Block(tuple(reversed(kept)), block.results)


def _reads(instruction: Instruction) -> tuple[Operand, ...]:
    match instruction:
        case program.Binary(_, _, first, second) | program.Store(first, second):
            return first, second
        case program.Load(_, word) | program.Coerce(_, word) | program.Allocate(_, _, word):
            return (word,)
        case program.Release(word) | program.If(_, word):
            return (word,)
        case program.MakeRecord(_, words) | program.Call(_, _, words) | program.Callback(_, _, words):
            return words
        case program.NativeCall(_, _, words):
            return words
        case program.Check(word, _, _, words) | program.CallClosure(_, word, words):
            return (word, *words)
        case program.Copy(destination, source, size):
            return destination, source, size
        case program.Launch(kernels, work, private_bytes, shared_bytes):
            return (*(word for kernel in kernels for word in kernel.words), work, private_bytes, shared_bytes)
        case program.Constant() | program.ConstantData():
            return ()
