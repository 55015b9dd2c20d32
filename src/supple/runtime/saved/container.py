"""The framing of a saved file: a preamble, sections of bytes, and a JSON index.

The preamble holds the hash of the index, and the index a checksum of each chunk of the body, so every byte is covered.
The index gives only the sizes of the sections. Their places follow from those, so none can overlap another or lie
outside the file. The body is read once, straight into its private copy, and it is the copy that the checksums cover.
"""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import stat
import struct
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from supple.errors import SuppleValueError
from supple.native.systems import host_system
from supple.runtime.constants import ConstantMemory
from supple.runtime.cpus import usable_cpus
from supple.runtime.spill import spill

MAGIC = b"\x89SUPPLE\n"
VERSION = 1
PREAMBLE = struct.Struct("<8sQQQ32s")
"""The magic, the version, the bytes of the body and of the index, and the SHA-256 of those four and the index."""
ALIGNMENT = 64
CHUNK_BYTES = 4 << 20
MAX_INDEX_BYTES = 64 << 20

_PIECE_BYTES = 256 << 10  # still in the cache when its checksum is taken
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch export",
    b"\x7fELF": "an object file or a program",
    b"\x93NUMPY": "a NumPy array",
    b"\x08": "perhaps an ONNX model, which supple.compile takes",
    b"{": "perhaps JSON, which supple.load_json takes",
}


def damaged(cause: str) -> SuppleValueError:
    return SuppleValueError(f"the file is damaged: {cause}")


def write(file: BinaryIO, content: dict[str, Any], sections: Sequence[memoryview]) -> None:
    """`content` goes into the index, and may refer to the sections by their numbers."""
    file.write(bytes(PREAMBLE.size))
    checksums: list[int] = []
    written = 0
    for section in sections:
        for rest in (section, memoryview(bytes(-len(section) % ALIGNMENT))):
            while rest:
                room = CHUNK_BYTES - written % CHUNK_BYTES
                piece, rest = rest[:room], rest[room:]
                checksums.append(zlib.crc32(piece, 0 if room == CHUNK_BYTES else checksums.pop()))
                written += file.write(piece)
    index = {"sections": list(map(len, sections)), "checksums": checksums, "content": content}
    text = json.dumps(index, separators=(",", ":"), allow_nan=False).encode()
    file.write(text)
    file.seek(0)
    file.write(preamble(written, text))


def preamble(body_bytes: int, index: bytes, version: int = VERSION) -> bytes:
    fields = PREAMBLE.pack(MAGIC, version, body_bytes, len(index), b"")[:-32]
    return fields + hashlib.sha256(fields + index).digest()


def read(
    path: Path, *, shared: bool = False, count_hot: Callable[[Any], int] = lambda content: 0
) -> tuple[Any, list[memoryview]]:
    """The content and the sections, once every checksum is found to be right.

    If `shared`, the sections are views of the file. Otherwise they are private copies: the first `count_hot(content)`
    in memory, and the others spilled.
    """
    with host_system().open_for_reading(path) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise SuppleValueError("it is not a regular file")
        body_bytes, index = _read_index(file, status.st_size)
        match index:
            case {"sections": list(sizes), "checksums": list(checksums), "content": content}:
                starts, body = _starts(sizes, body_bytes), _Body(file.fileno(), body_bytes, checksums)
            case _:
                raise damaged("its index is malformed")
        hot_bytes = starts[max(0, min(count_hot(content), len(sizes)))]
        hot, cold = body.mapped(hot_bytes) if shared else body.copied(hot_bytes)
    views = (hot[start:] if start < hot_bytes else cold[start - hot_bytes :] for start in starts)
    return content, [view[:size] for size, view in zip(sizes, views, strict=False)]


