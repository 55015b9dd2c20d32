"""Finds out what kind of model a name stands for, and opens it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from supple.errors import SuppleValueError
from supple.llm.generator import Generator
from supple.serving.writer import Writer

if TYPE_CHECKING:
    from supple.serving.reader import Reader

Model: TypeAlias = "Writer | Reader"

_GENERATING = ("CausalLM", "LMHeadModel", "ConditionalGeneration")


def open_model(
    name: str, quantize: str | None = None, max_length: int | None = None, target: str | None = None
) -> Model:
    """A language model, or else a model that embeds or ranks texts."""
    config = _file(name, "config.json")
    try:
        architecture = (
            (json.loads(config.read_bytes()).get("architectures") or ["CausalLM"])[0] if config else "CausalLM"
        )
    except (ValueError, AttributeError) as error:
        raise SuppleValueError(f"cannot read {config}: {error}") from None
    if architecture.endswith(_GENERATING) and not _file(name, "modules.json"):
        return Writer(Generator(name, max_length, quantize, target))
    if max_length is not None:
        raise SuppleValueError("max_length is for language models")
    from supple.serving.reader import Reader

    return Reader.open(name, quantize, target, architecture.endswith("SequenceClassification"))


def _file(name: str, file: str) -> Path | None:
    if (path := Path(name).expanduser()).exists():
        return path / file if (path / file).is_file() else None
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name, file) or hf_hub_download(name, file)
    except Exception:  # opening the model reports a name that leads nowhere
        return None
    return Path(found) if isinstance(found, str) else None
