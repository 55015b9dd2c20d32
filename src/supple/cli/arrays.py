"""Reads and writes arrays as `.npy`, `.npz` and `.safetensors`, and matches them with a function's parameters."""

from __future__ import annotations

import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import supple
from supple.errors import SuppleTypeError, SuppleValueError
from supple.native.files import file_errors, replacing

if TYPE_CHECKING:
    from numpy.typing import NDArray

Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUT]...", help="x.npy in the order of the parameters, name=x.npy, or an .npz or .safetensors file."
    ),
]

_SUFFIXES = (".npy", ".npz", ".safetensors")


def check_suffix(path: Path) -> None:
    if path.suffix not in _SUFFIXES:
        raise SuppleValueError(f"{path}: arrays are stored as {', '.join(_SUFFIXES)}")


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """The one array of an `.npy` file has the name "". Nothing is unpickled."""
    import numpy as np

    check_suffix(path)
    with file_errors("read", path):
        if not path.stat().st_size:
            raise SuppleValueError(f"cannot read {path}: the file is empty")
        try:
            if path.suffix == ".npy":
                # Mapping checks the header's sizes against the file's before anything is allocated.
                return {"": np.array(np.lib.format.open_memmap(path, "r"))}
            if path.suffix == ".npz":
                with zipfile.ZipFile(path) as archive:
                    return {x.filename.removesuffix(".npy"): _read_member(archive, x) for x in archive.infolist()}
            import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
            import safetensors.numpy

            return dict(safetensors.numpy.load_file(path))
        except OSError:
            raise
        except Exception as error:  # each reader has its own
            raise SuppleValueError(
                f"cannot read {path}: it is damaged, cut short or not {path.suffix} data: {error}"
            ) from None


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    """NumPy allocates what a header states before it reads, so the header is first held against the member's size."""
    from numpy.lib import format as npy

    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        stated, held = math.prod(shape) * dtype.itemsize, member.file_size - file.tell()
        if stated > held:
            raise ValueError(f"{member.filename!r} states {stated:,} bytes, and holds {held:,}")
        file.seek(0)
        return npy.read_array(file)


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    import numpy as np

    if path.suffix == ".npy" and len(arrays) != 1:
        raise SuppleValueError(f"{path} holds one array, but there are {len(arrays)}: use .npz or .safetensors")
    if path.suffix != ".safetensors":  # NumPy's formats have no bfloat16, and float32 holds it exactly
        arrays = {name: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for name, x in arrays.items()}
    with file_errors("write", path), replacing(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(arrays.values())))
        elif path.suffix == ".npz":
            with zipfile.ZipFile(file, "w") as archive:  # `np.savez` would take a name such as "file" for an option
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
        else:
            import safetensors.numpy

            # safetensors writes the memory as it lies, whatever the strides.
            file.write(safetensors.numpy.save({name: np.asarray(x, order="C") for name, x in arrays.items()}))


def match_inputs(specifications: Sequence[str], names: Sequence[str]) -> list[NDArray[Any]]:
    """An array for each of `names`. Arrays without a name fill, in order, the parameters that are not named."""
    named: dict[str, NDArray[Any]] = {}
    unnamed = []
    for text in specifications:
        given = next((name for name in names if text.startswith(f"{name}=")), None)
        if given is None and "=" in text and not os.path.exists(text):
            given = text.partition("=")[0]
        arrays = read_arrays(Path(text if given is None else text[len(given) + 1 :]))
        if given is not None and len(arrays) != 1:
            raise SuppleValueError(f"{text}: the file holds {len(arrays)} arrays, and a name takes one")
        for stored, array in arrays.items():
            name = given or stored
            if name in named:
                raise SuppleTypeError(f"the input {name!r} is given twice")
            if name in names:
                named[name] = array
            elif given is None and (not name or name.startswith("arr_")):  # as `np.savez` calls positional arrays
                unnamed.append(array)
            else:
                raise SuppleTypeError(f"there is no input {name!r}; the inputs are {', '.join(names) or 'none'}")
    missing = [name for name in names if name not in named]
    if len(missing) != len(unnamed):
        raise SuppleTypeError(f"expected {len(names)} inputs ({', '.join(names)}), got {len(named) + len(unnamed)}")
    named.update(zip(missing, unnamed, strict=True))
    return [named[name] for name in names]


def named_results(result: object, path: str = "") -> Iterator[tuple[str, NDArray[Any]]]:
    """The arrays and numbers in a result, each named after its keys and positions."""
    import numpy as np

    if isinstance(result, Mapping) or hasattr(result, "_asdict"):
        for key, value in (result if isinstance(result, Mapping) else result._asdict()).items():
            yield from named_results(value, f"{path}.{key}" if path else str(key))
    elif isinstance(result, tuple | list):
        for position, value in enumerate(result):
            yield from named_results(value, f"{path or 'output'}_{position}")
    elif isinstance(result, supple.Tensor):
        yield path or "output", result.to("cpu").numpy()
    elif isinstance(result, np.ndarray | int | float):
        yield path or "output", np.asarray(result)


def describe(array: NDArray[Any]) -> str:
    return f"{array.dtype.name}{list(array.shape)}"
