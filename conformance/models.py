"""Compares families of models from `transformers` with PyTorch eager, through both entry points, with fallback off.

    python -m conformance.models [--small] [family ...]

A family uses its published weights if it names a checkpoint, and otherwise a small random configuration.
"""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

import supple

TOLERANCE = 1e-4
ENTRY_POINTS = ("torch.compile", "supple.compile")

Inputs = dict[str, Any]


def text(config: Any) -> Inputs:
    """Two sequences, of which the second is padded."""
    mask = (torch.arange(11) < torch.tensor([[11], [7]])).long()
    return {"input_ids": torch.randint(3, 90, (2, 11)), "attention_mask": mask}


def decoding(config: Any) -> Inputs:
    return {**text(config), "use_cache": False}


def translation(config: Any) -> Inputs:
    return {**decoding(config), "decoder_input_ids": torch.randint(3, 90, (2, 5))}


def image(config: Any) -> Inputs:
    size = getattr(config, "image_size", 96)
    return {"pixel_values": torch.randn(2, 3, min(size, 224), min(size, 224))}


def captioned_image(config: Any) -> Inputs:
    return {**text(config), **image(config.vision_config)}


def spectrogram(config: Any) -> Inputs:
    features = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": features, "decoder_input_ids": torch.randint(3, 90, (1, 5)), "use_cache": False}


def waveform(config: Any) -> Inputs:
    return {"input_values": torch.randn(2, 4000)}


@dataclass(frozen=True)
class Family:
    architecture: str
    inputs: Callable[[Any], Inputs]
    settings: dict[str, Any] = field(default_factory=dict)
    """The small configuration."""
    checkpoint: str | None = None

    def small(self) -> torch.nn.Module:
        """With random norms and biases too, since their initial ones and zeros would hide faults."""
        torch.manual_seed(0)
        architecture = getattr(transformers, self.architecture)
        model = architecture(architecture.config_class(**self.settings)).eval()
        for name, weight in model.state_dict().items():
            if weight.is_floating_point() and weight.ndim == 1:
                weight.add_(torch.rand_like(weight) * 0.2 - (0 if name.endswith("running_var") else 0.1))
        return model

    def published(self) -> torch.nn.Module:
        architecture = getattr(transformers, self.architecture)
        config = architecture.config_class.from_pretrained(self.checkpoint)
        if getattr(getattr(config, "backbone_config", None), "model_type", None) == "timm_backbone":
            return _without_timm(architecture, config, self.checkpoint).eval()
        return architecture.from_pretrained(self.checkpoint, dtype=torch.float32).eval()


def _resnet_key(key: str) -> str:
    """What `transformers` calls a weight of `timm`'s ResNet, which counts stages and convolutions from 1."""
    key = re.sub(r"\.layer(\d)\.(\d+)\.", lambda m: f".encoder.stages.{int(m[1]) - 1}.layers.{m[2]}.", key)
    key = re.sub(r"(?<=\d)\.(conv|bn)(\d)\.", lambda m: f".layer.{int(m[2]) - 1}.{m[1]}.", key)
    key = re.sub(r"\.(conv|bn)1\.", r".embedder.embedder.\1.", key)
    key = key.replace(".downsample.0.", ".shortcut.conv.").replace(".downsample.1.", ".shortcut.bn.")
    return key.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")


def _without_timm(architecture: Any, config: Any, checkpoint: str) -> torch.nn.Module:
    """A model whose backbone is `timm`'s ResNet-50, on the same network from `transformers`."""
    assert config.backbone_config.backbone == "resnet50", f"cannot replace {config.backbone_config.backbone}"
    config.backbone_config = transformers.ResNetConfig(out_indices=config.backbone_config.out_indices)
    saved = load_file(hf_hub_download(checkpoint, "model.safetensors"))
    # A frozen batch norm has no count of batches.
    weights = {_resnet_key(key): x for key, x in saved.items() if not key.endswith(".num_batches_tracked")}
    model, faults = architecture.from_pretrained(None, config=config, state_dict=weights, output_loading_info=True)
    assert not any(faults.values()), f"{checkpoint} does not fit: {faults}"
    return model


_ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
_TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = {**_ENCODER, **_TOKENS}
_DECODER = {**_TEXT, "num_key_value_heads": 2}
_VISION = {**_ENCODER, "image_size": 32, "patch_size": 8}
_STACKS = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
_PAIRED = {"d_model": 32, **{f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in _STACKS.items()}}
_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}

FAMILIES = {
    "BERT": Family("BertModel", text, _TEXT, "google-bert/bert-base-uncased"),
    "RoBERTa": Family("RobertaForMaskedLM", text, _TEXT, "FacebookAI/roberta-base"),
    "GPT-2": Family(
        "GPT2LMHeadModel", decoding, {"n_embd": 32, "n_layer": 1, "n_head": 4, **_TOKENS}, "openai-community/gpt2"
    ),
    "Llama": Family("LlamaForCausalLM", decoding, _DECODER, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "T5": Family(
        "T5ForConditionalGeneration",
        translation,
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "vocab_size": 99},
        "google-t5/t5-small",
    ),
    "Whisper": Family(
        "WhisperForConditionalGeneration",
        spectrogram,
        {**_PAIRED, **_TOKENS, "num_mel_bins": 8, "max_source_positions": 15, "decoder_start_token_id": 1},
        "openai/whisper-tiny",
    ),
    "ViT": Family("ViTForImageClassification", image, _VISION, "google/vit-base-patch16-224"),
    "ResNet": Family("ResNetForImageClassification", image, _RESNET, "microsoft/resnet-50"),
    "MobileNetV2": Family("MobileNetV2Model", image, {"depth_multiplier": 0.1, "image_size": 33}),
    "DETR": Family(
        "DetrForObjectDetection",
        image,
        {**_PAIRED, "num_queries": 5, "backbone_config": {"model_type": "resnet", **_RESNET}},
        "facebook/detr-resnet-50",
    ),
}

