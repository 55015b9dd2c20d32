"""What TVM prints that is no part of the language: its table of constants, and Python 3.12's type parameters.

Both are taken out of the text before Python's parser sees it, and the other lines keep their numbers.
"""

from __future__ import annotations

import base64
import json
import re
import struct
from typing import Any

import numpy as np

from supple import dtypes
from supple.arith import Symbol
from supple.errors import SuppleValueError
from supple.ir.expr import Constant
from supple.script.values import Unavailable

_TABLE = re.compile(r'^[ \t]*metadata = tvm\.ir\.load_json\("""(.*?)"""\)', re.MULTILINE | re.DOTALL)
_TYPE_PARAMETERS = re.compile(r"^([ \t]*def \w+)\[([\w, ]+)\](?=\()", re.MULTILINE)
_NO_TABLE = Unavailable("is TVM's table of constants, which this text lacks: print it with script(show_meta=True)")

# A saved tensor: a magic number, 16 bytes of no use here, the rank, and DLPack's code, bits and lanes.
_TENSOR_HEAD, _MAGIC = struct.Struct("<Q16xiBBH"), 0xDD5E40F096B4A13F
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}


def split_printed(text: str) -> tuple[str, dict[str, Any]]:
    """The rest of the text, and the names that the parts taken out of it define."""
    names: dict[str, Any] = {"metadata": _NO_TABLE}
    if table := _TABLE.search(text):
        try:
            names["metadata"] = _constants(json.loads(table[1].replace('\\"', '"')))
        except (ValueError, LookupError, TypeError, RecursionError, struct.error) as error:
            raise SuppleValueError(f"cannot read the table of constants, `metadata`: {error}") from None
        text = text[: table.start()] + re.sub(r"[^\r\n]+", "", table[0]) + text[table.end() :]
    for _, sizes in _TYPE_PARAMETERS.findall(text):
        names |= {size: Symbol(size) for size in re.findall(r"\w+", sizes)}
    return _TYPE_PARAMETERS.sub(r"\1", text), names


def _constants(graph: Any) -> dict[str, tuple[Any, ...]]:
    """The JSON is a list of nodes, which refer to each other by position. Its root maps names to lists."""
    nodes = graph["nodes"]

    def item(at: int) -> Constant | Unavailable:
        value = nodes[nodes[at]["data"]["value"]] if nodes[at]["type"] == "ir.GenericConst" else nodes[at]
        if value["type"] != "ffi.Tensor":
            return Unavailable(f"is a {value['type']} of TVM's, which has no counterpart here")
        return _tensor(base64.b64decode(value["data"]))

    pairs = nodes[graph["root_index"]]["data"]
    lists = zip(pairs[::2], pairs[1::2], strict=True)
    return {nodes[key]["data"]: tuple(map(item, nodes[items]["data"])) for key, items in lists}


def _tensor(saved: bytes) -> Constant:
    magic, rank, code, bits, lanes = _TENSOR_HEAD.unpack_from(saved)
    if magic != _MAGIC or code not in _KINDS or lanes != 1:
        raise ValueError(f"a tensor is damaged, or has an unknown dtype (code {code}, {bits} bits, {lanes} lanes)")
    dtype = dtypes.canonical("bool" if _KINDS[code] == "bool" else f"{_KINDS[code]}{bits}")
    *shape, _ = struct.unpack_from(f"<{rank + 1}q", saved, _TENSOR_HEAD.size)
    start = _TENSOR_HEAD.size + 8 * (rank + 1)
    return Constant.snapshot(np.frombuffer(saved, dtypes.to_numpy(dtype), offset=start).reshape(shape))
