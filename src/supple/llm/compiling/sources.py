"""Loads a model by its hub name, from a folder or from a GGUF file, and compiles it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq
from transformers.utils.peft_utils import find_adapter_config_file

from supple.errors import SuppleValueError
from supple.llm.compiling.build import build, checked_target
from supple.llm.compiling.probes import first_line
from supple.llm.compiling.tokenizers import find_text
from supple.llm.stored import Compiled
from supple.target import TargetLike


def build_source(name: str, max_length: int | None, quantize: str | None, target: TargetLike | None) -> Compiled:
    checked_target(target, quantize)
    if not (path := Path(name)).is_file():
        compiled = build(_load(name), max_length, quantize, target)
        compiled.tokenizer = find_text(name) or compiled.tokenizer  # an adapter may leave that to its base
        return compiled
    from supple.llm.compiling.gguf_files import GGUFFile

    file = GGUFFile(path)
    model = _load(str(path.parent), name, gguf_file=path.name)
    file.complete(model)
    compiled = build(model, max_length, quantize, target, file.format_of)
    compiled.tokenizer = find_text(str(path.parent), gguf_file=path.name)
    return compiled


def _load(name: str, shown: str | None = None, **options: Any) -> transformers.PreTrainedModel:
    """Code that comes with a model is never run."""
    options["trust_remote_code"] = False
    try:
        kind: Any = AutoModelForCausalLM
        if "gguf_file" in options or not find_adapter_config_file(name):
            config = AutoConfig.from_pretrained(name, **options)
            if config.is_encoder_decoder:
                kind = AutoModelForSpeechSeq2Seq if config.model_type == "whisper" else AutoModelForSeq2SeqLM
        model, report = kind.from_pretrained(
            name, dtype="float32" if shown else "auto", output_loading_info=True, **options
        )
    except Exception as error:  # the hub's client and the readers of weights each have their own
        raise SuppleValueError(f"cannot load a language model from {shown or name}: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):  # which transformers would fill with random numbers
        raise SuppleValueError(f"cannot load a language model from {shown or name}: it lacks the weight {missing[0]}")
    loaded: transformers.PreTrainedModel = model
    return loaded