FURTHER_FAMILIES = {
    "DistilBERT": Family("DistilBertModel", text, checkpoint="distilbert/distilbert-base-uncased", settings={
        "dim": 32, "n_layers": 1, "n_heads": 4, "hidden_dim": 48, "vocab_size": 99,
    }),
    "MPNet": Family("MPNetModel", text, _TEXT, "sentence-transformers/all-mpnet-base-v2"),
    "DeBERTa-v2": Family("DebertaV2Model", text, {
        **_TEXT, "relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"],
    }),
    "ModernBERT": Family("ModernBertModel", text, {
        **_TEXT, "num_hidden_layers": 2, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2,
    }),
    "BART": Family("BartModel", translation, {**_PAIRED, **_TOKENS}),
    "Qwen3": Family("Qwen3ForCausalLM", decoding, {**_DECODER, "head_dim": 8}),
    "Gemma 2": Family("Gemma2ForCausalLM", decoding, {**_DECODER, "head_dim": 8, "sliding_window": 4}),
    "Mixtral": Family("MixtralForCausalLM", decoding, {**_DECODER, "num_local_experts": 4}),
    "GPT-NeoX": Family("GPTNeoXForCausalLM", decoding, _TEXT),
    "BLOOM": Family("BloomForCausalLM", decoding, {"hidden_size": 32, "n_layer": 1, "n_head": 4, **_TOKENS}),
    "Mamba": Family("MambaForCausalLM", decoding, {"hidden_size": 16, "num_hidden_layers": 1, **_TOKENS}),
    "CLIP": Family("CLIPModel", captioned_image, {"text_config": _TEXT, "vision_config": _VISION}),
    "DINOv2": Family("Dinov2Model", image, _VISION, "facebook/dinov2-small"),
    "Swin": Family("SwinModel", image, {
        "image_size": 32, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4,
    }),
    "ConvNeXt": Family("ConvNextModel", image, {
        "num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "image_size": 32,
    }),
    "SegFormer": Family("SegformerForSemanticSegmentation", image, {
        "hidden_sizes": [8, 16, 20, 32], "depths": [1, 1, 1, 1], "decoder_hidden_size": 16,
    }),
    "Wav2Vec2": Family("Wav2Vec2ForCTC", waveform, checkpoint="facebook/wav2vec2-base-960h", settings={
        **_TEXT, "conv_dim": [8] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2,
    }),
}  # fmt: skip


def relative_error(family: Family, model: Any, entry_point: str) -> float:
    """The largest error of any result against its largest element, on an input other than the example."""
    example, inputs = family.inputs(model.config), family.inputs(model.config)
    with torch.no_grad():
        # First, because some models install hooks in their first call, under a lock that Dynamo cannot trace.
        expected = model(**inputs)
        if entry_point == "supple.compile":
            candidate = supple.compile(model, (), example)
        else:
            torch.compiler.reset()
            candidate = torch.compile(model, backend="supple", fullgraph=True, options={"fallback": False})
            candidate(**example)
        actual = candidate(**inputs)
    assert type(actual) is type(expected), f"got a {type(actual).__name__}"
    errors = []
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), f"got {found.dtype} {list(found.shape)}"
        errors.append((found.double() - wanted.double()).abs().max() / wanted.abs().max())
    return torch.stack(errors).max().item()


def main() -> int:
    families = FAMILIES | FURTHER_FAMILIES
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="family", help=f"by default all of: {', '.join(families)}")
    parser.add_argument("--small", action="store_true", help="use no published weights")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in families]:
        parser.error(f"unknown families: {', '.join(unknown)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"| Family | Weights | {' | '.join(ENTRY_POINTS)} |\n|---|---|---|---|")
    failures = 0
    for name in options.names or families:
        model, weights = _load(families[name], options.small)
        cells = []
        for entry_point in ENTRY_POINTS:
            start = time.perf_counter()
            try:
                error = relative_error(families[name], model, entry_point)
                cells.append(f"{error:.0e} in {time.perf_counter() - start:.0f} s" + " FAILS" * (not error < TOLERANCE))
            except Exception as cause:
                cells.append(f"FAILS: {type(cause).__name__}: {' '.join(str(cause).split())[:300]}")
        failures += any("FAILS" in cell for cell in cells)
        print(f"| {name} | {weights} | {' | '.join(cells)} |", flush=True)
    return 1 if failures else 0


def _load(family: Family, small: bool) -> tuple[torch.nn.Module, str]:
    if small or family.checkpoint is None:
        return family.small(), "random"
    try:
        return family.published(), family.checkpoint
    except (OSError, ImportError) as cause:
        return family.small(), f"random, since {family.checkpoint} cannot be loaded ({type(cause).__name__})"


if __name__ == "__main__":
    sys.exit(main())