def _read_index(file: BinaryIO, size: int) -> tuple[int, Any]:
    head = file.read(PREAMBLE.size)
    if not head:
        raise SuppleValueError("the file is empty")
    if not MAGIC.startswith(head[: len(MAGIC)]):
        kind = next((f": it is {kind}" for start, kind in _OTHER_KINDS.items() if head.startswith(start)), "")
        raise SuppleValueError(f"this is not a saved Supple executable{kind}")
    if len(head) < PREAMBLE.size:
        raise SuppleValueError(f"the file is cut short: it has only {size} bytes")
    _, version, body_bytes, index_bytes, _ = PREAMBLE.unpack(head)
    if version > VERSION:
        raise SuppleValueError(
            f"the file has format version {version}, and this release reads up to {VERSION}: it needs a newer Supple"
        )
    if not version or index_bytes > MAX_INDEX_BYTES:
        raise damaged("its preamble is malformed")
    if size < (stated := PREAMBLE.size + body_bytes + index_bytes):
        raise SuppleValueError(f"the file is cut short: it has {size:,} of {stated:,} bytes")
    if size > stated:
        raise damaged(f"it has {size:,} bytes, and states {stated:,}")
    file.seek(PREAMBLE.size + body_bytes)
    text = file.read(index_bytes)
    if preamble(body_bytes, text, version) != head:
        raise damaged("its index does not match its checksum")
    try:
        return body_bytes, json.loads(text)
    except (ValueError, RecursionError):
        raise damaged("its index is not JSON") from None


def _starts(sizes: list[Any], body_bytes: int) -> list[int]:
    """The place of each section in the body, and last that of its end."""
    starts = [0]
    for size in sizes:
        if type(size) is not int or not 0 <= size <= body_bytes - starts[-1]:
            raise damaged("a section does not fit in it")
        starts.append(starts[-1] + size + -size % ALIGNMENT)
    if starts[-1] != body_bytes:
        raise damaged("its sections do not fill it")
    return starts


def _allocate(size: int) -> memoryview:
    return ConstantMemory().allocate([size], np.dtype(np.uint8)).data


@dataclass(frozen=True)
class _Body:
    """The body of an open file. It is given as two read-only views, which meet at the byte `hot_bytes`."""

    descriptor: int
    size: int
    checksums: list[Any]

    def mapped(self, hot_bytes: int) -> tuple[memoryview, memoryview]:
        # Reading the mapping instead would make weights resident that are never used.
        self._read(memoryview(b""), None)
        body = memoryview(mmap.mmap(self.descriptor, PREAMBLE.size + self.size, access=mmap.ACCESS_READ))
        return body[PREAMBLE.size :][:hot_bytes], body[PREAMBLE.size + hot_bytes :]

    def copied(self, hot_bytes: int) -> tuple[memoryview, memoryview]:
        hot = _allocate(hot_bytes)
        if (cold := spill(self.size - hot_bytes, lambda file: self._read(hot, file.fileno()))) is not None:
            return hot.toreadonly(), memoryview(cold)
        hot = _allocate(self.size)
        self._read(hot, None)
        return hot[:hot_bytes].toreadonly(), hot[hot_bytes:].toreadonly()

    def _read(self, head: memoryview, tail: int | None) -> None:
        """Checks every chunk. The body's first bytes fill `head`, and the rest go to the file `tail`, if any."""
        starts = range(0, self.size, CHUNK_BYTES)
        if len(self.checksums) != len(starts):
            raise damaged("its index has the wrong number of checksums")
        pending = iter(starts)
        found: dict[int, int] = {}
        failures: list[OSError] = []

        def work() -> None:
            buffer = memoryview(bytearray(min(_PIECE_BYTES, self.size)))
            try:
                for start in pending:
                    checksum, offset, stop = 0, start, min(start + CHUNK_BYTES, self.size)
                    while offset < stop:
                        room = (head[offset:] or buffer)[: min(_PIECE_BYTES, stop - offset)]
                        piece = room[: host_system().read_at(self.descriptor, room, PREAMBLE.size + offset)]
                        if not piece:
                            raise OSError("it was cut short while it was being read")
                        if tail is not None and offset >= len(head):
                            piece = piece[: host_system().write_at(tail, piece, offset - len(head))]
                        checksum, offset = zlib.crc32(piece, checksum), offset + len(piece)
                    found[start] = checksum
            except OSError as error:
                failures.append(error)

        helpers = [threading.Thread(target=work) for _ in range(min(usable_cpus(), len(starts) // 2) - 1)]
        for helper in helpers:
            helper.start()
        try:
            work()
        finally:  # also after Ctrl-C, or they would go on with descriptors that have since come to mean other files
            for _ in pending:
                pass
            for helper in helpers:
                helper.join()
        if failures:
            raise failures[0]
        for start, expected in zip(starts, self.checksums, strict=True):
            if found[start] != expected:
                raise damaged(f"the chunk at byte {PREAMBLE.size + start:,} does not match its checksum")
