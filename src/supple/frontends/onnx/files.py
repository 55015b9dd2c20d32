"""Reads a model's file and its external data, and says what is wrong with one that cannot be read."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError

_LARGEST_MESSAGE = (1 << 31) - 1  # bytes, in protocol buffers
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x1f\x8b": "a gzip archive",
    b"\x7fELF": "a native program",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"GGUF": "a GGUF file",
    b"version https://git-lfs": "a Git LFS pointer, whose content has not been fetched",
}
_VARINT, _LENGTH_DELIMITED = 0, 2  # the only wire types among the fields of a model


class MalformedError(SuppleValueError):
    """A fault of the model itself, rather than of an operator that does not fit its operands in some case."""


class MissingFileError(MalformedError, FileNotFoundError):
    """A model's file, or its external data, that does not exist."""


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at `at` and the position after it, which lies past the end if the number is cut off."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    return value, at + 10


def _fault(data: bytes) -> str:
    """Why `data` does not parse, as far as its outermost fields tell."""
    at, fields = 0, onnx.ModelProto.DESCRIPTOR.fields_by_number
    if data[0] >> 3 != fields[1].number:  # every writer starts with the version
        kind = next((kind for magic, kind in _OTHER_KINDS.items() if data.startswith(magic)), None)
        return "is not an ONNX model" + (f": it is {kind}" if kind else "")
    while at < len(data):
        tag, at = _varint(data, at)
        if tag >> 3 not in fields or tag & 7 not in (_VARINT, _LENGTH_DELIMITED):
            return "is damaged"
        length, at = _varint(data, at)
        at += length if tag & 7 == _LENGTH_DELIMITED else 0
    return f"is cut short: it has {len(data):,} bytes of at least {at:,}" if at > len(data) else "is damaged"


def _size_of(path: Path, subject: str) -> int:
    if not os.path.exists(path):
        raise MissingFileError(f"{subject} is missing: there is no such file")
    if not path.is_file():
        raise MalformedError(f"{subject} is {'a folder, ' * path.is_dir()}not a regular file")
    return path.stat().st_size


def _read(path: Path, offset: int, length: int, subject: str) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise MalformedError(f"{subject} cannot be read: {error.strerror}") from None


def read_model(path: Path) -> onnx.ModelProto:
    subject = repr(str(path))
    size = _size_of(path, subject)
    if size == 0:
        raise MalformedError(f"{subject} is empty")
    if size > _LARGEST_MESSAGE:
        raise MalformedError(f"{subject} is not an ONNX model: those hold at most 2 GB, apart from external data")
    data, model = _read(path, 0, size, subject), onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError:
        raise MalformedError(f"{subject} {_fault(data)}") from None
    if not model.ir_version:
        raise MalformedError(f"{subject} is not an ONNX model")
    check_model(model, subject)
    return model


def check_model(model: onnx.ModelProto, subject: str) -> None:
    """Refuses a model that lacks one of its outermost parts, or is newer than the installed definitions."""
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    for name, version, newest in (
        ("IR version", model.ir_version, onnx.IR_VERSION),
        ("opset", opset, onnx.defs.onnx_opset_version()),
    ):
        if version > newest:
            raise UnsupportedError(
                f"{subject} is of a newer version: it has {name} {version}, and onnx {onnx.__version__} knows {newest}"
            )
    for name, is_present in (("graph", model.HasField("graph")), ("opset", len(model.opset_import) > 0)):
        if not is_present:
            raise MalformedError(f"{subject} is cut short or incomplete: it has no {name}")


def _stamp(path: Path) -> tuple[int, int] | None:
    return (os.path.getsize(path), os.stat(path).st_mtime_ns) if os.path.exists(path) else None


@dataclass(frozen=True)
class ExternalData:
    """The files beside a model. A model that came as a `ModelProto` has no path, and so none."""

    model: Path | None
    _stamps: dict[Path, tuple[int, int] | None] = field(default_factory=dict)

    def note(self, path: Path) -> None:
        self._stamps.setdefault(path, _stamp(path))

    def require_unchanged(self) -> None:
        """Refuses to read the model again if one of its files is not as it was."""
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise MalformedError(f"this call needs {str(path)!r} again, which has changed: compile the model anew")

    def _locate(self, location: str, subject: str) -> Path:
        if self.model is None:
            raise MalformedError(f"{subject} is not loaded: pass the model's path, or load it with onnx.load")
        if not isinstance(location, str) or not location or "\0" in location:
            raise MalformedError(f"{subject} is not the name of a file")
        path = Path(os.path.realpath(self.model.parent / location))
        # A download cache links a model and its data into one store, so the folder behind the model's link counts too.
        is_linked = path.parent == self.model.resolve().parent
        leaves = Path(location).is_absolute() or Path(os.path.normpath(location)).parts[:1] == ("..",)
        if leaves or not (is_linked or path.is_relative_to(self.model.parent.resolve())):
            raise MalformedError(f"{subject} points outside the model's folder")
        return path

    def read(self, tensor: onnx.TensorProto, nbytes: int) -> bytes:
        """The bytes of a tensor whose shape calls for `nbytes`."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        subject = f"the external data {location!r} of tensor {tensor.name!r}"
        path = self._locate(location, subject)
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", nbytes))
        except ValueError:
            raise MalformedError(f"{subject} is damaged: its offset or length is not a number") from None
        if offset < 0 or length != nbytes:
            raise MalformedError(f"{subject} is damaged: {length} bytes at {offset}, for a tensor of {nbytes} bytes")
        if (size := _size_of(path, subject)) < offset + length:
            raise MalformedError(f"{subject} is cut short: it has {size:,} bytes of at least {offset + length:,}")
        self.note(path)
        return _read(path, offset, length, subject)


def opened(source: object) -> tuple[onnx.ModelProto, ExternalData]:
    if isinstance(source, onnx.ModelProto):
        check_model(source, "the model")
        return source, ExternalData(None)
    if not isinstance(source, str | os.PathLike):
        raise SuppleTypeError(f"expected the path of an ONNX file or a ModelProto, got {type(source).__name__}")
    path = Path(os.fsdecode(source))
    external = ExternalData(path.absolute())
    external.note(path.absolute())
    return read_model(path), external
