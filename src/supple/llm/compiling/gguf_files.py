"""GGUF files. transformers makes the model, with float32 weights. This finds the blocks that those came from.

transformers renames, splits, joins and reorders rows in a way of its own for each family. So a matrix is matched by its
content, row by row. One that has no match stays in float32, and is still right.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf.quants import Q4_K

from supple import dtypes
from supple.errors import SuppleValueError, UnsupportedError
from supple.formats.base import Format
from supple.formats.blocks import Blocks
from supple.formats.halves import Halves
from supple.kernel.evaluate import Array
from supple.llm.compiling.probes import first_line
from supple.native.files import file_errors

_PLAIN = ("F32", "F16", "BF16")
_ROWS_AT_ONCE = 1024
_UNIT_SCALES = (1, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1, 1)  # eight of 1 and eight minimums of 0, as Q4_K and Q5_K pack them


@dataclass(frozen=True)
class _Type:
    """Where the float16 fields of a block lie, in bytes, and its small scales."""

    bits: int
    scale: int = 0
    offset: int | None = None
    small: slice | None = None


_TYPES = {
    "Q4_0": _Type(4),
    "Q4_1": _Type(4, offset=2),
    "Q5_0": _Type(5),
    "Q5_1": _Type(5, offset=2),
    "Q8_0": _Type(8),
    "Q4_K": _Type(4, offset=2, small=slice(4, 16)),
    "Q5_K": _Type(5, offset=2, small=slice(4, 16)),
    "Q6_K": _Type(6, scale=208, small=slice(192, 208)),
}


def blocks_of(name: str, rows: Array) -> Blocks:
    """`rows` are bytes. The codes are what the package decodes once every scale is 1 and every offset 0."""
    layout, kind = _TYPES[name], gguf.GGMLQuantizationType[name]
    blocks = rows.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]).copy()

    def replaced(place: slice, dtype: type, value: object) -> Array:
        field: Array = blocks[:, place].view(dtype)
        old, field[...] = field.copy(), value
        return old

    scales, offsets = [replaced(slice(layout.scale, layout.scale + 2), np.float16, 1)], []
    if layout.offset is not None:
        offsets = [replaced(slice(layout.offset, layout.offset + 2), np.float16, 0)]
    if layout.small and offsets:
        small, minimums = Q4_K.get_scale_min(replaced(layout.small, np.uint8, _UNIT_SCALES))
        scales, offsets = [*scales, small], [-offsets[0], minimums]
    elif layout.small:
        scales.append(replaced(layout.small, np.int8, 1))
    codes = gguf.dequantize(blocks.reshape(rows.shape), kind).astype(np.int8)
    by_row = ([x.reshape(len(rows), -1) for x in parts] for parts in (scales, offsets))
    return Blocks(name, layout.bits, codes, *by_row)


def _digests(matrix: Array) -> Iterator[bytes]:
    """Adding 0 makes the two zeros alike."""
    return (hashlib.sha1(row + np.float32(0), usedforsecurity=False).digest() for row in matrix)


class GGUFFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with file_errors("read", path), path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise SuppleValueError(
                    f"{path} is no GGUF file and no saved generator: give its model's folder instead"
                )
        try:
            self._reader = gguf.GGUFReader(path)
        except Exception as error:  # it reads on without checks, until NumPy fails
            cause = f"it is cut short, damaged, or of a newer kind ({first_line(error)})"
            raise SuppleValueError(f"cannot read {path}: {cause}") from error
        if self._reader.byte_order != "I":
            raise self._unsupported("its bytes are in the other order")
        if (self._field("split.count") or 1) > 1:
            raise self._unsupported("it is one of several parts, which llama-gguf-split --merge joins")
        if not self._reader.tensors or not self._field("general.architecture"):
            raise self._unsupported("it holds no model")
        for tensor in self._reader.tensors:
            if tensor.tensor_type.name not in (*_PLAIN, *_TYPES):
                known = ", ".join((*_PLAIN, *_TYPES))
                raise self._unsupported(f"{tensor.name} is in {tensor.tensor_type.name}, and Supple reads {known}")

    def _unsupported(self, cause: str) -> UnsupportedError:
        return UnsupportedError(f"cannot use {self._path}: {cause}")

    def _field(self, name: str) -> Any:
        field = self._reader.get_field(name)
        return field and field.contents()

    def complete(self, model: Any) -> None:
        """Gives the model what transformers does not read from the file."""
        config, tensors = model.generation_config, {tensor.name: tensor.data for tensor in self._reader.tensors}
        stated = (self._field(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
        config.eos_token_id = [token for token in dict.fromkeys(stated) if token is not None] or None
        rotary = [part for part in model.modules() if hasattr(part, "rope_type")]
        is_scaled = any(set(_values(part.rope_type)) != {"default"} for part in rotary)
        scaling = self._field(f"{self._field('general.architecture')}.rope.scaling.type") or "none"
        if (scaling != "none" or "rope_factors_long.weight" in tensors) and not is_scaled:
            raise self._unsupported("transformers does not read the scaling of its rotary embeddings")
        if (factors := tensors.get("rope_freqs.weight")) is not None and not is_scaled:  # Llama 3's
            if len(rotary) != 1 or getattr(rotary[0], "inv_freq", factors[:0]).shape != factors.shape:
                raise self._unsupported("its rope_freqs do not fit the model that transformers makes of it")
            rotary[0].inv_freq /= torch.tensor(factors)

    @cached_property
    def _rows(self) -> dict[str, dict[bytes, Array]]:
        """For each type, the bytes of each row by the digest of its values."""
        found: dict[str, dict[bytes, Array]] = {}
        for tensor in (x for x in self._reader.tensors if x.tensor_type.name in _TYPES):
            rows = np.asarray(tensor.data).reshape(-1, tensor.data.shape[-1])
            for some in np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1):
                digests = _digests(gguf.dequantize(some, tensor.tensor_type))
                found.setdefault(tensor.tensor_type.name, {}).update(zip(digests, some, strict=True))
        return found

    def format_of(self, matrix: Array) -> Format | None:
        matrix = matrix.reshape(-1, matrix.shape[-1])
        digests = list(_digests(matrix)) if self._rows else []
        for name, rows in self._rows.items():
            if all(digest in rows for digest in digests):
                return blocks_of(name, np.stack([rows[digest] for digest in digests]))
        with np.errstate(over="ignore"):
            exact = (x for x in ("bfloat16", "float16") if np.array_equal(matrix.astype(dtypes.to_numpy(x)), matrix))
            return next(map(Halves, exact), None)


def _values(rope_type: Any) -> list[str]:
    """A model has one type, or one for each kind of layer."""
    return list(rope_type.values()) if isinstance(rope_type, dict) else [rope_type]
