"""From a model, a hub name, a folder or a file to a compiled model.

What a name or a path compiles to is kept in the cache, as a saved file. Its key is made of the names, sizes and times
of the model's files, so finding it again needs neither PyTorch, transformers nor the network.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from supple.errors import SuppleError, SuppleFileNotFoundError, SuppleValueError, UnsupportedError
from supple.linking import read_executable
from supple.llm.stored import Compiled
from supple.native import cache_folder, jit
from supple.native.files import as_path, file_errors
from supple.runtime.cpus import usable_cpus
from supple.runtime.saved import container, manifest

if TYPE_CHECKING:
    from supple.target import TargetLike

MAX_CACHED_BYTES = 32 << 30
"""Of all cached generators together. The least recently used go first."""


@dataclass(frozen=True)
class Options:
    max_length: int | None = None
    quantize: str | None = None
    target: TargetLike | None = None


def _require_compiler() -> None:
    if find_spec("torch") is None or find_spec("transformers") is None:
        raise UnsupportedError('compiling a language model needs PyTorch and transformers: pip install "supple[llm]"')


def compile_model(model: Any, options: Options) -> Compiled:
    _require_compiler()
    from supple.llm.compiling.build import build

    return build(model, options.max_length, options.quantize, options.target)


def load_compiled(path: Path, shared: bool) -> Compiled:
    executable, note = read_executable(path, shared)
    if note is None:
        raise SuppleValueError(f"{path} holds an executable, and no generator")
    return Compiled.of(executable, note)


def open_model(name: str, options: Options) -> Compiled:
    path = as_path(name).expanduser()
    with file_errors("read", path):
        if is_saved(path):
            if options != Options():
                raise SuppleValueError(f"{path} is compiled already, with its own max_length, quantize and target")
            return load_compiled(path, shared=False)
        if not path.exists() and (path.suffix.lower() in (".gguf", ".supple") or name.startswith((".", "/", "~"))):
            raise SuppleFileNotFoundError(f"cannot read {path}: there is no such file or folder")
        name = str(path) if path.exists() else name
    if entry := _entry(name, options):
        with contextlib.suppress(OSError, SuppleError), cache_folder.reading(entry):
            os.utime(entry)
            return load_compiled(entry, shared=True)  # an entry is replaced, and never written
    _require_compiler()
    from supple.llm.compiling.sources import build_source

    compiled = build_source(name, options.max_length, options.quantize, options.target)
    # The files of a hub name may have arrived meanwhile. Others that have changed may not be what was compiled.
    if (now := _entry(name, options)) and (now == entry or not path.exists()):
        with contextlib.suppress(OSError):
            with cache_folder.writing(now) as file:
                manifest.write_to(file, compiled.saved())
            cache_folder.trim(now.parent, MAX_CACHED_BYTES)
    return compiled


def is_saved(name: str | Path) -> bool:
    if not (path := Path(name)).is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(container.MAGIC)) == container.MAGIC


def _entry(name: str, options: Options) -> Path | None:
    if (folder := cache_folder.private_folder("generators")) is None:
        return None
    try:
        files = [(str(x.absolute()), (s := x.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for x in _files(name)]
        versions = list(map(metadata.version, ("transformers", "torch")))
    except (OSError, ValueError, ImportError):
        return None
    machine = jit.host(), usable_cpus()
    key = ascii((files, versions, machine, options.max_length, options.quantize, str(options.target)))
    return folder / hashlib.sha256(cache_folder.source_digest() + key.encode()).hexdigest()


def _files(name: str, is_base: bool = False) -> Iterator[Path]:
    """Those of a hub name are the ones that have been downloaded."""
    path = Path(name)
    if not path.exists():
        from huggingface_hub import try_to_load_from_cache

        found = (try_to_load_from_cache(name, file) for file in ("config.json", "adapter_config.json"))
        if (config := next((x for x in found if isinstance(x, str)), None)) is None:
            raise FileNotFoundError(name)
        path = Path(config).parent
    if path.is_file():
        yield path
        return
    yield from sorted(x for x in path.iterdir() if x.is_file() and x.suffix != ".supple")
    if not is_base and (adapter := path / "adapter_config.json").exists():
        yield from _files(str(json.loads(adapter.read_bytes()).get("base_model_name_or_path")), is_base=True)
