"""llama.cpp, built for this CPU from the copy in llama-cpp-python's source package, and called through its C interface.

Packaged builds are generic, and several times slower. Building takes about three minutes, once, and the server ten
more. It needs CMake and a C++ compiler.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import subprocess
import sys
import tarfile
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding

VERSION = "0.3.38"
_CPU = hashlib.sha256(binding.get_host_cpu_features().flatten().encode()).hexdigest()[:8]
FOLDER = Path(__file__).parent.parent / "build" / f"llama.cpp-{VERSION}-{_CPU}"
_PACKAGE = FOLDER / f"llama_cpp_python-{VERSION}"
_SOURCE = _PACKAGE / "vendor" / "llama.cpp"


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")


def _build(target: str, file: str) -> Path:
    if (built := FOLDER / "bin" / file).exists():
        return built
    print(f"building {target}", file=sys.stderr)
    if not _SOURCE.exists():
        only_source = ("--no-deps", "--no-binary", ":all:", "--no-build-isolation")
        _run(sys.executable, "-m", "pip", "download", *only_source, "-d", FOLDER, f"llama-cpp-python=={VERSION}")
        with tarfile.open(f"{_PACKAGE}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
    without = (f"-DLLAMA_{part}=OFF" for part in ("BUILD_TESTS", "BUILD_EXAMPLES", "USE_PREBUILT_UI", "OPENSSL"))
    _run("cmake", "-S", _SOURCE, "-B", FOLDER, "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *without)
    _run("cmake", "--build", FOLDER, "--target", target, "-j", os.cpu_count())
    return built


def server() -> Path:
    return _build("llama-server", "llama-server")


@cache
def library() -> Any:
    os.environ["LLAMA_CPP_LIB_PATH"] = str(_build("llama", "libllama.so").parent)
    sys.path.append(str(_PACKAGE))
    from llama_cpp import llama_cpp

    llama_cpp.silence = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(llama_cpp.silence, None)
    llama_cpp.llama_backend_init()
    return llama_cpp


def gguf_file(model: Path, name: str, weight_type: str) -> Path:
    """The folder `model`, through llama.cpp's own converter and quantiser."""
    api, file = library(), FOLDER / f"{name}-{weight_type}.gguf"
    if not file.exists() and weight_type == "BF16":
        _run(sys.executable, _SOURCE / "convert_hf_to_gguf.py", model, "--outtype", "bf16", "--outfile", file)
    elif not file.exists():
        options = api.llama_model_quantize_default_params()
        options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{weight_type}")
        if api.llama_model_quantize(bytes(gguf_file(model, name, "BF16")), bytes(file), ctypes.byref(options)):
            sys.exit(f"llama.cpp cannot write {file}")
    return file


class Llama:
    """Room for `rows` sequences of `length` tokens."""

    def __init__(self, file: Path, rows: int, length: int, threads: int, flash_attention: bool) -> None:
        self.api = api = library()
        self._model = api.llama_model_load_from_file(bytes(file), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.flash_attn_type = rows * length, rows, int(flash_attention)
        options.n_threads = options.n_threads_batch = threads
        self._context = api.llama_init_from_model(self._model, options)
        self._batch = api.llama_batch_init(length, 0, 1)
        self._choices = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))

    def _decode(self, entries: Sequence[tuple[int, int, int, bool]]) -> np.ndarray:
        """Each entry is a token, its position, its row, and whether its logits are wanted."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for at, entry in enumerate(entries):
            batch.token[at], batch.pos[at], batch.seq_id[at][0], batch.logits[at] = entry
            batch.n_seq_id[at] = 1
        if self.api.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        shape = (sum(entry[3] for entry in entries), self._choices)
        return np.ctypeslib.as_array(self.api.llama_get_logits(self._context), shape)

    def _clear(self) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self._context), False)

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        self._clear()
        return self._decode([(token, at, 0, True) for at, token in enumerate(tokens)]).copy()

    def stream(self, prompts: np.ndarray, new: int) -> Iterator[list[int]]:
        self._clear()
        length, latest = prompts.shape[1], []
        for row, prompt in enumerate(prompts.tolist()):
            latest.append(int(self._decode([(x, at, row, at == length - 1) for at, x in enumerate(prompt)]).argmax()))
        yield latest
        for at in range(length, length + new - 1):
            latest = self._decode([(token, at, row, True) for row, token in enumerate(latest)]).argmax(1).tolist()
            yield latest
