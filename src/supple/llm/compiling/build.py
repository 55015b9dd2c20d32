"""From a model of transformers to a `Compiled`: probes, trace, rounding, compilation, and a last check of the result.

A model is first tried with its cache and any number of new tokens. If that fails it is tried a token at a time, which
suits code that loops over tokens, and last without a cache.
"""

from __future__ import annotations

import copy
import gc
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from supple.build import Build
from supple.compiler import compile
from supple.errors import SuppleError, SuppleMemoryError, SuppleValueError, UnsupportedError
from supple.formats.base import Chooser
from supple.formats.generation import cache_dtype, for_generation
from supple.ir.device import VDevice
from supple.ir.module import Module
from supple.llm.compiling.choosing import choosing_functions
from supple.llm.compiling.export import export
from supple.llm.compiling.models import Model
from supple.llm.compiling.probes import NOT_WRONG, Probes, Runner, Sample, agree, pieces
from supple.llm.compiling.steps import Step
from supple.llm.compiling.tokenizers import find_text
from supple.llm.program import Layout, Traits
from supple.llm.stored import Compiled
from supple.native.systems import host_system
from supple.passes.quantize import quantize_weights
from supple.runtime.executable import Executable
from supple.runtime.tensor import Device
from supple.target import Target, TargetLike
from supple.targets import backend_for, default_target

_LONG_ROW = 300


def checked_target(target: TargetLike | None, quantize: str | None) -> Target:
    return Build.of(Target(target or "llvm"), quantize=quantize).target


def build(
    given: Any, max_length: int | None, quantize: str | None, target: TargetLike | None, stored: Chooser | None = None
) -> Compiled:
    """`stored` gives the format that a weight came in, which it keeps unless `quantize` names another."""
    if isinstance(given, torch.nn.Module) and not (home := default_target(list(given.parameters()))).is_host:
        given, target = copy.deepcopy(given).cpu(), target or home  # the probes run on the CPU
    model, machine = Model(given), checked_target(target, quantize)
    length = model.checked_length(max_length)

    def rounded(module: Module, traits: Traits) -> Module:
        sizes = [x.shape[-2] * x.shape[-1] for x in model.parameters() if x.ndim > 1 and traits.choices not in x.shape]
        choose = for_generation(quantize, int(np.mean(sizes or 0)), traits.choices) if quantize else stored
        dots = backend_for(machine).dots(machine)
        return quantize_weights(module, choose, dots, all_tables=bool(stored)) if choose else module

    def attempt(step: Step, traits: Traits, sample: Sample) -> Compiled:
        traits = _with_caches_in(traits, cache_dtype(quantize))
        module = rounded(export(step, traits), traits)
        if not machine.is_host:
            place = VDevice.resolve(None, machine)
            traits = replace(traits, device=str(Device(place.device_type, place.vdevice_id)))
            module = module.with_functions(choosing_functions(traits.choices))
        executable = compile(module, target=machine)
        try:
            _check(executable, traits, sample, is_exact=quantize is None)
        except SuppleValueError:
            if not traits.takes_padding:
                raise
            _check(executable, traits := replace(traits, least_past=1), sample, is_exact=quantize is None)
        return Compiled(executable, traits, partial(find_text, str(given.name_or_path)))

    with model.prepared():
        try:
            compiled = _first_that_works(model, length, attempt)
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot compile {model.name} for generation: {error}") from error
    gc.collect()  # cycles in the trace hold copies of the weights
    host_system().trim_heap()
    return compiled


def _first_that_works(model: Model, length: int, attempt: Callable[[Step, Traits, Sample], Compiled]) -> Compiled:
    failures: list[Exception] = []

    def ways() -> Iterator[tuple[Step, Traits]]:
        try:
            with model.running():
                step, traits = probes.with_cache()
        except Exception as error:  # a model's code fails in any way at a cache that it was not written for
            failures.append(error)
        else:
            yield step, traits
            if traits.longest_piece > 1 and traits.uncached_token is None and traits.turn is None:
                yield step, replace(traits, longest_piece=1)
        if not model.has_encoder:
            with model.running():
                way = probes.without_cache()
            yield way

    with model.running():
        probes = Probes(model, length)
    for step, traits in ways():
        try:
            compiled = attempt(step, traits, probes.sample)
        except SuppleMemoryError:
            raise
        except SuppleError as error:
            failures.append(error.with_traceback(None))
            continue
        if failures:
            way = "reads prompts a token at a time" if traits.remembers else "computes its whole row for each token"
            warnings.warn(f"{model.name} {way}, which is slow: {_cause(failures[0])}", RuntimeWarning, stacklevel=5)
        return compiled
    raise UnsupportedError("; and ".join(dict.fromkeys(map(_cause, failures)))) from failures[0]


def _cause(error: Exception) -> str:
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    return f"{first} {rest[0].strip()}" if rest and first.endswith(":") else first


def _with_caches_in(traits: Traits, dtype: str) -> Traits:
    own, source = ([Layout(x.shape, dtype) for x in layouts] for layouts in (traits.caches, traits.source_caches))
    return replace(traits, caches=own, source_caches=source)


def _check(executable: Executable, traits: Traits, sample: Sample, is_exact: bool) -> None:
    """A trace may hold only for some sizes, and then raises an error for the others."""
    runner, row = Runner(executable, traits, sample.source), sample.row
    found = runner.logits(pieces(row, traits.longest_piece))
    if is_exact and not agree(found, sample.logits, NOT_WRONG):
        raise UnsupportedError("its traced code does not give its logits")
    if traits.takes_padding:
        runner.logits([row[:1]], padding=1)
    if traits.caches and traits.max_length > 1:
        runner.logits([row[:1]], past=traits.max_length - 1)
    if not traits.remembers or (traits.states and traits.longest_piece > 1):  # such code may work in chunks
        runner.logits([np.resize(row, min(traits.max_length, _LONG_ROW))])
